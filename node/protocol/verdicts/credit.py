"""From tests of work to tokens of credit.

A miner's *level* is the effect that its recent updates show, as a share of the effect that full
work shows. Once its work is proven, each round's credit brings what it has been paid for its
recent claims up to `paid_share(level)` of them.

Floats meet only +, -, *, / and sqrt here, in a fixed order, so all machines get the same results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, sqrt

from node.protocol.figures import Account, WorkTest
from node.protocol.units import MICRO
from node.protocol.weighted import weighted_median, weighted_quantile

PROVEN = 4.0
"""Standard deviations of evidence that prove work. Chance reaches them once in 30,000 rounds."""
CLEARLY = 3.0
"""Standard errors of doubt that a miner is given before anything counts against it."""
IDLE = 2.0
"""Standard deviations of evidence below which one round can undo the good ones before it. One
idle round in 44 exceeds them by chance, which is too few for idling to pay."""
FULL = 0.95
"""The level from which claims are paid in full, after one standard error's benefit of the doubt."""
REFUTED = 0.6
"""Claims that are not proven, and whose level is clearly below this, are false."""
WEAKEST_SHORT_CLAIM = 0.75
"""The least strength that is asked of a claim of few steps, as a share of a full one's."""
MEMORY = 0.95
"""The share of a proven miner's account that lasts from one round to the next."""


@dataclass(frozen=True)
class Claim:
    """One update's tokens and steps, and the test of them."""

    tokens: int
    steps: int
    test: WorkTest
    thin: bool
    """Whether the run's codec is `thin`."""

    def strength(self, doubt: float = 0) -> float:
        """The effect, scaled so that honest claims of all sizes have about the same.

        The more sequences an update was trained on, the less each of them stands out.
        """
        return (self.test.effect + doubt * self.test.effect_error) * sqrt(self.tokens) / MICRO


@dataclass(frozen=True)
class FullWork:
    """What a round's leading updates claim and show."""

    tokens: int
    steps: int
    strength: float

    def expected_effect(self, claim: Claim) -> float:
        """That of an honest claim of this size, in millionths."""
        # Strength varies a little with the batch size too. This asks 4% less for each factor of 4.
        batches = claim.tokens * self.steps, self.tokens * claim.steps
        alike = min(batches) / max(batches)
        for _ in range(5):
            alike = sqrt(alike)
        return MICRO * self.strength * self._leeway(claim) * alike / sqrt(claim.tokens)

    def _leeway(self, claim: Claim) -> float:
        """The share of the strength that is asked of a claim of fewer steps than its peers'.

        Such an update drifts another way than theirs, which adds noise to its scores. That matters
        the more, the weaker the effect of full work is. Thin updates have shown no such loss.
        """
        if claim.thin or claim.steps >= self.steps:
            return 1.0
        stray = 2 * self.tokens / (self.strength * self.strength)
        left = 1 / sqrt(1 + stray * (self.steps / claim.steps - 1))
        # Without the fourth root as a floor, leaving out one step would buy all of the leeway.
        return max(left, sqrt(sqrt(claim.steps / self.steps)), WEAKEST_SHORT_CLAIM)


def full_work(proven: Sequence[tuple[Claim, int]]) -> FullWork | None:
    """From the proven claims, each with its say. None if they show no work in this round.

    It is the median of the claims that are not clearly weaker than the upper quarter. So weak
    imitations do not lower it even when they are many, and a few outliers do not raise it.
    """
    upper = weighted_quantile([(claim.strength(-1), say) for claim, say in proven], 3, 4) or 0
    leaders = [(claim, say) for claim, say in proven if claim.strength(CLEARLY) >= upper]
    strength = weighted_median([(claim.strength(), say) for claim, say in leaders])
    tokens = weighted_quantile([(claim.tokens, say) for claim, say in leaders], 1, 2)
    steps = weighted_quantile([(claim.steps, say) for claim, say in leaders], 1, 2)
    if not (tokens and steps and min(upper, strength) > 0):
        return None
    return FullWork(tokens, steps, strength)


def with_evidence(account: Account, claim: Claim, most: int) -> tuple[Account, int]:
    """The account after a new claim, before that is compared with others'; and what it counts for.

    Evidence weighs as much as its claim, so small proven claims cannot vouch for a far larger one.
    A claim that rests on such earlier proof counts for at most `most` tokens, and raises the
    account's size only if it shows signs of work itself.
    """
    kept = MEMORY if confidence(account) >= PROVEN else 1
    evidence, chance = (kept * account.size * each for each in (account.evidence, account.chance))
    evidence += claim.tokens * claim.test.deviations
    chance = sqrt(chance * chance + float(claim.tokens * MICRO) * (claim.tokens * MICRO))
    vouched_for = evidence >= PROVEN * chance and claim.test.deviations < PROVEN * MICRO
    counted = min(claim.tokens, most) if vouched_for else claim.tokens
    grows = not vouched_for or claim.test.deviations >= IDLE * MICRO
    size = max(account.size, counted * grows, 1)
    faded = {name: round(total * kept) for name, total in account}
    totals = {"evidence": round(evidence / size), "chance": max(1, round(chance / size))}
    return Account(
        **faded | totals | {"claimed": faded["claimed"] + counted, "size": size}
    ), counted


def with_comparison(account: Account, claim: Claim, full: FullWork | None) -> Account:
    if full is None:
        return account
    per_effect = claim.tokens / full.expected_effect(claim)
    # One freak round must not pay for many idle ones, or wipe out many good ones.
    limit = claim.tokens + CLEARLY * per_effect * claim.test.effect_error
    shown = min(max(per_effect * claim.test.effect, -limit), limit)
    return account.model_copy(
        update={
            "compared": account.compared + claim.tokens,
            "shown": account.shown + round(shown),
            "noise": _joint_error(account.noise, per_effect * claim.test.effect_error),
        }
    )


def _joint_error(first: float, second: float) -> int:
    return round(sqrt(first * first + second * second))


def confidence(account: Account) -> float:
    """The evidence of work, in standard deviations."""
    return account.evidence / account.chance if account.chance else 0.0


def level(account: Account, doubt: float = 0) -> float:
    """With nothing to compare a miner with, it has the whole benefit of the doubt."""
    return (account.shown + doubt * account.noise) / account.compared if account.compared else inf


def is_refuted(account: Account, alone: Account) -> bool:
    """`alone` holds only the newest round, so that good rounds cannot cover for an idle one.

    Now and then an honest update looks weak by chance. So one with clear signs of work refutes
    nothing, and only lowers its miner's level. After good rounds, fainter signs are enough.
    """
    signs = confidence(alone)
    return (signs < CLEARLY and _falls_short(account)) or (signs < IDLE and _falls_short(alone))


def _falls_short(account: Account) -> bool:
    return confidence(account) < PROVEN and level(account, CLEARLY) < REFUTED


def paid_share(shown_level: float) -> float:
    """Doing a share x of a claim reaches a level of about sqrt(x), so the square would be fair.

    The eighth power makes overstating a loss. Nobody has to overstate: a miner that does less
    can claim less.
    """
    ratio = min(max(shown_level / FULL, 0.0), 1.0)
    for _ in range(3):
        ratio *= ratio
    return ratio


def credit_due(account: Account) -> int:
    return max(0, round(account.claimed * paid_share(level(account, doubt=1))) - account.paid)
