"""The loops over every parameter, compiled by numba. They release the GIL.

Without `fastmath` the compiler neither fuses nor reorders float operations, so every processor
gives the same bits. Indices are not checked here: each caller checks its sizes first.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from node.exchange.layout import Vector

F = TypeVar("F", bound=Callable[..., Any])
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Levels = NDArray[np.int32]
Means = tuple[np.float32, np.float32]

GROUP = 256
LEVELS = 2**20
"""A group's magnitudes are summed as whole multiples of this fraction of the largest."""
SMALLEST = 2.0**-100
WORD = 32
"""Signs and classes are read and written so many at a time."""
_WORDS = GROUP // WORD
GROUP_WORDS = 1 + 2 * _WORDS
"""What a group takes in a piece: a word for its two means, and its signs and its classes."""
_BITS = np.packbits(np.eye(WORD, dtype=np.uint8)).view(np.uint32)
"""Each value's bit in its word. A byte holds its first value in its highest bit."""


def _inlined(function: F) -> F:
    """For a kernel's helper. It allocates nothing, so its arrays need no reference counts."""
    return cast(F, numba.njit(forceinline=True, _nrt=False, error_model="numpy")(function))


def _compiled(*arguments: str) -> Callable[[F], F]:
    """Compiles on import, so that no round waits for it. Each argument is "[in|out] TYPE"."""

    def kind(argument: str) -> Any:
        use, _, name = argument.rpartition(" ")
        scalar = getattr(numba.types, name)
        return numba.types.Array(scalar, 1, "C", readonly=use == "in") if use else scalar

    def compile_(function: F) -> F:
        signatures, options = [tuple(map(kind, arguments))], {"nogil": True, "error_model": "numpy"}
        try:
            return cast(F, numba.njit(signatures, cache=True, **options)(function))
        except Exception:  # noqa: BLE001  The cache is damaged, or has no folder to be written to.
            return cast(F, numba.njit(signatures, **options)(function))

    return compile_


@_inlined
def _float(bits: np.int32) -> np.float32:
    return np.int32(bits).view(np.float32)


