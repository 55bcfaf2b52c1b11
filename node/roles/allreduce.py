"""The miners compute a decided aggregate among themselves.

Each piece has an owner, which fetches that piece of every accepted update and reduces it. All
other miners fetch the result from the owner. So a miner sends about two updates' worth of bytes,
however many miners there are. The next owner in line stands in for one that fails, and takes the
piece from a validator. Every piece is checked against the record.
"""

import asyncio
from collections import Counter
from contextlib import suppress

from node.observe.events import Reduced
from node.protocol.accusations import convict
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.messages import MAX_ACCUSATIONS, Attestation, Manifest
from node.protocol.record import Head, Record
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed, digest_of, seal
from node.reduce.exchange import Part
from node.roles.context import Node
from node.roles.fetcher import Fetcher
from node.roles.peers import Peers
from node.roles.service import Answer
from node.roles.tasks import each, together

MAX_ASKS = 4
"""How often an owner may answer that it is still busy with one piece."""
WAITING_ASKS = 3
"""Of one owner at a time. More would take up all calls to it, and our own pieces need some."""


def owners_of(record: Record, subnet: Subnet) -> list[str]:
    """The accepted miners that can be dialled. Validators have traffic enough."""
    neurons = (subnet.by_hotkey.get(entry.finding.hotkey) for entry in record.accepted)
    return [
        n.hotkey
        for n in neurons
        if n and n.commitment and n.commitment.address and not n.commitment.validator
    ]


class AllReduce:
    def __init__(self, node: Node, peers: Peers) -> None:
        self._node, self._peers = node, peers
        self._record: Signed[Record] | None = None
        self._working = False
        self._progress = asyncio.Condition()
        self.accusations: dict[str, str] = {}
        """By hotkey, wrong pieces of the newest aggregate that were served with a signature."""

    async def run(self, record: Signed[Record], deadline: int) -> None:
        self._record, self._working, self.accusations = record, True, {}
        try:
            await self._notify()
            subnet = await self._node.chain.subnet(
                self._node.spec.schedule.round(record.body.round).tally
            )
            job = _Job(self, self._node, self._peers, record, owners_of(record.body, subnet))
            await self._node.before(deadline, job.run())
        finally:
            self._working = False
            await self._notify()

    async def _notify(self) -> None:
        async with self._progress:
            self._progress.notify_all()

    async def holds(self, name: str) -> None:
        """Returns when a piece of the aggregate is on disk."""
        async with self._progress:
            await self._progress.wait_for(lambda: self._node.database.has_piece(name))

    async def keep(self, data: bytes, round_number: int) -> None:
        await asyncio.to_thread(self._node.database.add_pieces, [data], round_number, True)
        await self._notify()

    async def serve(self, request: Request, payload: bytes) -> Answer:
        database = self._node.database

        def wanted() -> str | None:
            if self._record and self._record.digest == request.digest:
                return next(iter(self._record.body.aggregate[request.index :]), "")
            return None

        def settled() -> bool:
            return (name := wanted()) is not None and (
                not self._working or database.has_piece(name)
            )

        # The caller may have seen the tally a moment before this node did.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._node.config.p2p.timeout / 3), self._progress:
                await self._progress.wait_for(settled)
        if (name := wanted()) and self._record:
            if (data := database.find_piece(name)) is not None:
                return self.attest(self._record, request.index, data)
            if self._working:
                return Reply(busy=True), b""
        raise Refused("that piece is not being reduced here")

    def attest(self, record: Signed[Record], index: int, data: bytes) -> Answer:
        stamp = self._node.stamp(record.body.round)
        word = Attestation(**stamp, record=record.digest, index=index, piece=digest_of(data))
        return Reply(document=seal(word, self._node.signer).raw.decode()), data


