"""Tells a launched run's progress, from its validator's log and records."""

from collections import deque
from collections.abc import Callable
from statistics import median_low
from time import monotonic
from typing import Any

from node.daemon import subnet_watch
from node.following import loss_curve
from node.following.loss_curve import LossCurve
from node.protocol.head import Head
from node.protocol.outlook import outlook_of
from node.protocol.reasons import Reason
from node.protocol.record import Outcome
from node.protocol.run import Run
from node.protocol.units import MICRO
from node.rehearsal.processes import read_events
from node.results.node_folder import NodeFolder
from node.store.folder import Folder

QUIET_SECONDS = 10
"""Steps that take longer are told of before their round is decided."""
_RECORDS_AT_ONCE = 64
_WAITING = {Reason.TOO_FEW_MINERS, Reason.RUN_RESTS}


class Progress:
    """Begins where the node's folder stands, so a resumed run repeats nothing."""

    def __init__(self, run: Run, folder: Folder, say: Callable[[str], None]) -> None:
        self._node, self._say = NodeFolder(folder, run), say
        self.head = Head(run)
        self.curve = LossCurve(self.head)
        self.has_started = False
        self.is_resting = self.is_void = False
        self.fruitless = 0
        """The rounds in a row that should have changed the weights, and did not."""
        self._read = folder.log.stat().st_size if folder.log.exists() else 0
        self._is_resumed = bool(self._read)
        self._round_seconds: deque[float] = deque(maxlen=5)
        self._round_began: float | None = None
        """None in the round that a launch resumes in, of which it sees only the end."""
        self._troubles: set[str] = set()
        if folder.database.exists():
            self._add_records(lambda _: None)
        self.fruitless = 0

    def update(self) -> None:
        events, self._read = read_events(self._node.folder.log, self._read)
        for event in events:
            self._tell(event)

    def _tell(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "started":
                self._say(f"Status page: {event['page']}")
                self._add_records(self._say)
                self.has_started = True
                self._round_began = None if self._is_resumed else monotonic()
            case "applied":
                self._add_records(self._say)
            case "trained" if event["seconds"] > QUIET_SECONDS:
                self._say(f"  {event['message']}")
            case "void":
                self.fruitless, self.is_void = self.fruitless + 1, True
                self._say(event["message"])
            case "amended":
                self._say(event["message"])
            case "trouble" | "alert" if event["task"] not in (subnet_watch.TASK, loss_curve.TASK):
                if event["task"] not in self._troubles:  # Once a round is enough.
                    self._troubles.add(event["task"])
                    self._say(f"Warning: {event['message']}")

    def _add_records(self, say: Callable[[str], None]) -> None:
        with self._node.database() as database:
            while records := database.decided(self.head.round, _RECORDS_AT_ONCE):
                for record in records:
                    was_resting, self.head = self.is_resting, Head(self._node.run, record)
                    self._note(self.head)
                    if not (was_resting and self.is_resting):
                        say(self._line(self.head))

    def _note(self, head: Head) -> None:
        assert head.record
        record = head.record.body
        self.curve.add(head)
        self._troubles.clear()
        self.is_void = False
        waits = any(entry.verdict.reason in _WAITING for entry in record.entries)
        paused = head.run.spec_in(head.round).paused or self._node.folder.paused.exists()
        if (learned := record.outcome is Outcome.APPLIED) and self._round_began is not None:
            self._round_seconds.append(monotonic() - self._round_began)
        if self.has_started:
            self._round_began = monotonic()
        self.is_resting = not (learned or head.is_trained) and (waits or paused)
        self.fruitless = 0 if learned or self.is_resting else self.fruitless + 1

    def _line(self, head: Head) -> str:
        assert head.record
        record, outlook = head.record.body, outlook_of(head, head.round + 1)
        if head.is_trained and record.outcome is Outcome.EMPTY:
            return "The last updates are judged and credited."
        if self.is_resting:
            return f"round {head.round}: the run is paused, or waits for miners"
        count = len(record.accepted)
        what = {
            Outcome.APPLIED: f"held-out loss {head.loss / MICRO:.4f}"
            + " (best)" * (self.curve.best.round == head.round),
            Outcome.REWOUND: "rewound to an earlier round",
            Outcome.ROLLED_BACK: "rolled back, as it raised the loss",
            Outcome.EMPTY: "nothing learned",
        }[record.outcome]
        parts = [f"round {head.round} of {head.round + outlook.rounds_left}", what]
        parts.append(f"{count} update{'s' * (count != 1)}")
        if outlook.rounds_left and self._round_seconds:
            left = median_low(self._round_seconds) * outlook.rounds_left
            parts.append(f"about {duration(left)} left")
        return "  ".join(parts)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
