"""Whom a launched run's chain waits for, though they are not connected.

The chain makes blocks on demand, and so waits for every node that is connected. Waiting a while for
those that are not lets a node be killed and started again without losing a round.
"""

from collections.abc import Callable, Collection, Iterable
from time import monotonic

from node.devnet.tokens import HOST

SLOW_BLOCK_SECONDS = 0.2
BRIEF_SECONDS = 10
"""A partner is gone for about so long between joining and starting."""


class Attendance:
    """The devnet's `Gate`. It knows each node by the namespace of its token."""

    def __init__(self, patience: float, clock: Callable[[], float] = monotonic) -> None:
        self._patience, self._clock = patience, clock
        self.is_held = True
        """Stops the chain until the owner's validator is up, as the rounds would be void."""
        self.is_slow = False
        """Keeps the empty rounds of a run that rests from racing by."""
        self._has_owner = self._is_over = False
        self._present: set[str] = set()
        self._absent: dict[str, float] = {}
        """Since when each partner is missed."""
        self._expected, self._began, self._last_block = 0, 0.0, 0.0

    def expect(self, returning: Iterable[str], newcomers: int) -> None:
        """`returning` were there before a restart."""
        self._began, self._expected = self._clock(), newcomers
        self._absent = dict.fromkeys(set(returning) - self._present, self._began)

    def dismiss(self) -> None:
        """The run is over, so those who leave are not missed."""
        self._is_over = True

    def note(self, connected: Collection[str]) -> None:
        partners = set(connected) - {HOST.namespace}
        absent = self._absent | dict.fromkeys(self._present - partners, self._clock())
        self._absent = {name: since for name, since in absent.items() if name not in partners}
        self._present, self._has_owner = partners, HOST.namespace in connected

    def may_make_block(self) -> bool:
        if self._is_over:
            return True
        now, patience = self._clock(), self._patience
        self._absent = {name: t for name, t in self._absent.items() if now < t + patience}
        has_come = len(self._present) + len(self._absent) >= self._expected
        if has_come or now >= self._began + patience:
            self._expected = 0
        too_soon = self.is_slow and now < self._last_block + SLOW_BLOCK_SECONDS
        if self.is_held or not self._has_owner or self._expected or self._absent or too_soon:
            return False
        self._last_block = now
        return True

    @property
    def is_alone(self) -> bool:
        return not self._present

    @property
    def missed(self) -> set[str]:
        now = self._clock()
        absent = {} if self._is_over else self._absent
        return {name for name, since in absent.items() if now > since + BRIEF_SECONDS}
