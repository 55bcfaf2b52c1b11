"""The review of the parent record's updates: what their probes do to each hotkey's standing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from node.protocol.figures import PROVEN, Account, Probe, Standing
from node.protocol.head import Head
from node.protocol.messages import steps_in
from node.protocol.record import Entry, Finding, Outcome, Record, Result, Review
from node.protocol.spec import RunSpec
from node.protocol.units import MICRO
from node.protocol.verdicts import blame, credit, harm, shares
from node.protocol.verdicts.credit import Claim, FullWork

KNOWN_TO_WORK = 2.5
"""The evidence from earlier rounds with which a hotkey helps to set the standard of work. This
round's own would pick the lucky ones, and so raise the standard."""
MOST_OFFENCES = 6
FORGIVING_PASSES = 100


@dataclass(frozen=True)
class Reviewed:
    """A hotkey's standing after the review of its update, and before any pay."""

    standing: Standing
    review: Review | None = None
    estimate: int = 0
    confidence: int = 0
    is_culprit: bool = False
    """Whether this update is why its round was rolled back."""


@dataclass(frozen=True)
class _Case:
    """One update of the parent record."""

    entry: Entry
    before: Standing
    probe: Probe | None
    claim: Claim | None
    """None if its work was not tested."""
    trusted: bool
    most: int
    """The tokens that it can count for on the strength of earlier proof."""

    @property
    def tokens(self) -> int:
        return self.entry.verdict.claimed or 0


def review_all(
    parent: Head, findings: Sequence[Finding], before: Mapping[str, Standing]
) -> dict[str, Reviewed]:
    """By hotkey, for every finding. A finding's probe is of its UID's update in the parent."""
    reviewed = {hotkey: Reviewed(standing) for hotkey, standing in before.items()}
    if not parent.record:
        return reviewed
    record, spec = parent.record.body, parent.run.spec_in(parent.round)
    pending = {(entry.finding.uid, entry.finding.registered): entry for entry in record.pending}
    cases = {
        f.hotkey: _open_case(spec, record, entry, f.probe, before[f.hotkey])
        for f in findings
        if (entry := pending.get((f.uid, f.registered)))
    }
    models = _models(cases)
    full = credit.full_work([(case.claim, say) for case, say in models if case.claim])
    everyone = [(case, 1) for case in cases.values()]
    probes = [(case.probe, say) for case, say in models or everyone if case.probe]
    usual = harm.usual_step(spec.scoring, probes)
    undone = _undone(record, cases)
    culprits, too_long = blame.culprits(spec.scoring, undone), blame.too_long(spec.scoring, undone)
    for hotkey, case in cases.items():
        standing, result, estimate = _review(spec, case, full, usual, hotkey in too_long)
        result = Result.HARMFUL if hotkey in culprits else result
        confidence = round(standing.account.confidence * MICRO)
        if result in (Result.UNPROVEN, Result.HARMFUL):
            standing = _after_a_failure(case.before, standing.harm)
        review = Review(round=record.round, claimed=case.tokens, result=result)
        reviewed[hotkey] = Reviewed(standing, review, estimate, confidence, hotkey in culprits)
    return reviewed


def _open_case(
    spec: RunSpec, record: Record, entry: Entry, probe: Probe | None, before: Standing
) -> _Case:
    tokens, steps = entry.verdict.claimed or 0, steps_in(entry.finding.claim)
    work, thin = probe and probe.work, spec.exchange.codec == "thin"
    trusted = spec.scoring.trusts(entry.finding.hotkey)
    most = shares.most_tokens(spec, before.account, record.round - record.parent_round)
    claim = Claim(tokens, steps, work, thin) if work else None
    return _Case(entry, before, probe, claim, trusted, tokens if trusted else most)


