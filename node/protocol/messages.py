"""The signed statements that nodes make to each other."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from node.protocol.wire import Count, Digest, Document, Model


class Stretch(Model):
    """Consecutive steps whose data one block seeded."""

    block: Annotated[int, Field(ge=0, lt=2**32)]
    steps: Annotated[int, Field(ge=1, lt=2**32)]


MAX_STRETCHES = 64
"""Every claim goes into the record, whose size is bounded."""
Claim = Annotated[tuple[Stretch, ...], Field(max_length=MAX_STRETCHES, fail_fast=True)]


def steps_in(claim: tuple[Stretch, ...]) -> int:
    return sum(stretch.steps for stretch in claim)


class Manifest(Document):
    kind = "manifest"
    parent: Digest
    claim: Claim
    pieces: Annotated[tuple[Digest, ...], Field(fail_fast=True)]


def max_manifest_bytes(pieces: int) -> int:
    return 4096 + 67 * pieces


class Receipt(Document):
    """A validator holds the whole of an update."""

    kind = "receipt"
    manifest: Digest


class Presence(StrEnum):
    TRAINING = "training"
    PAUSED = "paused"
    SYNCING = "syncing"
    VALIDATING = "validating"


class Attestation(Document):
    """An owner's word on the piece that it served. If the record says otherwise, it is evidence."""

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
    kind = "heartbeat"
    max_bytes = 16 << 10
    presence: Presence
    accusations: Accusations = ()
