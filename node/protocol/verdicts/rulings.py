"""A round's verdicts and running totals, as an exact function of the parent and the findings.

First the parent's updates are reviewed by their probes, and paid. The standings that result decide
which of this round's updates are averaged, and with what weight. Those are probed in their turn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from node.protocol.figures import Account, Standing
from node.protocol.head import Head
from node.protocol.messages import sequences_in, steps_in
from node.protocol.reasons import ABSENT, MEANINGS, WITHOUT_UPDATE, Reason, Status
from node.protocol.record import Entry, Finding, Result, Verdict
from node.protocol.spec import RunSpec, ScoringSpec
from node.protocol.units import FACTOR_UNIT
from node.protocol.verdicts import pay, shares
from node.protocol.verdicts.norms import Norms, norms_of
from node.protocol.verdicts.reviews import Reviewed, review_all
from node.protocol.verdicts.shares import Candidate
from node.protocol.verdicts.swaps import former_hotkeys

_FAILED_REVIEWS = {Result.UNPROVEN: Reason.UNPROVEN, Result.HARMFUL: Reason.HARMFUL}


@dataclass(frozen=True)
class Verdicts:
    """The part of a record that follows exactly from its parent and its findings."""

    entries: tuple[Entry, ...]
    standings: dict[str, Standing]
    norm: int
    norm_is_limited: bool
    pays: bool
    proven_tokens: int
    """The proven miners' tokens that count, for one round. It is 0 until the run pays."""


@dataclass(frozen=True)
class _Aggregate:
    """What becomes of this round's well-formed updates, by hotkey."""

    reasons: dict[str, Reason]
    weights: dict[str, int]
    norms: Norms
    proven_tokens: int


def tokens_of(spec: RunSpec, finding: Finding) -> int:
    return sequences_in(finding.claim, spec.training.batch_size) * spec.data.sequence_length


def give_verdicts(
    spec: RunSpec, parent: Head, round_number: int, findings: Sequence[Finding], convicts: set[str]
) -> Verdicts:
    before = {f.hotkey: parent.standing(f.hotkey, f.registered) for f in findings}
    for hotkey in before.keys() & parent.swaps.values():
        names = former_hotkeys(spec, parent, hotkey)
        before[hotkey] = before[hotkey].model_copy(update={"formerly": names})
    reviewed = review_all(parent, findings, before)
    payday = pay.payday(parent, round_number, {k: each.standing for k, each in reviewed.items()})
    candidates = {
        f.hotkey: Candidate(
            tokens_of(spec, f),
            steps_in(f.claim),
            f.norm,
            reviewed[f.hotkey].standing,
            spec.scoring.trusts(f.hotkey),
        )
        for f in findings
        if f.norm and not f.obstacle
    }
    aggregate = _weigh(spec, parent, round_number, candidates, reviewed, payday.is_open)

    # A ban outlives a deregistration, or registering again would end it.
    standings = {
        hotkey: Standing(registered=known.registered, banned_until=known.banned_until)
        for hotkey, known in parent.standings.items()
        if known.banned_until > round_number
    }
    entries, rests = [], parent.rests(round_number)
    for finding in findings:
        hotkey, review = finding.hotkey, reviewed[finding.hotkey]
        standing, credit = payday.pay(hotkey, review.standing)
        verdict = _verdict(spec, finding, review, credit, aggregate)
        if rests and verdict.reason is Reason.NO_SUBMISSION:
            verdict = verdict.model_copy(update={"reason": Reason.RUN_RESTS})
        entries.append(Entry(finding=finding, verdict=verdict))
        position = finding.claim[-1].block if hotkey in candidates else standing.position
        missed = min(standing.missed + round_number - parent.round, spec.training.carry_rounds - 1)
        missed = missed if position and verdict.reason in ABSENT else 0
        standing = standing.model_copy(update={"position": position, "missed": missed})
        standing = _with_conduct(spec.scoring, round_number, standing, verdict, hotkey in convicts)
        if standing != Standing(registered=finding.registered):
            standings[hotkey] = standing
    norms, tokens = aggregate.norms, aggregate.proven_tokens
    return Verdicts(
        tuple(entries), standings, norms.usual, norms.is_limited, payday.is_open, tokens
    )


