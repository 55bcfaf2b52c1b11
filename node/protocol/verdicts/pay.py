"""Who is paid in a round, and the score by which the chain's pay is divided.

The score is the plain mean of the credit of the last rounds. Unlike a fading average, it brings a
newcomer level with a veteran in a fixed time, and every token is still paid for equally long.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from node.protocol.figures import Standing
from node.protocol.head import Head
from node.protocol.reasons import Reason
from node.protocol.spec import ScoringSpec
from node.protocol.units import MICRO
from node.protocol.verdicts import credit
from node.protocol.weighted import weighted_quantile

MOST_AVERAGED_ROUNDS = 100
"""Each record holds this many credits of every hotkey, at most."""
OPENING_EVIDENCE = 6.5
"""A run begins to pay when its typical miner has this much evidence. Nearly all honest ones are
proven by then, so the first pay does not go to whoever was lucky."""
LONGEST_WAIT = 20
"""The rounds after which it begins to pay in any case."""


@dataclass(frozen=True)
class Payday:
    """The terms on which one record pays."""

    scoring: ScoringSpec
    """The parent round's, whose updates are paid for."""
    is_open: bool
    is_last: bool
    odds: float
    """Proven miners share the places under the cap, and their judged rounds pay for the others."""
    is_frozen: bool
    """While a run rests, scores do not fade, so the chain weights stay as they were."""

    def pay(self, hotkey: str, standing: Standing) -> tuple[Standing, int]:
        """The standing after this round's credit, and that credit."""
        account, due = standing.account, 0
        if self.scoring.trusts(hotkey):
            due = account.claimed - account.paid
        elif self.is_open and account.is_proven:
            account = credit.with_claim(account, 0) if self.is_last else account
            due = credit.credit_due(account)
        account = account.model_copy(update={"paid": account.paid + due})
        standing, earned = standing.model_copy(update={"account": account}), round(due * self.odds)
        if self.is_frozen and not earned:
            return standing, 0
        return _with_credit(self.scoring, standing, earned), earned


def payday(parent: Head, round_number: int, standings: Mapping[str, Standing]) -> Payday:
    """`standings` are those after the review of the parent's updates."""
    record, then = parent.record and parent.record.body, parent.run.spec_in(parent.round)
    usual, pending = then.training.inner_steps * then.step_tokens, record.pending if record else []
    evidence = [
        (each.account.confidence, min(each.account.size, usual) * (MICRO - each.discount))
        for each in standings.values()
        if not each.refuted
    ]
    is_last = parent.is_over(round_number)
    is_open = (
        bool(record and record.pays)
        or is_last
        or parent.progress >= LONGEST_WAIT + (parent.carried.progress if parent.carried else 0)
        or (weighted_quantile(evidence, 1, 2) or 0) >= OPENING_EVIDENCE
    )
    passed_over = sum(
        entry.verdict.reason is Reason.OVER_CAP and parent.is_established(entry.finding.hotkey)
        for entry in (record.entries if record else ())
    )
    odds = 1 + passed_over / max(1, len(pending))
    is_frozen = parent.rests(round_number) and not pending
    return Payday(then.scoring, is_open, is_last, odds, is_frozen)


def averaged_rounds(scoring: ScoringSpec) -> int:
    return min(scoring.average_rounds, MOST_AVERAGED_ROUNDS)


def _with_credit(scoring: ScoringSpec, standing: Standing, earned: int) -> Standing:
    span = averaged_rounds(scoring)
    recent = (*standing.recent, earned)[-span:]
    totals = {
        "credit": standing.credit + earned,
        "recent": recent if any(recent) else (),
        "score": sum(recent) * MICRO // span,
    }
    return standing.model_copy(update=totals)
