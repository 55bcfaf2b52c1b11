"""A round's verdicts and running totals, as an exact function of the parent and the findings.

An update is averaged unless it is refuted or harmful, and paid once its miner's work is proven.
So a run whose proof is still weak goes on learning, and the credit follows later.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from node.protocol.figures import Account, Probe, Standing
from node.protocol.head import Head
from node.protocol.messages import sequences_in, steps_in
from node.protocol.reasons import MEANINGS, WITHOUT_UPDATE, Reason, Status
from node.protocol.record import Entry, Finding, Verdict
from node.protocol.spec import RunSpec, ScoringSpec
from node.protocol.units import FACTOR_UNIT, MICRO
from node.protocol.verdicts import backing, credit, harm, pay
from node.protocol.verdicts.credit import PROVEN, Claim, FullWork
from node.protocol.verdicts.swaps import former_hotkeys
from node.protocol.weighted import weighted_quantile

LEAST_PROVEN_SHARE = 0.25
"""Credit waits while less than this share of the averaged tokens is proven. Small claims are the
easiest to prove, and would otherwise take all the pay while the large ones gather evidence."""
_STRIKES = {Reason.MALFORMED, Reason.NON_FINITE, Reason.HARMFUL}


@dataclass(frozen=True)
class Verdicts:
    """The part of a record that follows exactly from its parent and its findings."""

    entries: tuple[Entry, ...]
    standings: dict[str, Standing]
    norm: int
    norm_is_limited: bool


@dataclass(frozen=True)
class _Case:
    """One probed update, and its miner's standing as far as it has been worked out."""

    probe: Probe
    tokens: int
    counted: int
    """The tokens that it can be paid for."""
    claim: Claim | None
    """None if its work was not tested."""
    standing: Standing
    trusted: bool
    harmful: bool

    @property
    def proven(self) -> bool:
        return self.trusted or credit.confidence(self.standing.account) >= PROVEN


@dataclass(frozen=True)
class _Ruling:
    reason: Reason
    standing: Standing
    weight: int = 0
    """In the aggregate, in tokens."""
    estimate: int = 0
    confidence: int = 0
    credit: int = 0
    claimed: int | None = None


def is_established(spec: RunSpec, parent: Head, finding: Finding) -> bool:
    """Whether a hotkey was trusted or proven before this round, and so may shape its probes."""
    account = parent.standing(finding.hotkey, finding.registered).account
    return finding.hotkey in spec.scoring.trusted or credit.confidence(account) >= PROVEN


def tokens_of(spec: RunSpec, finding: Finding) -> int:
    return sequences_in(finding.claim, spec.training.batch_size) * spec.data.sequence_length


def _most_tokens(spec: RunSpec, parent: Head, round_number: int, account: Account) -> int:
    """For a claim that rests on earlier proof. Steps from void rounds come on top."""
    rounds = min(round_number - parent.round, spec.training.carry_rounds)
    return backing.GROWTH * account.size * rounds


def weights_before_probing(
    spec: RunSpec, parent: Head, round_number: int, findings: Sequence[Finding]
) -> dict[str, int]:
    """By hotkey, the tokens that count while this round's evidence is not yet known."""
    claims, proven = {f.hotkey: tokens_of(spec, f) for f in findings}, {}
    for finding in (each for each in findings if is_established(spec, parent, each)):
        hotkey, account = (
            finding.hotkey,
            parent.standing(finding.hotkey, finding.registered).account,
        )
        most = _most_tokens(spec, parent, round_number, account)
        proven[hotkey] = (
            claims[hotkey] if hotkey in spec.scoring.trusted else min(claims[hotkey], most)
        )
    return backing.backed(claims, proven)


def give_verdicts(
    spec: RunSpec, parent: Head, round_number: int, findings: Sequence[Finding], convicts: set[str]
) -> Verdicts:
    before = {f.hotkey: parent.standing(f.hotkey, f.registered) for f in findings}
    for hotkey in before.keys() & parent.swaps.values():
        names = former_hotkeys(spec, parent, hotkey)
        before[hotkey] = before[hotkey].model_copy(update={"formerly": names})
    cases = {
        f.hotkey: _open_case(spec, parent, round_number, f, f.probe, before[f.hotkey])
        for f in findings
        if f.probe
    }
    proven = {key: case.counted for key, case in cases.items() if case.proven and not case.harmful}
    backed = backing.backed({key: case.tokens for key, case in cases.items()}, proven)
    voices = [(cases[key], say) for key, say in backing.voices(proven or backed).items()]
    full = credit.full_work([(case.claim, say) for case, say in voices if proven and case.claim])
    usual = harm.usual_step(spec.scoring, [(case.probe, say) for case, say in voices])
    rulings = {
        key: replace(_rule(case, backed[key], full, usual), claimed=case.tokens)
        for key, case in cases.items()
    }

    averaged = {key: backed[key] for key, ruling in rulings.items() if ruling.weight}
    accepted = [key for key in averaged if rulings[key].reason is Reason.ACCEPTED]
    if sum(averaged[key] for key in accepted) >= LEAST_PROVEN_SHARE * sum(averaged.values()):
        # Proven miners share the places under the cap, and their judged rounds pay for the others.
        passed_over = (finding for finding in findings if finding.obstacle is Reason.OVER_CAP)
        over_cap = sum(is_established(spec, parent, finding) for finding in passed_over)
        odds = 1 + over_cap / spec.scoring.max_updates
        rulings |= {key: _pay(cases[key], rulings[key], odds) for key in accepted}

    norms = {finding.hotkey: finding.norm for finding in findings}
    says = backing.voices({key: rulings[key].weight for key in accepted or averaged})
    median = weighted_quantile([(norms[key], say) for key, say in says.items()], 1, 2)
    limit = backing.norm_limit(parent)
    is_limited = bool(limit and (median is None or limit < median))
    norm = limit if limit and is_limited else median or parent.norm
    total = sum(ruling.weight for ruling in rulings.values())

    # A ban outlives a deregistration, or registering again would end it.
    standings = {
        hotkey: Standing(registered=known.registered, banned_until=known.banned_until)
        for hotkey, known in parent.standings.items()
        if known.banned_until > round_number
    }
    entries = []
    for finding in findings:
        hotkey, unjudged = finding.hotkey, finding.obstacle or WITHOUT_UPDATE[finding.presence]
        ruling = rulings.get(hotkey) or _Ruling(unjudged, before[hotkey])
        verdict = _verdict(finding, ruling, total, int(norm * spec.scoring.clip_ratio))
        entries.append(Entry(finding=finding, verdict=verdict))
        after = _totals(spec.scoring, round_number, ruling, hotkey in convicts)
        if after != Standing(registered=finding.registered):
            standings[hotkey] = after
    return Verdicts(tuple(entries), standings, norm, is_limited)


