"""A miner's local work: its steps, its update, and what becomes of them. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from node.data.corpus import Batch, Corpus, Stream
from node.protocol.messages import Claim, Manifest, Stretch, steps_in
from node.protocol.record import Head, Outcome, Record
from node.protocol.wire import Signed, Signer, digest_of, seal
from node.reduce.exchange import MAX_VALUE, Encoder, Exchange
from node.reduce.layout import Vector
from node.reduce.state import State
from node.reduce.vectors import Computed, Ranged


class Learner(Protocol):
    micro_batch: int

    def weights(self) -> Vector: ...

    def set_weights(self, weights: Ranged) -> None: ...

    def step(self, batch: Batch, rate: float) -> float: ...

    def optimizer_state(self) -> dict[str, NDArray[Any]]: ...

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any]]) -> None: ...


class Diverged(Exception):
    """The local weights were no longer usable, and the work on them has been dropped."""


@dataclass(frozen=True)
class Submission:
    manifest: Signed[Manifest]
    weights: Vector
    """The local weights that it was made from."""
    residual: Vector
    """The error feedback to go on with if it is accepted."""


class Worker:
    def __init__(
        self, signer: Signer, learner: Learner, corpus: Corpus, head: Head, state: State
    ) -> None:
        self.signer = signer
        self.learner = learner
        self.corpus = corpus
        self.encoder: Encoder | None = None
        self.run = head.run
        self.exchange = Exchange(head.run.spec.exchange, state.layout.size)
        self.restart(head, state)

    def restart(self, head: Head, state: State) -> None:
        """Drop all local work."""
        self.head, self.state = head, state
        self.claim: Claim = ()
        self.residual: Vector = np.zeros(state.layout.size, np.float32)  # Unwritten, it is free.
        self.submission: Submission | None = None
        self.learner.set_weights(state.weights)

    @property
    def steps(self) -> int:
        return steps_in(self.claim)

    def step(self, block: int, block_hash: str) -> float:
        """Train on the next batch that this block assigns."""
        spec = self.run.spec
        same = self.claim and self.claim[-1].block == block
        used = self.claim[-1].steps if same else 0
        rate = spec.training.rate(
            self.head.round * spec.training.inner_steps + self.steps, spec.rounds
        )
        if not isfinite(loss := self.learn(self.batch(block_hash, used), rate)):
            raise self._diverged()
        earlier = self.claim[:-1] if same else self.claim
        self.claim = (*earlier, Stretch(block=block, steps=used + 1))
        return loss

    def batch(self, block_hash: str, step: int) -> Batch:
        size = self.run.spec.training.batch_size
        stream = Stream(self.run.id, self.signer.hotkey, block_hash)
        return self.corpus.assigned(stream, range(step * size, (step + 1) * size))

    def learn(self, batch: Batch, rate: float) -> float:
        return self.learner.step(batch, rate)

    def encode(self, change: Ranged) -> tuple[list[bytes], Vector]:
        return self.exchange.encode(change, self.residual, self.encoder, self.state.allocator)

    def submit(self, round_number: int) -> tuple[Submission, list[bytes]]:
        weights = self.learner.weights()

        def change(where: slice) -> Vector:
            values = self.state.weights[where] - weights[where]
            if not max(values.max(), -values.min()) < MAX_VALUE / 4:
                raise Diverged
            return values

        try:
            pieces, residual = self.encode(Computed(len(weights), change))
        except Diverged:
            raise self._diverged() from None
        manifest = Manifest(
            run=self.run.id,
            round=round_number,
            signer=self.signer.hotkey,
            parent=self.head.digest,
            claim=self.claim,
            pieces=tuple(map(digest_of, pieces)),
        )
        self.submission = Submission(seal(manifest, self.signer), weights, residual)
        return self.submission, pieces

    def settle(self, head: Head, state: State) -> None:
        """Move on to a new state. After a void round there is none, and all work carries over."""
        if head.digest == self.head.digest:
            return
        submission = self.submission
        if not (submission and head.record and averaged(submission.manifest, head.record.body)):
            self.restart(head, state)
            return
        self.claim = self.claim[len(submission.manifest.body.claim) :]
        resumed = self.exchange.resumed(self.state, state, submission.weights)
        if self.claim:
            base, local, then = resumed, self.learner.weights(), submission.weights
            resumed = Computed(len(local), lambda where: base[where] + (local[where] - then[where]))
        self.learner.set_weights(resumed)
        self.head, self.state = head, state
        self.residual, self.submission = submission.residual, None

    def _diverged(self) -> Diverged:
        self.restart(self.head, self.state)
        self.learner.set_optimizer_state({})
        return Diverged()


def averaged(manifest: Signed[Manifest], record: Record) -> bool:
    return record.outcome is Outcome.APPLIED and any(
        entry.finding.manifest == manifest.digest for entry in record.accepted
    )
