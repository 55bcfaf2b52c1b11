"""A node's life in a run: catch up if need be, play a round, and so on until the run ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import tenacity

from node.concurrency import run_all
from node.daemon.data_changes import DataChanges
from node.daemon.housekeeping import Housekeeping
from node.failures.reporting import SETBACKS, phase
from node.failures.retries import patiently, retried
from node.following.catching_up import Applier, CatchUp
from node.following.follower import Follower
from node.following.sources import Sources
from node.observe.events import Emit, Opened, Phase, Synced
from node.peers.announcer import Announcer
from node.peers.calls import Peers
from node.ports import Chain
from node.protocol.commitment import Commitment
from node.protocol.errors import Unavailable
from node.protocol.outlook import outlook_of
from node.protocol.run import Run
from node.protocol.schedule import KEPT_BLOCKS, Round

CATCH_UP_ATTEMPTS = 6
MAX_PAUSE = 30.0


class Role(Applier, Protocol):
    """`miner.round.Miner` or `validator.round.Validator`."""

    async def play(self, now: Round, sources: Sources) -> None: ...


@dataclass(eq=False, kw_only=True)
class RoundLoop:
    """Gives the role one round after another, and starts a round again after any setback."""

    run: Run
    chain: Chain
    role: Role
    follower: Follower
    peers: Peers
    announcer: Announcer
    housekeeping: Housekeeping
    data: DataChanges | None
    """None for a node that neither trains nor judges."""
    new_sources: Callable[[], Sources]
    first_pause: float
    """Seconds to wait after a setback. It doubles with each further one in a row."""
    emit: Emit

    async def play_to_the_end(self, identity: Commitment) -> None:
        """Returns when the run's last record is applied and saved."""

        async def attempt() -> bool:
            try:
                if self.follower.head.final:
                    await self.follower.save()
                    return True
                await self._round(identity)
                return False
            except SETBACKS:
                self.emit(Synced(False))
                await self.housekeeping.save_and_prune()  # The cause may be a full disk.
                raise

        pauses = min(self.first_pause, MAX_PAUSE), MAX_PAUSE
        while not await patiently(self.emit, "following the run", attempt, SETBACKS, pauses):
            pass
        self.emit(Synced(True))
        self._report_outlook(self.run.round(self.follower.head.round + 1))

    async def _round(self, identity: Commitment) -> None:
        follower = self.follower
        now = self.run.round_at(await self._read_tallies(identity))
        with phase(self.emit, now.number, Phase.SYNCING):
            await self.housekeeping.drop_void_rounds(now.number)
            await self.announcer.announce(identity, follower.decided)
            await self.peers.refresh()
            await self._catch_up(now)
        self.emit(Synced(follower.in_sync))
        if follower.head.final:
            return
        self._report_outlook(now)
        has_data = not self.data or await self.data.ready_for(now.number)
        # Late in a long round, the chain has pruned the commit block, and it cannot be joined.
        in_time = await self.chain.head() < min(now.tally, now.commit + KEPT_BLOCKS)
        if in_time and has_data:
            play = self.role.play(now, self.new_sources())
        else:
            play = self.chain.wait(now.tally)
        await run_all(self.housekeeping.save_and_prune(now.number), play)

    async def _read_tallies(self, identity: Commitment) -> int:
        try:
            return await self.follower.read_tallies()
        except Unavailable:
            # The tallies may depend on amendments and sizings that only peers hold.
            await self.announcer.introduce(identity)
            raise

    def _report_outlook(self, now: Round) -> None:
        self.emit(Opened(now.opens, outlook_of(self.follower.head, now.number)))

    async def _catch_up(self, now: Round) -> None:
        """Tries again after 1, 2, 4... blocks, for as long as that leaves time to train.

        An attempt is never cut short, since catching up may take longer than a round.
        """

        async def attempt() -> None:
            await CatchUp(self.follower, self.role, self.new_sources(), self.emit).run()

        async def too_late(state: tenacity.RetryCallState) -> bool:
            starts = await self.chain.head() + state.upcoming_sleep
            return state.attempt_number >= CATCH_UP_ATTEMPTS or starts >= now.commit

        async def skip(blocks: float) -> None:
            await self.chain.wait(await self.chain.head() + int(blocks))

        policy = {"wait": tenacity.wait_exponential(), "stop": too_late, "sleep": skip}
        await retried(self.emit, "catching up", attempt, SETBACKS, **policy)
