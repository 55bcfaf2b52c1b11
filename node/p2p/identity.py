"""A node's libp2p key, and its port. Neither needs hivemind, which is slow to import."""

import asyncio
import socket
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from node.protocol.commitment import Address
from node.protocol.errors import ConfigError

# libp2p's protobuf for an Ed25519 key is a fixed prefix, and a peer id is the public one, inlined.
_PRIVATE_PREFIX = bytes.fromhex("08011240")
PEER_ID_PREFIX = bytes.fromhex("002408011220")
_GREETING = b"\x13/multistream/1.0.0\n"


def _identity(key: Ed25519PrivateKey) -> bytes:
    return _PRIVATE_PREFIX + key.private_bytes_raw() + key.public_key().public_bytes_raw()


def new_identity() -> bytes:
    return _identity(Ed25519PrivateKey.generate())


def public_key(identity: bytes) -> str | None:
    """None if the bytes are not an intact identity."""
    if len(identity) == 68 and identity == _identity(
        Ed25519PrivateKey.from_private_bytes(identity[4:36])
    ):
        return identity[36:].hex()
    return None


def check_port(host: IPv4Address | IPv6Address, port: int) -> None:
    with socket.socket(socket.AF_INET if host.version == 4 else socket.AF_INET6) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((str(host), port))
        except OSError as error:
            raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None


async def speaks_libp2p(address: Address, timeout: float) -> bool:
    """Whether a new connection gets libp2p's greeting. An open one would prove nothing."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(str(address.ip), address.port)
            with closing(writer):
                writer.write(_GREETING)
                return await reader.readexactly(len(_GREETING)) == _GREETING
    return False
