"""Moves long vectors to and from a GPU, at the speed of its bus and not that of one core."""

import numpy as np
import torch

from node.exchange.codecs import TwoBit
from node.exchange.kernels import GROUP
from node.exchange.layout import Vector, piece_ranges
from node.exchange.threads import spread
from node.exchange.vectors import Computed, Ranged, TwoBitPieces
from node.training.attention import upload
from node.training.devices import selected

_STRIDE = 1 << 21
_DECODED = 1 << 24
"""Values decoded at once, which bounds the memory for that."""


def to_device(target: torch.Tensor, values: Ranged, where: slice) -> None:
    """Fills a flat tensor with this range of the values."""
    if isinstance(values, Computed) and values.two_bit:
        for part in piece_ranges(len(target), _DECODED):
            decode(target[part], values.two_bit, where.start + part.start, len(values))
        return

    def move(part: slice) -> None:
        with selected(target.device):
            pinned = torch.empty(part.stop - part.start, pin_memory=True)
            pinned.numpy()[:] = values[where.start + part.start : where.start + part.stop]
            target[part].copy_(pinned)

    spread(move, piece_ranges(len(target), _STRIDE), _STRIDE)


def to_host(target: Vector, values: torch.Tensor) -> None:
    def move(part: slice) -> None:
        with selected(values.device):
            pinned = torch.empty(part.stop - part.start, pin_memory=True)
            target[part] = pinned.copy_(values[part]).numpy()

    spread(move, piece_ranges(len(target), _STRIDE), _STRIDE)


def decode(target: torch.Tensor, pieces: TwoBitPieces, start: int, size: int) -> None:
    """Gives the values that the host's codec does, from a fifteenth of the bytes."""
    length, device = pieces.length, target.device
    first, last = start // length, (start + len(target) - 1) // length
    sections = (
        TwoBit().read(pieces.read(index), min(length, size - index * length))
        for index in range(first, last + 1)
    )
    means, signs, classes = (
        upload(np.concatenate(each), device) for each in zip(*sections, strict=True)
    )
    bits = 128 >> torch.arange(8, dtype=torch.uint8, device=device)
    negative, high = ((plane[:, None] & bits).bool().view(-1, GROUP) for plane in (signs, classes))
    sizes = torch.where(high, means[1::2, None], means[::2, None])
    target.copy_(torch.where(negative, -sizes, sizes).ravel()[start % length :][: len(target)])
