"""One UID's round, in words. `muster explain` and a node's own log both say this."""

from dataclasses import dataclass

from node.protocol.messages import steps_in
from node.protocol.reasons import MEANINGS, Reason, Status
from node.protocol.record import Entry, Record, Standing
from node.protocol.rewards import weights
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.v1.evidence import PROVEN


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

    def lines(self) -> list[str]:
        owed = f", with claims of {self.pending:,} awaiting proof" if self.pending else ""
        parts = {
            "Arrived": self.arrived,
            "Evidence": self.evidence,
            "Credit": f"{self.credit:,} tokens{owed}; chain weight {self.weight:.1%}.",
            "Banned": f"through round {self.banned_until}." if self.banned_until else "",
            "To do": self.remedy,
        }
        title = f"round {self.round}: {self.status} ({self.reason}). {self.meaning}"
        return [title, *(f"{name}: {text}" for name, text in parts.items() if text)]


def explain(record: Record, entry: Entry) -> Explanation:
    finding, verdict = entry.finding, entry.verdict
    standing = record.standings.get(finding.hotkey, Standing(registered=finding.registered))
    return Explanation(
        round=record.round,
        uid=finding.uid,
        hotkey=finding.hotkey,
        status=verdict.status,
        reason=verdict.reason,
        meaning=MEANINGS[verdict.reason].text,
        arrived=_arrived(entry),
        evidence=_evidence(record, entry),
        estimate=verdict.estimate,
        confidence=verdict.confidence / MICRO,
        credit=verdict.credit,
        pending=0 if verdict.credit else standing.arrears.tokens,
        weight=weights(record).get(finding.uid, 0.0),
        banned_until=standing.banned_until if standing.banned_until >= record.round else None,
        remedy=MEANINGS[verdict.reason].remedy,
    )


def _arrived(entry: Entry) -> str:
    finding = entry.finding
    parts = [f"a heartbeat ({finding.presence})"] if finding.presence else []
    if finding.manifest:
        parts.append(f"a commitment to manifest {finding.manifest[:12]}")
    if finding.claim:
        first, last = finding.claim[0].block, finding.claim[-1].block
        blocks = f"block {first}" if first == last else f"blocks {first} to {last}"
        parts.append(f"an update of {steps_in(finding.claim)} steps on {blocks}")
    elif finding.examined:
        parts.append("an update")
    return (", ".join(parts) or "nothing") + "."


def _evidence(record: Record, entry: Entry) -> str:
    if not (probe := entry.finding.probe):
        return ""
    return (
        f"rank statistic {probe.rank / MICRO:.2f} (chance: 0 ± {probe.rank_error / MICRO:.2f}), "
        f"or {entry.verdict.estimate:,} tokens of work; "
        f"confidence {entry.verdict.confidence / MICRO:.1f} (proven at {PROVEN:g}); "
        f"gain on decoys {probe.gain / MICRO:+.4f} ± {probe.gain_error / MICRO:.4f}; "
        f"norm {entry.finding.norm / NORM_UNIT:.3g} (typical {record.norm / NORM_UNIT:.3g})."
    )
