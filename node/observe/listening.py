"""Starting an HTTP server on a port."""

import os

from aiohttp import web

from node.protocol.errors import ConfigError


async def listen(runner: web.AppRunner, host: str, port: int) -> str:
    """Returns the address that this machine reaches it at."""
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ConfigError(f"cannot listen on {host} port {port}: {cause}") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
