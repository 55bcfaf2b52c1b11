"""Answers the calls of peers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from node.exchange.state import State
from node.failures.reporting import SETBACKS
from node.peers.calls import Peers
from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.errors import Malformed, Refused, printable, redacted
from node.store.database import Database

Answer = tuple[Reply, bytes]
Handler = Callable[[Request, bytes], Awaitable[Answer]]


class Service:
    """Every node serves the documents and pieces that it holds. Its role adds more handlers."""

    def __init__(
        self, peers: Peers, database: Database, state: Callable[[], State], secrets: Sequence[str]
    ) -> None:
        """`state` gives the agreed state. `secrets` are kept out of the errors that peers see."""
        self._peers, self._database, self._state, self._secrets = peers, database, state, secrets
        self.handlers: dict[Method, Handler] = {
            Method.HEARTBEAT: self._greeting,
            Method.DOCUMENT: self._document,
            Method.PIECE: self._piece,
        }

    async def handle(self, peer: str, message: bytes) -> bytes:
        try:
            request, payload = unpack(Request, message)
            if request.sender not in self._peers.hotkeys_of(peer):
                raise Malformed("the chain does not bind that hotkey to your peer key")
            self._peers.require_access(request)
            if not (handler := self.handlers.get(request.method)):
                raise Refused(f"this node does not take {request.method} calls")
            return pack(*await handler(request, payload))
        except SETBACKS as error:
            # A disk error names the operator's paths, which are not for peers.
            text = "a disk error here" if isinstance(error, OSError) else str(error)
            return pack(Reply(error=printable(redacted(text, self._secrets), 200)))

    async def _greeting(self, request: Request, payload: bytes) -> Answer:
        """A miner keeps no heartbeats. It gets them from peers that only want a connection."""
        return Reply(), b""

    async def _document(self, request: Request, payload: bytes) -> Answer:
        return _found(await asyncio.to_thread(self._database.raw_document, request.digest or ""))

    async def _piece(self, request: Request, payload: bytes) -> Answer:
        digest, state = request.digest or "", self._state()
        piece = await asyncio.to_thread(self._database.find_piece, digest)
        if piece is None:  # One that is empty is held all the same, and is judged as malformed.
            piece = await asyncio.to_thread(state.part, digest)
        return _found(piece)


def _found(data: bytes | None) -> Answer:
    if data is None:
        raise Refused("not held here")
    return Reply(), data
