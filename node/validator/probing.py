"""Probing the last record's updates while the miners train, for as long as there is time."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import OwnThread
from node.exchange.exchange import exchange_for
from node.failures.reporting import tolerating
from node.following.follower import Follower
from node.following.sources import Sources
from node.observe.events import Emit, Trouble
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.ports import Chain
from node.proof.judge import Judge
from node.proof.prober import Prober
from node.protocol.errors import Unavailable
from node.protocol.figures import Probe
from node.protocol.record import Outcome
from node.protocol.schedule import Round
from node.store.database import Database
from node.validator.fetching import gather
from node.validator.held_updates import HeldUpdates

on_device = OwnThread("judging")
"""A probe cannot be interrupted. Whatever needs the device next waits for it here."""


@dataclass(eq=False, kw_only=True)
class Probing:
    """The probes are kept until a new record is decided, so a void round adds to their time."""

    follower: Follower
    judge: Judge
    peers: Peers
    database: Database
    new_fetcher: Callable[[], Fetcher]
    new_sources: Callable[[], Sources]
    emit: Emit

    def __post_init__(self) -> None:
        self._prober: Prober | None = None
        self._of = ""
        """The digest of the record whose updates the prober has."""

    @property
    def _current(self) -> Prober | None:
        return self._prober if self._of == self.follower.head.digest else None

    def probes(self) -> dict[int, Probe]:
        """Those that are done, by UID."""
        return dict(self._current.probes) if self._current else {}

    async def probe(self, now: Round, chain: Chain, until: int) -> None:
        """Returns when every update is probed, when one cannot be, or at this block."""

        async def work() -> None:
            with tolerating(self.emit, "probing"):
                prober = await self._open(now)
                while prober and prober.queue:
                    await on_device(prober.probe_next)

        if self.follower.in_sync and await chain.head() < until:
            with suppress(Unavailable):
                await chain.before(until, work())

    async def release(self) -> None:
        """Free the device. More probes can follow."""
        if self._prober:
            await on_device(self._prober.release)

    def warn_of_the_rest(self) -> None:
        if (prober := self._current) and (done := len(prober.probes)) < len(prober.queue):
            counts = f"{done} of {done + len(prober.queue)} updates were probed in time"
            self.emit(Trouble("probing", f"{counts}, which delays their pay: use a faster device"))

    async def _open(self, now: Round) -> Prober | None:
        head, state = self.follower.head, self.follower.state
        if not self._current and head.record and (pending := head.record.body.pending):
            record = head.record.body
            committed = {e.finding.hotkey: e.finding.manifest or "" for e in pending}
            exchange = exchange_for(head.run, head.round)
            updates = HeldUpdates(head.round, committed, exchange, self.database)
            await asyncio.to_thread(updates.load)
            # A validator that was away for that round gets its updates now.
            holders = dict.fromkeys(committed, self.peers.other_validators())
            held = await gather(updates, self.new_fetcher(), holders, self.database)
            if record.outcome is Outcome.APPLIED:
                await self.new_sources().complete_aggregate(record)
            self._prober, self._of = self.judge.prober(head, state, held, now.number), head.digest
        return self._current