def _weigh(
    spec: RunSpec,
    parent: Head,
    round_number: int,
    candidates: Mapping[str, Candidate],
    reviewed: Mapping[str, Reviewed],
    pays: bool,
) -> _Aggregate:
    rounds = min(round_number - parent.round, spec.training.carry_rounds)
    reasons = {key: _reason(each, reviewed[key]) for key, each in candidates.items()}
    weights = {
        key: shares.backed(spec, candidates[key], rounds)
        for key, reason in reasons.items()
        if MEANINGS[reason].status is Status.SUCCESS
    }
    proven = {key for key in weights if candidates[key].is_proven}
    # Until the run pays, most honest miners may be unproven, and one small claim must not rule.
    established = proven if pays or any(candidates[key].trusted for key in proven) else set()
    says = shares.voices({key: weights[key] for key in established or weights})
    said = [(candidates[key].norm, say) for key, say in says.items()]
    norms = norms_of(parent, round_number, said, any(r.is_culprit for r in reviewed.values()))
    for key, candidate in candidates.items():
        steps_taken = min(1, candidate.steps / spec.training.allowance(rounds))
        if candidate.norm < norms.least * steps_taken:
            reasons[key] = Reason.FAINT
            weights.pop(key, None)
    established &= weights.keys()
    for key in [key for key in weights if established and not candidates[key].has_shown_work]:
        reasons[key] = Reason.PROBATION
        del weights[key]
    tokens = sum(weights[key] for key in established) // rounds
    return _Aggregate(reasons, shares.with_unproven_bounded(weights, established), norms, tokens)


def _reason(candidate: Candidate, reviewed: Reviewed) -> Reason:
    if reviewed.review and (failure := _FAILED_REVIEWS.get(reviewed.review.result)):
        return failure
    if candidate.standing.refuted:
        return Reason.PROBATION
    return Reason.ACCEPTED if candidate.is_proven else Reason.GRACE


def _verdict(
    spec: RunSpec, finding: Finding, reviewed: Reviewed, credit: int, aggregate: _Aggregate
) -> Verdict:
    """An update that is longer than the ceiling is scaled down to it."""
    unjudged = finding.obstacle or WITHOUT_UPDATE[finding.presence]
    reason = aggregate.reasons.get(finding.hotkey, unjudged)
    factor = share = 0
    if weight := aggregate.weights.get(finding.hotkey):
        total = sum(aggregate.weights.values())
        kept = min(int(aggregate.norms.usual * spec.scoring.clip_ratio), finding.norm)
        share = FACTOR_UNIT * weight // total
        factor = FACTOR_UNIT * weight * kept // (total * finding.norm)
        if kept < finding.norm and reason is Reason.ACCEPTED:
            reason = Reason.CLIPPED
    is_candidate = finding.hotkey in aggregate.reasons
    return Verdict(
        status=MEANINGS[reason].status,
        reason=reason,
        claimed=tokens_of(spec, finding) if is_candidate else None,
        factor=factor,
        share=share,
        pending=is_candidate and reason is not Reason.FAINT,
        review=reviewed.review,
        estimate=reviewed.estimate,
        confidence=reviewed.confidence,
        credit=credit,
    )


def _with_conduct(
    scoring: ScoringSpec, round_number: int, standing: Standing, verdict: Verdict, convicted: bool
) -> Standing:
    """The standing with this round's strikes or ban."""
    harmful = bool(verdict.review and verdict.review.result is Result.HARMFUL)
    strikes = standing.strikes + harmful + (verdict.reason in (Reason.MALFORMED, Reason.NON_FINITE))
    if verdict.status is Status.SUCCESS:
        strikes = max(0, strikes - 1)
    totals: dict[str, object] = {"strikes": strikes}
    if convicted or strikes >= scoring.strikes:
        totals |= {"banned_until": round_number + scoring.ban_rounds, "strikes": 0, "score": 0}
        totals |= {"account": Account(), "refuted": True, "passes": 0, "harm": 0, "recent": ()}
    return standing.model_copy(update=totals)
