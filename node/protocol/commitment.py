"""What a node keeps in its hotkey's one commitment slot. Each write replaces all of it."""

import re
import struct
from dataclasses import dataclass
from io import BytesIO
from ipaddress import IPv4Address, IPv6Address, ip_address

from node.protocol import formats
from node.protocol.errors import Malformed

MAX_BYTES = 256
REPO_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,40}/[A-Za-z0-9][A-Za-z0-9_.-]{0,41}$"
NIL = "00" * 32
_MAGIC = b"M"
_HEAD = struct.Struct(">cB8s32sB")
_POINTER = struct.Struct(">I32s")


@dataclass(frozen=True, order=True)
class Pointer:
    """Names a manifest or a record. A vote for NIL backs nothing, but keeps its voter active."""

    round: int
    digest: str


@dataclass(frozen=True)
class Address:
    """Where other nodes can dial a node."""

    ip: IPv4Address | IPv6Address
    port: int


@dataclass(frozen=True)
class Commitment:
    """Who a node is, where to reach it, and its latest word on updates and records."""

    run: str
    """The first 16 digits of the run's digest."""
    peer: str
    """The node's libp2p public key. The chain's signature binds it to the hotkey."""
    validator: bool = False
    address: Address | None = None
    repo: str = ""
    submission: Pointer | None = None
    """The manifest of its newest update."""
    vote: Pointer | None = None
    decided: Pointer | None = None
    """The newest record that a validator knows to be decided."""
    format: int = formats.COMMITMENT.newest

    def encode(self) -> bytes:
        pointers = (self.submission, self.vote, self.decided)
        flags = sum(bool(x) << bit for bit, x in enumerate((*pointers, self.validator)))
        run, peer = bytes.fromhex(self.run), bytes.fromhex(self.peer)
        out = _HEAD.pack(_MAGIC, self.format, run, peer, flags)
        out += b"".join(_POINTER.pack(p.round, bytes.fromhex(p.digest)) for p in pointers if p)
        address = self.address.ip.packed + self.address.port.to_bytes(2) if self.address else b""
        return out + bytes([len(address)]) + address + self.repo.encode()

    @classmethod
    def decode(cls, raw: bytes) -> "Commitment":
        stream = BytesIO(raw)

        def pointer() -> Pointer:
            number, digest = _POINTER.unpack(stream.read(_POINTER.size))
            return Pointer(number, digest.hex())

        try:
            magic, version, run, peer, flags = _HEAD.unpack(stream.read(_HEAD.size))
            if magic != _MAGIC:
                raise Malformed("not a muster commitment")
            formats.COMMITMENT.require(version, "the commitment")
            submission, vote, decided = (pointer() if flags >> i & 1 else None for i in range(3))
            packed = stream.read(stream.read(1)[0])
            address = (
                Address(ip_address(packed[:-2]), int.from_bytes(packed[-2:])) if packed else None
            )
            repo = stream.read().decode("ascii")
        except (struct.error, ValueError, IndexError):
            raise Malformed("the commitment is cut short or garbled") from None
        found = cls(
            run.hex(),
            peer.hex(),
            bool(flags & 8),
            address,
            repo,
            submission,
            vote,
            decided,
            version,
        )
        if found.encode() != raw or (repo and not re.fullmatch(REPO_PATTERN, repo)):
            raise Malformed("the commitment is garbled")
        return found
