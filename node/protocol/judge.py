"""Verdicts and running totals, as an exact function of the parent and the findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from node.protocol.calibration import estimate_work, expected_rank, implied_signal
from node.protocol.messages import Presence, steps_in
from node.protocol.reasons import MEANINGS, Reason, Status
from node.protocol.record import FACTOR_UNIT, MICRO, Entry, Finding, Head, Probe, Standing, Verdict

PROVEN = 4.0
"""Standard deviations of evidence that prove work. Chance reaches them once in 30,000 rounds."""
MEMORY = 0.9
"""The share of evidence that lasts from one judged round to the next."""
CLEARLY = 3.0
"""Standard errors of doubt that a miner is given before a round counts against it."""
LEAST_SHARE = 0.3
"""An update is unproven if it clearly shows less than this share of what its peers' show."""
REPEATED_HARM = 6.0
"""Standard errors of harm, summed over rounds, that count like one clear case."""

_STRIKES = {Reason.MALFORMED, Reason.NON_FINITE, Reason.HARMFUL}
_WITHOUT_UPDATE = {
    None: Reason.SILENT,
    Presence.TRAINING: Reason.NO_SUBMISSION,
    Presence.PAUSED: Reason.PAUSED,
    Presence.SYNCING: Reason.SYNCING,
    Presence.VALIDATING: Reason.VALIDATING,
}


@dataclass(frozen=True)
class Judgement:
    entries: tuple[Entry, ...]
    standings: dict[str, Standing]
    norm: int


@dataclass(frozen=True)
class _Reading:
    """One probe, added to its miner's history."""

    work: float
    rank: float
    error: float
    evidence: float
    variance: float
    harm: float
    harmful: bool

    @property
    def confidence(self) -> float:
        return self.evidence / sqrt(self.variance)


@dataclass(frozen=True)
class _Terms:
    """What holds for all miners in a round."""

    grace: bool
    round_tokens: int
    sampling: float
    """Submissions per judged update. It scales the pay, so that the cap costs nobody anything."""
    best_signal: float
    """Sets the pay. Claiming more than one did can only lower a signal, so the best is honest."""
    usual_signal: float
    """Sets the bar for FAIL. One outlier cannot raise it."""


@dataclass(frozen=True)
class _Ruling:
    reason: Reason
    standing: Standing
    estimate: int = 0
    confidence: int = 0
    credit: int = 0
    weight: int = 0


def judge(
    parent: Head, round_number: int, findings: Sequence[Finding], convicts: set[str]
) -> Judgement:
    before = {f.hotkey: parent.standing(f.hotkey, f.registered) for f in findings}
    readings = {f.hotkey: _read(parent, f, f.probe, before[f.hotkey]) for f in findings if f.probe}
    terms = _terms(parent, findings, list(readings.values()))
    rulings = [
        _rule(f, readings[f.hotkey], before[f.hotkey], terms)
        if f.probe
        else _Ruling(f.obstacle or _WITHOUT_UPDATE[f.presence], before[f.hotkey])
        for f in findings
    ]
    cases = list(zip(findings, rulings, strict=True))
    norm = weighted_median([(f.norm, r.weight) for f, r in cases if r.weight]) or parent.norm
    ceiling = int(norm * parent.run.spec.scoring.clip_ratio)
    total = sum(ruling.weight for ruling in rulings)
    entries = tuple(Entry(finding=f, verdict=_verdict(f, r, total, ceiling)) for f, r in cases)

    # A ban outlives a deregistration, or registering again would end it.
    standings = {
        hotkey: Standing(registered=known.registered, banned_until=known.banned_until)
        for hotkey, known in parent.standings.items()
        if known.banned_until > round_number
    }
    for finding, ruling in cases:
        after = _account(parent, round_number, ruling, finding.hotkey in convicts)
        if after != Standing(registered=finding.registered):
            standings[finding.hotkey] = after
    return Judgement(entries, standings, norm)


def weighted_median(pairs: Sequence[tuple[int, int]]) -> int:
    """The lower median of (value, weight) pairs, or 0 if there are none."""
    remaining = sum(weight for _, weight in pairs)
    for value, weight in sorted(pairs):
        if (remaining := remaining - 2 * weight) <= 0:
            return value
    return 0


