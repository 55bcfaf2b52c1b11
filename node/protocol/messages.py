"""The signed statements that nodes make to each other."""

from enum import StrEnum
from typing import Annotated, ClassVar

from pydantic import Field

from node.protocol.wire import Count, Digest, Document, Model, absent_unless_set


class Stretch(Model):
    """Consecutive steps whose data one block seeded."""

    block: Annotated[int, Field(ge=0, lt=2**32)]
    steps: Annotated[int, Field(ge=1, lt=2**32)]
    sequences: Annotated[int, Field(ge=1, lt=2**40)] | None = absent_unless_set()
    """Of all those steps together. If it is left out, every step has the run's batch size."""

    def size(self, batch_size: int) -> int:
        """Its sequences, given the run's usual batch size."""
        return self.sequences or self.steps * batch_size


MAX_STRETCHES = 64
"""Every claim goes into the record, whose size is bounded."""
Claim = Annotated[tuple[Stretch, ...], Field(max_length=MAX_STRETCHES, fail_fast=True)]
"""The work behind an update, as its miner states it: which blocks' data, and how many steps."""


def steps_in(claim: tuple[Stretch, ...]) -> int:
    return sum(stretch.steps for stretch in claim)


def sequences_in(claim: tuple[Stretch, ...], batch_size: int) -> int:
    return sum(stretch.size(batch_size) for stretch in claim)


class Manifest(Document):
    """A miner's description of its update: the record it builds on, its claim, and its pieces.

    The miner commits this document's digest on chain, which fixes every byte of the update.
    """

    kind = "manifest"
    parent: Digest
    claim: Claim
    pieces: Annotated[tuple[Digest, ...], Field(fail_fast=True)]


def max_manifest_bytes(pieces: int) -> int:
    return 4096 + 67 * pieces


class Receipt(Document):
    """A validator's statement that it holds the whole of an update."""

    kind = "receipt"
    manifest: Digest


class Presence(StrEnum):
    """What a node says that it is doing. It explains a round in which the node has no update."""

    TRAINING = "training"
    PAUSED = "paused"
    SYNCING = "syncing"
    VALIDATING = "validating"


class Attestation(Document):
    """A miner's signature on a piece of the aggregate that it served in the all-reduce.

    If the record names another digest for that piece, this is the evidence that bans the miner.
    """

    kind = "attestation"
    record: Digest
    index: Count
    piece: Digest


MAX_ACCUSATIONS = 16
Accusations = Annotated[
    tuple[Annotated[str, Field(max_length=1024)], ...],
    Field(max_length=MAX_ACCUSATIONS, fail_fast=True),
]
"""Signed attestations that contradict their record."""


class Heartbeat(Document):
    """Tells the validators, once a round, that a node is alive and what it is doing."""

    kind = "heartbeat"
    max_bytes = 16 << 10
    presence: Presence
    accusations: Accusations = ()


Uids = Annotated[tuple[Count, ...], Field(fail_fast=True)]


class Holdings(Model):
    """The UIDs whose update a validator holds in full so far. It is checked by fetching them."""

    max_bytes: ClassVar[int] = 32 << 10
    uids: Uids


class Endorsement(Document):
    """A validator's statement that another's report or trial reached it in time."""

    kind = "endorsement"
    max_bytes = 1 << 10
    statement: Digest
