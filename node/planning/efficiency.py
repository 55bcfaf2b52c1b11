"""An estimate of token efficiency, and what follows from it for the size of a swarm.

Efficiency is the tokens that a tuned run on one machine needs for the swarm's loss, over the
swarm's own. Two things waste tokens: averaging miners that have drifted apart, and large steps.
"""

from dataclasses import dataclass
from itertools import count
from statistics import fmean

from node.planning import gpus
from node.planning.goodput import averaged_updates, round_tokens
from node.planning.scenario import Scenario
from node.runs.learning import largest_useful_batch

SOURCE = (
    "fitted to scripts/bench-efficiency, whose models are small and train from scratch, "
    "with the critical batch size of arXiv 2505.13738"
)
WASTE = 0.08
"""The tokens that averaging wastes for each useful one: two miners, 128 rounds, no overlap."""
MINERS_POWER, ROUNDS_POWER = 0.8, 0.5
OVERLAP_WASTE = 2.5
"""How much more it would waste if every step were taken on old weights."""
DOUBT = 2
"""The true waste may be this many times as large, or as small."""
LEAST_GAIN = 1.25
"""Twice the miners add next to nothing if they do not learn this many times as fast."""
MACHINE_GPUS = 8


@dataclass(frozen=True)
class Training:
    """All that the estimate depends on."""

    miners: int
    rounds: int
    overlap: float
    """The share of a round's steps that are taken on old weights."""
    step_tokens: float
    run_tokens: float

    def efficiency(self, doubt: float = 1) -> float:
        if not self.run_tokens:
            return 0.0
        averaging = WASTE * (self.miners - 1) ** MINERS_POWER * (128 / self.rounds) ** ROUNDS_POWER
        averaging *= 1 + OVERLAP_WASTE * self.overlap
        large_steps = self.step_tokens / largest_useful_batch(self.run_tokens)
        return float(1 / (1 + doubt * (averaging + large_steps)))

    def useful_tokens_with(self, miners: int) -> float:
        """If this many miners of the same speed played the same rounds and steps."""
        scale = miners / self.miners
        tokens = scale * self.step_tokens, scale * self.run_tokens
        return Training(miners, self.rounds, self.overlap, *tokens).efficiency() * tokens[1]


def training_of(scenario: Scenario) -> Training:
    spec, tokens = scenario.spec, round_tokens(scenario)
    steps, miners = spec.training.inner_steps, max(1, averaged_updates(scenario))
    overlap = spec.training.overlap_steps / steps
    return Training(miners, spec.rounds, overlap, tokens / steps, tokens * spec.rounds)


def useful_tokens(scenario: Scenario) -> float:
    """Those with which one machine would learn as much as the whole run."""
    return (training := training_of(scenario)).efficiency() * training.run_tokens


def most_useful_miners(training: Training) -> int:
    """The first power of two at which twice the miners would add next to nothing."""
    useful = training.useful_tokens_with
    return next(1 << n for n in count() if useful(2 << n) <= LEAST_GAIN * useful(1 << n))


def machine_speed(scenario: Scenario) -> float:
    """Of eight of the miners' GPUs in one machine. A miner that outruns an H100 has several."""
    most = gpus.tokens_per_second("H100", scenario.forward_flops)
    return MACHINE_GPUS * fmean(min(speed, most) for speed in scenario.swarm.speeds)