def _open_case(
    spec: RunSpec, parent: Head, round_number: int, finding: Finding, probe: Probe, before: Standing
) -> _Case:
    tokens, account = tokens_of(spec, finding), before.account
    thin = spec.exchange.codec == "thin"
    claim = Claim(tokens, steps_in(finding.claim), probe.work, thin) if probe.work else None
    trusted, counted = finding.hotkey in spec.scoring.trusted, tokens
    if claim:
        most = tokens if trusted else _most_tokens(spec, parent, round_number, account)
        account, counted = credit.with_evidence(account, claim, most)
    recent_harm, harmful = harm.assess(spec.scoring, probe, before.harm)
    changes = {"position": finding.claim[-1].block, "account": account, "harm": recent_harm}
    return _Case(probe, tokens, counted, claim, before.model_copy(update=changes), trusted, harmful)


def _rule(case: _Case, backed: int, full: FullWork | None, usual: harm.UsualStep) -> _Ruling:
    """Whether an update is averaged, and with what weight."""
    account, refuted, estimate, doubted = case.standing.account, False, case.tokens, 1.0
    if (claim := case.claim) and not case.trusted:
        account = credit.with_comparison(account, claim, full)
        alone = credit.with_comparison(
            credit.with_evidence(Account(), claim, claim.tokens)[0], claim, full
        )
        refuted = credit.is_refuted(account, alone)
        shown = min(max(credit.level(alone), 0.0), 1.0)
        estimate = round(case.tokens * shown * shown)
        # With the benefit of the doubt, so that noise does not make honest miners' weights unequal.
        doubted = credit.paid_share(credit.level(account, credit.CLEARLY))
    confidence = round(credit.confidence(account) * MICRO)
    if case.harmful or refuted:
        forfeited = case.standing.model_copy(update={"account": Account(), "refuted": True})
        reason = Reason.HARMFUL if case.harmful else Reason.UNPROVEN
        return _Ruling(reason, forfeited, estimate=estimate, confidence=confidence)
    left_out = case.standing.refuted and not case.proven
    standing = case.standing.model_copy(update={"account": account, "refuted": left_out})
    if left_out:
        return _Ruling(Reason.PROBATION, standing, estimate=estimate, confidence=confidence)
    helpfulness = 1.0 if case.trusted else harm.helpfulness(case.probe, usual)
    weight = max(1, ceil(backed * doubted * helpfulness * harm.restraint(case.probe, usual)))
    reason = Reason.ACCEPTED if case.proven else Reason.GRACE
    return _Ruling(reason, standing, weight, estimate=estimate, confidence=confidence)


def _pay(case: _Case, ruling: _Ruling, odds: float) -> _Ruling:
    account = ruling.standing.account
    due = credit.credit_due(account)
    if case.trusted:
        due = max(case.tokens, account.claimed - account.paid)
    paid = account.model_copy(update={"paid": min(account.claimed, account.paid + due)})
    standing = ruling.standing.model_copy(update={"account": paid})
    return replace(ruling, standing=standing, credit=round(due * odds))


def _verdict(finding: Finding, ruling: _Ruling, total_weight: int, ceiling: int) -> Verdict:
    """An update longer than `ceiling` is scaled down to it."""
    reason, factor = ruling.reason, 0
    if ruling.weight:
        kept = min(ceiling, finding.norm)
        factor = FACTOR_UNIT * ruling.weight * kept // (total_weight * finding.norm)
        if kept < finding.norm and reason is Reason.ACCEPTED:
            reason = Reason.CLIPPED
    return Verdict(
        status=MEANINGS[reason].status,
        reason=reason,
        estimate=ruling.estimate,
        confidence=ruling.confidence,
        credit=ruling.credit,
        claimed=ruling.claimed,
        factor=factor,
        share=FACTOR_UNIT * ruling.weight // max(1, total_weight),
    )


def _totals(scoring: ScoringSpec, round_number: int, ruling: _Ruling, convicted: bool) -> Standing:
    """The standing with this round's credit, strike or ban."""
    standing = pay.with_credit(scoring, ruling.standing, ruling.credit)
    strikes = standing.strikes + (ruling.reason in _STRIKES)
    if MEANINGS[ruling.reason].status is Status.SUCCESS:
        strikes = max(0, strikes - 1)
    totals: dict[str, object] = {"strikes": strikes}
    if convicted or strikes >= scoring.strikes:
        totals |= {"banned_until": round_number + scoring.ban_rounds, "strikes": 0, "score": 0}
        totals |= {"account": Account(), "refuted": True, "harm": 0, "recent": ()}
    return standing.model_copy(update=totals)
