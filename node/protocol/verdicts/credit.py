"""From tests of work to tokens of credit.

A miner's *level* is the effect that its recent updates show, as a share of the effect that full
work shows. Once its work is proven, its claims are paid in full unless that level is clearly short.
So the noise of the tests decides when an honest miner is paid, and not how much.

Floats meet only +, -, *, / and sqrt here, in a fixed order, so all machines get the same results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod, sqrt

from node.protocol.figures import PROVEN, Account, Standing, WorkTest
from node.protocol.units import MICRO
from node.protocol.weighted import weighted_median, weighted_quantile

CLEARLY = 3.0
"""Standard errors of doubt that a miner is given before anything counts against it."""
SURELY = 4.0
"""Those that it is given before a claim is called false, which costs it more than that claim."""
FAR_BELOW = 5.0
"""Standard deviations of evidence by which an honest round all but never trails its peers'."""
IDLE = 2.0
"""Standard deviations of evidence below which one round can undo the good ones before it. One
idle round in 44 exceeds them by chance, which is too few for idling to pay."""
FULL = 0.95
"""Even a level that is known to be short is paid in full from here on."""
REFUTED = 0.6
"""Claims without signs of work, whose level is clearly below this, are false."""
WEAKEST_SHORT_CLAIM = 0.75
"""The least strength that is asked of a claim of few steps, as a share of a full one's."""
MEMORY = 0.98
"""The share of a proven miner's account that lasts from one probe to the next."""
SHRINKAGE = 4
"""A claim this many times smaller than the unproven ones before it does not vouch for those."""
OUTSIZED = 2
"""A claim this many times larger than its peers' needs more than signs of work to be proven."""
MOMENTUM = 0.9
"""That of the miners' optimizers."""
_LARGEST = 2**62
"""A record cannot hold much more, whatever size of claim a spec allows."""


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

    @property
    def error(self) -> float:
        """Of its strength."""
        return self.test.effect_error * sqrt(self.tokens) / MICRO


