"""Sizing a miner's batches, so that its steps fill the time until it must commit."""

from collections import deque
from statistics import median_low

SPARE_STEPS = 1
"""Room for this many more steps is kept, in case the device slows down near the end."""


class Pace:
    """The device's recent speed. The plan is made anew before every step."""

    def __init__(self) -> None:
        self._costs: deque[float] = deque(maxlen=3)
        """Seconds for each sequence, in the last steps."""

    def note(self, sequences: int, seconds: float) -> None:
        self._costs.append(max(seconds, 1e-9) / sequences)

    def batch_size(self, sizes: range, steps: int, seconds: float) -> int:
        """For `steps` more steps in `seconds`. It is 0 if not even the smallest would fit."""
        if not self._costs:
            return sizes[0]
        if sizes[0] * (usual := median_low(self._costs)) > seconds:
            return 0
        # One slow step is believed at once, and one quick step is not.
        fitting = seconds / (steps + SPARE_STEPS) / max(usual, self._costs[-1])
        return min(max(round(fitting), sizes[0]), sizes[-1])

    def spare_seconds(self, sizes: range, steps: int, seconds: float) -> float:
        """The time that would be left over even with the largest batches."""
        cost = max(self._costs, default=seconds)
        return max(0.0, seconds - (steps + SPARE_STEPS) * sizes[-1] * cost)
