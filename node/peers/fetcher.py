"""Fetching documents and pieces by digest, from whichever peer has them. No peer is trusted."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from node.concurrency import PARALLEL, cancel_all, for_each
from node.exchange.exchange import exchange_for
from node.peers.calls import Peers
from node.protocol.calls import Method
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.messages import Manifest, max_manifest_bytes
from node.protocol.run import Run
from node.protocol.wire import Signed, Statement, Verify, digest_of, is_document, unseal
from node.store.database import Database

T = TypeVar("T")
D = TypeVar("D", bound=Statement)
HEDGE_AFTER = 1 / 6
"""The share of a call's timeout after which further holders are asked, beside the slow one."""


class _OtherBytes(Malformed):
    """A peer's answer is not what the digest that it was asked for names."""


class Fetcher:
    """Lives for one task, during which a peer that has failed or lied is not asked again.

    Lying is sending bytes that miss their digest. If the bytes match and are of no use, the fault
    is with whoever named that digest, and the peer that served them is not blamed.

    `holders` are the hotkeys that may have a thing, in the order in which to ask them.
    """

    def __init__(self, run: Run, peers: Peers, database: Database, verify: Verify) -> None:
        self._run, self._peers, self._database, self._verify = run, peers, database, verify
        self._slow: set[str] = set()
        self.failed: set[str] = {peers.hotkey}

    async def document(self, model: type[D], digest: str, holders: Sequence[str]) -> Signed[D]:
        def check(raw: bytes) -> Signed[D]:
            if not is_document(raw, digest):
                raise _OtherBytes(f"it sent another {model.kind}")
            return read_document(self._run, self._verify, model, raw, digest)

        if held := await asyncio.to_thread(self._database.document, model, digest):
            return held
        return (await self._first_answer(Method.DOCUMENT, digest, holders, check))[1]

    async def piece(self, digest: str, holders: Sequence[str]) -> bytes:
        return (await self._piece(digest, holders, None))[1]

    async def each_piece(
        self,
        digests: Iterable[str],
        holders: Sequence[str],
        keep: Callable[[str, bytes], Awaitable[object]],
        max_bytes: int | None = None,
        parallel: int = PARALLEL,
    ) -> None:
        """Give each piece to `keep` with its digest. Whoever answered last is asked first."""
        order = list(holders)

        async def fetch(digest: str) -> None:
            hotkey, data = await self._piece(digest, order, max_bytes)
            order.insert(0, order.pop(order.index(hotkey)))
            await keep(digest, data)

        await for_each(digests, fetch, parallel)

    async def store_pieces(
        self,
        digests: Iterable[str],
        holders: Sequence[str],
        round_number: int,
        aggregate: bool = False,
    ) -> None:
        """Put the missing pieces on disk. Those that arrive stay there, even if the rest fail."""
        database, exchange = self._database, exchange_for(self._run, round_number)

        async def store(digest: str, data: bytes) -> None:
            await asyncio.to_thread(database.add_piece, digest, data, round_number, aggregate)

        missing = await asyncio.to_thread(database.lacking, list(digests))
        await self.each_piece(
            missing, holders, store, exchange.largest if aggregate else max(exchange.sizes)
        )

    async def _piece(
        self, digest: str, holders: Sequence[str], max_bytes: int | None
    ) -> tuple[str, bytes]:
        def check(data: bytes) -> bytes:
            if digest_of(data) != digest:
                raise _OtherBytes("it sent other bytes")
            if len(data) > (max_bytes or len(data)):
                raise Malformed("it is larger than any piece of this run")
            return data

        return await self._first_answer(Method.PIECE, digest, holders, check)

    async def _first_answer(
        self, method: Method, digest: str, holders: Sequence[str], check: Callable[[bytes], T]
    ) -> tuple[str, T]:
        """Who answered first, and with what. While nobody does, the number asked doubles."""

        async def ask(hotkey: str) -> T:
            try:
                _, body = await self._peers.call(hotkey, method, digest)
                # Hashing a piece takes less time than handing it to a thread.
                return (
                    check(body) if method is Method.PIECE else await asyncio.to_thread(check, body)
                )
            except (Unavailable, _OtherBytes) as error:
                if not isinstance(error, Refused):
                    self.failed.add(hotkey)
                raise

        slow_last = sorted(holders, key=self._slow.__contains__)
        queue = (hotkey for hotkey in slow_last if hotkey not in self.failed)
        asked: dict[asyncio.Task[T], str] = {}
        cause: object = "no peer to ask"
        patience = self._peers.config.timeout * HEDGE_AFTER
        try:
            while True:
                for hotkey in islice(queue, max(1, len(asked))):
                    asked[asyncio.ensure_future(ask(hotkey))] = hotkey
                if not asked:
                    raise Unavailable(f"cannot get {method} {digest[:12]}: {cause}")
                await asyncio.wait(asked, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                if not (done := [task for task in asked if task.done()]):
                    self._slow.update(asked.values())
                for task in done:
                    hotkey = asked.pop(task)
                    if isinstance(error := task.exception(), Unavailable | Malformed):
                        cause = error
                    else:
                        return hotkey, task.result()
        finally:
            await cancel_all(list(asked))


def read_document(
    run: Run, verify: Verify, model: type[D], raw: bytes, digest: str | None = None
) -> Signed[D]:
    """A stranger's document. A manifest may be only as long as this run's model needs."""
    limit = max_manifest_bytes(run.spec.piece_count) if issubclass(model, Manifest) else None
    return unseal(model, raw, verify, digest, limit)