@dataclass(frozen=True)
class FullWork:
    """What a round's leading updates claim and show."""

    tokens: int
    steps: int
    strength: float
    error: float
    """Of the strength."""
    scatter: float
    """The error of one leading update's strength."""
    deviations: float
    """The evidence of one leading update."""

    def asked_of(self, claim: Claim) -> float:
        """The share of the strength that an honest claim of this shape has at least."""
        # Strength varies a little with the batch size too. This asks 4% less for each factor of 4.
        batches = claim.tokens * self.steps, self.tokens * claim.steps
        alike = min(batches) / max(batches)
        for _ in range(5):
            alike = sqrt(alike)
        return self._leeway(claim) * alike

    def _leeway(self, claim: Claim) -> float:
        """The share of the strength that is asked of a claim of other steps than its peers'.

        Such an update drifts another way than theirs, which adds noise to its scores. That matters
        the more, the weaker the effect of full work is. And the fewer steps a slow miner takes, the
        more of them momentum carries into its next update. Thin updates have shown no such loss.
        """
        fewer, more = sorted((claim.steps, self.steps))
        if claim.thin:
            return 1.0
        stray = 2 * self.tokens / (self.strength * self.strength)
        left = 1 / sqrt(1 + stray * (more / fewer - 1))
        # Larger batches in fewer steps are no slow miner's.
        steps = max(claim.steps, self.steps * claim.tokens // self.tokens)
        left *= min(1, _shown_in_time(steps) / _shown_in_time(self.steps))
        # Without the fourth root as a floor, leaving out one step would buy all of the leeway.
        return max(left, sqrt(sqrt(fewer / more)), WEAKEST_SHORT_CLAIM)


def _shown_in_time(steps: int) -> float:
    """The strength of an update of so many steps, as a share of what it has without momentum.

    A gradient with m steps to go has made 1 - MOMENTUM^(m + 1) of its move by the end. The rest of
    the last update's moves is noise in this one.
    """
    faded = prod([MOMENTUM] * min(steps, 400))
    late = MOMENTUM * MOMENTUM * (1 - faded) / (1 - MOMENTUM)
    squared = MOMENTUM * MOMENTUM * MOMENTUM * MOMENTUM / (1 - MOMENTUM * MOMENTUM)
    noise = steps - 2 * late + squared * 2 * (1 - faded)
    return (steps - late) / sqrt(steps * noise)


def full_work(models: Sequence[tuple[Claim, int]]) -> FullWork | None:
    """From the claims of hotkeys that are known to work, each with its say.

    It is the median of the claims that are not clearly weaker than the upper three tenths. So weak
    imitations do not lower it even when they are most, and among four or more hotkeys, no one can
    raise it. None if they show no work in this round.
    """
    lows = sorted((claim.strength(-1), say) for claim, say in models)
    upper = weighted_quantile(lows, 7, 10) or 0
    if len(lows) >= 4:
        upper = min(upper, lows[-2][0])
    leaders = [(claim, say) for claim, say in models if claim.strength(CLEARLY) >= upper]
    strength = weighted_median([(claim.strength(), say) for claim, say in leaders])
    tokens = weighted_quantile([(claim.tokens, say) for claim, say in leaders], 1, 2)
    steps = weighted_quantile([(claim.steps, say) for claim, say in leaders], 1, 2)
    if not (tokens and steps and strength > 0):
        return None
    error = weighted_median([(claim.error, say) for claim, say in leaders])
    deviations = weighted_median([(claim.test.deviations / MICRO, say) for claim, say in leaders])
    return FullWork(tokens, steps, strength, error / sqrt(len(leaders)), error, deviations)


def with_evidence(account: Account, claim: Claim, most: int) -> Account:
    """The account after a probed claim, before that is compared with others'.

    Evidence weighs as much as its claim, so small proven claims cannot vouch for a far larger one.
    A claim that rests on such earlier proof counts for at most `most` tokens. One beyond that
    counts only if it shows signs of work itself.
    """
    is_proven = account.is_proven
    if not is_proven and SHRINKAGE * claim.tokens < account.size:
        account = forfeited(account)
    kept = MEMORY if is_proven and account.paid else 1  # Claims that wait for pay must not fade.
    evidence, chance = (kept * account.size * each for each in (account.evidence, account.chance))
    evidence += claim.tokens * claim.test.deviations
    chance = sqrt(chance * chance + float(claim.tokens * MICRO) * (claim.tokens * MICRO))
    shows_work = claim.test.deviations >= IDLE * MICRO
    rests_on_earlier = is_proven and claim.test.deviations < PROVEN * MICRO
    counted = most * shows_work if rests_on_earlier and claim.tokens > most else claim.tokens
    size = max(round(kept * account.size), counted * (shows_work or not is_proven), 1)
    faded = {name: round(total * kept) for name, total in account}
    totals = {
        "evidence": round(evidence / size),
        "chance": max(1, round(chance / size)),
        "size": size,
        "unprobed": account.unprobed,
    }
    return with_claim(Account(**faded | totals), counted)


def with_claim(account: Account, tokens: int) -> Account:
    """A claim that has passed also vouches for those before it that nobody had time to probe."""
    claimed = account.claimed + account.unprobed + tokens
    return account.model_copy(update={"claimed": claimed, "unprobed": 0})


def with_comparison(
    account: Account, claim: Claim, full: FullWork | None, tested: float
) -> Account:
    """Sums are divided only in `level`, as one round's ratio is wild where work is faint.

    An effect that is low by chance has a low error too. So the error is at least that of an update
    at the `tested` level, which the account is going to be held against.
    """
    if full is None:
        return account
    asked = full.asked_of(claim)
    least = tested * asked * full.scatter * sqrt(min(1, claim.tokens / full.tokens))
    expected, error = asked * full.strength, _joint(max(claim.error, least), asked * full.error)
    # One freak round must not pay for many idle ones, or wipe out many good ones.
    limit = expected + CLEARLY * error
    shown, scale = min(max(claim.strength(), -limit), limit), claim.tokens / 100
    totals = {
        "compared": account.compared + round(scale * expected),
        "shown": account.shown + round(scale * shown),
        "noise": round(_joint(account.noise, scale * error)),
    }
    bounded = {name: min(max(total, -_LARGEST), _LARGEST) for name, total in totals.items()}
    return account.model_copy(update=bounded)


def held_back(account: Account, claim: Claim, full: FullWork | None) -> Account:
    """For an account that was not proven before this claim.

    A twentieth of an outsized claim's work leaves evidence too, and the test of so large a claim is
    too weak to show soon that the rest is missing. So it stays just short of proof until its level
    is known not to be false.
    """
    if not (full and claim.tokens > OUTSIZED * full.tokens) or level(account, -IDLE) >= REFUTED:
        return account
    almost = int(0.99 * PROVEN * account.chance)
    return account.model_copy(update={"evidence": min(account.evidence, almost)})


def _joint(first: float, second: float) -> float:
    return sqrt(first * first + second * second)


def forfeited(account: Account) -> Account:
    """Without its evidence and its unpaid claims. What it was paid, and for what level, stays."""
    if not account.paid:
        return Account()
    kept = account.model_dump(include={"paid", "compared", "shown", "noise"})
    return Account(**kept, claimed=account.paid)


def level(account: Account, doubt: float = 0) -> float:
    """With nothing to compare a miner with, it has the whole benefit of the doubt."""
    return (account.shown + doubt * account.noise) / account.compared if account.compared else inf


def alone(claim: Claim, full: FullWork | None) -> Account:
    """An account of nothing but this claim."""
    return with_comparison(with_evidence(Account(), claim, 0), claim, full, REFUTED)


def is_refuted(before: Standing, account: Account, claim: Claim, full: FullWork | None) -> bool:
    """The newest claim is also tested alone, so that good rounds cannot cover for an idle one.

    Now and then honest updates look weak by chance. So claims with signs of work are not refuted,
    and only lower their miner's level. One round's effect can be a freak, so a claim is refuted
    alone only if its evidence too is far below its peers'. On probation, it is enough that it is
    clearly short of full work.
    """
    signs = claim.test.deviations / MICRO
    usual = full.deviations * sqrt(min(1, full.tokens / claim.tokens)) if full else 0
    if before.refuted and _falls_short(alone(claim, full), FULL, CLEARLY):
        return True
    if signs < usual - FAR_BELOW and _falls_short(alone(claim, full)):
        return True
    return signs < CLEARLY and before.account.chance > 0 and _falls_short(account)


def _falls_short(account: Account, bar: float = REFUTED, doubt: float = SURELY) -> bool:
    return account.confidence < IDLE and level(account, doubt) < bar


def paid_share(account: Account) -> float:
    """Doing a share x of a claim reaches a level of about sqrt(x), so the square would be fair.

    The eighth power makes overstating a loss. Nobody has to overstate: a miner that does less
    can claim less.
    """
    if level(account, CLEARLY) >= 1:
        return 1.0
    ratio = min(max(level(account, doubt=1) / FULL, 0.0), 1.0)
    for _ in range(3):
        ratio *= ratio
    return ratio


def credit_due(account: Account) -> int:
    """What was paid before the level was known to be short is kept back from later claims."""
    return max(0, round(account.claimed * paid_share(account)) - account.paid)
