"""A node's libp2p key, and its port. Neither needs hivemind, which is slow to import."""

import asyncio
import socket
import ssl
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from node.protocol.commitment import Address
from node.protocol.errors import ConfigError

# libp2p's protobuf for an Ed25519 key is a fixed prefix, and a peer id is the public one, inlined.
_PRIVATE_PREFIX = bytes.fromhex("08011240")
PEER_ID_PREFIX = bytes.fromhex("002408011220")
_GREETING = b"\x13/multistream/1.0.0\n\x0b/tls/1.0.0\n"
"""Proposes TLS. A libp2p node agrees by sending the same bytes back."""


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


async def answers_as(address: Address, peer: str, timeout: float) -> bool:
    """Whether a new connection leads to the node with this key. An open one would prove nothing.

    libp2p puts a node's key into its TLS certificate. No signature is checked, since the only one
    who could gain from a false answer is the node that asked.
    """
    with suppress(OSError, EOFError):
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(str(address.ip), address.port)
            with closing(writer):
                writer.write(_GREETING)
                if await reader.readexactly(len(_GREETING)) == _GREETING:
                    return bytes.fromhex(peer) in await _certificate(reader, writer)
    return False


async def _certificate(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
    """Go through a TLS handshake as far as the other side's certificate.

    asyncio's own TLS would lose it, as the other side hangs up on a client that has none.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["libp2p"])
    session = context.wrap_bio(received := ssl.MemoryBIO(), to_send := ssl.MemoryBIO())
    while True:
        try:
            session.do_handshake()
            return session.getpeercert(binary_form=True) or b""
        except ssl.SSLWantReadError:
            writer.write(to_send.read())
            if not (chunk := await reader.read(1 << 14)):
                return b""
            received.write(chunk)
