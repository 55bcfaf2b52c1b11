"""The miners compute a decided aggregate among themselves, which spares the validators' links.

Each piece has an owner, which fetches that piece of every accepted update and reduces it. All
other miners collect the result from the owner. So a miner sends about two updates' worth of bytes,
however many miners there are. If an owner fails, its stand-in takes the piece from a validator
and serves it. Every piece is checked against the digest in the record.

The owners are planned at the commit block, and fetch their pieces while the
validators judge. Only reducing and collecting are then left for after the tally.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import for_each, run_all
from node.exchange.exchange import exchange_for
from node.following.aggregate import Aggregate
from node.following.follower import Follower
from node.miner.all_reduce.collecting import Collector
from node.miner.all_reduce.owners import Owners, expected_updates, in_turn, planned_owners
from node.miner.all_reduce.owning import Reducer, fetch_ahead
from node.observe.events import Emit, Reduced
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.peers.service import Answer
from node.ports import Chain
from node.protocol.calls import Reply, Request
from node.protocol.errors import Refused, Unavailable
from node.protocol.messages import Attestation
from node.protocol.record import Record
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed, Signer, Verify, digest_of, seal
from node.store.database import Database


@dataclass(eq=False, kw_only=True)
class AllReduce:
    """A miner's side of every all-reduce: `prepare` and `fill` are its part, `serve` answers."""

    run: Run
    chain: Chain
    peers: Peers
    follower: Follower
    database: Database
    signer: Signer
    verify: Verify
    emit: Emit

    def __post_init__(self) -> None:
        self._aggregate: Aggregate | None = None
        self._collector: Collector | None = None
        self._started = asyncio.Condition()
        self._commit_subnet: Subnet | None = None
        """Kept, since in a long round the chain has pruned it by the tally."""

    @property
    def accusations(self) -> list[str]:
        """Wrong pieces that owners signed in the last all-reduce, for the next heartbeat."""
        return list(self._collector.accusations.values()) if self._collector else []

    async def prepare(self, now: Round, subnet: Subnet) -> None:
        """Fetch, until the tally, the pieces that this node expects to own."""
        parent, me, self._commit_subnet = self.follower.head, self.signer.hotkey, subnet
        if me in (planned := planned_owners(parent, now.number, subnet)):
            pieces = range(self.run.spec.piece_count)
            owned = [index for index in pieces if in_turn(planned, now.number, index) == me]
            committed = subnet.submissions(now.number)
            updates = {key: committed[key] for key in expected_updates(parent, now.number, subnet)}
            fetcher = Fetcher(self.run, self.peers, self.database, self.verify)
            await self.chain.wait(now.deliver)  # Until then, miners' links are busy delivering.
            with suppress(Unavailable):
                work = fetch_ahead(fetcher, self.database, now.number, updates, owned)
                # An on-demand chain must move on meanwhile, or the validators could not judge.
                await self.chain.before(now.tally, run_all(work, self.chain.wait(now.judged)))

    async def fill(self, aggregate: Aggregate, deadline: int) -> None:
        """Reduce the pieces that this node owns, and collect the others."""
        self._aggregate, self._collector = aggregate, None
        try:
            async with self._started:
                self._started.notify_all()
            owners = await self._owners(aggregate.record.body)
            await self.chain.before(deadline, self._fill(aggregate, owners))
        finally:
            await aggregate.stop_filling()

    async def _owners(self, record: Record) -> Owners:
        then = self.run.round(record.round)
        subnet = self._commit_subnet
        if not subnet or subnet.block != then.commit:
            subnet = await self.chain.subnet(then.commit)
        return Owners(record, subnet, planned_owners(self.follower.head, record.round, subnet))

    async def _fill(self, aggregate: Aggregate, owners: Owners) -> None:
        validators, me = self.peers.other_validators(), self.signer.hotkey
        fetcher = Fetcher(self.run, self.peers, self.database, self.verify)
        exchange = exchange_for(self.run, aggregate.round)
        reducer = Reducer(aggregate, exchange, fetcher, self.database, validators)
        collector = Collector(aggregate, owners, self.peers, fetcher, validators, self.verify)
        self._collector = collector

        missing = await aggregate.missing()
        owned = [index for index in missing if owners.of(index)[:1] == [me]]
        stood_in_for = [index for index in missing if owners.of(index)[1:] == [me]]
        others = [index for index in missing if me not in owners.of(index)]
        # In three queues, so that a piece which peers expect from us never waits behind another.
        await run_all(
            reducer.reduce(owned),
            for_each(stood_in_for, collector.collect),
            for_each(others, collector.collect),
        )
        self.emit(
            Reduced(aggregate.round, len(owned), collector.from_miners, collector.from_validators)
        )

    async def serve(self, request: Request, payload: bytes) -> Answer:
        """Answer with a piece, after waiting a while for it if it is still being made."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.peers.config.timeout / 3):
                # The caller may have seen the tally a moment before this node did.
                async with self._started:
                    aggregate = await self._started.wait_for(lambda: self._asked_for(request))
                if aggregate and request.index < len(aggregate.digests):
                    await aggregate.wait_for(request.index)
        if (aggregate := self._asked_for(request)) and request.index < len(aggregate.digests):
            if answer := await asyncio.to_thread(self._answer, aggregate, request.index):
                return answer
            if aggregate.filling:
                return Reply(busy=True), b""
        raise Refused("that piece is not being reduced here")

    def _answer(self, aggregate: Aggregate, index: int) -> Answer | None:
        piece = aggregate.find(aggregate.digests[index])
        return None if piece is None else self.attest(aggregate.record, index, piece)

    def _asked_for(self, request: Request) -> Aggregate | None:
        aggregate = self._aggregate
        return aggregate if aggregate and aggregate.record.digest == request.digest else None

    def attest(self, record: Signed[Record], index: int, piece: bytes) -> Answer:
        """The piece with this node's signature, which would convict it if the piece were wrong."""
        word = Attestation(
            run=self.run.id,
            round=record.body.round,
            signer=self.signer.hotkey,
            record=record.digest,
            index=index,
            piece=digest_of(piece),
        )
        return Reply(document=seal(word, self.signer).raw.decode()), piece
