"""A node's read-only HTTP routes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.resources import files
from ipaddress import IPv4Address, IPv6Address

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from node.observe.board import Board
from node.observe.listening import listen
from node.observe.metrics import registry_of
from node.protocol.errors import ConfigError

USUAL_PORT = 9956
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Reply = Callable[[], web.Response]


def _check(holds: bool, failure: str) -> web.Response:
    return web.Response(status=200 if holds else 503, text="ok\n" if holds else f"{failure}\n")


def _file(name: str, kind: str) -> Reply:
    text = (files("node.observe") / "page" / name).read_text("utf-8")
    return lambda: web.Response(text=text, content_type=kind)


def _handler(reply: Reply) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        (response := reply()).headers.update(_HEADERS)
        return response

    return handle


@asynccontextmanager
async def serving(
    board: Board, host: IPv4Address | IPv6Address, port: int | None
) -> AsyncIterator[str]:
    """Yields the address. With no port set, a second node on a machine takes any free one."""
    registry, plain = registry_of(board), {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    replies: dict[str, Reply] = {
        "/metrics": lambda: web.Response(body=generate_latest(registry), headers=plain),
        "/healthz": lambda: _check(board.healthy(), "the main loop has stalled"),
        "/readyz": lambda: _check(board.healthy() and board.in_sync, "not in sync"),
        "/status": lambda: web.json_response(board.status()),
        "/history": lambda: web.json_response(board.history()),
        **{route: _file(*source) for route, source in _PAGE.items()},
    }
    app = web.Application()
    app.add_routes(web.get(route, _handler(reply)) for route, reply in replies.items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            address = await listen(runner, str(host), USUAL_PORT if port is None else port)
        except ConfigError as error:
            if port is not None:
                raise ConfigError(f"{error}; change http.port") from None
            address = await listen(runner, str(host), 0)
        yield address
    finally:
        await runner.cleanup()
