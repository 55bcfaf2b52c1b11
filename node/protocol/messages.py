"""The signed statements that nodes make to each other."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from node.protocol.wire import Count, Digest, Document, Model


class Stretch(Model):
    """Consecutive steps whose data one block seeded."""

    block: Annotated[int, Field(ge=0, lt=2**32)]
    steps: Annotated[int, Field(ge=1, lt=2**32)]


Claim = Annotated[tuple[Stretch, ...], Field(max_length=1024)]


def steps_in(claim: tuple[Stretch, ...]) -> int:
    return sum(stretch.steps for stretch in claim)


class Manifest(Document):
    kind = "manifest"
    parent: Digest
    claim: Claim
    pieces: tuple[Digest, ...]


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
    tuple[Annotated[str, Field(max_length=1024)], ...], Field(max_length=MAX_ACCUSATIONS)
]
"""Signed attestations that contradict their record."""


class Heartbeat(Document):
    kind = "heartbeat"
    presence: Presence
    accusations: Accusations = ()
