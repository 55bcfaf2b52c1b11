"""What nodes ask of each other. A message is a short JSON header, a newline, and a payload."""

from enum import StrEnum
from typing import Annotated, TypeVar

from pydantic import Field

from node.protocol import formats
from node.protocol.errors import Malformed
from node.protocol.wire import (
    MAX_DOCUMENT_BYTES,
    Count,
    Digest,
    Hotkey,
    Model,
    absent_unless_set,
    canonical,
    check_format,
    digest_of,
    parse,
)

MAX_HEADER_BYTES = 2048


class Method(StrEnum):
    """What a call asks for."""

    HEARTBEAT = "heartbeat"
    DOCUMENT = "document"
    PIECE = "piece"
    OFFER = "offer"
    """Show a manifest. The answer is a receipt, or a byte per piece: 1 if it is still wanted."""
    PUT = "put"
    REDUCED = "reduced"
    """Ask for a piece of a record's aggregate, and wait a while if it is being made."""
    HOLDINGS = "holdings"
    """Ask a validator which updates of round `index` it holds in full."""
    REPORTS = "reports"
    """Ask a validator for the reports of round `index`. The payload is the relay's step, as a byte,
    and then the digests that the caller has. A `busy` answer means that there are more."""
    TRIALS = "trials"
    """Likewise for its trials."""
    DIAL_BACK = "dial-back"
    """Ask for a new connection to the address on chain. The answer is a byte: 1 if it worked."""


class Request(Model):
    """The header of a call."""

    format: int = 1
    method: Method
    sender: Hotkey
    digest: Digest | None = None
    index: Count = 0
    key: Digest | None = absent_unless_set()
    """In a run that began as a private one, the sender's `key_to` it."""


class Reply(Model):
    """The header of an answer."""

    format: int = 1
    error: Annotated[str, Field(max_length=400)] | None = None
    busy: bool = False
    document: Annotated[str, Field(max_length=1024)] | None = None
    """A receipt or an attestation."""


H = TypeVar("H", Request, Reply)


def key_to(run_id: str, hotkey: str) -> str:
    """Shows that a hotkey was told the run's whole id, of which the chain has only the start."""
    return digest_of(f"muster/call-key/{run_id}/{hotkey}".encode())


def max_message_bytes(piece_bytes: int) -> int:
    return MAX_HEADER_BYTES + 1 + max(piece_bytes, MAX_DOCUMENT_BYTES)


def pack(header: Request | Reply, payload: bytes = b"") -> bytes:
    return canonical(header) + b"\n" + payload


def unpack(model: type[H], message: bytes) -> tuple[H, bytes]:
    if (end := message.find(b"\n", 0, MAX_HEADER_BYTES + 1)) < 0:
        raise Malformed("the message has no header")
    check_format(message[:end], formats.CALL, f"the {model.__name__.lower()}")
    return parse(model, message[:end]), message[end + 1 :]
