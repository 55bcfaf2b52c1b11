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
Means = NDArray[np.uint16]

GROUP = 256
LEVELS = 2**20
"""A group's magnitudes are summed as whole multiples of this fraction of the largest."""
SMALLEST = 2.0**-100
_PLANE = GROUP // 8
_SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8)).view(np.uint64)
"""A byte's bits as eight bytes. Multiplying by `_GATHER` brings them back into the top one."""
_GATHER = np.uint64(0x8040201008040201)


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


@_compiled("in float32", "out uint16", "out uint8", "out uint8")
def encode(values: Vector, means: Means, signs: Bytes, classes: Bytes) -> None:
    levels, flags = np.zeros(GROUP, np.int32), np.zeros(2 * GROUP, np.uint8)
    words, scratch = flags.view(np.uint64), np.zeros(1, np.float32)
    scratch_bits, all_bits = scratch.view(np.int32), values.view(np.int32)
    for number in range(len(means) // 2):
        group, bits = values[number * GROUP :][:GROUP], all_bits[number * GROUP :]
        members, top = len(group), np.int32(0)
        for i in range(members):
            top = max(top, np.int32(bits[i] & 0x7FFFFFFF))
        scratch_bits[0] = top
        unit = np.maximum(scratch[0], np.float32(SMALLEST)) / np.float32(LEVELS)

        total = high_total = high_count = np.int32(0)
        for i in range(members):
            levels[i] = np.int32(abs(group[i]) / unit)
            total = np.int32(total + levels[i])
        threshold = np.int32(total * 6 // (5 * members))
        for i in range(members):
            high = levels[i] > threshold
            high_total = np.int32(high_total + (levels[i] if high else np.int32(0)))
            high_count = np.int32(high_count + high)
        if members < GROUP:
            flags[:] = 0
        for i in range(members):
            flags[i] = group[i] < 0
        for i in range(members):
            flags[GROUP + i] = levels[i] > threshold

        for i in range(_PLANE):
            signs[number * _PLANE + i] = words[i] * _GATHER >> np.uint64(56)
            classes[number * _PLANE + i] = words[_PLANE + i] * _GATHER >> np.uint64(56)
        scratch[0] = np.float32((total - high_total) / np.maximum(members - high_count, 1)) * unit
        means[2 * number] = (scratch_bits[0] + 0x8000) >> 16
        scratch[0] = np.float32(high_total / np.maximum(high_count, 1)) * unit
        means[2 * number + 1] = (scratch_bits[0] + 0x8000) >> 16


@_compiled("in float32", "in uint8", "in uint8", "boolean", "out float32")
def decode(means: Vector, signs: Bytes, classes: Bytes, add: bool, values: Vector) -> None:
    words = np.zeros(2 * _PLANE, np.uint64)
    flags = words.view(np.uint8)
    for number in range(len(means) // 2):
        for i in range(_PLANE):
            words[i] = _SPREAD[signs[number * _PLANE + i]]
            words[_PLANE + i] = _SPREAD[classes[number * _PLANE + i]]
        group, low, high = (
            values[number * GROUP :][:GROUP],
            means[2 * number],
            means[2 * number + 1],
        )
        for i in range(len(group)):
            size = high if flags[GROUP + i] else low
            value = -size if flags[i] else size
            group[i] = group[i] + value if add else value


@_compiled("in float32", "float32", "in float32", "out float32")
def carry(residual: Vector, decay: np.float32, change: Vector, wanted: Vector) -> None:
    for i in range(len(wanted)):
        wanted[i] = residual[i] * decay + change[i]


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
