"""A run spec together with the swarm that is to play it, and how long each job then takes.

The rates here are estimates. docs/large-runs.md says where each comes from.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from node.exchange.exchange import Exchange
from node.exchange.layout import Layout
from node.proof.cost import Flops, judging_flops
from node.proof.judge import TRIAL_ROWS
from node.protocol import sizing
from node.protocol.relay import steps_needed
from node.protocol.schedule import Round
from node.protocol.spec import Recipe

WRITE_BLOCKS = 3
"""A write lands in the next block, and is final two blocks later."""
A100 = Flops(bf16=125e12, fp32=14e12)
"""A second's worth: 40% of its peak in bf16, and 70% in fp32."""
VALIDATOR_CORES = 8

# A host's seconds for each trained parameter.
SUBMITTING = 9e-9
"""Copying the weights and the optimizer's state off the device, encoding, and saving the update."""
LOADING = 4.5e-9
"""Putting a state, with any overlapped steps on top, onto the device."""
APPLYING = 10e-9
"""The outer step, with hashing its state."""
CHECKING = 0.9e-9
"""Checking one update and adding it to the aggregate, on one of a validator's cores."""
DECODING = 2.6e-9
"""Decoding one update for its probe, and copying it onto a validator's device."""

SETTLED_AFTER = 100
"""The rounds in which records are sure to have sized a steady swarm's round."""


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
    """A validator's seconds. Miners wait for `drafting` and `trial`, and never for the probes."""

    drafting: float
    """To check a round's updates, sum them and take the outer step."""
    trial: float
    preparing: float
    """Before a round's first probe."""
    probe: float

    @property
    def deciding(self) -> float:
        return self.drafting + self.trial


@dataclass(frozen=True)
class Scenario:
    """All that the parts of a plan are worked out from. Times are in seconds, sizes in bytes."""

    recipe: Recipe
    """As its owner wrote it."""
    trained: Layout
    forward_flops: float
    """Of one token."""
    swarm: Swarm

    @cached_property
    def spec(self) -> Recipe:
        """As the records size it for this swarm, whose validators have equal stakes."""
        spec, sizings = self.recipe, tuple[sizing.Sizing, ...]()
        for number in range(1, SETTLED_AFTER):
            demand = sizing.Demand(self.swarm.miners, self.relay_steps, self._tokens_under(spec))
            if sizings := sizing.with_next(sizings, self.recipe, number, demand):
                spec = sizing.resized(self.recipe, sizings[-1])
        return spec

    def _tokens_under(self, spec: Recipe) -> int:
        training, blocks = spec.training, spec.schedule.round_blocks
        most = training.inner_steps * training.batch_sizes[-1] * spec.data.sequence_length
        busy = max(0.0, self.seconds(blocks) - self.submitting - self.loading)
        miners = min(self.swarm.miners, spec.scoring.max_updates)
        return round(miners * fmean(min(most, speed * busy) for speed in self.swarm.speeds or [0]))

    @property
    def relay_steps(self) -> int:
        return steps_needed([1] * self.swarm.validators)

    @cached_property
    def round(self) -> Round:
        return self.spec.schedule.round(1)

    def seconds(self, blocks: float) -> float:
        return blocks * self.swarm.block_seconds

    @property
    def round_seconds(self) -> float:
        return self.seconds(self.spec.schedule.round_blocks)

    @property
    def delivered(self) -> int:
        """The updates that the round has room for."""
        return min(self.swarm.miners, self.spec.schedule.miners or self.swarm.miners)

    @property
    def judged(self) -> int:
        """The updates that are due to be averaged."""
        return min(self.delivered, self.spec.scoring.max_updates)

    @cached_property
    def update_bytes(self) -> int:
        return sum(Exchange(self.recipe.exchange, self.trained.size).sizes)

    @cached_property
    def aggregate_bytes(self) -> int:
        return Exchange(self.recipe.exchange, self.trained.size).aggregate_bytes(self.judged)

    @property
    def checkpoint_bytes(self) -> int:
        """The weights and the outer momentum."""
        return 8 * self.trained.size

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
        spec, size = self.recipe, self.trained.size
        each, once = judging_flops(spec, self.trained, self.forward_flops)
        probe = each.bf16 / A100.bf16 + each.fp32 / A100.fp32 + DECODING * size
        slower = (self.swarm.judge_seconds or probe) / probe
        tried = (2 * TRIAL_ROWS + spec.data.held_out) * spec.data.sequence_length
        summing = self.delivered * CHECKING * size / VALIDATOR_CORES
        return Judging(
            drafting=summing + self.applying,
            trial=slower * tried * self.forward_flops / A100.fp32 + 2 * self.loading,
            preparing=slower * once.bf16 / A100.bf16 + summing + self.applying + 2 * self.loading,
            probe=slower * probe,
        )

    @property
    def probing_seconds(self) -> float:
        """From when the next round opens, until its reports are signed."""
        return self.seconds(self.round.offered - self.round.opens)

    @property
    def probed(self) -> int:
        """The updates of a round that a validator has the time to probe."""
        room = (self.probing_seconds - self.judging.preparing) / self.judging.probe
        return min(self.judged, max(0, int(room)))
