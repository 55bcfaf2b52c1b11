"""A run spec together with the swarm that is to play it, and how long each job then takes.

The rates here are estimates. docs/large-runs.md says where each comes from.
"""

from dataclasses import dataclass
from functools import cached_property

from node.exchange.exchange import Exchange
from node.exchange.layout import Layout
from node.proof.cost import Flops, judging_flops
from node.protocol.schedule import Round
from node.protocol.spec import Recipe

WRITE_BLOCKS = 3
"""A write lands in the next block, and is final two blocks later."""
A100 = Flops(bf16=125e12, fp32=14e12)
"""A second's worth: 40% of its peak in bf16, and 70% in fp32."""

# A host's seconds for each trained parameter.
SUBMITTING = 30e-9
"""Copying the weights and the optimizer's state off the device, encoding, and saving the update."""
LOADING = 10e-9
"""Putting the next state, with the overlapped steps on top, onto the device."""
APPLYING = 40e-9
"""The outer step, with hashing and saving its state."""
DECODING = 2.6e-9
"""Checking and decoding one update, and copying it onto a validator's device."""


@dataclass(frozen=True)
class Swarm:
    """The nodes that are expected. Links are in Mbit/s, and the same each way."""

    miners: int
    validators: int
    speeds: tuple[float, ...]
    """In tokens a second. Equally many miners have each."""
    block_seconds: float = 12
    miner_mbit: float = 100
    validator_mbit: float = 1000
    judge_seconds: float | None = None
    """For one update, as `muster bench` measures it. Without it, validators have an A100."""


@dataclass(frozen=True)
class Judging:
    """A validator's seconds."""

    before: float
    """To prepare a round's probes."""
    update: float
    after: float
    """To compute the aggregate and the next state, and to try that."""


@dataclass(frozen=True)
class Scenario:
    """All that the parts of a plan are worked out from. Times are in seconds, sizes in bytes."""

    spec: Recipe
    trained: Layout
    forward_flops: float
    """Of one token."""
    swarm: Swarm

    @cached_property
    def round(self) -> Round:
        return self.spec.schedule.round(1)

    def seconds(self, blocks: float) -> float:
        return blocks * self.swarm.block_seconds

    @property
    def round_seconds(self) -> float:
        return self.seconds(self.spec.schedule.round_blocks)

    @property
    def judged(self) -> int:
        """The updates that are due to be judged and averaged."""
        return min(self.swarm.miners, self.spec.scoring.max_updates)

    @cached_property
    def update_bytes(self) -> int:
        return sum(Exchange(self.spec.exchange, self.trained.size).sizes)

    @cached_property
    def aggregate_bytes(self) -> int:
        return Exchange(self.spec.exchange, self.trained.size).aggregate_bytes(self.judged)

    @property
    def submitting(self) -> float:
        return SUBMITTING * self.trained.size

    @property
    def loading(self) -> float:
        return LOADING * self.trained.size

    @property
    def applying(self) -> float:
        return APPLYING * self.trained.size

    @cached_property
    def judging(self) -> Judging:
        """A measured time for one update also scales the rest of the device's work."""
        each, once = judging_flops(self.spec, self.trained, self.forward_flops)
        update = each.bf16 / A100.bf16 + each.fp32 / A100.fp32 + DECODING * self.trained.size
        slower = (self.swarm.judge_seconds or update) / update
        return Judging(
            before=slower * once.bf16 / A100.bf16 + self.loading,
            update=slower * update,
            after=slower * once.fp32 / A100.fp32 + self.applying + self.loading,
        )

    @property
    def probing(self) -> float:
        return self.judging.before + self.judged * self.judging.update
