"""A round's deadlines, as finalized block heights."""

from dataclasses import dataclass
from math import ceil
from typing import Self

from pydantic import Field, model_validator

from node.protocol.commitment import MAX_BYTES
from node.protocol.wire import Model

# Subtensor's limits.
EPOCH_BLOCKS = 360
COMMITMENT_BUDGET = 3100
KEPT_BLOCKS = 256

WRITES_PER_ROUND = 3  # A validator that trains: its manifest, its vote and one change of vote.


@dataclass(frozen=True)
class Round:
    """The blocks at which one round's phases end."""

    number: int
    opens: int
    commit: int
    """The manifest digests that stand on chain at this block are the submissions."""
    deliver: int
    """The updates must have reached a validator by this block."""
    slots: tuple[int, ...]
    """The block at which each validator's proposal is read, in the order of their ranks."""
    tally: int
    """The votes that stand on chain at this block decide the round, and the next one opens."""

    @property
    def mid_training(self) -> int:
        """Until this block, miners keep up the all-reduce of the round before."""
        return (self.opens + self.commit) // 2


class Schedule(Model):
    """The length of each phase in blocks, from which every round's deadlines follow."""

    start_block: int | None = Field(None, ge=0)
    train_blocks: int = Field(60, ge=2)
    deliver_blocks: int = Field(12, ge=2)
    slot_blocks: int = Field(7, ge=2)
    slots: int = Field(3, ge=1, le=16)
    lead_blocks: int = Field(5, ge=1)

    @property
    def round_blocks(self) -> int:
        return self.train_blocks + self.deliver_blocks + (self.slots + 1) * self.slot_blocks

    @model_validator(mode="after")
    def _fits_the_chain(self) -> Self:
        per_round = WRITES_PER_ROUND * MAX_BYTES
        if ceil(EPOCH_BLOCKS / self.round_blocks) * per_round > COMMITMENT_BUDGET:
            shortest = ceil(EPOCH_BLOCKS / (COMMITMENT_BUDGET // per_round))
            raise ValueError(
                f"rounds of {self.round_blocks} blocks would exceed the chain's commitment budget; "
                f"make them at least {shortest} blocks long"
            )
        if self.round_blocks - self.train_blocks >= KEPT_BLOCKS:
            raise ValueError(
                f"delivery and voting must take under {KEPT_BLOCKS} blocks, "
                "after which the chain forgets the submissions"
            )
        if self.lead_blocks >= self.train_blocks:
            raise ValueError("lead_blocks must be less than train_blocks")
        return self

    def round(self, number: int) -> Round:
        opens = (self.start_block or 0) + (number - 1) * self.round_blocks
        commit = opens + self.train_blocks
        deliver = commit + self.deliver_blocks
        slots = tuple(deliver + (rank + 1) * self.slot_blocks for rank in range(self.slots))
        return Round(number, opens, commit, deliver, slots, opens + self.round_blocks)

    def round_at(self, block: int) -> Round:
        """The first round whose tally comes after this block."""
        return self.round(max(0, block - (self.start_block or 0)) // self.round_blocks + 1)
