"""Who has earned what over a whole run, added up from its records."""

import csv
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, fields
from typing import IO, Any

from node.protocol.errors import Unavailable
from node.protocol.head import Head
from node.protocol.reasons import Status
from node.protocol.record import Outcome, Record
from node.protocol.run import Run
from node.protocol.verdicts.rulings import tokens_of
from node.protocol.wire import Signed
from node.results.published import require_parent
from node.tables import table


@dataclass
class Line:
    """One hotkey's totals. They outlast a ban, a deregistration and a change of UID."""

    hotkey: str
    uid: int
    """The last that it had."""
    submitted: int = 0
    """The rounds in which it committed an update."""
    accepted: int = 0
    tokens: int = 0
    """Claimed by its updates that went into the model."""
    credit: int = 0
    """The tokens of work that it was paid for."""
    share: float = 0.0
    """Of all credit."""


class Ledger:
    """Takes a run's decided records in order. A migrated run's totals include the earlier run's."""

    def __init__(self, run: Run) -> None:
        self.head = Head(run)
        earlier = self.head.carried.ledger if self.head.carried else ()
        self._lines = {line.hotkey: Line(**line.model_dump()) for line in earlier}

    def add(self, record: Signed[Record]) -> None:
        body, run = record.body, self.head.run
        if body.parent_round > self.head.round:
            raise Unavailable(
                f"the record of round {body.parent_round} is not here, and a total needs them "
                "all: name the --repo of a validator that has published the whole run"
            )
        require_parent(body, self.head.pointer)
        for entry in body.entries:
            finding, verdict = entry.finding, entry.verdict
            line = self._lines.setdefault(finding.hotkey, Line(finding.hotkey, finding.uid))
            line.uid = finding.uid
            line.submitted += finding.manifest is not None
            line.accepted += (accepted := verdict.status is Status.SUCCESS)
            line.credit += verdict.credit
            if accepted and body.outcome is Outcome.APPLIED:
                line.tokens += tokens_of(run.spec_in(body.round), finding)
        self.head = Head(run, record)

    def lines(self) -> list[Line]:
        """Of the hotkeys that ever took part, the best paid first."""
        found = [line for line in self._lines.values() if line.submitted or line.credit]
        total = sum(line.credit for line in found)
        for line in found:
            line.share = line.credit / max(1, total)
        return sorted(found, key=lambda line: (-line.credit, -line.tokens, line.hotkey))

    def as_json(self) -> dict[str, Any]:
        lines, record = self.lines(), self.head.record
        pending = record.body.pending if record else []
        return {
            "run": self.head.run.id,
            "round": self.head.shown_round,
            "final": self.head.final,
            "tokens": sum(line.tokens for line in lines),
            "credit": sum(line.credit for line in lines),
            "to_judge": sum(entry.verdict.claimed or 0 for entry in pending),
            "hotkeys": list(map(asdict, lines)),
        }

    def write_csv(self, out: IO[str]) -> None:
        """No cell can be a formula: a record's hotkeys are letters and digits, the rest numbers."""
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(field.name for field in fields(Line))
        writer.writerows((*astuple(line)[:-1], f"{line.share:.9f}") for line in self.lines())

    def table(self) -> Iterator[str]:
        totals, head = self.as_json(), self.head
        when = "which is complete" if head.final else "so far"
        number = head.shown_round
        yield f"Run {head.run.id[:12]} ({head.run.spec.name}), {when}: up to round {number}"
        if waiting := totals["to_judge"]:
            yield f"That round's claims of {waiting:,} tokens are still to be judged and credited."
        yield ""
        header, rows = [field.name for field in fields(Line)], []
        for line in self.lines():
            counts = (f"{count:,}" for count in astuple(line)[1:-1])
            rows.append([line.hotkey, *counts, f"{line.share:.2%}"])
        rows.append(["total", "", "", "", f"{totals['tokens']:,}", f"{totals['credit']:,}", ""])
        yield table(header, rows, numbers=header[1:])
