"""A run's history, gathered from its decided records, for a node's page and for `muster watch`.

A record gives a round's statuses, and the record after it reviews and credits that round's updates.
The chronicle joins the two, so that each round has its own pay.
"""

import json
import zlib
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from node.observe.pace import DAY_SECONDS, Pace, Span
from node.protocol.head import Head
from node.protocol.reasons import Reason, Status
from node.protocol.record import Outcome, Record, Result
from node.protocol.rules import Rules
from node.protocol.units import MICRO
from node.protocol.verdicts.rulings import tokens_of
from node.protocol.wire import Signed

MOST_ROUNDS = 50_000
KEPT_ENTRIES = 8192
"""The newest records are kept whole, for their evidence, up to this many UIDs' entries in all."""


class Cell(NamedTuple):
    """One UID's round. The page reads these as lists."""

    uid: int
    holder: int
    """The hotkey's place in `Chronicle.totals`."""
    reason: Reason
    claimed: int
    credit: int | None
    """None while the update is still to be judged."""
    review: Result | None


@dataclass
class Totals:
    """What one hotkey has done and earned."""

    hotkey: str
    place: int
    uid: int
    submitted: int = 0
    accepted: int = 0
    tokens: int = 0
    credit: int = 0


@dataclass
class Chapter:
    """One decided round."""

    span: Span
    outcome: Outcome
    loss: float
    source_losses: dict[str, float]
    learning_rate: float
    round_tokens: int
    """Those that went into the model in this round."""
    tokens: int
    """The sum of `round_tokens` so far, which never falls."""
    miners_tokens: int
    """Those of `round_tokens` that compete for the pay, which a validator's do not."""
    statuses: dict[Status, int]
    credit: int | None = None
    packed_cells: bytes = b""

    @property
    def cells(self) -> bytes:
        """A list of `Cell`, as JSON."""
        return zlib.decompress(self.packed_cells)

    def set_cells(self, cells: Collection[Cell]) -> None:
        credits = [cell.credit for cell in cells]
        self.credit = None if None in credits else sum(filter(None, credits))
        self.packed_cells = zlib.compress(json.dumps(list(cells), separators=(",", ":")).encode())


class Chronicle:
    """Takes decided records in order. It may begin late or have gaps, and then says so."""

    def __init__(self) -> None:
        self.head: Head | None = None
        self.chapters: deque[Chapter] = deque(maxlen=MOST_ROUNDS)
        self.totals: dict[str, Totals] = {}
        self.records: deque[Signed[Record]] = deque()
        self.is_complete = True
        self.pace = Pace()
        self.emissions: dict[str, float] | None = None
        """Hotkey -> what the chain pays it for each block."""
        self.revision = 0
        """Counts the changes, so that a page loads the history only when there is news."""
        self._newest_cells: dict[tuple[int, int], Cell] = {}
        """By UID and registration block, which a swap of the hotkey keeps."""

    def note_chain(self, emissions: dict[str, float], block_seconds: float | None) -> None:
        if not (block_seconds and 0.001 <= block_seconds <= DAY_SECONDS):  # The chain may lie.
            block_seconds = None
        self.revision += (emissions, block_seconds) != (self.emissions, self.pace.block_seconds)
        self.emissions, self.pace.block_seconds = emissions, block_seconds

    def note_times(self, applied: dict[int, float]) -> None:
        self.pace.seen |= applied
        self.revision += 1

    def add(self, head: Head) -> None:
        """A head without a record begins the run. One that is no newer than the last is ignored."""
        parent = self.head or self._begin(head)
        if not head.record or head.round <= parent.round:
            return
        record = head.record.body
        follows = record.parent_pointer == parent.pointer
        self.is_complete &= follows
        if follows and head.run.is_current and self.chapters:
            self._review_newest(record)
        for entry in record.entries:
            totals = self._totals_of(entry.finding.hotkey, entry.finding.uid)
            totals.uid = entry.finding.uid
            totals.submitted += entry.finding.manifest is not None
            totals.accepted += entry.is_accepted
            totals.credit += entry.verdict.credit
        if not head.is_closing:
            self._add_chapter(head, record, parent if follows else None)
        self.records.append(head.record)
        while len(self.records) > max(3, KEPT_ENTRIES // max(4, len(record.entries))):
            self.records.popleft()
        self.head, self.revision = head, self.revision + 1

    def _begin(self, head: Head) -> Head:
        self.head, self.revision = Head(head.run), self.revision + 1
        for line in head.carried.ledger if head.carried else ():
            self.totals[line.hotkey] = Totals(place=len(self.totals), **line.model_dump())
        return self.head

    def _totals_of(self, hotkey: str, uid: int) -> Totals:
        if hotkey not in self.totals:
            self.totals[hotkey] = Totals(hotkey, len(self.totals), uid)
        return self.totals[hotkey]

    def _review_newest(self, after: Record) -> None:
        later = {(e.finding.uid, e.finding.registered): e.verdict for e in after.entries}
        cells = []
        for holder, cell in self._newest_cells.items():
            credit, review = (v.credit, v.review) if (v := later.get(holder)) else (0, None)
            cells.append(cell._replace(credit=credit, review=review.result if review else None))
        if cells:
            self.chapters[-1].set_cells(cells)
        self._newest_cells = {}

    def _add_chapter(self, head: Head, record: Record, parent: Head | None) -> None:
        run, spec = head.run, head.run.spec_in(record.round)
        round_tokens = miners_tokens = 0
        self._newest_cells = {}
        for entry in record.entries:
            finding, verdict = entry.finding, entry.verdict
            totals, claimed = self.totals[finding.hotkey], tokens_of(spec, finding)
            if entry.is_accepted and record.outcome is Outcome.APPLIED:
                totals.tokens += claimed
                round_tokens += claimed
                miners_tokens += 0 if finding.validates else claimed
            # Earlier protocols credited an update in its own record.
            credit = None if verdict.pending else 0 if run.is_current else verdict.credit
            cell = Cell(finding.uid, totals.place, verdict.reason, claimed, credit, None)
            self._newest_cells[finding.uid, finding.registered] = cell
        before = self.chapters[-1].tokens if self.chapters else Head(run).tokens
        counts = Counter(entry.verdict.status for entry in record.entries)
        opens = run.round(record.parent_round + 1).opens
        blocks = max(1, run.round(record.round).tally - opens)
        # Without the parent, the round's first rate is found by counting back from its end.
        taken = 0 if parent or record.outcome is not Outcome.APPLIED else spec.training.inner_steps
        chapter = Chapter(
            span=Span(record.parent_round, record.round, opens - run.round(1).opens, blocks),
            outcome=record.outcome,
            loss=record.loss / MICRO,
            source_losses={name: loss / MICRO for name, loss in record.source_losses.items()},
            learning_rate=Rules.of(run, record.round).learning_rate(parent or head, -taken),
            round_tokens=round_tokens,
            tokens=max(before + round_tokens, 0 if parent else record.tokens),
            miners_tokens=miners_tokens,
            statuses={status: counts[status] for status in Status},
        )
        chapter.set_cells(self._newest_cells.values())
        self.chapters.append(chapter)
