"""What one more miner would earn, if the others went on as in the last rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from node.observe.chronicle import Chapter
from node.protocol.spec import RunSpec


@dataclass(frozen=True)
class Terms:
    """A round's room for work, and the pay that it competes for. `page/miners.js` reads these too.

    The time that a miner's link takes is left out, so an estimate is an upper bound.
    """

    round_seconds: float
    training_seconds: float
    overlap_tokens: int
    """The most that a miner may train outside of `training_seconds`, while a round is decided."""
    least_tokens: int
    """Those of the smallest step."""
    most_tokens: int
    others_tokens: float
    """What the present miners are credited with in a round."""
    emission_per_day: float | None
    """Of all the present miners together."""

    def estimate(self, tokens_per_second: float) -> dict[str, float | None]:
        tokens = min(
            self.most_tokens,
            tokens_per_second * self.round_seconds,
            tokens_per_second * self.training_seconds + self.overlap_tokens,
        )
        tokens = int(tokens) if tokens >= self.least_tokens else 0
        share = tokens / max(1, tokens + self.others_tokens)
        pool = self.emission_per_day
        return {
            "tokens_per_second": tokens_per_second,
            "round_tokens": tokens,
            "share": share,
            "emission_per_day": None if pool is None else share * pool,
        }


def terms_of(
    spec: RunSpec, recent: Sequence[Chapter], block_seconds: float, emission_per_day: float | None
) -> Terms:
    """Until a run has begun to pay, the claimed tokens stand in for the credit."""
    training, schedule, length = spec.training, spec.schedule, spec.data.sequence_length
    largest_step = training.batch_sizes[-1] * length
    tokens = [each.miners_tokens for each in recent]
    credits = [
        each.credit * each.miners_tokens / max(1, each.round_tokens)
        for each in recent
        if each.credit is not None
    ]
    return Terms(
        round_seconds=schedule.round_blocks * block_seconds,
        training_seconds=(schedule.train_blocks - schedule.lead_blocks) * block_seconds,
        overlap_tokens=training.overlap_steps * largest_step,
        least_tokens=training.batch_sizes[0] * length,
        most_tokens=training.inner_steps * largest_step,
        others_tokens=median(credits or [0]) or median(tokens or [0]),
        emission_per_day=emission_per_day,
    )
