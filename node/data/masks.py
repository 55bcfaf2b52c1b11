"""Which tokens of a batch are learned.

A masked token is read by the model but has no loss, as with a user's turn in a chat. It is stored
as its bitwise complement, so that a batch stays one array. In a batch, that makes it negative.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

A = TypeVar("A", bound=NDArray[Any])


def masked(tokens: A) -> A:
    """The tokens, all masked. Those that already were stay so."""
    result: A = np.where(is_target(tokens), ~tokens, tokens)  # type: ignore[assignment]
    return result


def is_target(tokens: NDArray[Any]) -> NDArray[np.bool_]:
    return tokens.astype(np.int32) >= 0


def count_targets(batch: NDArray[np.int64]) -> int:
    """At least 1, so that it can be divided by."""
    return max(1, int(np.count_nonzero(batch[:, 1:] >= 0)))


def target_share(batch: NDArray[np.int64]) -> float:
    """Dividing by this turns a mean over all of a batch's positions into one over its targets."""
    return count_targets(batch) / batch[:, 1:].size
