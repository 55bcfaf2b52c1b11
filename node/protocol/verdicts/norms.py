"""The usual norm of an update, by which large ones are clipped and faint ones are left out.

It comes from the last record's and from the learning rate. This round's updates move it only if
over seven tenths of their weight lie on one side of it, and then only so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from node.protocol.head import Head
from node.protocol.record import Outcome
from node.protocol.run import Run
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.weighted import weighted_quantile

MOST_FALL, MOST_RISE = 0.5, 1.5
"""From one round to the next, beyond what the learning rate explains."""
AFTER_A_ROLLBACK, AFTER_A_RISE, AFTER_A_FALL = 0.5, 0.7, 1.1
WRECK, AFTER_A_WRECK = MICRO, 0.25
"""A step that raises the loss by over a nat is still too long at half its size."""
LEAST_MOVE, MOST_MOVE = 0.1, 1.0
"""A step of Muon or AdamW moves a typical weight by a share of the learning rate between these.
The least that many steps add up to grows with their root, and the most with their number."""
FAINT = 0.25


@dataclass(frozen=True)
class Norms:
    """One round's."""

    usual: int
    is_limited: bool
    """Whether it is held down, as a recent aggregate raised the loss."""
    least: float
    """Of an update that takes all of the round's steps."""


def norms_of(
    parent: Head, round_number: int, said: Sequence[tuple[int, int]], has_culprit: bool
) -> Norms:
    """`said` has the norm of each update that has a say, with that say.

    A round that was rolled back for a culprit is tried again at full size, without that miner.
    """
    run, record = parent.run, parent.record and parent.record.body
    pace = _pace(run, round_number, parent.round, parent.progress)
    steps = run.spec_in(round_number).training.allowance(round_number - parent.round)
    at_full_rate = pace * sqrt(run.spec.genesis.parameters) * NORM_UNIT
    floor, ceiling = LEAST_MOVE * at_full_rate, MOST_MOVE * at_full_rate * sqrt(steps)
    low, middle, high = (weighted_quantile(said, tenths, 10) for tenths in (3, 5, 7))
    usual: float = middle or 0
    if record and record.norm:
        learned_before = record.learned - (record.outcome is Outcome.APPLIED)
        usual = record.norm * pace / _pace(run, record.round, record.parent_round, learned_before)
        if low and high:
            usual = min(max(min(max(usual, low), high), MOST_FALL * usual), MOST_RISE * usual)
    usual = round(min(max(usual, floor), ceiling)) if usual else 0
    limit = None if has_culprit else _limit(parent)
    least = FAINT * min(floor, high or 0)
    return Norms(limit, True, least) if limit and limit < usual else Norms(usual, False, least)


def _pace(run: Run, round_number: int, parent_round: int, progress: int) -> float:
    """What an update's norm is in proportion to: the rate, times the root of the steps."""
    spec = run.spec_in(round_number)
    training, steps = spec.training, spec.training.allowance(round_number - parent_round)
    rate = training.rate(progress * training.inner_steps + steps // 2, spec.rounds)
    # A cosine's last bit differs between machines, so only a coarse share of it is used.
    share = max(1, round(1021 * rate / training.learning_rate)) / 1021
    return share * training.learning_rate * sqrt(steps)


def _limit(parent: Head) -> int | None:
    """The most that this round's usual norm may be, if a recent aggregate raised the loss.

    A step that was rolled back is tried again shorter. Until the updates are back under
    the limit, that follows the loss of fresh data.
    """
    if not (record := parent.record and parent.record.body):
        return None
    if record.outcome is Outcome.ROLLED_BACK:
        kept = AFTER_A_WRECK if (record.loss_rise or 0) > WRECK else AFTER_A_ROLLBACK
        return max(1, int(record.norm * kept))
    if not record.norm_is_limited:
        return None
    return int(record.norm * (AFTER_A_RISE if (record.loss_rise or 0) > 0 else AFTER_A_FALL)) + 1
