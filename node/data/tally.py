"""What reading a source found, so that nothing is passed over in silence."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from node.data.masks import is_target


@dataclass
class Tally:
    """For a source that stays on the Hub, the numbers are estimates from a few groups."""

    files: list[str] = field(default_factory=list)
    """The files that were read, by their place in the source."""
    skipped_files: dict[str, str] = field(default_factory=dict)
    """The other files, each with the reason."""
    skipped_rows: Counter[str] = field(default_factory=Counter)
    """By the reason."""
    unused_columns: set[str] = field(default_factory=set)
    documents: int = 0
    chats: int = 0
    """The documents that are chats."""
    split_chats: int = 0
    """The chats that are longer than a sequence."""
    tokens: int = 0
    targets: int = 0
    """The tokens that are learned: all but the masked ones."""
    sequences: int = 0
    estimated: bool = False
    fault: str = ""
    """In brackets, what was wrong with a part that did not stop the reading."""

    def count(self, tokens: NDArray[np.uint32]) -> None:
        self.tokens += len(tokens)
        self.targets += int(np.count_nonzero(is_target(tokens)))

    def skip_copy(self, is_chat: bool) -> None:
        """For a document that was counted as it was read."""
        self.skipped_rows["a copy of what is held out"] += 1
        self.documents -= 1
        self.chats -= is_chat
