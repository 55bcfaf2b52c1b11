"""Sets chain weights beside the rounds, as soon as the chain allows, and reads them back.

The chain ignores a validator that has set none for too long. So while no new record is decided,
the newest one's weights are set again. When nobody has earned anything, the validator puts all its
weight on itself: the chain drops that weight, and counts the validator as active.

The weights of a run's last record are set once, and pay until the chain ignores them.
"""

import asyncio
from collections import deque
from dataclasses import dataclass

from tenacity import RetryCallState

from node.chain.registration import newest_subnet, registered
from node.concurrency import race
from node.failures.reporting import SETBACKS
from node.failures.retries import retried
from node.following.follower import Follower
from node.observe.events import Alert, Emit, PayEnds, WeightsSet
from node.ports import Chain
from node.protocol.errors import NeedsOperator, Unavailable
from node.protocol.rewards import same_weights, weights
from node.protocol.run import Run
from node.protocol.subnet import Neuron, Subnet, SubnetSettings

RETRY_BLOCKS = 5
OPERATOR_RETRY_BLOCKS = 60
LOOK_BLOCKS = 120
"""Without a new record, the subnet's settings are read this often, as its owner may change them."""
ATTEMPTS_AFTER_THE_RUN = 10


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
        self._pays_somebody = False
        self._renewal: int | None = None
        self._unrevealed: deque[tuple[int, dict[int, float]]] = deque(maxlen=64)

    def wake(self) -> None:
        """The follower has adopted a record."""
        self._new_record.set()

    @property
    def _has_news(self) -> bool:
        """Whether the newest record has weights to set, or takes back the ones that were set."""
        head = self.follower.head
        if not (head.record and self.follower.in_sync and head.round > self._done_through):
            return False
        return self._pays_somebody or bool(weights(head.record.body))

    @property
    def _finished(self) -> bool:
        """Whether the weights of the run's last round are set, or have been given up on."""
        gave_up = self._failures_after_the_run >= ATTEMPTS_AFTER_THE_RUN
        return self.follower.head.final and (gave_up or not self._has_news)

    async def keep_setting(self) -> None:
        policy = {"wait": self._blocks_to_skip, "sleep": self._skip, "stop": self._gives_up}
        while not self._finished:
            await retried(self.emit, "setting weights", self._set_when_due, SETBACKS, **policy)

    def _gives_up(self, _: RetryCallState) -> bool:
        self._failures_after_the_run += self.follower.head.final
        return self._finished

    def _blocks_to_skip(self, state: RetryCallState) -> int:
        lasting = state.outcome and isinstance(state.outcome.exception(), NeedsOperator)
        return OPERATOR_RETRY_BLOCKS if lasting and not self.follower.head.final else RETRY_BLOCKS

    async def _skip(self, blocks: float) -> None:
        try:
            await self.chain.wait(await self.chain.head() + int(blocks))
        except Unavailable:
            await asyncio.sleep(self.outage_pause)

    async def _set_when_due(self) -> None:
        chain, follower = self.chain, self.follower
        self._new_record.clear()
        if not (self._has_news or follower.head.final):
            look = await chain.head() + LOOK_BLOCKS
            await race(self._woken(), chain.wait(min(look, self._renewal or look)))
        if self._finished:
            return
        settings = await chain.settings()
        subnet = await newest_subnet(chain)
        last = registered(subnet, self.hotkey, self.run.spec.netuid).weights_block
        self._renewal = last + settings.activity_cutoff // 2
        ended = self.run.round(follower.head.round).tally if follower.head.final else subnet.block
        if subnet.block - ended > settings.activity_cutoff:
            # A restart must not make an old run pay again.
            self._done_through = follower.head.round
        elif self._has_news or subnet.block >= self._renewal:
            await chain.wait(last and last + settings.weights_gap)
            await self._set(settings)

    async def _woken(self) -> None:
        await self._new_record.wait()

    async def _set(self, settings: SubnetSettings) -> None:
        chain, subnet = self.chain, await newest_subnet(self.chain)
        head, me = self.follower.head, registered(subnet, self.hotkey, self.run.spec.netuid)
        _require_permit(me, settings)
        shares = weights(head.record.body, subnet.neurons) if head.record else {}
        expected = await chain.set_weights(shares or {me.uid: 1.0})
        written = await chain.head(fresh=True)
        lead = self.run.spec_in(head.round + 1).schedule.lead_blocks
        await chain.wait(written + max(lead, settings.finality_lag + 1))
        shown, now = await chain.weights(me.uid), await newest_subnet(chain)
        if settings.reveal_epochs:
            check = self._check_revealed(settings, subnet.block, expected, shown, now)
        elif same_weights(expected, shown, _registered_after(subnet.block, now)):
            check = "read back"
        else:
            raise Unavailable("the chain does not show the weights that were set")
        if not shares:
            check, expected = f"they pay nobody, as nobody has earned anything; {check}", {}
        self.emit(WeightsSet(head.round, expected, check))
        if head.final and shares:
            self.emit(PayEnds(written + settings.activity_cutoff))
        self._done_through, self._pays_somebody = head.round, bool(shares)
        self._renewal = written + settings.activity_cutoff // 2

    def _check_revealed(
        self,
        settings: SubnetSettings,
        block: int,
        expected: dict[int, float],
        shown: dict[int, float],
        subnet: Subnet,
    ) -> str:
        """Under commit-reveal the chain shows weights an epoch or so later, or silently never.

        So what it shows now is compared with the earlier settings. Returns what that tells.
        """
        pending = self._unrevealed
        alike = (
            at for at, old in pending if same_weights(old, shown, _registered_after(at, subnet))
        )
        found = max(alike, default=None)
        while found is not None and pending and pending[0][0] <= found:
            pending.popleft()
        pending.append((block, expected))
        if found is not None:
            return f"committed; those of block {found} are revealed and read back"
        if block - pending[0][0] > (settings.reveal_epochs + 2) * settings.tempo:
            lost = f"none since block {pending[0][0]} were revealed"
            remedy = "Check this machine's clock, which picks the drand round, and upgrade muster."
            self.emit(Alert("setting weights", f"the chain takes them, but {lost}", remedy))
            return f"committed, but {lost}"
        return "committed, to be revealed"


def _registered_after(block: int, subnet: Subnet) -> set[int]:
    return {neuron.uid for neuron in subnet.neurons if neuron.registered > block}


def _require_permit(me: Neuron, settings: SubnetSettings) -> None:
    """Under commit-reveal, the chain would take the weights and drop them without a word."""
    if not me.permit:
        raise NeedsOperator(
            "this hotkey has no validator permit",
            f"Stake enough for one. Permits are next given at block {settings.next_epoch}.",
        )
