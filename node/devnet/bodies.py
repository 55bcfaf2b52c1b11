"""Reading the bodies of the devnet's requests, so that no client can tie up its memory."""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from node.protocol.errors import Malformed
from node.protocol.wire import M, parse

PATIENCE_SECONDS = 30.0
"""How long a client may take over its headers, or stay silent in the middle of a body."""
LEAST_BYTES_PER_SECOND = 10_000
MAX_COMMIT_BYTES = 64 << 20
MAX_JSON_BYTES = 1 << 20


async def chunks(request: web.Request, limit: int) -> AsyncIterator[bytes]:
    """The body, piece by piece. It is refused if it exceeds `limit`, stalls or only trickles."""
    if (size := request.content_length or 0) > limit:
        raise web.HTTPRequestEntityTooLarge(limit, size)
    clock, size = asyncio.get_running_loop().time, 0
    deadline = clock() + PATIENCE_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await request.content.readany()
        except TimeoutError:
            refusal = web.HTTPRequestTimeout(text="the body came too slowly")
            refusal.force_close()
            raise refusal from None
        if not chunk:
            return
        if (size := size + len(chunk)) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, size)
        yield chunk
        deadline = min(deadline + len(chunk) / LEAST_BYTES_PER_SECOND, clock() + PATIENCE_SECONDS)


async def whole(request: web.Request, limit: int) -> bytes:
    """A long body waits on disk until all of it has come."""
    with tempfile.SpooledTemporaryFile(1 << 16) as spool:
        async for chunk in chunks(request, limit):
            spool.write(chunk)
        spool.seek(0)
        return spool.read()


async def json_of(request: web.Request) -> Any:
    return json.loads(await whole(request, MAX_JSON_BYTES))


async def parsed(request: web.Request, model: type[M], limit: int) -> M:
    try:
        return parse(model, await whole(request, limit))
    except Malformed as error:
        raise web.HTTPBadRequest(text=str(error)) from None