def _read(parent: Head, finding: Finding, probe: Probe, before: Standing) -> _Reading:
    spec = parent.run.spec
    harm = (-probe.gain - spec.scoring.harm_margin * MICRO) / probe.gain_error
    # Good rounds pay off earlier harm, but build no store of goodwill.
    harm_so_far = min(max(0.0, MEMORY * before.harm / MICRO + harm), 2 * REPEATED_HARM)
    return _Reading(
        work=steps_in(finding.claim) / spec.training.inner_steps,
        rank=probe.rank / MICRO,
        error=probe.rank_error / MICRO,
        evidence=MEMORY * before.evidence / MICRO + probe.rank / probe.rank_error,
        variance=MEMORY * MEMORY * before.variance / MICRO + 1,
        harm=harm_so_far,
        harmful=harm >= CLEARLY or (harm > 0 and harm_so_far >= REPEATED_HARM),
    )


def _terms(parent: Head, findings: Sequence[Finding], readings: list[_Reading]) -> _Terms:
    spec = parent.run.spec
    useful = [r for r in readings if not r.harmful]
    # Half an error is taken off, since the best of several noisy figures is too high.
    signals = [implied_signal(r.rank - r.error / 2, r.work) for r in useful]
    proven = sorted(s for s, r in zip(signals, useful, strict=True) if r.confidence >= PROVEN)
    passed_over = sum(f.obstacle is Reason.OVER_CAP for f in findings)
    return _Terms(
        grace=parent.round < spec.scoring.grace_rounds,
        round_tokens=spec.training.inner_steps * spec.step_tokens,
        sampling=1 + passed_over / spec.scoring.max_updates,
        # Below this floor, all that the best signal shows is noise.
        best_signal=max([*signals, 0.5 / sqrt(spec.scoring.samples)]),
        usual_signal=proven[(len(proven) - 1) // 2] if proven else 0.0,
    )


def _rule(finding: Finding, reading: _Reading, before: Standing, terms: _Terms) -> _Ruling:
    def tokens(rank: float) -> int:
        return round(estimate_work(rank, reading.work, terms.best_signal) * terms.round_tokens)

    estimate = tokens(reading.rank)
    owed, evidence = before.owed + round(estimate * terms.sampling), reading.evidence
    # With the benefit of the doubt, so that noise does not make honest miners' weights unequal.
    weight = terms.round_tokens if terms.grace else tokens(reading.rank + 2 * reading.error)
    bar = LEAST_SHARE * expected_rank(reading.work, terms.usual_signal)
    credit = 0
    if reading.harmful or reading.rank + CLEARLY * reading.error < bar:
        reason = Reason.HARMFUL if reading.harmful else Reason.UNPROVEN
        weight, owed, evidence = 0, min(owed, before.owed, 0), min(evidence, 0.0)
    elif reading.confidence >= PROVEN and weight > 0:
        reason, credit, owed = Reason.ACCEPTED, max(owed, 0), min(owed, 0)
    elif terms.grace:
        reason = Reason.GRACE
    else:
        reason, weight = Reason.PROBATION, 0
    totals = {
        "position": finding.claim[-1].block,
        # Bounded, so that a long bad streak can be worked off in a few rounds.
        "evidence": round(max(evidence, -PROVEN) * MICRO),
        "variance": round(reading.variance * MICRO),
        "harm": round(reading.harm * MICRO),
        "owed": max(owed, -terms.round_tokens),
    }
    confidence = round(reading.confidence * MICRO)
    return _Ruling(reason, before.model_copy(update=totals), estimate, confidence, credit, weight)


def _verdict(finding: Finding, ruling: _Ruling, total_weight: int, ceiling: int) -> Verdict:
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
        factor=factor,
    )


def _account(parent: Head, round_number: int, ruling: _Ruling, convicted: bool) -> Standing:
    rules, standing = parent.run.spec.scoring, ruling.standing
    strikes = standing.strikes + (ruling.reason in _STRIKES)
    if MEANINGS[ruling.reason].status is Status.SUCCESS:
        strikes = max(0, strikes - 1)
    span = rules.average_rounds
    totals = {
        "credit": standing.credit + ruling.credit,
        "score": (standing.score * (span - 1) + ruling.credit * MICRO) // span,
        "strikes": strikes,
    }
    if convicted or strikes >= rules.strikes:
        until = round_number + rules.ban_rounds
        totals |= {"banned_until": until, "strikes": 0, "score": 0, "harm": 0}
    return standing.model_copy(update=totals)
