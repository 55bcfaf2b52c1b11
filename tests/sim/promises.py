"""What must hold in a simulation, whatever goes wrong in it."""

from collections import defaultdict
from collections.abc import Callable

from node.observe.events import Applied, Event, Judged, Void, WeightsSet
from node.protocol.reasons import Reason, Status
from node.protocol.run import Run


class BrokenPromise(AssertionError):
    """Something happened that muster promises never does."""


class Promises:
    """Watches the honest nodes' events, and notes each one that breaks a promise."""

    def __init__(self, run: Run, block: Callable[[], int]) -> None:
        self._run, self._block = run, block
        self._honest: set[str] = set()
        self._stakes: dict[str, int] = {}
        self._applied: dict[str, int] = defaultdict(int)
        self._weights: dict[int, dict[int, float]] = {}
        self._disturbed: dict[int, set[str]] = defaultdict(set)
        self._broken: list[str] = []
        self.states: dict[int, tuple[str, str]] = {}
        self.turnovers: set[int] = set()
        self.forbids_voids = False
        """For a script that tells `disturb` of every fault, with time to judge."""

    def enrol(self, hotkey: str, honest: bool, stake: int) -> None:
        self._stakes[hotkey] = stake
        self._honest |= {hotkey} if honest else set()

    def disturb(self, hotkey: str, first: int, last: int) -> None:
        """Note that a node was not fully connected between these blocks."""
        at = self._run.round_at
        for number in range(at(first).number, at(last).number + 1):
            self._disturbed[number].add(hotkey)

    def lost_disk(self, hotkey: str) -> None:
        self._applied[hotkey] = 0

    def broken(self, what: str) -> None:
        self._broken.append(f"block {self._block()}: {what}")

    def require(self) -> None:
        if self._broken:
            raise BrokenPromise(self._broken[0])

    def observe(self, hotkey: str, event: Event) -> None:
        if hotkey not in self._honest:
            return
        if isinstance(event, Applied):
            if self.states.setdefault(event.round, (event.record, event.state)) != (
                event.record,
                event.state,
            ):
                self.broken(f"round {event.round} has two states")
            if event.round <= self._applied[hotkey]:
                self.broken(f"{hotkey} applied round {event.round} again")
            self._applied[hotkey] = event.round
        elif isinstance(event, Judged):
            # A back-off follows from earlier failures, each of which has been looked at here.
            excused = event.reason in (Reason.BACKED_OFF, Reason.BLOCKED)
            failed = event.status is Status.FAIL and not excused
            if failed and self._protected(hotkey, event.round):
                self.broken(f"an honest, connected miner failed: {event.explanation}")
        elif isinstance(event, Void):
            if self.forbids_voids and self._protected(hotkey, event.round):
                self.broken(f"most of the stake is honest and connected, but {event.text()}")
        elif isinstance(event, WeightsSet):
            # A UID that changes hands between two validators' writes is left out by the later one.
            first = self._weights.setdefault(event.round, event.weights)
            if (
                first != event.weights
                and not (first.keys() ^ event.weights.keys()) & self.turnovers
            ):
                self.broken(f"validators set different weights for round {event.round}")

    def _protected(self, hotkey: str, number: int) -> bool:
        """Whether this node and most of the stake are honest and connected in a round."""
        sound = self._honest - self._disturbed[number]
        return hotkey in sound and 2 * sum(self._stakes[key] for key in sound) > sum(
            self._stakes.values()
        )
