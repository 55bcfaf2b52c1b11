"""Getting things by digest from whoever has them. No source is trusted."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from node.protocol.calls import Method
from node.protocol.errors import Malformed, Outdated, Refused, Unavailable
from node.protocol.messages import Manifest, max_manifest_bytes
from node.protocol.wire import Document, Signed, digest_of, unseal
from node.roles.context import Node
from node.roles.peers import Peers
from node.roles.tasks import each, end

T = TypeVar("T")
D = TypeVar("D", bound=Document)
HEDGE = 6
"""Further holders are asked after this fraction of a call's timeout."""


class Fetcher:
    """Lives for one task. A peer that fails or lies is not asked again during it."""

    def __init__(self, node: Node, peers: Peers) -> None:
        self._node, self._peers = node, peers
        self._slow: set[str] = set()
        self.failed: set[str] = {node.hotkey}

    async def _first(
        self, method: Method, name: str, holders: list[str], check: Callable[[bytes], T]
    ) -> T:
        """Ask in turn, but do not wait long for any one. Whoever answers moves to the front."""

        async def ask(hotkey: str) -> T:
            try:
                return check((await self._peers.call(hotkey, method, name))[1])
            except (Unavailable, Malformed) as error:
                if not isinstance(error, Refused | Outdated):
                    self.failed.add(hotkey)
                raise

        queue = (
            key for key in sorted(holders, key=self._slow.__contains__) if key not in self.failed
        )
        asked: dict[asyncio.Task[T], str] = {}
        cause: object = "no peer to ask"
        patience = self._node.config.p2p.timeout / HEDGE
        try:
            while True:
                asked |= {
                    asyncio.ensure_future(ask(key)): key
                    for key in islice(queue, max(1, len(asked)))
                }
                if not asked:
                    raise Unavailable(f"cannot get {method} {name[:12]}: {cause}")
                await asyncio.wait(asked, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                if not (done := [task for task in asked if task.done()]):
                    self._slow.update(asked.values())
                for task in done:
                    hotkey = asked.pop(task)
                    if isinstance(error := task.exception(), Unavailable | Malformed):
                        cause = error
                    else:
                        holders.insert(0, holders.pop(holders.index(hotkey)))
                        return task.result()
        finally:
            await end(list(asked))

    async def document(self, model: type[D], name: str, holders: list[str]) -> Signed[D]:
        def check(raw: bytes) -> Signed[D]:
            return read_document(self._node, model, raw, name)

        held = self._node.database.document(model, name)
        return held or await self._first(Method.DOCUMENT, name, holders, check)

    async def piece(self, name: str, holders: list[str], max_bytes: int | None = None) -> bytes:
        def check(data: bytes) -> bytes:
            if digest_of(data) != name or len(data) > (max_bytes or len(data)):
                raise Malformed("it sent other bytes")
            return data

        return await self._first(Method.PIECE, name, holders, check)

    async def spool(
        self, names: Iterable[str], holders: list[str], round_number: int, aggregate: bool = False
    ) -> None:
        """Put the pieces on disk. Those that arrived stay there, even if the rest fail."""
        database, exchange = self._node.database, self._node.exchange
        limit = exchange.largest if aggregate else max(exchange.sizes)

        async def spool(name: str) -> None:
            if not database.has_piece(name):
                data = await self.piece(name, holders, limit)
                await asyncio.to_thread(database.add_pieces, [data], round_number, aggregate)

        await each(names, spool)


def read_document(node: Node, model: type[D], raw: bytes, name: str | None = None) -> Signed[D]:
    limit = max_manifest_bytes(len(node.exchange.sizes)) if issubclass(model, Manifest) else None
    return unseal(model, raw, node.verify, name, limit)