@_inlined
def _magnitude(value: np.float32) -> np.int32:
    """Its bits without the sign. They sort as the magnitudes do, with NaN above all."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@_inlined
def _bfloat16(value: np.float32) -> np.uint16:
    return np.uint16((np.float32(value).view(np.int32) + 0x8000) >> 16)


@_inlined
def _classify(
    group: Vector, members: int, levels: Levels, signs: Words, classes: Words
) -> np.uint32:
    """Writes the group's signs and classes, and returns the word that holds its means."""
    top = total = high_total = high_count = np.int32(0)
    for i in range(members):
        top = max(top, _magnitude(group[i]))
    unit = np.maximum(_float(top), np.float32(SMALLEST)) / np.float32(LEVELS)
    for i in range(members):
        levels[i] = np.int32(abs(group[i]) / unit)
        total = np.int32(total + levels[i])
    threshold = np.int32(total * 6 // (5 * members))
    for i in range(members):
        high = levels[i] > threshold
        high_total = np.int32(high_total + (levels[i] if high else np.int32(0)))
        high_count = np.int32(high_count + high)
    for word in range(_WORDS):
        sign = kind = none = np.uint32(0)
        for i in range(min(WORD, members - word * WORD)):
            sign = np.uint32(sign | (_BITS[i] if group[word * WORD + i] < 0 else none))
            kind = np.uint32(kind | (_BITS[i] if levels[word * WORD + i] > threshold else none))
        signs[word], classes[word] = sign, kind
    low_mean = np.float32((total - high_total) / np.maximum(members - high_count, 1))
    high_mean = np.float32(high_total / np.maximum(high_count, 1))
    return np.uint32(_bfloat16(low_mean * unit) | _bfloat16(high_mean * unit) << 16)


@_inlined
def _flags(piece: Words, group: int) -> tuple[Words, Words]:
    """The piece from this group's signs on, and from its classes on."""
    groups = len(piece) // GROUP_WORDS
    return piece[groups + group * _WORDS :], piece[groups + (groups + group) * _WORDS :]


@_inlined
def _encode_group(values: Vector, levels: Levels, piece: Words, group: int) -> None:
    """`values` begin with the group's own."""
    signs, classes = _flags(piece, group)
    if len(values) >= GROUP:  # With a constant length, the loops are vectorized in full.
        piece[group] = _classify(values, GROUP, levels, signs, classes)
    else:
        piece[group] = _classify(values, len(values), levels, signs, classes)


@_compiled("in float32", "out uint32")
def encode(values: Vector, piece: Words) -> None:
    levels = np.zeros(GROUP, np.int32)
    for group in range(len(piece) // GROUP_WORDS):
        _encode_group(values[group * GROUP :], levels, piece, group)


@_inlined
def _means(piece: Words, group: int) -> Means:
    """A group's low and high mean, which share one word as two bfloat16s."""
    return _float(np.int32(piece[group] << 16)), _float(np.int32(piece[group] & 0xFFFF0000))


@_inlined
def _expand(
    sign: np.uint32, kind: np.uint32, means: Means, count: int, add: bool, out: Vector
) -> None:
    low, high = means
    for i in range(count):
        size = high if np.uint32(kind & _BITS[i]) else low
        value = -size if np.uint32(sign & _BITS[i]) else size
        out[i] = out[i] + value if add else value


@_inlined
def _decode_group(piece: Words, group: int, factor: np.float32 | None, out: Vector) -> None:
    """With a factor, the group's values are multiplied by it and added. Without, they are set.

    `out` begins at the group's own place.
    """
    (low, high), (signs, classes) = _means(piece, group), _flags(piece, group)
    if factor is not None:
        low, high = low * factor, high * factor
    add = factor is not None
    whole, rest = divmod(min(len(out), GROUP), WORD)
    for word in range(whole):
        _expand(signs[word], classes[word], (low, high), WORD, add, out[word * WORD :])
    if rest:
        _expand(signs[whole], classes[whole], (low, high), rest, add, out[whole * WORD :])


@_compiled("in uint32", "out float32")
def decode(piece: Words, values: Vector) -> None:
    for group in range(len(piece) // GROUP_WORDS):
        _decode_group(piece, group, None, values[group * GROUP :])


@_compiled("in uint32", "float32", "out float32")
def add(piece: Words, factor: np.float32, total: Vector) -> None:
    for group in range(len(piece) // GROUP_WORDS):
        _decode_group(piece, group, factor, total[group * GROUP :])


@_compiled("in uint32", "in uint8", "int64")
def extent(piece: Words, highs: Bytes, count: int) -> tuple[float, float]:
    """The largest magnitude and the sum of the squares. `highs` counts each word's high values."""
    top, square = np.int32(0), 0.0
    for group in range(len(piece) // GROUP_WORDS):
        (low_mean, high_mean), high = _means(piece, group), 0
        for word in range(_WORDS):
            high += highs[group * _WORDS + word]
        low = min(GROUP, count - group * GROUP) - high
        for mean, members in (low_mean, low), (high_mean, high):
            if members:
                top = max(top, _magnitude(mean))
                square += np.float64(mean) * np.float64(mean) * members
    return float(_float(top)), square


@_compiled("in float32", "in float32", "out float32")
def subtract(first: Vector, second: Vector, difference: Vector) -> float:
    """Returns the difference's largest magnitude, which may be NaN."""
    assert len(first) == len(second) == len(difference)
    top = np.int32(0)
    for i in range(len(difference)):
        difference[i] = value = first[i] - second[i]
        top = max(top, _magnitude(value))
    return float(_float(top))


@_compiled("in float32", "float32", "in float32", "out float32", "out uint32", "int64")
def encode_carried(
    residual: Vector, decay: np.float32, change: Vector, left: Vector, piece: Words, first: int
) -> None:
    """Encodes `residual * decay + change` from group `first` on. `left` gets what that loses.

    One group is finished before the next is begun, so each value comes from memory only once.
    """
    assert len(residual) == len(change) == len(left)
    levels = np.zeros(GROUP, np.int32)
    for start in range(0, len(left), GROUP):
        carried, new, wanted = residual[start:], change[start:], left[start:]
        for i in range(min(GROUP, len(wanted))):
            wanted[i] = carried[i] * decay + new[i]
        _encode_group(wanted, levels, piece, first + start // GROUP)
        _decode_group(piece, first + start // GROUP, np.float32(-1), wanted)


@_compiled(*["in float32"] * 3, "float32", "float32", "out float32", "out float32")
def nesterov(
    gradient: Vector,
    weights: Vector,
    momentum: Vector,
    rate: np.float32,
    decay: np.float32,
    new_weights: Vector,
    new_momentum: Vector,
) -> None:
    for i in range(len(gradient)):
        moved = momentum[i] * decay + gradient[i]
        new_momentum[i] = moved
        new_weights[i] = weights[i] - (moved * decay + gradient[i]) * rate


@_compiled("in float32", "int64", "int64", "out intp")
def largest(values: Vector, length: int, kept: int, places: NDArray[np.intp]) -> None:
    """The places of the `kept` largest magnitudes in each block, whose `length` is at most 4096."""
    keys, all_bits = np.zeros(length, np.int32), values.view(np.int32)
    for block in range(len(places) // kept):
        bits, found = all_bits[block * length :], places[block * kept :]
        for i in range(length):  # With its place in the lowest bits, each is a distinct integer.
            keys[i] = bits[i] & (2**31 - 4096) | i
        bound, count, bit = np.int32(0), np.int32(length), 30
        while count != kept:
            trial, above = np.int32(bound | 1 << bit), np.int32(0)
            for i in range(length):
                above = np.int32(above + (keys[i] >= trial))
            if above >= kept:
                bound, count = trial, above
            bit -= 1
        at = 0
        for i in range(length):
            if keys[i] >= bound:
                found[at] = block * length + i
                at += 1
