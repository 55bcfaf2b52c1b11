"""The trainable parameters as one vector, and its division into pieces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


def layer_of(name: str) -> int | None:
    """The transformer layer that a tensor belongs to; None for embeddings and the head."""
    match = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(match[1]) if match else None


def piece_ranges(size: int, piece_size: int) -> list[slice]:
    return [slice(start, min(size, start + piece_size)) for start in range(0, size, piece_size)]


@dataclass(frozen=True)
class Layout:
    """Tensors in the order of their names, one after another."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> "Layout":
        return cls(tuple((name, tuple(tensors[name].shape)) for name in sorted(tensors)))

    @cached_property
    def ranges(self) -> dict[str, slice]:
        ends = accumulate(prod(shape) for _, shape in self.shapes)
        return {
            name: slice(end - prod(shape), end)
            for (name, shape), end in zip(self.shapes, ends, strict=True)
        }

    @cached_property
    def size(self) -> int:
        return sum(prod(shape) for _, shape in self.shapes)

    @cached_property
    def layers(self) -> list[list[slice]]:
        """Each layer's ranges, bottom first. A model without numbered layers counts as one."""
        found: dict[int, list[slice]] = {}
        for name, where in self.ranges.items():
            if (layer := layer_of(name)) is not None:
                found.setdefault(layer, []).append(where)
        return [found[layer] for layer in sorted(found)] or [[slice(0, self.size)]]

    def views(self, vector: Vector) -> dict[str, Vector]:
        return {name: vector[self.ranges[name]].reshape(shape) for name, shape in self.shapes}
