"""Sets chain weights beside the rounds, as soon as the chain allows, and reads them back."""

import asyncio
from collections import deque
from dataclasses import dataclass

from tenacity import RetryCallState

from node.following.follower import Follower
from node.observe.events import Emit, WeightsSet
from node.protocol.errors import Refused, Unavailable
from node.protocol.record import Record
from node.protocol.rewards import same_weights, weights
from node.protocol.run import Run
from node.protocol.schedule import EPOCH_BLOCKS
from node.runtime.ports import Chain
from node.runtime.registration import newest_subnet, registered
from node.runtime.reports import SETBACKS
from node.runtime.retries import retried

RETRY_BLOCKS = 5
ATTEMPTS_AFTER_THE_RUN = 10
REVEAL_BLOCKS = 3 * EPOCH_BLOCKS
"""Under commit-reveal, weights that have not shown by this time have most likely been dropped."""


@dataclass(eq=False, kw_only=True)
class WeightSetter:
    """Gives each UID the share of the pay that the newest record says."""

    run: Run
    chain: Chain
    hotkey: str
    follower: Follower
    outage_pause: float
    """Seconds between attempts while the chain is out of reach, and so gives no blocks."""
    emit: Emit

    def __post_init__(self) -> None:
        self._new_record = asyncio.Event()
        self._done_through = self._failures_after_the_run = 0
        self._unrevealed: deque[tuple[int, dict[int, float]]] = deque(maxlen=64)

    def wake(self) -> None:
        """The follower has adopted a record."""
        self._new_record.set()

    @property
    def _finished(self) -> bool:
        """Whether the weights of the run's last round are set, or have been given up on."""
        gave_up = self._failures_after_the_run >= ATTEMPTS_AFTER_THE_RUN
        return self.follower.head.final and (gave_up or not self._due())

    async def keep_setting(self) -> None:
        while not self._finished:
            self._new_record.clear()
            if self._due():
                policy = {"sleep": self._pause, "stop": self._gives_up}
                await retried(self.emit, "setting weights", self._set, SETBACKS, **policy)
            else:
                await self._new_record.wait()

    def _gives_up(self, _: RetryCallState) -> bool:
        self._failures_after_the_run += self.follower.head.final
        return self._finished

    async def _pause(self, _: float) -> None:
        try:
            await self.chain.wait(await self.chain.head() + RETRY_BLOCKS)
        except Unavailable:
            await asyncio.sleep(self.outage_pause)

    def _due(self) -> Record | None:
        """The newest record, unless its weights are set or nobody has earned anything."""
        record = self.follower.head.record
        if record and self.follower.in_sync and record.body.round > self._done_through:
            return record.body if weights(record.body) else None
        return None

    async def _set(self) -> None:
        chain, netuid = self.chain, self.run.spec.netuid
        limits = await chain.settings()
        if last := registered(await newest_subnet(chain), self.hotkey, netuid).weights_block:
            await chain.wait(last + limits.weights_rate_limit)
        subnet = await newest_subnet(chain)
        if not (record := self._due()):
            return
        if shares := weights(record, [(n.uid, n.hotkey, n.registered) for n in subnet.neurons]):
            if not (me := registered(subnet, self.hotkey, netuid)).permit:
                raise Refused("this hotkey has no validator permit")
            expected = await chain.set_weights(shares)
            written = await chain.head(fresh=True)
            await chain.wait(written + self.run.rules(record.round).spec.schedule.lead_blocks)
            shown = await chain.weights(me.uid)
            if limits.reveal_epochs:
                check = self._check_revealed(written, expected, shown)
            elif same_weights(expected, shown):
                check = "read back"
            else:
                raise Unavailable("the chain does not show the weights that were set")
            self.emit(WeightsSet(record.round, expected, check))
        self._done_through = record.round

    def _check_revealed(
        self, block: int, expected: dict[int, float], shown: dict[int, float]
    ) -> str:
        """Under commit-reveal the chain shows weights an epoch or so later, or silently never.

        So what it shows now is compared with the earlier settings. Returns what that tells.
        """
        pending = self._unrevealed
        found = max((at for at, old in pending if same_weights(old, shown)), default=None)
        while found is not None and pending and pending[0][0] <= found:
            pending.popleft()
        pending.append((block, expected))
        if found is not None:
            return f"committed; those of block {found} are revealed and read back"
        if block - pending[0][0] > REVEAL_BLOCKS:
            return f"committed, but none since block {pending[0][0]} were revealed"
        return "committed, to be revealed"
