"""Random choices that every node can repeat. They come from BLAKE3, which no upgrade changes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from math import inf, log1p

from blake3 import blake3

from node.protocol.wire import canonical

Label = str | int


def draw(bound: int, *labels: Label) -> int:
    """A number below `bound` that depends on the labels alone."""
    return int.from_bytes(blake3(canonical(labels)).digest(16)) % bound


def shuffled(items: Iterable[str], *labels: Label) -> list[str]:
    return sorted(items, key=lambda item: draw(2**128, *labels, item))


def shuffled_by_weight(weights: Mapping[str, int], *labels: Label) -> list[str]:
    """Each item comes first as often as its share of the weight. Equal weights give `shuffled`.

    The items race, each with an exponential waiting time whose rate is its weight.
    """

    def waiting_time(item: str) -> float:
        uniform = (draw(2**128, *labels, item) >> 75) / 2**53
        return -log1p(-uniform) / weights[item] if weights[item] else inf

    return sorted(shuffled(weights, *labels), key=waiting_time)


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
