"""Read-only HTTP routes: the page of a run, and a node's status, health and metrics."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePosixPath

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from node.observe.board import Board
from node.observe.listening import listen
from node.observe.metrics import registry_of
from node.observe.report import report_of
from node.observe.site import Site
from node.protocol.errors import ConfigError

USUAL_PORT = 9956
_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    # The page's data is in scripts, which any other site could load but for this.
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Reply = Callable[[], web.Response]


def _check(holds: bool, failure: str) -> web.Response:
    return web.Response(status=200 if holds else 503, text="ok\n" if holds else f"{failure}\n")


def serving(
    board: Board, host: IPv4Address | IPv6Address, port: int | None
) -> AbstractAsyncContextManager[str]:
    """A node's routes. With no port set, a second node on a machine takes any free one."""
    registry, plain = registry_of(board), {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    replies: dict[str, Reply] = {
        "metrics": lambda: web.Response(body=generate_latest(registry), headers=plain),
        "healthz": lambda: _check(board.healthy(), "the main loop has stalled"),
        "readyz": lambda: _check(board.healthy() and board.in_sync, "not in sync"),
        "status": lambda: web.json_response(board.status()),
    }
    site = Site(board.chronicle, lambda: {"node": board.details()})
    ports = [USUAL_PORT, 0] if port is None else [port]
    return serving_site(site, str(host), ports, "http.port", replies)


@asynccontextmanager
async def serving_site(
    site: Site, host: str, ports: list[int], setting: str, more: Mapping[str, Reply] | None = None
) -> AsyncIterator[str]:
    """Yields the address, on the first of these ports that is free. `setting` is what sets them."""
    replies = {"history": lambda: web.json_response(report_of(site.chronicle)), **(more or {})}

    async def handle(request: web.Request) -> web.Response:
        name = request.match_info["name"] or "index.html"
        if name in replies:
            response = replies[name]()
        elif make := site.maker(name):
            kind = _KINDS.get(PurePosixPath(name).suffix, "text/plain")
            body = await asyncio.to_thread(make)
            response = web.Response(body=body, content_type=kind, charset="utf-8")
        else:
            raise web.HTTPNotFound
        response.headers.update(_HEADERS)
        return response

    app = web.Application()
    app.router.add_get("/{name:.*}", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        for port in ports:
            try:
                address = await listen(runner, host, port)
                break
            except ConfigError as error:
                if port == ports[-1]:
                    raise ConfigError(f"{error}; change {setting}") from None
        yield address
    finally:
        await runner.cleanup()
