"""A chronicle as plain data, which `muster watch --json` prints and the page draws."""

from dataclasses import asdict
from typing import Any

from node.observe.chronicle import Chapter, Chronicle
from node.observe.earnings import Terms, terms_of
from node.protocol.head import Head
from node.protocol.outlook import outlook_of
from node.protocol.rewards import weights
from node.protocol.units import MICRO

RECENT_ROUNDS = 10


def report_of(chronicle: Chronicle) -> dict[str, Any]:
    if not (head := chronicle.head):
        return {"run": None, "rounds": []}
    chapters, pace, start = list(chronicle.chapters), chronicle.pace, Head(head.run)
    spans = [each.span for each in chapters]
    per_block, timing = pace.of_blocks(spans)
    ahead, recent = outlook_of(head, head.round + 1), chapters[-RECENT_ROUNDS:]
    recent_seconds = sum(pace.seconds_of(each.span, per_block) for each in recent)
    recent_tokens = sum(each.round_tokens for each in recent)
    return {
        "run": head.run.id,
        "name": head.run.spec.name,
        "netuid": head.run.spec.netuid,
        "round": head.shown_round,
        "last_round": ahead.last_round,
        "final": head.final,
        "closing": ahead.closing,
        "paused": bool(ahead.resting and ahead.rounds_left),
        "complete": chronicle.is_complete,
        "loss": head.loss / MICRO,
        "tokens": chapters[-1].tokens if chapters else start.tokens,
        "tokens_per_second": recent_tokens / recent_seconds if recent else None,
        "seconds_left": None if ahead.resting else round(ahead.blocks_left * per_block),
        "block_seconds": per_block,
        "timing": timing,
        "start": {
            "loss": start.loss / MICRO,
            "source_losses": {name: loss / MICRO for name, loss in start.source_losses.items()},
            "tokens": start.tokens,
        },
        "amendments": [asdict(change) for change in ahead.amendments],
        "miners": _miners(chronicle, head),
        "earnings": asdict(terms_for_a_newcomer(chronicle, head)),
        "rounds": [
            figures_of(each, pace.seconds_of(each.span, per_block)) | {"seconds": round(end, 3)}
            for each, end in zip(chapters, pace.ends(spans, per_block), strict=True)
        ],
    }


def figures_of(chapter: Chapter, seconds: float) -> dict[str, Any]:
    """`seconds` is the time that the round took."""
    return {
        "round": chapter.span.round,
        "void_before": chapter.span.round - chapter.span.parent_round - 1,
        "outcome": chapter.outcome,
        "loss": chapter.loss,
        "source_losses": chapter.source_losses,
        "learning_rate": chapter.learning_rate,
        "tokens": chapter.tokens,
        "round_tokens": chapter.round_tokens,
        "tokens_per_second": round(chapter.round_tokens / seconds, 3),
        "credit": chapter.credit,
        "statuses": chapter.statuses,
    }


def terms_for_a_newcomer(chronicle: Chronicle, head: Head) -> Terms:
    """The pay is that of the miners alone, as a validator's emission is its dividends."""
    per_block, _ = chronicle.pace.of_blocks(each.span for each in chronicle.chapters)
    trained = [each for each in chronicle.chapters if each.round_tokens][-RECENT_ROUNDS:]
    entries = head.record.body.entries if head.record else ()
    miners = [e.finding.hotkey for e in entries if not e.finding.validates]
    paid = (_per_day(chronicle, key) or 0 for key in miners if chronicle.totals[key].submitted)
    pool = None if chronicle.emissions is None else sum(paid)
    return terms_of(head.run.spec_in(head.round + 1), trained, per_block, pool)


def _per_day(chronicle: Chronicle, hotkey: str) -> float | None:
    emissions = chronicle.emissions
    return None if emissions is None else emissions.get(hotkey, 0) * chronicle.pace.day_blocks


def _miners(chronicle: Chronicle, head: Head) -> list[dict[str, Any]]:
    """Every hotkey that ever took part, the best paid first."""
    record = head.record.body if head.record else None
    shares = weights(record) if record else {}
    present = {e.finding.hotkey: e.finding.uid for e in record.entries} if record else {}
    found = [each for each in chronicle.totals.values() if each.submitted or each.credit]
    credit = max(1, sum(each.credit for each in found))
    return [
        {
            "hotkey": each.hotkey,
            "uid": each.uid,
            "registered": each.hotkey in present,
            "submitted": each.submitted,
            "accepted": each.accepted,
            "tokens": each.tokens,
            "credit": each.credit,
            "share": each.credit / credit,
            "weight": shares.get(each.uid, 0.0) if each.hotkey in present else 0.0,
            "emission_per_day": _per_day(chronicle, each.hotkey),
        }
        for each in sorted(found, key=lambda each: (-each.credit, -each.tokens, each.hotkey))
    ]
