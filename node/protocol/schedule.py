"""A round's deadlines, as finalized block heights."""

from dataclasses import dataclass
from math import ceil
from typing import Annotated, Self

from pydantic import Field, model_validator

from node.protocol.commitment import MAX_BYTES
from node.protocol.wire import Model, absent_unless_set

# Subtensor's limits.
EPOCH_BLOCKS = 360
COMMITMENT_BUDGET = 3100
KEPT_BLOCKS = 256

STEP_BLOCKS = 2
"""Of one step of the relay. Nodes do not see a block at the same moment, so one would not do."""
MOST_RELAY_STEPS = 16
LEAST_SHARE_BLOCKS = 8
"""Each half of sharing must cover asking a validator, giving up on it, and asking another.
The second must also hold the two steps that outlast one liar (see `relay.py`)."""
WRITES_PER_ROUND = 2  # A validator that trains: its manifest and its vote.


@dataclass(frozen=True)
class Round:
    """The blocks at which one round's phases end."""

    number: int
    opens: int
    commit: int
    """The manifest digests that stand on chain at this block are the submissions."""
    deliver: int
    """The updates must have reached a validator by this block."""
    offered: int
    """Each validator now signs a report of the updates that it holds, and of its probes."""
    shared: int
    """Until this block, validators pass on each other's reports and the last updates."""
    judged: int
    """By this block, each validator has computed the aggregate and tried it."""
    agreed: int
    """Until this block, validators pass on each other's trials. Then they vote."""
    tally: int
    """The votes that stand on chain at this block decide the round, and the next one opens."""

    @property
    def confirm(self) -> int:
        """A miner makes sure now that its update has spread, while it can still upload it again."""
        return self.commit + 2 * (self.deliver - self.commit) // 3

    @property
    def mid_training(self) -> int:
        """Until this block, miners keep up the all-reduce of the round before."""
        return (self.opens + self.commit) // 2


class Schedule(Model):
    """The length of each phase in blocks, from which every round's deadlines follow."""

    start_block: int | None = Field(None, ge=0)
    train_blocks: int = Field(60, ge=2)
    deliver_blocks: int = Field(12, ge=2)
    share_blocks: Annotated[int, Field(ge=0)] = absent_unless_set(0)
    judge_blocks: Annotated[int, Field(ge=0)] = absent_unless_set(0)
    """Either of these two is 0 until `with_default_phases` has sized it."""
    slot_blocks: int = Field(7, ge=2)
    slots: int = Field(1, ge=1, le=16)
    """Validators have this many slots to pass on their trials, and one more to vote."""
    lead_blocks: int = Field(5, ge=1)
    miners: Annotated[int, Field(ge=1)] | None = absent_unless_set()
    """The updates that `deliver_blocks` has room for. If it is set, more lengthen the round."""
    relay_steps: Annotated[int, Field(ge=1, le=MOST_RELAY_STEPS)] = absent_unless_set(1)
    """Both relays get at least the blocks for this many steps."""

    @property
    def _relay_blocks(self) -> tuple[int, int]:
        """For the reports, and for the trials. Protocol 1 had no phase for sharing."""
        least = STEP_BLOCKS * self.relay_steps
        for_reports = self.share_blocks and max(-(-self.share_blocks // 2), least)
        return for_reports, max(self.slots * self.slot_blocks, least)

    @property
    def relay_room(self) -> int:
        """The steps that both relays have room for."""
        return min(self._relay_blocks) // STEP_BLOCKS

    @property
    def round_blocks(self) -> int:
        arriving = self.deliver_blocks + self.share_blocks // 2
        deciding = sum(self._relay_blocks) + self.judge_blocks + self.slot_blocks
        return self.train_blocks + arriving + deciding

    def with_default_phases(self) -> "Schedule":
        """Sharing gets as long as a first upload has, and judging as long as a slot."""
        share = self.share_blocks or max(LEAST_SHARE_BLOCKS, 2 * self.deliver_blocks // 3)
        phases = {"share_blocks": share, "judge_blocks": self.judge_blocks or self.slot_blocks}
        return self.model_copy(update=phases)

    @model_validator(mode="after")
    def _fits_the_chain(self) -> Self:
        per_round = WRITES_PER_ROUND * MAX_BYTES
        blocks = self.with_default_phases().round_blocks
        if ceil(EPOCH_BLOCKS / blocks) * per_round > COMMITMENT_BUDGET:
            shortest = ceil(EPOCH_BLOCKS / (COMMITMENT_BUDGET // per_round))
            raise ValueError(
                f"rounds of {blocks} blocks would exceed the chain's commitment budget; "
                f"make them at least {shortest} blocks long"
            )
        if 0 < self.share_blocks < LEAST_SHARE_BLOCKS:
            raise ValueError(f"share_blocks must be at least {LEAST_SHARE_BLOCKS}")
        if self.deliver_blocks + self.with_default_phases().share_blocks >= KEPT_BLOCKS:
            raise ValueError(
                f"delivery and sharing must take under {KEPT_BLOCKS} blocks, "
                "after which the chain forgets the submissions"
            )
        if self.lead_blocks >= self.train_blocks:
            raise ValueError("lead_blocks must be less than train_blocks")
        return self

    def round(self, number: int) -> Round:
        opens = (self.start_block or 0) + (number - 1) * self.round_blocks
        commit = opens + self.train_blocks
        deliver = commit + self.deliver_blocks
        for_reports, for_trials = self._relay_blocks
        offered = deliver + self.share_blocks // 2
        judged = offered + for_reports + self.judge_blocks
        agreed = judged + for_trials
        tally = agreed + self.slot_blocks
        return Round(
            number, opens, commit, deliver, offered, offered + for_reports, judged, agreed, tally
        )

    def round_at(self, block: int) -> Round:
        """The first round whose tally comes after this block."""
        return self.round(max(0, block - (self.start_block or 0)) // self.round_blocks + 1)
