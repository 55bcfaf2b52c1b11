"""Evidence of work and of harm, added up over rounds with its sign.

Floats are never added with `sum` here, whose rounding differs between Python versions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from node.protocol.messages import Claim, steps_in
from node.protocol.spec import RunSpec
from node.protocol.units import MICRO
from node.protocol.v1.calibration import expected_rank, implied_signal, weighted_median
from node.protocol.v1.figures import WINDOWS, Probe, Track

PROVEN = 4.0
"""Standard deviations of evidence that prove work. Chance reaches them once in 30,000 rounds."""
CLEARLY = 3.0
"""Standard errors of doubt that a miner is given before anything counts against it."""
MEMORY = 0.9
"""The share of a track that lasts from one probe to the next."""
REPEATED_HARM = 6.0
"""Standard errors of harm, summed over rounds, that count like one clear case."""
LEADING = 0.8
"""Miners that show this share of the most work shown are taken to do all that they claim."""


@dataclass(frozen=True)
class Reading:
    """One probe, and its miner's track with the probe added."""

    steps: int
    work: float
    rank: float
    error: float
    track: Track
    harmful: bool
    gain: int
    gain_error: int

    @property
    def confidence(self) -> float:
        return self.track.evidence / sqrt(self.track.variance * MICRO)

    @property
    def usually_shows(self) -> float:
        """The work that this miner's probes show on average, which overclaiming cannot raise."""
        return sum(self.track.shown) / self.track.trials

    def signal(self, doubt: float = 0) -> float:
        return implied_signal(self.rank - doubt * self.error, self.work)


def _faded(total: int, added: float, memory: float = MEMORY) -> int:
    return round(memory * total + added * MICRO)


def read(spec: RunSpec, claim: Claim, probe: Probe, before: Track) -> Reading:
    work, error = steps_in(claim) / spec.training.inner_steps, probe.rank_error / MICRO
    harm = (-probe.gain - spec.scoring.harm_margin * MICRO) / probe.gain_error
    track = Track(
        trials=_faded(before.trials, 1),
        # Bounded below, so that a long bad streak can be worked off in a few rounds.
        evidence=max(
            _faded(before.evidence, probe.rank / probe.rank_error), -round(2 * PROVEN * MICRO)
        ),
        variance=_faded(before.variance, 1, MEMORY * MEMORY),
        shown=tuple(
            _faded(old, work * rank / MICRO)
            for old, rank in zip(before.shown, probe.ranks, strict=True)
        ),
        noise=_faded(before.noise, work * error * work * error, MEMORY * MEMORY) + 1,
        expected=_faded(before.expected, 0),
        # Good rounds pay off earlier harm, but build no store of goodwill.
        harm=min(max(0, _faded(before.harm, harm)), round(2 * REPEATED_HARM * MICRO)),
    )
    harmful = harm >= CLEARLY or (harm > 0 and track.harm >= REPEATED_HARM * MICRO)
    rank = probe.rank / MICRO
    return Reading(steps_in(claim), work, rank, error, track, harmful, probe.gain, probe.gain_error)


def helpfulness(reading: Reading, peers: Sequence[Reading]) -> float:
    """An update's gain on decoys as a share of its median peer's, with the benefit of the doubt.

    Without this weighting, updates that neither help nor harm would water the aggregate down.
    """
    gains = sorted(peer.gain - peer.gain_error for peer in peers)
    if not gains or (usual := LEADING * gains[len(gains) // 2]) <= 0:
        return 1.0
    share = min(max((reading.gain + 2 * reading.gain_error) / usual, 0.25), 1.0)
    return share * share


def reference_signal(peers: Sequence[Reading], samples: int) -> float:
    """How well honest work stands out this round, by the other miners' probes.

    A miner's own probe is left out, so that doing worse can never lower its own bar.
    """
    most = max((peer.usually_shows for peer in peers), default=0)
    total, steps = 0.0, 0
    for peer in peers:
        if peer.usually_shows >= LEADING * most:
            total, steps = total + peer.steps * peer.signal(), steps + peer.steps
    # The leaders may all claim more than they do. Any honest peer that is clearly better shows it.
    clearly = max((peer.signal(doubt=2) for peer in peers), default=0)
    return max(total / max(1, steps), clearly, 0.5 / sqrt(samples))


def usual_signal(peers: Sequence[Reading]) -> float:
    """The median signal among proven peers, which no outlier can raise. 0 if there are none."""
    proven = [peer for peer in peers if peer.confidence >= PROVEN and peer.work >= 0.25]
    return weighted_median([(peer.signal(doubt=1), peer.steps) for peer in proven], 0.0)


def expectation(work: float, signal: float) -> int:
    return max(1, round(work * expected_rank(work, signal) * MICRO))


def expecting(reading: Reading, signal: float) -> Track:
    """The reading's track, once it is known what the probe should have shown."""
    expected = reading.track.expected + expectation(reading.work, signal)
    return reading.track.model_copy(update={"expected": expected})


def level(track: Track, doubt: float = 0) -> float:
    """What a miner has shown, as a share of what its claims should show."""
    return (sum(track.shown) / WINDOWS + doubt * sqrt(track.noise * MICRO)) / track.expected


def coverage(track: Track) -> float:
    """The most that a miner can have done in its weakest window, as a share of its claims.

    A window's error is about twice the mean's, and honest windows differ by up to a fifth.
    """
    return (min(track.shown) + 2 * sqrt(track.noise * MICRO)) / (0.8 * track.expected)
