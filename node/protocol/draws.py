"""Random choices that every node can repeat. They come from BLAKE3, which no upgrade changes."""

from collections.abc import Iterable, Iterator
from itertools import count, islice

from blake3 import blake3

from node.protocol.wire import canonical

Label = str | int


def draw(bound: int, *labels: Label) -> int:
    """A number below `bound` that depends on the labels alone."""
    return int.from_bytes(blake3(canonical(labels)).digest(16)) % bound


def shuffled(items: Iterable[str], *labels: Label) -> list[str]:
    return sorted(items, key=lambda item: draw(2**128, *labels, item))


def sample(size: int, bound: int, *labels: Label, without: Iterable[int] = ()) -> list[int]:
    """Up to `size` different numbers below `bound`, none of them in `without`."""
    taken = set(without)

    def fresh() -> Iterator[int]:
        for attempt in count():
            if (number := draw(bound, *labels, attempt)) not in taken:
                taken.add(number)
                yield number

    return list(islice(fresh(), min(size, bound - len(taken))))


def permutation(size: int, *labels: Label) -> list[int]:
    keys = blake3(canonical(labels)).digest(8 * size)
    return sorted(range(size), key=lambda index: keys[8 * index : 8 * index + 8])
