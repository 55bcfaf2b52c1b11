"""What protocol 1 measures of an update, and what it remembers of a hotkey between rounds."""

from typing import Annotated

from pydantic import Field

from node.protocol.standing import BaseStanding
from node.protocol.units import MICRO
from node.protocol.wire import Count, Integer, Model

WINDOWS = 4
"""Stretches of a sequence that are ranked apart, so that training a part earns only a part."""

_Rank = Annotated[int, Field(ge=-MICRO, le=MICRO)]


class Probe(Model):
    """What a small step along an update did to the loss."""

    ranks: Annotated[
        tuple[_Rank, ...], Field(min_length=WINDOWS, max_length=WINDOWS, fail_fast=True)
    ]
    """Per window: 2 AUC - 1 of the gain on assigned sequences against the gain on decoys."""
    rank_error: Annotated[int, Field(ge=1, le=MICRO)]
    """The standard deviation of their mean, if the miner did not train on its data."""
    gain: Annotated[int, Field(ge=-100 * MICRO, le=100 * MICRO)]
    """The mean fall in loss on the decoys."""
    gain_error: Annotated[int, Field(ge=1, le=100 * MICRO)]

    @property
    def rank(self) -> int:
        return sum(self.ranks) // WINDOWS

    @property
    def deviations(self) -> float:
        return self.rank / self.rank_error


class Track(Model):
    """Sums over a hotkey's probes, in millionths. Older probes count for less."""

    trials: Count = 0
    evidence: Integer = 0
    """The sum of the rank statistics, each in its own standard deviations."""
    variance: Count = 0
    """The variance that `evidence` would have by chance."""
    shown: Annotated[
        tuple[Integer, ...], Field(min_length=WINDOWS, max_length=WINDOWS, fail_fast=True)
    ] = (0,) * WINDOWS
    """For each window, the sum of the rank statistic times the claimed work."""
    noise: Count = 0
    """The variance of the mean of `shown`."""
    expected: Count = 0
    """What `shown` would be if all claimed work had been done."""
    harm: Count = 0


class Arrears(Model):
    """Claims that have been probed but not yet closed. These sums do not fade."""

    tokens: Count = 0
    shown: Integer = 0
    noise: Count = 0
    expected: Count = 0
    paid: Count = 0
    """Credit that was advanced on them."""
    headroom: Count = 0
    """Tokens claimed earlier and not credited. A lucky probe can earn these, and no more."""


class Standing(BaseStanding):
    """A hotkey's running totals under protocol 1."""

    track: Track = Track()
    arrears: Arrears = Arrears()
