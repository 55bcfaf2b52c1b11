"""What a node is doing and has seen, kept from its events. The page, metrics and MQTT read it."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from node.observe import events
from node.observe.chronicle import Chronicle
from node.observe.events import Event, Phase
from node.protocol.outlook import Outlook
from node.protocol.reasons import Status
from node.protocol.record import Record
from node.protocol.units import MICRO
from node.protocol.voids import Cause

SHOWN_ROUNDS = 16


class Board:
    """An event sink that keeps the node's current status and its recent history."""

    def __init__(
        self, role: str, hotkey: str, healthy: Callable[[], bool], paused: Callable[[], bool]
    ) -> None:
        self.role, self.hotkey, self.healthy, self.paused = role, hotkey, healthy, paused
        self.version = version("muster-node")
        self.round, self.phase, self.in_sync = 0, Phase.STARTING, False
        self.record: Record | None = None
        """That of the newest round. A closing record is no round, and only changes the pay."""
        self.chronicle = Chronicle()
        self.counts: Counter[type[Event]] = Counter()
        self.verdicts: Counter[Status] = Counter()
        # This count starts at zero, since an alert on its increase would miss the first failures.
        self.trouble_counts = Counter({"pushing to the Hub": 0, "learning": 0})
        self.void_causes = Counter(dict.fromkeys(Cause, 0))
        self.training_seconds = 0.0
        self.traffic = {"sent": 0, "received": 0}
        self._last: dict[type[Event], tuple[float, Any]] = {}
        self._troubles: dict[str, dict[str, Any]] = {}
        self._spent = dict.fromkeys(Phase, 0.0)
        self._began = self._since = time.monotonic()
        self._bytes: deque[dict[str, int]] = deque(maxlen=SHOWN_ROUNDS)
        self._openings: deque[tuple[float, int]] = deque(maxlen=SHOWN_ROUNDS)

    def __call__(self, event: Event) -> None:
        if isinstance(event, events.Recorded):
            self.chronicle.add(event.head)
        if isinstance(event, events.Recorded | events.Applied | events.Judged) and event.closing:
            return self._note_closing(event)
        self.counts[type(event)] += 1
        self._last[type(event)] = time.time(), event
        match event:
            case events.Entered():
                self._spent, self._since = self.phase_seconds(), time.monotonic()
                self.round, self.phase = event.round, event.phase
            case events.Synced():
                self.in_sync = event.in_sync
            case events.Opened():
                self._note_opening(event.block)
            case events.Recorded() if not self.record or event.record.round > self.record.round:
                self.record = event.record
            case events.EmissionRead():
                self.chronicle.note_chain(event.emissions, event.block_seconds)
            case events.Applied():
                self.chronicle.note_times({event.round: time.time()})
                totals = {"sent": event.bytes_sent, "received": event.bytes_received}
                moved = {way: total - self.traffic[way] for way, total in totals.items()}
                self._bytes.append({"round": event.round, **moved})
                self.traffic = totals
            case events.Trained():
                self.training_seconds += event.seconds
            case events.Judged():
                self.verdicts[event.status] += 1
            case events.Void():
                self.void_causes[event.cause] += 1
            case events.Trouble():
                self.trouble_counts[event.task] += 1
                self._troubles[event.task] = {"error": event.error, "time": time.time()}
                if isinstance(event, events.Alert):
                    self._troubles[event.task]["remedy"] = event.remedy

    def _note_closing(self, event: Event) -> None:
        """The last round keeps its statuses, and gets its pay."""
        if isinstance(event, events.Judged):
            last = self._last.get(events.Judged, (0, event))[1]
            paid = replace(event, round=last.round, status=last.status, reason=last.reason)
            self._last[events.Judged] = time.time(), paid

    def _note_opening(self, block: int) -> None:
        if not self._openings or block > self._openings[-1][1]:
            self._openings.append((time.monotonic(), block))

    def _seconds_left(self, outlook: Outlook) -> int | None:
        """At the recent pace of blocks. The oldest opening is left out: a node starts mid-round."""
        if not outlook.rounds_left:
            return 0
        if outlook.resting or len(self._openings) < 3:
            return None
        (began, first), (ended, last) = self._openings[1], self._openings[-1]
        seconds = outlook.blocks_left * (ended - began) / (last - first)
        return max(0, round(seconds - (time.monotonic() - ended)))

    def _outlook(self) -> dict[str, Any]:
        """The run's totals, and what lies ahead of it."""
        record, ahead = self.record, self.last(events.Opened, "outlook")
        losses = record.source_losses if record else {}
        return {
            "round": min(self.round, (ahead and ahead.last_round) or self.round),
            "closing": bool(ahead and ahead.closing),
            "rounds": ahead.rounds if ahead else self.last(events.Started, "rounds"),
            "tokens": record.tokens if record else None,
            "source_losses": {name: loss / MICRO for name, loss in losses.items()},
            "learning_rate": ahead and ahead.learning_rate,
            "rounds_left": ahead and ahead.rounds_left,
            "seconds_left": ahead and self._seconds_left(ahead),
            "run_paused": bool(ahead and ahead.resting and ahead.rounds_left),
            "amendments": [asdict(change) for change in ahead.amendments] if ahead else [],
        }

    def last(self, kind: type[Event], field: str) -> Any:
        """A field of the newest event of this kind, or None."""
        return getattr(self._last[kind][1], field) if kind in self._last else None

    def when(self, kind: type[Event]) -> float | None:
        return self._last[kind][0] if kind in self._last else None

    def phase_seconds(self) -> dict[Phase, float]:
        return self._spent | {self.phase: self._spent[self.phase] + time.monotonic() - self._since}

    def statuses(self) -> dict[Status, int]:
        found = (
            Counter(entry.verdict.status for entry in self.record.entries) if self.record else {}
        )
        return {status: found.get(status, 0) for status in Status}

    def status(self) -> dict[str, Any]:
        statuses, judged = self.statuses(), self._last.get(events.Judged)
        void = self._last.get(events.Void)
        registered = sum(statuses.values())
        return {
            "version": self.version,
            "pid": os.getpid(),
            "uptime_seconds": round(time.monotonic() - self._began),
            "role": self.role,
            "hotkey": self.hotkey,
            "uid": self.last(events.Started, "uid"),
            "run": self.last(events.Started, "run"),
            "run_name": self.last(events.Started, "run_name"),
            "device": self.last(events.Equipped, "device"),
            "hardware": self.last(events.Equipped, "hardware"),
            "precision": self.last(events.Equipped, "precision"),
            **self._outlook(),
            "decided_round": self.record.round if self.record else 0,
            "progress": self.record.learned if self.record else 0,
            "phase": self.phase,
            "healthy": self.healthy(),
            "in_sync": self.in_sync,
            "paused": self.paused(),
            "reachable": self.last(events.Dialled, "reachable"),
            "loss": self.record.loss / MICRO if self.record else None,
            "training_loss": self.last(events.Trained, "loss"),
            "tokens_per_second": self.last(events.Trained, "tokens_per_second"),
            "last_verdict": asdict(judged[1]) if judged else None,
            "last_void": asdict(void[1]) if void else None,
            "peers": {
                "registered": registered,
                "alive": registered - statuses[Status.NOT_ALIVE],
                "statuses": statuses,
            },
            "bytes": self.traffic,
            "phase_seconds": {phase: round(s, 3) for phase, s in self.phase_seconds().items()},
            "troubles": self._troubles,
        }

    def details(self) -> dict[str, Any]:
        """What a node adds to the page of its run."""
        return self.status() | {"traffic": list(self._bytes)}