class _Job:
    def __init__(
        self, host: AllReduce, node: Node, peers: Peers, record: Signed[Record], owners: list[str]
    ) -> None:
        self._host, self._node, self._peers = host, node, peers
        self._record, self._owners = record, owners
        self._validators = peers.other_validators()
        self._fetcher = Fetcher(node, peers)
        self._manifests: dict[str, Manifest] = {}
        self._counts: Counter[str] = Counter()
        self._asking = {hotkey: asyncio.Semaphore(WAITING_ASKS) for hotkey in owners}

    def _line(self, index: int) -> list[str]:
        """A piece's owner, and then its stand-in."""
        start = (index + self._record.body.round) % max(1, len(self._owners))
        return (self._owners[start:] + self._owners[:start])[:2]

    async def run(self) -> None:
        me, names = self._node.hotkey, self._record.body.aggregate
        lacking = [i for i, name in enumerate(names) if not self._node.database.has_piece(name)]
        owned = [i for i in lacking if self._line(i)[:1] == [me]]
        backed = [i for i in lacking if self._line(i)[1:] == [me]]
        rest = [i for i in lacking if me not in self._line(i)]
        # In three queues, so that a piece that others wait for never waits behind one that we do.
        await together(
            self._reduce_all(owned), each(backed, self._gather), each(rest, self._gather)
        )
        counts = (self._counts[source] for source in ("own", "miner", "validator"))
        self._node.emit(Reduced(self._record.body.round, *counts))

    async def _reduce_all(self, indices: list[int]) -> None:
        async def manifest(pair: tuple[str, str]) -> None:
            hotkey, name = pair
            found = await self._fetcher.document(Manifest, name, [hotkey, *self._validators])
            self._manifests[hotkey] = found.body

        if indices:
            findings = [entry.finding for entry in self._record.body.accepted]
            await each([(f.hotkey, f.manifest) for f in findings if f.manifest], manifest)
            await each(indices, self._reduce, parallel=2)

    async def _reduce(self, index: int) -> None:
        record, parts = self._record.body, {}

        async def part(hotkey: str) -> None:
            name = self._manifests[hotkey].pieces[index]
            own = self._node.database.find_piece(name)
            parts[hotkey] = own or await self._fetcher.piece(name, [hotkey, *self._validators])

        await each(self._manifests, part)
        weighted = [
            Part(e.verdict.factor, e.verdict.share, parts[e.finding.hotkey])
            for e in record.accepted
        ]
        data = await asyncio.to_thread(self._node.exchange.reduce, index, weighted)
        if digest_of(data) != record.aggregate[index]:
            raise Malformed(f"piece {index} does not come out as the record says")
        await self._keep(data, "own")

    async def _gather(self, index: int) -> None:
        patience = self._node.config.p2p.timeout
        for turn, hotkey in enumerate(self._line(index), 1):
            if hotkey == self._node.hotkey:
                break
            if hotkey not in self._fetcher.failed:
                try:
                    async with self._asking[hotkey], asyncio.timeout(turn * patience):
                        data = await self._ask(hotkey, index)
                    return await self._keep(data, "miner")
                except (Unavailable, Malformed, TimeoutError):
                    self._fetcher.failed.add(hotkey)
        data = await self._fetcher.piece(self._record.body.aggregate[index], self._validators)
        await self._keep(data, "validator")

    async def _ask(self, hotkey: str, index: int) -> bytes:
        for _ in range(MAX_ASKS):
            if hotkey in self._fetcher.failed:
                break
            reply, data = await self._peers.call(hotkey, Method.REDUCED, self._record.digest, index)
            if reply.busy:
                continue
            if digest_of(data) == self._record.body.aggregate[index]:
                return data
            if reply.document and len(self._host.accusations) < MAX_ACCUSATIONS:
                head = Head(self._node.run, self._record)
                self._host.accusations[convict(head, reply.document, self._node.verify)] = (
                    reply.document
                )
            raise Malformed("it served a wrong piece")
        raise Unavailable("it took too long")

    async def _keep(self, data: bytes, source: str) -> None:
        self._counts[source] += 1
        await self._host.keep(data, self._record.body.round)
