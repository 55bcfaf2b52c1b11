"""Will it learn? Short whole runs at a few rates, and one miner alone beside them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

from node.miner.local_model import Diverged
from node.protocol.spec import Recipe
from node.rehearsal.honest_swarm import HonestSwarm
from node.runs.genesis import Created

FACTORS = 1 / 3, 1, 3
"""Of the spec's rate."""
CLEARLY_BETTER = 0.05
"""In nats."""


@dataclass(frozen=True)
class Trial:
    miners: int
    learning_rate: float
    loss: float | None
    """None if the training diverged."""


@dataclass(frozen=True)
class Trials:
    """Each has the spec's schedule, shortened to end with the rehearsal."""

    lower: Trial
    own: Trial
    higher: Trial
    alone: Trial
    """One of the miners for as long, at the best of those rates."""

    def problems(self, share_of_run: float) -> Iterator[str]:
        """A short run bears a higher rate than a long one, so only a long trial can ask for one."""
        rivals = [self.lower, *[self.higher] * (share_of_run >= 1 / 4)]
        if _badness(best := min(rivals, key=_badness)) < _badness(self.own) - CLEARLY_BETTER:
            change = "Lower" if best is self.lower else "Raise"
            yield (
                f"A rate of {best.learning_rate:g} learned clearly more than "
                f"{self.own.learning_rate:g}. {change} training.learning_rate."
            )


def try_rates(
    made: Created, miners: int, rounds: int, seed: int, bf16: bool, say: Callable[[str], None]
) -> Trials:
    spec = made.run.spec

    def trial(count: int, rate: float) -> Trial:
        say(f"Trying a rate of {rate:g} with {count} miner{'s' * (count > 1)}")
        short = _shortened(spec, rounds, rate, is_alone=count < miners)
        swarm = HonestSwarm(made, short, [1] * count, seed, bf16)
        try:
            return Trial(count, rate, swarm.play(rounds).loss())
        except Diverged:
            return Trial(count, rate, None)

    rates = (float(f"{factor * spec.training.learning_rate:.3g}") for factor in FACTORS)
    lower, own, higher = swarms = [trial(miners, rate) for rate in rates]
    best = min(swarms, key=_badness)
    return Trials(lower, own, higher, trial(1, best.learning_rate) if miners > 1 else best)


def _badness(trial: Trial) -> float:
    return float("inf") if trial.loss is None else trial.loss


def _shortened(spec: Recipe, rounds: int, rate: float, is_alone: bool) -> Recipe:
    """A miner that is alone needs no exchange, so none holds it back."""
    share, training = rounds / spec.rounds, spec.training
    changes = {
        "learning_rate": rate,
        "warmup_steps": ceil(share * training.warmup_steps),
        "decay_rounds": training.decay_rounds and ceil(share * training.decay_rounds),
    }
    plain = {"codec": "fp32", "outer_learning_rate": 1.0, "outer_momentum": 0.0}
    exchange = spec.exchange.model_copy(update=plain if is_alone else {})
    tables = {"training": training.model_copy(update=changes), "exchange": exchange}
    return spec.model_copy(update={"rounds": rounds, **tables})
