"""Which tokens of a batch are learned, and where its documents begin.

A batch stays one array, so both facts are kept in the tokens. A masked token is read by the model
but has no loss, as with a user's turn in a chat. It is stored as its bitwise complement, which in a
batch is negative. A document's first token is masked too, and has the bit `FIRST` as well.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

A = TypeVar("A", bound=NDArray[Any])
FIRST = 1 << 30


def masked(tokens: A) -> A:
    """The tokens, all masked. Those that already were stay so."""
    result: A = np.where(is_target(tokens), ~tokens, tokens)  # type: ignore[assignment]
    return result


def as_document(tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A copy from which the model sees nothing that stands before it."""
    return np.concatenate([masked(tokens[:1]) & ~np.uint32(FIRST), tokens[1:]])


def is_target(tokens: NDArray[Any]) -> NDArray[np.bool_]:
    return tokens.astype(np.int32) >= 0


def is_first(batch: NDArray[np.int64]) -> NDArray[np.bool_]:
    return batch < -FIRST


def ids_of(batch: NDArray[np.int64]) -> NDArray[np.int64]:
    """As the tokenizer knows them."""
    return np.maximum(batch, ~batch) % FIRST


def count_targets(batch: NDArray[np.int64]) -> int:
    """At least 1, so that it can be divided by."""
    return max(1, int(np.count_nonzero(batch[:, 1:] >= 0)))


def target_share(batch: NDArray[np.int64]) -> float:
    """Dividing by this turns a mean over all of a batch's positions into one over its targets."""
    return count_targets(batch) / batch[:, 1:].size
