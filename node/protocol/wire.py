"""Canonical JSON, digests and signed documents.

A document is named by the digest of its body. The signature stays outside that digest, because
sr25519 signatures are randomized. Only the canonical spelling is accepted, so a document cannot
change by one byte and stay valid.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar

from blake3 import blake3
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from node.protocol.errors import Malformed, printable
from node.protocol.formats import DOCUMENT, Format

MAX_DOCUMENT_BYTES = 4 << 20

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Hotkey = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,50}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Integer = Annotated[int, Field(gt=-(2**63), lt=2**63)]


class Model(BaseModel):
    """The base of all that is read from JSON: immutable, with no unknown keys and no NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def absent_unless_set(default: Any = None) -> Any:
    """A field that is left out of the JSON while it has its default, to keep documents small."""
    return Field(default, exclude_if=lambda value: value == default)


class Statement(Model):
    """The body of something signed about one round of a run. Its digest is that of the body.

    One that is no `Document` has its signer beside the body, so all who sign it name one digest.
    """

    kind: ClassVar[str]
    form: ClassVar[Format] = DOCUMENT
    max_bytes: ClassVar[int] = MAX_DOCUMENT_BYTES
    format: int = 1
    run: Digest
    round: Annotated[int, Field(ge=0, lt=2**32)]

    def may_be_signed_by(self, hotkey: str) -> bool:
        return True


class Document(Statement):
    """A statement that is one hotkey's own word."""

    signer: Hotkey


class Signer(Protocol):
    """A hotkey whose secret this node holds."""

    @property
    def hotkey(self) -> str: ...

    def sign(self, message: bytes) -> bytes: ...


Verify = Callable[[str, bytes, bytes], bool]
"""(hotkey, message, signature) -> whether the hotkey signed the message."""

M = TypeVar("M", bound=BaseModel)
D = TypeVar("D", bound=Statement)


@dataclass(frozen=True)
class Signed(Generic[D]):
    """A document together with its digest, and the signed bytes that are stored and sent."""

    body: D
    digest: str
    raw: bytes
    signer: str


def digest_of(*parts: bytes | memoryview) -> str:
    """BLAKE3, in hex. Pieces, documents and states are all asked for by their digest."""
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def canonical(value: Any) -> bytes:
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def parse(model: type[M], raw: bytes) -> M:
    """Read hostile JSON. pydantic's parser bounds the nesting."""
    if len(raw) > MAX_DOCUMENT_BYTES:
        raise Malformed(f"a {model.__name__} of {len(raw)} bytes is over the size limit")
    try:
        return model.model_validate_json(raw, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise Malformed(
            printable(f"not a valid {model.__name__}: {where} {first['msg']}")
        ) from None


class Versioned(Model, extra="ignore"):
    """The one key that every version of a JSON format has."""

    format: int


def check_format(raw: bytes, form: Format, what: str) -> None:
    """Check the version first, so that a newer format is not mistaken for a broken one."""
    form.require(parse(Versioned, raw).format, what)


_ENVELOPE = re.compile(
    rb'\{"body":(.*),"signature":"([0-9a-f]{128})"(?:,"signer":"(\w{46,50})")?\}', re.DOTALL
)


def _message(kind: str, body_digest: str) -> bytes:
    return f"muster/{kind}/{body_digest}".encode()


def is_document(raw: bytes, digest: str) -> bool:
    """Whether these bytes are a signed document with this digest, of any kind and by anyone."""
    return bool((envelope := _ENVELOPE.fullmatch(raw)) and digest_of(envelope[1]) == digest)


def format_of(raw: bytes) -> int | None:
    """The version that a signed document names. None if the bytes are no such document."""
    envelope = _ENVELOPE.fullmatch(raw) if len(raw) <= MAX_DOCUMENT_BYTES else None
    return parse(Versioned, envelope[1]).format if envelope else None


def seal(body: D, signer: Signer) -> Signed[D]:
    digest = digest_of(canonical(body))
    signature = signer.sign(_message(body.kind, digest)).hex()
    envelope = {"body": body.model_dump(mode="json"), "signature": signature}
    if isinstance(body, Document):
        return Signed(body, digest, canonical(envelope), body.signer)
    return Signed(body, digest, canonical(envelope | {"signer": signer.hotkey}), signer.hotkey)


def unseal(
    model: type[D],
    raw: bytes,
    verify: Verify | None,
    expected: str | None = None,
    max_bytes: int | None = None,
) -> Signed[D]:
    """Parse a document and check its signature; `verify` is None for bytes checked before.

    Parsing hostile JSON is slow, so the size and the `expected` digest are checked first.
    """
    if len(raw) > (max_bytes or model.max_bytes):
        raise Malformed(f"a {model.kind} of {len(raw)} bytes is over the size limit")
    if not (envelope := _ENVELOPE.fullmatch(raw)):
        raise Malformed(f"the {model.kind} is not a signed document in canonical form")
    encoded, signature = envelope[1], bytes.fromhex(envelope[2].decode())
    if expected not in (None, digest := digest_of(encoded)):
        raise Malformed(f"that is another {model.kind}")
    check_format(encoded, model.form, f"the {model.kind}")
    body = parse(model, encoded)
    if encoded != canonical(json.loads(encoded)) or isinstance(body, Document) == bool(envelope[3]):
        raise Malformed(f"the {model.kind} is not in canonical form")
    signer = body.signer if isinstance(body, Document) else envelope[3].decode()
    if verify and not verify(signer, _message(model.kind, digest), signature):
        raise Malformed(f"the {model.kind} is not signed by {signer}")
    if not body.may_be_signed_by(signer):
        raise Malformed(f"the {model.kind} is signed by {signer}, who cannot validate this run")
    return Signed(body, digest, raw, signer)
