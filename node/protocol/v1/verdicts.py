"""Verdicts and running totals, as an exact function of the parent and the findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil

from node.protocol.reasons import MEANINGS, WITHOUT_UPDATE, Reason, Status
from node.protocol.record import Entry, Finding, Head, Verdict
from node.protocol.rules import Verdicts
from node.protocol.units import FACTOR_UNIT, MICRO
from node.protocol.v1.calibration import estimate_work, expected_rank, weighted_median
from node.protocol.v1.credit import accrue, credit_due
from node.protocol.v1.evidence import (
    CLEARLY,
    PROVEN,
    Reading,
    expecting,
    helpfulness,
    level,
    read,
    reference_signal,
    usual_signal,
)
from node.protocol.v1.figures import Arrears, Probe, Standing, Track

LEAST_SHARE = 0.25
"""An update is unproven if it clearly shows less than this share of what its peers' show."""

_STRIKES = {Reason.MALFORMED, Reason.NON_FINITE, Reason.HARMFUL}


@dataclass(frozen=True)
class _Ruling:
    """The decision on one UID, before its weight is set against the others'."""

    reason: Reason
    standing: Standing
    estimate: int = 0
    confidence: int = 0
    credit: int = 0
    weight: int = 0


def give_verdicts(
    parent: Head, round_number: int, findings: Sequence[Finding], convicts: set[str]
) -> Verdicts:
    before = {f.hotkey: parent.standing(f.hotkey, f.registered, Standing) for f in findings}
    spec = parent.run.spec
    readings = {
        f.hotkey: read(spec, f.claim, f.probe, before[f.hotkey].track)
        for f in findings
        if isinstance(f.probe, Probe)
    }
    # Pay is scaled by the submissions per judged update, so that the cap costs nobody anything.
    sampling = 1 + sum(f.obstacle is Reason.OVER_CAP for f in findings) / spec.scoring.max_updates
    grace = _in_grace(parent, readings.values())
    rulings = [
        _rule(parent, f, readings, before[f.hotkey], sampling, grace)
        if f.probe
        else _Ruling(f.obstacle or WITHOUT_UPDATE[f.presence], before[f.hotkey])
        for f in findings
    ]
    cases = list(zip(findings, rulings, strict=True))
    norm = weighted_median([(f.norm, r.weight) for f, r in cases if r.weight], parent.norm)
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
    return Verdicts(entries, {**standings}, norm)


def _in_grace(parent: Head, readings: Iterable[Reading]) -> bool:
    """Whether unproven updates are still averaged, as they are until some miner is proven.

    A new model gives the proof no signal, and would otherwise never train.
    """
    rounds = parent.run.spec.scoring.grace_rounds
    credited = any(standing.credit for standing in parent.standings.values())
    proven = credited or any(reading.confidence >= PROVEN for reading in readings)
    return parent.round < rounds or (rounds > 0 and not proven)


def _rule(
    parent: Head,
    finding: Finding,
    readings: dict[str, Reading],
    before: Standing,
    sampling: float,
    grace: bool,
) -> _Ruling:
    spec, reading = parent.run.spec, readings[finding.hotkey]
    peers = [
        other for key, other in readings.items() if key != finding.hotkey and not other.harmful
    ]
    signal = reference_signal(peers, spec.scoring.samples)
    track = expecting(reading, signal)
    round_tokens = spec.training.inner_steps * spec.step_tokens

    def tokens(rank: float) -> int:
        return round(estimate_work(rank, reading.work, signal) * round_tokens)

    proven = reading.confidence >= PROVEN
    # With the benefit of the doubt, so that noise does not make honest miners' weights unequal.
    weight = round_tokens if grace else tokens(reading.rank + 2 * reading.error)
    weight = ceil(weight * helpfulness(reading, peers))
    arrears = accrue(before.arrears, reading, signal, round(reading.work * round_tokens * sampling))
    bar = LEAST_SHARE * expected_rank(reading.work, usual_signal(peers))
    idle_now = reading.rank + CLEARLY * reading.error < bar
    idle_all_along = not proven and level(track, doubt=CLEARLY) < LEAST_SHARE
    credit = 0
    if reading.harmful or idle_now or idle_all_along:
        reason, weight, arrears = (
            Reason.HARMFUL if reading.harmful else Reason.UNPROVEN,
            0,
            Arrears(),
        )
        if reading.harmful or idle_now:  # Earlier work no longer vouches for this hotkey.
            track = track.model_copy(update={"evidence": min(track.evidence, 0)})
    elif proven and weight > 0:
        reason = Reason.ACCEPTED
        credit, arrears = credit_due(arrears, track, reading.work, signal)
    elif grace:
        reason = Reason.GRACE
    else:
        reason, weight = Reason.PROBATION, 0
    totals = {"position": finding.claim[-1].block, "track": track, "arrears": arrears}
    estimate, confidence = tokens(reading.rank), round(reading.confidence * MICRO)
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
        share=FACTOR_UNIT * ruling.weight // max(1, total_weight),
    )


def _account(parent: Head, round_number: int, ruling: _Ruling, convicted: bool) -> Standing:
    rules, standing = parent.run.spec.scoring, ruling.standing
    strikes = standing.strikes + (ruling.reason in _STRIKES)
    if MEANINGS[ruling.reason].status is Status.SUCCESS:
        strikes = max(0, strikes - 1)
    span = rules.average_rounds
    totals: dict[str, object] = {
        "credit": standing.credit + ruling.credit,
        "score": (standing.score * (span - 1) + ruling.credit * MICRO) // span,
        "strikes": strikes,
    }
    if convicted or strikes >= rules.strikes:
        until = round_number + rules.ban_rounds
        totals |= {
            "banned_until": until,
            "strikes": 0,
            "score": 0,
            "track": Track(),
            "arrears": Arrears(),
        }
    return standing.model_copy(update=totals)
