"""Protocol 1's probe, frozen: what a small step along an update does to the loss.

If a miner trained on its assigned sequences, the step lowers their loss by more than it lowers
that of decoys, which are other sequences of the same data. That is the test of work. The test of
harm is whether the step raises the decoys' loss.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from node.data.corpus import Batch, PairedCorpus, Stream
from node.exchange.layout import Vector
from node.exchange.state import State
from node.exchange.vectors import Computed, Ranged, parts
from node.proof.inputs import RoundInputs
from node.proof.losses import LossMeter, bounded_losses, held_out_loss
from node.proof.ranks import rank_test
from node.protocol.draws import draw
from node.protocol.messages import Manifest
from node.protocol.record import Finding
from node.protocol.rules import Trial
from node.protocol.run import Run
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.v1.admission import typical_norm
from node.protocol.v1.figures import WINDOWS, Probe

STEP = 0.25
"""The probing step, as a share of a typical update."""
BANDS = 4
"""The test of work steps along a band of neighbouring layers, one in this many of them all."""
RESOLUTION = 1e-4
"""Smaller gains are ties. Otherwise rounding noise would rank them, differently on each machine."""


@dataclass(frozen=True)
class RoundBasis:
    """What is the same for all updates of a round."""

    state: State
    seed: str
    """The hash of the commit block, which nobody knew when they committed."""
    block_hashes: Mapping[int, str]
    typical_norm: int


class Prober:
    """Probes updates for the judge.

    Each costs five forward passes over `scoring.samples` sequences, whatever it claims.
    """

    def __init__(self, run: Run, corpus: PairedCorpus, meter: LossMeter) -> None:
        self._run = run
        self._corpus = corpus
        self._meter = meter
        # Proposals mostly repeat this node's own draft, so probes are kept for the round.
        self._seed = ""
        self._probes: dict[tuple[str, int], Probe] = {}

    def trial(self, inputs: RoundInputs, after: State) -> Trial:
        return Trial(held_out_loss(self._meter, self._corpus, after.weights))

    def probe_all(
        self, inputs: RoundInputs, sound: Sequence[Finding], wanted: Sequence[Finding]
    ) -> Iterator[Probe]:
        if self._seed != inputs.block_hash:
            self._seed, self._probes = inputs.block_hash, {}
        typical = typical_norm(inputs.parent, (finding.norm for finding in sound))
        basis = RoundBasis(inputs.state, inputs.block_hash, inputs.block_hashes, typical)

        def probe(digest: str, norm: int) -> Probe:
            if (digest, typical) not in self._probes:
                manifest = inputs.manifests[digest]
                update = inputs.exchange.decoded(lambda index: inputs.read(manifest.pieces[index]))
                self._probes[digest, typical] = self.probe(basis, manifest, update, norm)
            return self._probes[digest, typical]

        return (probe(finding.manifest or "", finding.norm) for finding in wanted)

    def probe(self, basis: RoundBasis, manifest: Manifest, update: Ranged, norm: int) -> Probe:
        assigned, decoys = self._draw(basis, manifest)
        weights, batch = basis.state.weights, np.concatenate([assigned, decoys])
        before = bounded_losses(self._meter, weights, batch)

        gains = before - bounded_losses(self._meter, self._step_in_band(basis, update), batch)
        windows = np.stack([w.mean(axis=1) for w in np.array_split(gains, WINDOWS, axis=1)], axis=1)
        ticks = np.round(windows / RESOLUTION)
        ranks, rank_error = rank_test(ticks[: len(assigned)], ticks[len(assigned) :])

        # Harm is measured on the update as it would be averaged: whole, and clipped.
        kept = min(1.0, self._run.spec.scoring.clip_ratio * basis.typical_norm / norm)
        stepped = Computed(len(weights), lambda w: weights[w] - update[w] * np.float32(STEP * kept))
        after = bounded_losses(self._meter, stepped, batch[len(assigned) :])
        decoy_gains = (before[len(assigned) :] - after).mean(axis=1)
        return Probe(
            ranks=tuple(round(rank * MICRO) for rank in ranks),
            # Ties shrink the deviation. The floor stops a few untied rows from counting for much.
            rank_error=round(max(rank_error, 0.25 / sqrt(len(assigned))) * MICRO),
            gain=round(float(decoy_gains.mean()) * MICRO),
            gain_error=round(max(float(decoy_gains.std()) / sqrt(len(decoys)), RESOLUTION) * MICRO),
        )

    def _draw(self, basis: RoundBasis, manifest: Manifest) -> tuple[Batch, Batch]:
        spec, hashes = self._run.spec, basis.block_hashes
        claimed = [
            (
                Stream(self._run.id, manifest.signer, hashes[s.block]),
                s.steps * spec.training.batch_size,
            )
            for s in manifest.claim
        ]
        return self._corpus.evidence(claimed, spec.scoring.samples, basis.seed)

    def _step_in_band(self, basis: RoundBasis, update: Ranged) -> Ranged:
        """The weights after a step of a fixed length along a few neighbouring layers."""
        layout = basis.state.layout
        first = draw(len(layout.layers), "band", basis.seed)
        layers = (layout.layers * 2)[first : first + max(1, len(layout.layers) // BANDS)]
        band = [where for layer in layers for where in layer]
        values = (part for where in band for _, part in parts(update, where))
        length = sqrt(sum(float(np.square(part, dtype=np.float64).sum()) for part in values))
        share = sum(where.stop - where.start for where in band) / layout.size
        wanted = STEP * basis.typical_norm / NORM_UNIT * sqrt(share)
        scale = np.float32(wanted / max(length, 1e-20))

        def stepped(where: slice) -> Vector:
            weights = basis.state.weights[where].copy()
            for tensor in band:
                if (low := max(where.start, tensor.start)) < (high := min(where.stop, tensor.stop)):
                    weights[low - where.start : high - where.start] -= update[low:high] * scale
            return weights

        return Computed(layout.size, stepped)
