"""The probe: does an update point along the gradients of its assigned sequences?

A sequence's score is its gradient times the update. Training on a sequence raises its score, so
the assigned ones should outscore decoys, which are drawn from the same data. Three things sharpen
that test:

- What the update shares with its peers' mean and with earlier rounds is taken out of the scores.
- Gradients are whitened, so that the few directions in which all of them are large count less.
- Gradients are taken half-way along the mean update, near where the miners took theirs.

The test of harm, in `harm.py`, is apart from that.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from node.data.corpus import Corpus, Sample, Stream
from node.exchange.layout import Vector
from node.exchange.state import State
from node.exchange.vectors import Computed, Ranged
from node.proof.band import draw_band
from node.proof.harm import HarmTest
from node.proof.inputs import RoundInputs
from node.proof.losses import held_out_losses, mean_loss
from node.proof.meter import WorkMeter
from node.proof.work_test import test_work
from node.protocol.figures import Probe, Trial, WorkTest
from node.protocol.record import Finding
from node.protocol.units import MICRO
from node.protocol.verdicts import backing
from node.protocol.verdicts.rulings import is_established, weights_before_probing
from node.protocol.weighted import weighted_quantile

DECOYS_PER_SAMPLE = 2
"""The decoys' passes serve every update of a round, so they can be many."""


@dataclass(frozen=True)
class _Reference:
    """The round's mean update, from the updates that strangers cannot shape."""

    factors: dict[str, float]
    """By hotkey, what each member's update is multiplied by in the mean."""
    ceiling: float
    """The norm to which updates are clipped."""
    mean: Vector


class Prober:
    """An update costs one pass forward and part of one back over `scoring.samples` sequences."""

    def __init__(self, corpus: Corpus, meter: WorkMeter) -> None:
        self._corpus, self._meter = corpus, meter
        # Proposals mostly repeat this node's own draft, so probes are kept while they still hold.
        self._basis: object = None
        self._probes: dict[str, Probe] = {}

    def probe_all(
        self, inputs: RoundInputs, sound: Sequence[Finding], wanted: Sequence[Finding]
    ) -> Iterator[Probe]:
        """A probe of each of `wanted`, in turn. `sound` are all of the round's well-formed updates.

        No probe depends on which others are taken, so the caller may stop at any point.
        """
        spec = inputs.rules.spec
        members = [f for f in sound if is_established(spec, inputs.parent, f)]
        # Until there are two, nobody has a peer to be compared with.
        members = members if len(members) >= 2 else list(sound)
        tests_work = any(finding.hotkey not in spec.scoring.trusted for finding in sound)
        basis = inputs.block_hash, inputs.parent.digest, [f.manifest for f in members], tests_work
        if basis != self._basis:
            self._basis, self._probes = basis, {}
        missing = [finding for finding in wanted if finding.manifest not in self._probes]
        fresh = self._measure(inputs, members, missing, tests_work)
        try:
            for finding in wanted:
                if (digest := finding.manifest or "") not in self._probes:
                    self._probes[digest] = next(fresh)
                yield self._probes[digest]
        finally:
            fresh.close()

    def _measure(
        self,
        inputs: RoundInputs,
        members: Sequence[Finding],
        findings: Sequence[Finding],
        tests_work: bool,
    ) -> Generator[Probe, None, None]:
        meter, seed, state = self._meter, inputs.block_hash, inputs.state
        samples = inputs.rules.spec.scoring.samples
        fetching = ThreadPoolExecutor(1, "samples")
        try:
            # Each update's data is fetched while the one before it is on the device.
            ahead = fetching.submit(self._assigned, inputs, findings[0]) if tests_work else None
            reference = _reference(inputs, members)
            weights, half = state.weights, np.float32(0.5)
            meter.load(
                weights, Computed(len(weights), lambda w: weights[w] - reference.mean[w] * half)
            )
            decoys = self._corpus.draw(DECOYS_PER_SAMPLE * samples, "decoys", seed)
            harm_test = HarmTest(meter, decoys.batch[:samples])
            if tests_work:
                # Whitening by the decoys themselves would set them apart from the assigned rows.
                calibration = self._corpus.draw(samples, "calibration", seed).batch
                band = draw_band(state.layout, len(decoys.batch), seed)
                meter.study(band, calibration, decoys.batch)
            for finding, following in zip(findings, [*findings[1:], None], strict=True):
                update, work = inputs.exchange.decoded(_reader(inputs, finding)), None
                if ahead:
                    assigned = ahead.result()
                    if following:
                        ahead = fetching.submit(self._assigned, inputs, following)
                    work = self._test_work(state, reference, finding, update, assigned, decoys)
                yield harm_test.probe(update, min(1.0, reference.ceiling / finding.norm), work)
        finally:
            fetching.shutdown(wait=False, cancel_futures=True)
            meter.release()

    def _assigned(self, inputs: RoundInputs, finding: Finding) -> Sample:
        spec, run_id = inputs.rules.spec, inputs.parent.run.id
        claimed = [
            (
                Stream(run_id, finding.hotkey, inputs.block_hashes[stretch.block]),
                stretch.size(spec.training.batch_size),
            )
            for stretch in finding.claim
        ]
        return self._corpus.sample(claimed, spec.scoring.samples, inputs.block_hash)

    def _test_work(
        self,
        state: State,
        reference: _Reference,
        finding: Finding,
        update: Ranged,
        assigned: Sample,
        decoys: Sample,
    ) -> WorkTest:
        directions: list[Ranged] = [update, state.momentum]
        if reference.factors.keys() - {finding.hotkey}:
            own = np.float32(reference.factors.get(finding.hotkey, 0))
            directions.append(Computed(len(update), lambda w: reference.mean[w] - update[w] * own))
        scores = self._meter.scores(assigned.batch, directions)
        return test_work(scores, assigned.clusters, decoys.clusters)

    def trial(self, inputs: RoundInputs, after: State) -> Trial:
        """The held-out loss draws the curve. A sample that nobody could train on decides."""
        count = inputs.rules.spec.scoring.samples
        batch = self._corpus.draw(count, "trial", inputs.block_hash).batch
        old, new = (mean_loss(self._meter, s.weights, batch) for s in (inputs.state, after))
        loss, source_losses = held_out_losses(self._meter, self._corpus, after.weights)
        return Trial(loss, round((new - old) * MICRO), source_losses)


def _reader(inputs: RoundInputs, finding: Finding) -> Callable[[int], bytes]:
    digests = inputs.manifests[finding.manifest or ""].pieces
    return lambda index: inputs.read(digests[index])


def _reference(inputs: RoundInputs, members: Sequence[Finding]) -> _Reference:
    spec = inputs.rules.spec
    tokens = weights_before_probing(spec, inputs.parent, inputs.round, members)
    says = backing.voices(tokens)
    typical = weighted_quantile([(f.norm, says[f.hotkey]) for f in members], 1, 2) or 1
    typical = min(typical, backing.norm_limit(inputs.parent) or typical)
    ceiling, total = typical * spec.scoring.clip_ratio, sum(tokens.values())
    factors = {f.hotkey: tokens[f.hotkey] / total * min(1.0, ceiling / f.norm) for f in members}
    terms = [(factors[finding.hotkey], _reader(inputs, finding)) for finding in members]
    return _Reference(factors, ceiling, inputs.exchange.weighted_sum(terms, inputs.state.allocator))
