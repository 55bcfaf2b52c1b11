"""The run specs and records of protocol 1, and what they mean in today's terms."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from node.old_formats import format_2
from node.protocol.explanation import Explanation
from node.protocol.figures import Account, Standing
from node.protocol.messages import Accusations
from node.protocol.record import Entry, Finding, Outcome, Record, Verdict
from node.protocol.spec import RunSpec
from node.protocol.subnet_fit import SECOND_HOTKEY
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.wire import (
    Count,
    Digest,
    Document,
    Hotkey,
    Integer,
    Model,
    Signed,
    Verify,
    Versioned,
    canonical,
    parse,
    unseal,
)

PROVEN = 4.0
"""The standard deviations of evidence that proved work."""


class _Schedule(Model):
    """It had no phases for sharing and judging."""

    start_block: Count
    train_blocks: Annotated[int, Field(ge=2)]
    deliver_blocks: Annotated[int, Field(ge=2)]
    slot_blocks: Annotated[int, Field(ge=2)]
    slots: Annotated[int, Field(ge=1, le=16)]
    lead_blocks: Annotated[int, Field(ge=1)]


class _Spec(Versioned, extra="allow"):
    schedule: _Schedule


def read_spec(raw: bytes) -> RunSpec:
    old = parse(_Spec, raw)
    spec = parse(RunSpec, canonical(old.model_dump(exclude={"schedule"})))
    without_phases = old.schedule.model_dump() | {"share_blocks": 0, "judge_blocks": 0}
    schedule = spec.schedule.model_copy(update=without_phases)
    return spec.model_copy(update={"protocol": 1, "schedule": schedule})


class _Probe(Model):
    ranks: Annotated[tuple[Integer, ...], Field(min_length=4, max_length=4, fail_fast=True)]
    rank_error: Count
    gain: Integer
    gain_error: Count


class _Finding(Finding):
    probe: _Probe | None = None  # type: ignore[assignment]


class _Entry(Model):
    finding: _Finding
    verdict: Verdict


class _Arrears(Model, extra="ignore"):
    tokens: Count
    paid: Count


class _Standing(Model):
    registered: Count
    position: Count
    credit: Count
    score: Count
    strikes: Count
    banned_until: Count
    track: dict[str, Any]
    arrears: _Arrears

    def upgraded(self) -> Standing:
        """The evidence of work is left behind, as today's proof cannot add to it."""
        totals = self.model_dump(exclude={"track", "arrears"})
        account = Account(claimed=self.arrears.tokens, paid=self.arrears.paid)
        return Standing(**totals, account=account)


class _Record(Document):
    kind = "record"

    parent: Digest
    parent_round: Count
    block_hash: Digest
    data_hashes: Annotated[tuple[tuple[Count, Digest], ...], Field(fail_fast=True)]
    accusations: Accusations
    entries: Annotated[tuple[_Entry, ...], Field(fail_fast=True)]
    standings: dict[Hotkey, _Standing]
    norm: Count
    outcome: Outcome
    aggregate: Annotated[tuple[Digest, ...], Field(fail_fast=True)]
    trial_loss: Count
    loss: Count
    state: Digest


def read_record(raw: bytes, verify: Verify | None) -> Signed[Record]:
    """Every round used up one of the run's, and the tokens were not counted."""
    old = unseal(_Record, raw, verify)
    entries = [
        Entry(finding=Finding(**each.finding.model_dump(exclude={"probe"})), verdict=each.verdict)
        for each in old.body.entries
    ]
    standings = {hotkey: each.upgraded() for hotkey, each in old.body.standings.items()}
    changes = {"entries": entries, "standings": standings, "learned": old.body.round, "tokens": 0}
    return format_2.upgraded(old, changes)


def explain(record: Signed[Record], entry: Entry) -> Explanation:
    """With the figures of protocol 1's probe, which today's `Entry` has no place for."""
    told, verdict = format_2.explain(record.body, entry), entry.verdict
    if told.weight and told.hotkey == record.signer:  # Validators were given weight too.
        lost = "but the chain drops a validator's weight on itself, and so pays less or nothing"
        told = replace(told, pay=f"{told.pay[:-1]} by the weights, {lost}. {SECOND_HOTKEY}")
    entries = unseal(_Record, record.raw, None).body.entries
    if not (probe := entries[record.body.entries.index(entry)].finding.probe):
        return told
    parts = (
        f"rank statistic {sum(probe.ranks) // len(probe.ranks) / MICRO:.2f} "
        f"(chance: 0 ± {probe.rank_error / MICRO:.2f}), or {verdict.estimate:,} tokens of work",
        f"confidence {verdict.confidence / MICRO:.1f} (proven at {PROVEN:g})",
        f"gain on decoys {probe.gain / MICRO:+.4f} ± {probe.gain_error / MICRO:.4f}",
        f"norm {entry.finding.norm / NORM_UNIT:.3g} (typical {record.body.norm / NORM_UNIT:.3g})",
    )
    return replace(told, evidence="; ".join(parts) + ".")
