"""The proxy variables, such as `http_proxy`, which the HTTP and websocket libraries all obey."""

import os
from ipaddress import ip_address
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

_LOOPBACK = "localhost", "127.0.0.1", "::1"
_CONSULTED = {"ws": ("ws", "socks", "https", "http"), "wss": ("wss", "socks", "https")}
"""The kinds of proxy that a websocket may go through. HTTP takes that of its own scheme."""


def extend_to_websockets() -> None:
    """Their library knows every proxy variable but `all_proxy`."""
    proxies = getproxies()
    for scheme, kinds in _CONSULTED.items():
        if "all" in proxies and not proxies.keys() & set(kinds):
            os.environ[f"{scheme}_proxy"] = proxies["all"]


def spare_loopback(url: str = "") -> None:
    """Keep calls to this machine away from any proxy, which would take them for calls to itself."""
    if not (proxies := getproxies()) or proxies.get("no") == "*":
        return
    spared = [*proxies.get("no", "").split(","), *_LOOPBACK]
    if _is_loopback(host := urlsplit(url).hostname or ""):
        spared.append(host)
    os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, spared)))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False


def proxy_note(url: str) -> str:
    """Words for an error about `url` that name the proxy variable, if one applies to it."""
    parts, proxies = urlsplit(url), getproxies()
    if not proxy_bypass(parts.hostname or ""):
        for kind in (*_CONSULTED.get(parts.scheme, [parts.scheme]), "all"):
            if kind in proxies:
                name = "all_proxy" if proxies[kind] == proxies.get("all") else f"{kind}_proxy"
                name = name if name in os.environ else name.upper()
                return f" (through the proxy in {name}; add the host to no_proxy to go direct)"
    return ""
