"""One UID's round, in words.

A record holds a round's statuses, and the review and pay of the round before. A node logs each
record as it comes (`explain`), and `muster explain` joins a round with its review (`with_review`).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from node.protocol.figures import PROVEN, Standing
from node.protocol.messages import steps_in
from node.protocol.reasons import MEANINGS, Reason, Status
from node.protocol.record import Entry, Record, Result, renamed
from node.protocol.rewards import weights
from node.protocol.subnet_fit import SECOND_HOTKEY
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.verdicts import credit

_TO_JUDGE = (
    "the work behind this round's {:,} tokens. The validators probe it while the next round is "
    "trained, and the next record has its verdict and its credit."
)
_FAILURES = {
    Result.UNPROVEN: Reason.UNPROVEN,
    Result.HARMFUL: Reason.HARMFUL,
    Result.OVERSHOT: Reason.HARMFUL,
}
_NO_CREDIT = {
    Result.UNPROVEN: "It showed far less work than its peers', so all unpaid claims are forfeited.",
    Result.HARMFUL: "A step along it raised the loss, so all unpaid claims are forfeited.",
    Result.OVERSHOT: "A step along it raised the loss, and the round was rolled back.",
}


@dataclass(frozen=True)
class Explanation:
    """A UID's entry in a record, with what it means and what the operator can do about it."""

    round: int
    uid: int
    hotkey: str
    status: Status
    reason: Reason
    meaning: str
    arrived: str
    evidence: str
    estimate: int
    confidence: float
    credit: int
    pending: int
    weight: float
    banned_until: int | None
    remedy: str
    pay: str
    to_judge: str
    """What is still to be judged of this round's update. Empty if nothing is."""

    def lines(self) -> list[str]:
        """The verdict and the pay come first, and the figures last."""
        parts = {
            "Why": self.meaning,
            "Still to judge": self.to_judge,
            "Banned": f"through round {self.banned_until}." if self.banned_until else "",
            "To do": self.remedy,
            "Arrived": self.arrived,
            "Evidence": self.evidence,
        }
        title = f"round {self.round}: {self.status} ({self.reason}). {self.pay}"
        return [title, *(f"{name}: {text}" for name, text in parts.items() if text)]

    def closing_lines(self) -> list[str]:
        """For a record that only judges the run's last round, in which a status means nothing."""
        evidence = [f"Evidence: {self.evidence}"] if self.evidence else []
        return [f"the run's last round is judged. {self.pay}", *evidence]


PayInWords = Callable[[Record, Entry, Standing | None, int], str]
"""Is given the hotkey's standing in that record, and its unpaid claims."""


def with_review(record: Record, entry: Entry, after: Record | None) -> Explanation:
    """With the evidence and the pay for this round's update, which the record `after` it holds."""
    holder = entry.finding.uid, entry.finding.registered
    later = [
        each
        for each in (after.entries if after else ())
        if (each.finding.uid, each.finding.registered) == holder
    ]
    reviewed = {"review": None, "estimate": 0, "confidence": 0, "credit": 0}
    if later:
        reviewed = {name: getattr(later[0].verdict, name) for name in reviewed}
    own = Entry(
        finding=entry.finding.model_copy(
            update={"probe": later[0].finding.probe if later else None}
        ),
        verdict=entry.verdict.model_copy(
            update=reviewed | {"pending": entry.verdict.pending and not after}
        ),
    )
    told = explain(record, own)
    if not after:
        return told
    standings = renamed(after.standings, after.swaps(e.finding for e in record.entries))
    paid = record.model_copy(update={"standings": standings, "pays": after.pays})
    return replace(explain(paid, own), banned_until=told.banned_until, remedy=_remedy(own, told))


def _remedy(reviewed: Entry, told: Explanation) -> str:
    """The advice to wait for a proof no longer holds once the update is paid, or has failed."""
    verdict = reviewed.verdict
    if verdict.review and (failure := _FAILURES.get(verdict.review.result)):
        return MEANINGS[failure].remedy
    waited = verdict.reason in (Reason.GRACE, Reason.PROBATION)
    return "" if waited and verdict.credit else told.remedy


def explain(record: Record, entry: Entry, pay: PayInWords | None = None) -> Explanation:
    finding, verdict = entry.finding, entry.verdict
    standing = record.standings.get(finding.hotkey)
    pending, weight = _pending(entry, standing), weights(record).get(finding.uid, 0.0)
    banned_until = standing.banned_until if standing else 0
    is_banned = banned_until >= record.round
    # The review of its last update can ban a hotkey that is sitting a round out.
    advice = Reason.BANNED if is_banned and verdict.reason is Reason.BACKED_OFF else verdict.reason
    return Explanation(
        round=record.round,
        uid=finding.uid,
        hotkey=finding.hotkey,
        status=verdict.status,
        reason=verdict.reason,
        meaning=MEANINGS[verdict.reason].text,
        arrived=_arrived(record, entry),
        evidence=_evidence(record, entry),
        estimate=verdict.estimate,
        confidence=verdict.confidence / MICRO,
        credit=verdict.credit,
        pending=pending,
        weight=weight,
        banned_until=banned_until if is_banned else None,
        remedy=MEANINGS[advice].remedy,
        pay=f"{(pay or _pay)(record, entry, standing, pending)} {_share(entry, weight)}",
        to_judge=_TO_JUDGE.format(verdict.claimed) if verdict.pending else "",
    )


