"""Getting things by digest from whoever has them. No source is trusted."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from node.protocol.calls import Method
from node.protocol.errors import Malformed, Outdated, Refused, Unavailable
from node.protocol.wire import Document, Signed, digest, unseal
from node.roles.context import Node
from node.roles.peers import Peers
from node.roles.tasks import each

T = TypeVar("T")
D = TypeVar("D", bound=Document)


class Fetcher:
    """Lives for one task. A peer that fails or lies is not asked again during it."""

    def __init__(self, node: Node, peers: Peers) -> None:
        self._node, self._peers = node, peers
        self.failed: set[str] = {node.hotkey}

    async def _first(
        self, method: Method, name: str, holders: Iterable[str], check: Callable[[bytes], T]
    ) -> T:
        cause = "no peer to ask"
        for hotkey in holders:
            if hotkey in self.failed:
                continue
            try:
                return check((await self._peers.call(hotkey, method, name))[1])
            except (Refused, Outdated) as error:
                cause = str(error)
            except (Unavailable, Malformed) as error:
                cause = str(error)
                self.failed.add(hotkey)
        raise Unavailable(f"cannot get {method} {name[:12]}: {cause}")

    async def document(self, model: type[D], name: str, holders: Sequence[str]) -> Signed[D]:
        def check(raw: bytes) -> Signed[D]:
            return named(model, raw, name, self._node)

        held = self._node.database.document(model, name)
        return held or await self._first(Method.DOCUMENT, name, holders, check)

    async def piece(self, name: str, holders: Sequence[str], max_bytes: int | None = None) -> bytes:
        def check(data: bytes) -> bytes:
            if digest(data) != name or len(data) > (max_bytes or len(data)):
                raise Malformed("it sent other bytes")
            return data

        return await self._first(Method.PIECE, name, holders, check)

    async def spool(
        self,
        names: Iterable[str],
        holders: Sequence[str],
        round_number: int,
        aggregate: bool = False,
    ) -> None:
        """Put the pieces on disk. Those that arrived stay there, even if the rest fail."""
        database = self._node.database

        async def spool(name: str) -> None:
            if not database.has_piece(name):
                data = await self.piece(name, holders, max(self._node.exchange.sizes))
                await asyncio.to_thread(database.add_pieces, [data], round_number, aggregate)

        await each(names, spool)


def named(model: type[D], raw: bytes, name: str, node: Node) -> Signed[D]:
    signed = unseal(model, raw, node.verify)
    if signed.digest != name:
        raise Malformed(f"that is another {model.kind}")
    return signed
