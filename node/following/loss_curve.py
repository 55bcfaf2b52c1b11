"""A run's held-out loss from round to round: where it was lowest, and whether it keeps rising."""

from typing import NamedTuple

from node.protocol.amendments import data_of
from node.protocol.head import Head
from node.protocol.record import Outcome
from node.protocol.spec import DataSpec
from node.protocol.units import MICRO

LEAST_PATIENCE = 3
PATIENCE_SHARE = 5
"""A long run may stay above its lowest loss for a fifth of the rounds that led there."""
MARGIN, LEAST_MARGIN = 0.01, MICRO // 200
"""As a share of the lowest loss, and in millionths of a nat. Less is noise."""
TASK = "the held-out loss"
REMEDY = (
    "`muster export --best` writes the best round's model. The run's owner can end the run, lower "
    "its learning rate or add data, with `muster amend`."
)


class Point(NamedTuple):
    """What the curve keeps of a round, as a whole record can be large."""

    round: int
    loss: int
    progress: int
    data: tuple[DataSpec, str]

    @classmethod
    def of(cls, head: Head) -> "Point":
        return cls(head.round, head.loss, head.progress, data_of(head.run.spec_in(head.round)))


class LossCurve:
    """Takes decided heads in order. Losses on different data are never compared."""

    def __init__(self, start: Head) -> None:
        self.best = Point.of(start)
        self._above: list[int] = []
        """The newest losses in a row that are clearly above the best."""

    def add(self, head: Head) -> None:
        if head.record and head.record.body.rewind:
            self._above = []
        if not (head.record and head.record.body.outcome is Outcome.APPLIED):
            return  # Its loss was not measured, but taken over from its parent.
        if (now := Point.of(head)).data != self.best.data or now.loss < self.best.loss:
            self.best = now
        is_above = head.loss - self.best.loss > max(MARGIN * self.best.loss, LEAST_MARGIN)
        self._above = [*self._above, head.loss] if is_above else []

    @property
    def rise(self) -> str | None:
        """In words, if the loss has stayed above its lowest for a while and is not coming back."""
        above, best = self._above, self.best
        patience = max(LEAST_PATIENCE, best.progress // PATIENCE_SHARE)
        if len(above) < patience or above[-1] <= above[-patience]:
            return None
        return (
            f"it keeps rising, from {best.loss / MICRO:.4f} in round {best.round} to "
            f"{above[-1] / MICRO:.4f}, as when a model learns its data by heart"
        )
