"""Noticing a run that goes on deciding rounds, while its model or its miners gain nothing."""

from node.protocol.record import Outcome, Record
from node.protocol.run import Run

UNCHANGED_ROUNDS = 3
UNPAID_ROUNDS = 5
"""After the grace rounds, in which no pay is to be expected."""
REMEDY = (
    "`muster explain UID` says why for each miner. If they train and are not proven, "
    "try the spec's settings with `muster rehearse SPEC`."
)


class IdleRounds:
    """Counts the decided rounds in a row that changed no weights, and those that paid nobody."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._unchanged = self._unpaid = 0

    def after(self, record: Record) -> str | None:
        """Count this record. Returns a warning for the operator, if one is due."""
        spec = self._run.spec_in(record.round)
        if record.rewind or self._run.rests(
            record.round, record.learned - (record.outcome is Outcome.APPLIED)
        ):
            return None
        learned = record.outcome is Outcome.APPLIED
        self._unchanged = 0 if learned else self._unchanged + 1
        if any(entry.verdict.credit for entry in record.entries):
            self._unpaid = 0
        elif record.round > spec.scoring.grace_rounds:
            self._unpaid += 1
        if self._unchanged >= UNCHANGED_ROUNDS:
            what = "averaged nobody" if record.outcome is Outcome.EMPTY else "kept no aggregate"
            return f"the run is not learning: it has {what} for {self._unchanged} rounds. {REMEDY}"
        if self._unpaid >= UNPAID_ROUNDS:
            return f"the run has paid nobody for {self._unpaid} rounds. {REMEDY}"
        return None
