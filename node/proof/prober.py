"""The probe: does an update point along the gradients of its assigned sequences?

A sequence's score is its gradient times the update. Training on a sequence raises its score, so
the assigned ones should outscore decoys, which are drawn from the same data. Three things sharpen
that test:

- What the update shares with its peers' mean and with earlier rounds is taken out of the scores.
- Gradients are whitened, so that the few directions in which all of them are large count less.
- Gradients are taken half-way along the mean update, near where the miners took theirs.

The test of harm, in `harm.py`, is apart from that.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from node.data.corpus import Corpus, Sample, Stream
from node.exchange.exchange import exchange_for, exchange_stepping
from node.exchange.layout import Vector
from node.exchange.state import State
from node.exchange.vectors import Computed, Ranged
from node.proof.band import draw_band
from node.proof.harm import HarmTest
from node.proof.inputs import Updates
from node.proof.meter import WorkMeter
from node.proof.work_test import test_work
from node.protocol.figures import Probe, WorkTest
from node.protocol.head import Head
from node.protocol.reasons import Reason
from node.protocol.record import Finding, Outcome
from node.protocol.verdicts.admission import probing_order

DECOYS_PER_SAMPLE = 2
"""The decoys' passes serve every update of a round, so they can be many."""
_FETCHING = ThreadPoolExecutor(1, "samples")


@dataclass(frozen=True)
class _Study:
    """What all of a round's probes share."""

    factors: dict[str, float]
    """By hotkey, what each member's update is multiplied by in the mean."""
    mean: Vector
    momentum: Ranged
    decoys: Sample
    harm_test: HarmTest


class Prober:
    """Probes the updates of one decided record, one at a time. The caller may stop at any point.

    An update costs one pass forward and part of one back over `scoring.samples` sequences.
    """

    def __init__(
        self, head: Head, state: State, updates: Updates, corpus: Corpus, meter: WorkMeter
    ) -> None:
        """`state` is the head's. `updates` has the pieces of its aggregate too."""
        assert head.record
        self._run, self._record, self._state = head.run, head.record.body, state
        self._spec, self._exchange = (
            head.run.spec_in(head.round),
            exchange_for(head.run, head.round),
        )
        self._updates, self._corpus, self._meter = updates, corpus, meter
        self.queue = [entry.finding for entry in probing_order(self._record)]
        """The updates that are still to be probed, in the order of their turns."""
        self.probes: dict[int, Probe] = {}
        """By UID."""
        self._tests_work = not all(self._spec.scoring.trusts(f.hotkey) for f in self.queue)
        self._study: _Study | None = None
        self._fetched: dict[int, Future[Sample]] = {}

    def probe_all(self) -> dict[int, Probe]:
        while self.queue:
            self.probe_next()
        self.release()
        return self.probes

    def probe_next(self) -> None:
        """If this raises, the update goes to the back of the queue."""
        if not self.queue:
            return
        # Each update's data is fetched while the one before it is on the device.
        for each in self.queue[:2] if self._tests_work else ():
            if each.uid not in self._fetched:
                self._fetched[each.uid] = _FETCHING.submit(self._assigned, each)
        study = self._study = self._study or self._prepare()
        self.queue.append(finding := self.queue.pop(0))
        update, work = self._exchange.decoded(self._updates.reader(finding)), None
        if self._tests_work:
            work = self._test_work(study, finding, update, self._fetched.pop(finding.uid).result())
        self.probes[finding.uid] = study.harm_test.probe(update, self._kept(finding), work)
        self.queue.pop()

    def release(self) -> None:
        """Free the device. A further probe prepares it anew."""
        self._study = None
        self._meter.release()

    def _kept(self, finding: Finding) -> float:
        """The share of an update that clipping leaves."""
        return min(1.0, self._record.norm * self._spec.scoring.clip_ratio / finding.norm or 1)

    def _prepare(self) -> _Study:
        meter, seed, samples = self._meter, self._record.block_hash, self._spec.scoring.samples
        factors = self._mean_factors()
        terms = [(factors[f.hotkey], self._updates.reader(f)) for f in self._members(factors)]
        mean = self._exchange.weighted_sum(terms, self._state.allocator)
        weights, momentum = self._trained_on()
        meter.load(weights, Computed(len(mean), lambda w: weights[w] - mean[w] * np.float32(0.5)))
        decoys = self._corpus.draw(DECOYS_PER_SAMPLE * samples, "decoys", seed)
        harm_test = HarmTest(meter, decoys.batch[:samples])
        if self._tests_work:
            # Whitening by the decoys themselves would set them apart from the assigned rows.
            calibration = self._corpus.draw(samples, "calibration", seed).batch
            band = draw_band(self._state.layout, len(decoys.batch), seed)
            meter.study(band, calibration, decoys.batch)
        return _Study(factors, mean, momentum, decoys, harm_test)

    def _members(self, factors: dict[str, float]) -> list[Finding]:
        return [e.finding for e in self._record.pending if e.finding.hotkey in factors]

    def _mean_factors(self) -> dict[str, float]:
        """The round's mean update is that of the proven miners, so strangers cannot shape it.

        Until there are two of those, nobody has a peer to be compared with, and all count.
        """
        pending, reasons = self._record.pending, (Reason.ACCEPTED, Reason.CLIPPED)
        proven = [entry for entry in pending if entry.verdict.reason in reasons]
        members = proven if len(proven) >= 2 else pending
        total = sum(entry.verdict.share or 1 for entry in members)
        return {
            e.finding.hotkey: (e.verdict.share or 1) / total * self._kept(e.finding)
            for e in members
        }

    def _trained_on(self) -> tuple[Ranged, Ranged]:
        """The weights and the momentum before the record's outer step, to within rounding.

        They are worked out from the state after it, which is all that a node keeps.
        """
        record, state = self._record, self._state
        if record.outcome is not Outcome.APPLIED:
            return state.weights, state.momentum
        stepping = exchange_stepping(self._run, record.round, record.entries)
        return stepping.undone(state, lambda index: self._updates.read(record.aggregate[index]))

    def _assigned(self, finding: Finding) -> Sample:
        spec, hashes = self._spec, dict(self._record.data_hashes)
        claimed = [
            (
                Stream(self._run.id, finding.hotkey, hashes[stretch.block]),
                stretch.size(spec.training.batch_size),
            )
            for stretch in finding.claim
        ]
        return self._corpus.sample(claimed, spec.scoring.samples, self._record.block_hash)

    def _test_work(
        self, study: _Study, finding: Finding, update: Ranged, assigned: Sample
    ) -> WorkTest:
        directions: list[Ranged] = [update, study.momentum]
        if study.factors.keys() - {finding.hotkey}:
            own = np.float32(study.factors.get(finding.hotkey, 0))
            directions.append(Computed(len(update), lambda w: study.mean[w] - update[w] * own))
        scores = self._meter.scores(assigned.batch, directions)
        return test_work(scores, assigned.clusters, study.decoys.clusters)
