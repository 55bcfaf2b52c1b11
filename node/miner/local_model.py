"""A miner's own copy of the model: its steps, its update, and what becomes of them. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from node.data.corpus import Batch, Corpus, Stream
from node.exchange import kernels
from node.exchange.exchange import MAX_VALUE, Encoder, Exchange, exchange_for
from node.exchange.layout import Vector
from node.exchange.state import State
from node.exchange.vectors import Computed, Ranged
from node.failures.machine import OutOfMemory
from node.protocol.figures import Standing
from node.protocol.head import Head
from node.protocol.messages import Claim, Manifest, Stretch, sequences_in, steps_in
from node.protocol.reasons import ABSENT
from node.protocol.record import Outcome, Record
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.wire import Signed, Signer, digest_of, seal


class Trainer(Protocol):
    """The weights and the optimizer on the device, as `node.training` implements them."""

    micro_batch: int

    def weights(self) -> Vector: ...

    def set_weights(self, weights: Ranged) -> None: ...

    def shift_weights(self, change: Ranged) -> None: ...

    def step(self, batch: Batch, rate: float) -> float: ...

    def optimizer_state(self) -> dict[str, NDArray[Any]]: ...

    def set_optimizer_state(self, tensors: Mapping[str, NDArray[Any]]) -> None: ...


class Diverged(Exception):
    """The local weights were no longer usable, and the work on them has been dropped."""


@dataclass(frozen=True)
class Submission:
    """An update that has been made, and is kept until its round is decided."""

    manifest: Signed[Manifest]
    weights: Vector
    """The local weights that it was made from."""
    residual: Vector
    """The error feedback to go on with if it is accepted."""


class LocalModel:
    """The agreed `state` of `head`, plus the steps that this miner has taken on top of it.

    `claim` lists those steps by the block that assigned their data. `residual` is the error
    feedback: what the codec could not express of earlier updates, which is added to the next.
    """

    def __init__(
        self,
        signer: Signer,
        trainer: Trainer,
        corpus: Corpus,
        head: Head,
        state: State,
        encoder: Encoder | None = None,
    ) -> None:
        self.signer, self.trainer, self.corpus, self.encoder = signer, trainer, corpus, encoder
        self.restart(head, state)

    @property
    def run(self) -> Run:
        return self.head.run

    def use(self, corpus: Corpus) -> None:
        """Train on this data from now on."""
        self.corpus = corpus

    def restart(self, head: Head, state: State) -> None:
        """Drop all local work."""
        self.head, self.state = head, state
        self.claim: Claim = ()
        # Zeros take no memory until they are written to.
        self.residual: Vector = np.zeros(state.layout.size, np.float32)
        self.submission: Submission | None = None
        self.trainer.set_weights(state.weights)

    @property
    def steps(self) -> int:
        return steps_in(self.claim)

    def steps_due(self, round_number: int) -> int:
        """In this round's update. Those of a round that the miner missed come on top."""
        rules, head = Rules.of(self.run, round_number), self.head
        opened = self.run.round(head.round + 1).opens
        earlier = steps_in(tuple(each for each in self.claim if each.block < opened))
        missed = _standing_if_missed(head, self.signer.hotkey)
        usual = rules.usual_steps(head)
        return min(earlier + usual, rules.most_steps(head, missed)) if missed else usual

    def step(self, round_number: int, block: int, block_hash: str, size: int = 0) -> float:
        """Train on the next `size` sequences that this block assigns, and return the loss."""
        rules = Rules.of(self.run, round_number)
        usual = rules.spec.training.batch_size
        begun = tuple(stretch for stretch in self.claim[-1:] if stretch.block == block)
        steps, used = steps_in(begun) + 1, sequences_in(begun, usual)
        counters = range(used, used + (size or usual))
        rate = rules.learning_rate(self.head, self.steps)
        if not isfinite(loss := self.learn(self.batch(block_hash, counters), rate)):
            raise self._diverged()
        earlier = self.claim[: len(self.claim) - len(begun)]
        self.claim = (*earlier, Stretch(block=block, steps=steps, sequences=counters.stop))
        return loss

    def batch(self, block_hash: str, counters: range) -> Batch:
        return self.corpus.assigned(Stream(self.run.id, self.signer.hotkey, block_hash), counters)

    def learn(self, batch: Batch, rate: float) -> float:
        return self.trainer.step(batch, rate)

    def encode(self, exchange: Exchange, change: Ranged) -> tuple[list[bytes], Vector]:
        try:
            return exchange.encode(change, self.residual, self.encoder, self.state.allocator)
        except OutOfMemory:  # The host's codecs give the same bytes.
            return exchange.encode(change, self.residual, None, self.state.allocator)

    def submit(self, round_number: int) -> tuple[Submission, list[bytes]]:
        """Encode the change since the agreed state, and sign the manifest of its pieces."""
        exchange, weights = exchange_for(self.run, round_number), self.trainer.weights()

        def change(where: slice) -> Vector:
            values = np.empty_like(local := weights[where])
            if not kernels.subtract(self.state.weights[where], local, values) < MAX_VALUE / 4:
                raise Diverged
            return values

        try:
            pieces, residual = self.encode(exchange, Computed(len(weights), change))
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

    def move_to(self, head: Head, state: State) -> None:
        """Go on from a new agreed state.

        If the last update is in it, the steps taken since that update are kept. If the miner missed
        its round, all steps are kept while they can be claimed. Otherwise they are dropped. After a
        void round the head is the same, and all work carries over.
        """
        if head.digest == self.head.digest:
            return
        submission = self.submission
        if submission and head.record and averaged(submission.manifest, head.record.body):
            self.carry_over(submission, head, state)
        elif self._can_claim_after(head):
            self.trainer.shift_weights(_difference(state.weights, self.state.weights))
            self.head, self.state, self.submission = head, state, None
        else:
            self.restart(head, state)

    def _can_claim_after(self, head: Head) -> bool:
        missed, rules = (
            _standing_if_missed(head, self.signer.hotkey),
            Rules.of(head.run, head.round + 1),
        )
        if not (missed and self.claim):
            return False
        is_recent = self.claim[0].block >= rules.oldest_block(head, missed)
        return is_recent and self.steps < rules.most_steps(head, missed)

    def carry_over(self, submission: Submission, head: Head, state: State) -> None:
        """Put the steps taken since this submission on top of the state that it has gone into."""
        since = self.claim[len(submission.manifest.body.claim) :]
        self.residual = submission.residual
        resumed = exchange_for(self.run, head.round).resumed(self.state, state, submission.weights)
        if since:
            self.trainer.shift_weights(_difference(resumed, submission.weights))
        else:
            self.trainer.set_weights(resumed)
        self.head, self.state, self.claim, self.submission = head, state, since, None

    def _diverged(self) -> Diverged:
        self.restart(self.head, self.state)
        self.trainer.set_optimizer_state({})
        return Diverged()


def _difference(new: Ranged, old: Ranged) -> Ranged:
    return Computed(len(new), lambda where: new[where] - old[where])


def _standing_if_missed(head: Head, hotkey: str) -> Standing | None:
    """None unless the head's round went by without an update of this hotkey."""
    entry = head.record.body.entry(hotkey) if head.record and not head.record.body.rewind else None
    if entry and entry.verdict.reason in ABSENT:
        return head.standing(hotkey, entry.finding.registered)
    return None


def averaged(manifest: Signed[Manifest], record: Record) -> bool:
    """Whether this update has gone into the record's state."""
    return record.outcome is Outcome.APPLIED and any(
        entry.finding.manifest == manifest.digest for entry in record.accepted
    )
