"""How long a run's rounds took. Records hold no time of day, only the blocks of their rounds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

USUAL_BLOCK_SECONDS = 12.0
DAY_SECONDS = 86_400


class Span(NamedTuple):
    """The blocks from one decided record to the next, which include any void rounds between."""

    parent_round: int
    round: int
    first_block: int
    """Counted from the start of the run."""
    blocks: int


@dataclass
class Pace:
    """A chain's fixed block time is used if there is one, and else the times that a node noted."""

    block_seconds: float | None = None
    seen: dict[int, float] = field(default_factory=dict)
    """Round -> when a node applied its record, in seconds since 1970."""

    def _observed(self, span: Span) -> float | None:
        began, ended = self.seen.get(span.parent_round), self.seen.get(span.round)
        return ended - began if began and ended and ended > began else None

    def of_blocks(
        self, spans: Iterable[Span]
    ) -> tuple[float, Literal["chain", "observed", "assumed"]]:
        """The seconds that a block takes, and how that is known."""
        if self.block_seconds:
            return self.block_seconds, "chain"
        if timed := [(took, span.blocks) for span in spans if (took := self._observed(span))]:
            return sum(took for took, _ in timed) / sum(blocks for _, blocks in timed), "observed"
        return USUAL_BLOCK_SECONDS, "assumed"

    def seconds_of(self, span: Span, per_block: float) -> float:
        return (not self.block_seconds and self._observed(span)) or span.blocks * per_block

    def ends(self, spans: Iterable[Span], per_block: float) -> Iterator[float]:
        """The seconds from the start of the run to the end of each span."""
        elapsed, block = 0.0, 0
        for span in spans:
            elapsed += max(0, span.first_block - block) * per_block
            elapsed += self.seconds_of(span, per_block)
            block = span.first_block + span.blocks
            yield elapsed

    @property
    def day_blocks(self) -> float:
        return DAY_SECONDS / (self.block_seconds or USUAL_BLOCK_SECONDS)