def _models(cases: Mapping[str, _Case]) -> list[tuple[_Case, int]]:
    """The updates that the others are compared with, each with its say."""
    probed = {hotkey: case for hotkey, case in cases.items() if case.probe}
    known = {
        hotkey: min(case.tokens, case.most)
        for hotkey, case in probed.items()
        if case.trusted or case.before.account.confidence >= KNOWN_TO_WORK
    }
    # Among fewer than two, a hotkey would be compared with nobody but itself.
    if len(known) < 2:
        for hotkey, case in probed.items():
            if case.claim and case.claim.test.deviations >= PROVEN * MICRO:
                known[hotkey] = case.tokens
    return [(cases[hotkey], say) for hotkey, say in shares.voices(known).items()]


def _undone(record: Record, cases: Mapping[str, _Case]) -> blame.Undone:
    return {
        hotkey: (case.probe, case.entry.verdict.share)
        for hotkey, case in cases.items()
        if record.outcome is Outcome.ROLLED_BACK and case.probe and case.entry.is_accepted
    }


def _review(
    spec: RunSpec, case: _Case, full: FullWork | None, usual: harm.UsualStep, overshot: bool
) -> tuple[Standing, Result, int]:
    """The standing as if the update had passed, the result, and the tokens it seems to hold."""
    before, probe = case.before, case.probe
    if not (probe and (case.claim or case.trusted)):
        return before.model_copy(update={"account": _unprobed(case)}), Result.UNPROBED, 0

    account, estimate, refuted = _with_work(case, full)
    recent_harm, harmful = harm.assess(spec.scoring, probe, before.harm)
    if overshot:
        claimed = max(account.paid, account.claimed - case.tokens)
        account = account.model_copy(update={"claimed": claimed})
    weight = harm.restraint(probe, usual)
    if not case.trusted:
        weight *= harm.helpfulness(probe, usual) * credit.paid_share(account)
    changes = {"account": account, "harm": recent_harm, "discount": round((1 - weight) * MICRO)}
    failures = {Result.HARMFUL: harmful, Result.UNPROVEN: refuted, Result.OVERSHOT: overshot}
    result = next((each for each, holds in failures.items() if holds), Result.PASSED)
    return _after_a_pass(before.model_copy(update=changes), case.trusted), result, estimate


def _after_a_pass(standing: Standing, trusted: bool) -> Standing:
    """Probation lasts two probes, and twice as long after each further offence.

    A miner is probed only after it has been averaged, and could otherwise do harm every few rounds.
    """
    passes, offences = standing.passes + 1, standing.offences
    has_served = passes >= 2**offences and (trusted or standing.account.is_proven)
    if passes >= FORGIVING_PASSES:
        passes, offences = 0, max(0, offences - 1)
    refuted = standing.refuted and not has_served
    changes = {"refuted": refuted, "offences": offences, "passes": passes if offences else 0}
    return standing.model_copy(update=changes)


def _after_a_failure(before: Standing, recent_harm: int) -> Standing:
    """A failure is a further offence only if a probe has passed since the last."""
    is_further = before.passes or not before.refuted
    changes = {
        "account": credit.forfeited(before.account),
        "harm": recent_harm,
        "refuted": True,
        "passes": 0,
        "offences": min(before.offences + bool(is_further), MOST_OFFENCES),
    }
    return before.model_copy(update=changes)


def _unprobed(case: _Case) -> Account:
    account = case.before.account
    if case.trusted:
        return credit.with_claim(account, case.tokens)
    return account.model_copy(update={"unprobed": account.unprobed + min(case.tokens, case.most)})


def _with_work(case: _Case, full: FullWork | None) -> tuple[Account, int, bool]:
    """The account with this claim, the tokens that it seems to hold, and whether it is refuted."""
    if not (claim := case.claim):
        return credit.with_claim(case.before.account, case.tokens), case.tokens, False
    account = credit.with_evidence(case.before.account, claim, case.most)
    if case.trusted:
        return account, case.tokens, False
    account = credit.with_comparison(account, claim, full, credit.FULL)
    if not case.before.account.is_proven:
        account = credit.held_back(account, claim, full)
    shown = min(max(credit.level(credit.alone(claim, full)), 0.0), 1.0)
    refuted = credit.is_refuted(case.before, account, claim, full)
    return account, round(case.tokens * shown * shown), refuted