def _share(entry: Entry, weight: float) -> str:
    finding, share = entry.finding, f"Your share of the pay is {weight:.1%}"
    if finding.validates and finding.manifest:
        return f"{share}, as the chain drops a validator's weight on itself. {SECOND_HOTKEY}"
    return f"{share}."


def _pending(entry: Entry, standing: Standing | None) -> int:
    """The claimed tokens that may still be credited, in a round that credits none."""
    if entry.verdict.credit or not standing:
        return 0
    return standing.account.claimed + standing.account.unprobed - standing.account.paid


def _pay(record: Record, entry: Entry, standing: Standing | None, pending: int) -> str:
    paid, review = entry.verdict.credit, entry.verdict.review
    if not (review and review.claimed and standing):
        waiting = f" Claims of {pending:,} tokens are not paid yet." if pending else ""
        nothing = "No credit yet." if entry.verdict.pending else "No credit."
        return (f"Credited with {paid:,} tokens." if paid else nothing) + waiting
    claimed, account = review.claimed, standing.account
    when = f" in round {review.round}" if review.round != record.round else ""
    if not paid and (why := _NO_CREDIT.get(review.result)):
        return f"No credit for the update{when}. {why}"
    confidence = account.confidence
    if paid >= claimed:
        more = f", and {paid - claimed:,} for other rounds" if paid > claimed else ""
        proven = confidence >= PROVEN
        why = "Your recent rounds prove the work." if proven else "The run trusts your hotkey."
        return f"Credited with all {claimed:,} tokens claimed{when}{more}. {why}"
    if review.result is Result.UNPROBED:
        return (
            f"No credit yet for the update{when}, which the validators had no time to probe. "
            "It is paid with the next one that passes."
        )
    if confidence < PROVEN:
        return (
            f"No credit yet. Your claims of {pending:,} tokens are paid once the work is proven: "
            f"the evidence stands at {confidence:.1f} of the {PROVEN:g} needed."
        )
    credited = f"Credited with {paid:,} of the {claimed:,} tokens claimed{when}."
    if (level := credit.level(account, doubt=1)) < credit.FULL and (paid or record.pays):
        return (
            f"{credited} Your recent updates fit their assigned data {max(level, 0):.0%} as well "
            f"as your peers' do, and full pay takes {credit.FULL:.0%}."
        )
    if paid or record.pays:
        return f"{credited} That is far more than your hotkey has shown work at before."
    return (
        f"No credit yet. Your work is proven, and your claims of {pending:,} tokens are paid once "
        "most of the other miners' work is."
    )


def _arrived(record: Record, entry: Entry) -> str:
    finding = entry.finding
    parts = [f"a heartbeat ({finding.presence})"] if finding.presence else []
    if finding.manifest:
        parts.append(f"a commitment to manifest {finding.manifest[:12]}")
    if finding.claim:
        first, last = finding.claim[0].block, finding.claim[-1].block
        blocks = f"block {first}" if first == last else f"blocks {first} to {last}"
        parts.append(f"an update of {steps_in(finding.claim)} steps on {blocks}")
        parts += [f"with {_norm(record, entry)}"] if entry.verdict.pending else []
    elif finding.examined:
        parts.append("an update")
    return (", ".join(parts) or "nothing") + "."


def _evidence(record: Record, entry: Entry) -> str:
    if not (probe := entry.finding.probe):
        return ""
    verdict, parts = entry.verdict, []
    if work := probe.work:
        parts.append(
            f"the assigned data outscored decoys by {work.effect / MICRO:.2f} ± "
            f"{work.effect_error / MICRO:.2f} of their spread, "
            f"{work.deviations / MICRO:.1f} standard deviations beyond chance"
        )
    if parts:
        parts.append(f"confidence {verdict.confidence / MICRO:.1f} (proven at {PROVEN:g})")
    parts.append(f"gain on decoys {probe.gain / MICRO:+.4f} ± {probe.gain_error / MICRO:.4f}")
    parts.append(f"curvature {probe.curvature / MICRO:.4f}")
    if verdict.review and verdict.review.round != record.round:
        return f"in round {verdict.review.round}, " + "; ".join(parts) + "."
    return "; ".join([*parts, _norm(record, entry)]) + "."


def _norm(record: Record, entry: Entry) -> str:
    return f"norm {entry.finding.norm / NORM_UNIT:.3g} (typical {record.norm / NORM_UNIT:.3g})"
