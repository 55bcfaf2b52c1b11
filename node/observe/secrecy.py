"""The one door by which secrets enter the process, and the masking of those that came through it.

A token is checked here because HTTP libraries quote a header that they cannot send. Masking is the
second defence, for a server or a library that repeats a secret in its error.
"""

import re
import unicodedata
from collections.abc import Iterable

from node.protocol.errors import ConfigError, redacted

SHORTEST_MASKED = 8
"""Masking anything shorter, wherever it occurs, would garble ordinary words and numbers."""
_PADDING = "\"'\u2018\u2019\u201c\u201d\u200b\u200c\u200d\u2060\ufeff"
"""Quotes and invisible marks, which env files, editors and web pages leave around a token."""
_admitted: set[str] = set()


def admit(secret: str) -> str:
    """Remember a secret, and its long parts in case a stray character splits it."""
    parts = (secret, *re.findall(r"[A-Za-z0-9]{12,}", secret))
    _admitted.update(part for part in parts if len(part) >= SHORTEST_MASKED)
    return secret


def admit_token(typed: str | None, source: str) -> str | None:
    """The token without what was pasted around it, or None if that leaves nothing."""
    padding = rf"[\s{_PADDING}]+"
    token = admit(re.sub(rf"\A{padding}|{padding}\Z", "", typed or ""))
    if stray := re.search(r"[^!-~]", token):
        name = unicodedata.name(stray[0], "a control character").lower()
        raise ConfigError(
            f"{source} holds a character that no token has, at position {stray.start() + 1} "
            f"(U+{ord(stray[0]):04X}, {name}): copy the token again"
        )
    return token or None


def admit_address(typed: str) -> str:
    """An endpoint's URL without surrounding space. Its login, path and query may each be a key."""
    address = typed.strip()
    login, _, rest = address.split("://", 1)[-1].rpartition("@")
    for part in (login, *re.split(r"[/?]", rest)[1:]):
        if re.search(r"[A-Za-z0-9]{12}", part):
            admit(part)
    if re.search(r"[^!-~]", address):
        raise ValueError("the address holds a space, or a character that is not plain ASCII")
    return address


def masked(text: str, also: Iterable[str] = ()) -> str:
    """The text without any admitted secret, these others, or the parts of a URL that hold keys."""
    return redacted(text, sorted({*_admitted, *also}, key=len, reverse=True))
