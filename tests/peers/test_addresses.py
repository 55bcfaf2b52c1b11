"""What real p2pd processes announce and dial. Every address is on loopback."""

import asyncio
import socket
from contextlib import AsyncExitStack
from ipaddress import ip_address

import pytest
from hivemind.p2p import P2P, PeerID
from hivemind.utils.multiaddr import Multiaddr

from node.peers.dial_guard import DialGuard
from node.peers.identity import PEER_ID_PREFIX, new_identity, public_key
from node.peers.transport import Libp2pTransport
from node.protocol.commitment import Address
from node.protocol.errors import Unavailable
from tests.support import free_port

LOOPBACK = ip_address("127.0.0.1")


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def node(stack, tmp_path):
    async def start(name, ip=LOOPBACK, **options):
        (path := tmp_path / name).write_bytes(new_identity())
        transport = Libp2pTransport(path, Address(ip, 0), 1000, 30, **options)
        transport.key = public_key(path.read_bytes())
        stack.push_async_callback(transport.stop)
        await transport.start(lambda _: asyncio.sleep(0, True), lambda *_: asyncio.sleep(0, b"hi"))
        return transport

    return start


@pytest.fixture
def stock_peer(stack, tmp_path):
    """A libp2p node that is not muster's, and tells of whichever addresses it likes."""

    async def start(*told):
        (path := tmp_path / "stock").write_bytes(new_identity())
        port = free_port()
        peer = await P2P.create(
            host_maddrs=[f"/ip4/127.0.0.1/tcp/{port}"],
            announce_maddrs=told or None,
            identity_path=str(path),
            auto_nat=False,
            nat_port_map=False,
            conn_manager=False,
            check_if_identity_free=False,
        )
        stack.push_async_callback(peer.shutdown)
        return peer, public_key(path.read_bytes()), Address(LOOPBACK, port)

    return start


def peer_id(key):
    return PeerID(PEER_ID_PREFIX + bytes.fromhex(key))


async def told_by(transport, peer, key, address):
    """The addresses in a node's answer to identify, which are field 2 of a protobuf."""
    with pytest.raises(Unavailable):  # It connects, and finds that the peer takes no calls.
        await transport.call(key, address, b"")
    _, reader, writer = await peer._client.stream_open(peer_id(transport.key), ["/ipfs/id/1.0.0"])
    raw = iter(await reader.read())
    writer.close()

    def number():
        low = next(raw, 0)
        return low if low < 128 else low - 128 + 128 * number()

    number()
    fields = []
    while tag := number():
        fields.append((tag >> 3, bytes(next(raw) for _ in range(number()))))
    return [str(Multiaddr(value)) for field, value in fields if field == 2]


async def test_a_node_on_every_interface_tells_only_its_address_on_chain(node, stock_peer):
    on_chain = Address(ip_address("127.0.0.9"), 31400)
    transport = await node("a", ip_address("0.0.0.0"), announced=lambda _: on_chain)
    assert await told_by(transport, *await stock_peer()) == ["/ip4/127.0.0.9/tcp/31400"]


async def test_a_node_with_no_address_on_chain_tells_none_and_can_be_called_back(node, stock_peer):
    hidden, other = await node("a", announced=lambda _: None), await node("b")
    assert await told_by(hidden, *await stock_peer()) == []
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", hidden.listen.port)
    assert await hidden.call(other.key, other.listen, b"") == b"hi"
    assert await other.call(hidden.key, None, b"") == b"hi"


@pytest.mark.parametrize("still_on_chain", [True, False])
async def test_the_addresses_that_a_peer_tells_are_never_dialled(node, stock_peer, still_on_chain):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        peer, key, address = await stock_peer(
            f"/ip4/127.0.0.1/tcp/{tcp.getsockname()[1]}",
            f"/ip4/127.0.0.1/udp/{udp.getsockname()[1]}/quic-v1",
        )
        transport = await node("a")
        await told_by(transport, peer, key, address)
        peer._child.kill()
        await peer._child.wait()
        await transport._p2p._client.disconnect(peer_id(key))

        with pytest.raises(Unavailable) as failure:
            await transport.call(key, address if still_on_chain else None, b"")
        for decoy, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(1))):
            decoy.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()
    assert "failed to dial" in str(failure.value)


async def test_a_peer_is_reached_again_after_its_restart(node):
    a, b = await node("a"), await node("b", ip_address("::1"))
    assert await a.call(b.key, b.listen, b"") == b"hi"
    await b.restart()
    await a.restart()
    assert await a.call(b.key, b.listen, b"") == b"hi"


async def test_on_a_kernel_too_old_for_the_guard_a_node_says_so_and_works(
    node, monkeypatch, caplog
):
    class OnLinux2(DialGuard):
        def __init__(self, allows):
            super().__init__(allows)
            self.command[:0] = "setarch", "--uname-2.6"

    monkeypatch.setattr("node.peers.transport.DialGuard", OnLinux2)
    a, b = await node("a"), await node("b")
    assert await a.call(b.key, b.listen, b"") == b"hi"
    assert "p2pd cannot be confined here (it takes Linux 5.5" in caplog.text
