"""Answers the calls of peers."""

import asyncio
from collections.abc import Awaitable, Callable

from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.errors import Malformed, Refused, printable, redacted
from node.reduce.state import State
from node.roles.context import SETBACKS, Node
from node.roles.peers import Peers

Answer = tuple[Reply, bytes]
Handler = Callable[[Request, bytes], Awaitable[Answer]]


class Service:
    """Every node serves what it holds. Its role adds further handlers."""

    def __init__(self, node: Node, peers: Peers, state: Callable[[], State]) -> None:
        self._node, self._peers, self._state = node, peers, state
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
            if not (handler := self.handlers.get(request.method)):
                raise Refused(f"this node does not take {request.method} calls")
            return pack(*await handler(request, payload))
        except SETBACKS as error:
            # A disk error names the operator's paths, which are not for peers.
            text = "a disk error here" if isinstance(error, OSError) else str(error)
            return pack(Reply(error=printable(redacted(text, self._node.config.secrets), 200)))

    async def _greeting(self, request: Request, payload: bytes) -> Answer:
        return Reply(), b""

    async def _document(self, request: Request, payload: bytes) -> Answer:
        return _found(self._node.database.raw_document(request.digest or ""))

    async def _piece(self, request: Request, payload: bytes) -> Answer:
        name, state = request.digest or "", self._state()
        find = self._node.database.find_piece
        return _found(await asyncio.to_thread(lambda: find(name) or state.part(name)))


def _found(data: bytes | None) -> Answer:
    if data is None:
        raise Refused("not held here")
    return Reply(), data
