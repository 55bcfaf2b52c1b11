"""Real p2pd processes on loopback."""

import asyncio
import os
import signal
import socket
import threading
from contextlib import ExitStack
from ipaddress import IPv4Address

import psutil
import pytest
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure

from node.devnet.settings import MAX_UIDS
from node.peers import limits
from node.peers.identity import answers_as, new_identity, public_key
from node.peers.limits import CALLS_PER_SECOND, SHARED_TURNS, STREAMS_PER_PEER, Limits
from node.peers.transport import READ_AT_ONCE, Libp2pTransport
from node.protocol.commitment import Address
from node.protocol.errors import Refused, Unavailable
from tests.sim.time import VirtualLoop

LIMIT = 1 << 22


@pytest.fixture
async def peer(tmp_path):
    started = []

    async def start(welcome=True, timeout=60, limit=LIMIT):
        async def admit(_):
            return welcome

        async def handle(caller, request):
            return caller.encode() + request[::-1]

        (path := tmp_path / str(len(started))).write_bytes(new_identity())
        transport = Libp2pTransport(path, Address(IPv4Address("127.0.0.1"), 0), limit, timeout)
        transport.key = public_key(path.read_bytes())
        started.append(transport)
        await transport.start(admit, handle)
        return transport

    yield start
    for transport in started:
        await transport.stop()


async def test_a_burst_of_calls_arrives_whole_and_names_its_caller(peer):
    a, b = await peer(), await peer()
    requests = [os.urandom(size) for size in [0, 3 << 20, *range(1, 60_000, 200)]]
    replies = await asyncio.gather(*(a.call(b.key, b.listen, request) for request in requests))
    assert replies == [a.key.encode() + request[::-1] for request in requests]


async def test_a_burst_shares_a_stream_which_then_closes(peer):
    a, b = await peer(), await peer()
    streams, closed, serve = [], asyncio.Event(), b._serve

    async def noting(caller, reader, writer):
        streams.append(reader)
        if not (more := await serve(caller, reader, writer)):
            closed.set()
        return more

    b._serve = noting
    for request in (b"one", b"two", b"three"):
        assert await a.call(b.key, b.listen, request) == a.key.encode() + request[::-1]
    await closed.wait()
    assert len(streams) == 3 and len(set(streams)) == 1 and not a._idle


async def test_a_large_call_is_read_a_little_at_a_time(peer):
    a, b = await peer(), await peer()
    reads, serve = [], b._serve

    async def noting(caller, reader, writer):
        feed = reader.feed_data
        reader.feed_data = lambda data: (reads.append(len(data)), feed(data))
        return await serve(caller, reader, writer)

    b._serve = noting
    await a.call(b.key, b.listen, bytes(3 << 20))
    assert 0 < max(reads) <= READ_AT_ONCE


async def test_an_honest_burst_waits_out_the_peers_rate_limit(peer, monkeypatch):
    monkeypatch.setattr(limits, "CALLS_PER_SECOND", 224)
    a, b = await peer(), await peer()
    replies = await asyncio.gather(*(a.call(b.key, b.listen, b"") for _ in range(410)))
    assert replies == [a.key.encode()] * 410


async def test_each_call_on_a_stream_must_be_admitted(peer):
    a, b = await peer(), await peer()
    await a.call(b.key, b.listen, b"")
    b._admit = lambda _: asyncio.sleep(0, False)
    with pytest.raises(Unavailable):
        await a.call(b.key, b.listen, b"")


async def test_a_peer_without_an_address_is_reached_over_its_own_connection(peer):
    a, b = await peer(), await peer()
    with pytest.raises(Unavailable):
        await b.call(a.key, None, b"")
    await a.call(b.key, b.listen, b"")
    assert await b.call(a.key, None, b"") == b.key.encode()


@pytest.mark.parametrize("options", [{"welcome": False}, {"limit": 1000}])
async def test_strangers_and_oversized_messages_are_dropped_unread(peer, options):
    a, b = await peer(timeout=600), await peer(**options)
    for size in (1001, 3 << 20):
        with pytest.raises(Unavailable):
            await a.call(b.key, b.listen, b"x" * size)
    assert b.received == 0


async def test_a_frozen_peer_runs_into_the_deadline(peer):
    a, b = await peer(), await peer()
    await a.call(b.key, b.listen, b"")
    a._timeout = 0.3
    b._p2p._child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, b._p2p._child.pid, os.WSTOPPED)  # Until then, its threads still answer.
    with pytest.raises(Unavailable, match="no answer in"):
        await a.call(b.key, b.listen, b"x")


async def test_reconnects_leak_no_descriptors_threads_or_children(peer):
    a, b = await peer(), await peer()

    async def cycle():
        child = a._p2p._child
        child.kill()
        await a.died()
        await a.restart()
        for _ in range(20):
            assert await a.call(b.key, b.listen, b"") == a.key.encode()
            with pytest.raises(Unavailable):
                await a.call("ab" * 32, None, b"")
        return len(os.listdir("/dev/fd")), threading.active_count(), len(asyncio.all_tasks())

    usage = [await cycle() for _ in range(15)]
    assert all(late <= early + 4 for early, late in zip(usage[0], usage[-1], strict=True)), usage
    child = a._p2p._child
    await a.stop()
    assert child.returncode is not None


async def take_turns(limits, peers, gate, served):
    """Starts one call for each of these peers, which lasts until the gate opens."""

    async def call(peer):
        async with limits.turn(peer):
            served.append(peer)
            await gate.wait()

    calls = [asyncio.ensure_future(call(peer)) for peer in peers]
    await asyncio.sleep(0)
    return calls


async def test_a_crowd_of_callers_waits_its_turn_and_cannot_shut_a_newcomer_out():
    limits, gate, served = Limits(), asyncio.Event(), []
    calls = await take_turns(limits, [str(n // 8) for n in range(8 * 255)], gate, served)
    assert len(served) == 255 + SHARED_TURNS
    calls += await take_turns(limits, ["newcomer"], gate, served)
    assert served[-1] == "newcomer"
    gate.set()
    await asyncio.gather(*calls)
    assert len(served) == 8 * 255 + 1


def test_one_peer_cannot_take_all_streams_or_call_without_end():
    async def script():
        limits, now = Limits(), asyncio.get_running_loop().time
        await take_turns(limits, ["greedy"] * STREAMS_PER_PEER, asyncio.Event(), [])
        with pytest.raises(Refused):
            async with limits.turn("greedy"):
                pass
        moments = []
        for _ in range(CALLS_PER_SECOND + 1):
            async with limits.turn("busy"):
                moments.append(now())
        assert moments[-2:] == [0, pytest.approx(1 / CALLS_PER_SECOND)]

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(script())


async def test_calls_beyond_the_shared_turns_are_answered_all_the_same(peer, monkeypatch):
    monkeypatch.setattr(limits, "SHARED_TURNS", 1)
    a, b = await peer(), await peer()
    replies = await asyncio.gather(*(a.call(b.key, b.listen, b"x" * 300_000) for _ in range(40)))
    assert replies == [a.key.encode() + b"x" * 300_000] * 40


async def test_a_dial_back_tells_the_node_from_another_on_its_port(peer, silent_port):
    a, b = await peer(), await peer()
    assert await answers_as(a.listen, a.key, 60)
    assert not await answers_as(b.listen, a.key, 60)
    assert not await answers_as(Address(a.listen.ip, silent_port), a.key, 0.1)


async def test_p2pd_is_told_to_keep_a_connection_to_and_from_every_uid(peer):
    """It would drop them only after a minute, so scripts/bench-delivery tries the real thing."""
    command = psutil.Process((await peer())._p2p._child.pid).cmdline()
    flags = dict(word.split("=", 1) for word in command if "=" in word)
    assert flags["-connManager"] == "1" and int(flags["-connLo"]) >= 2 * MAX_UIDS


async def test_a_burst_of_new_streams_waits_until_the_node_accepts_them(peer):
    path = (await peer())._server.sockets[0].getsockname()
    with ExitStack() as stack:
        waiting = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(MAX_UIDS)]
        for each in waiting:
            each.setblocking(False)
        assert {each.connect_ex(path) for each in waiting} == {0}


async def test_a_stranger_is_offered_no_relay(peer):
    node, stranger = await peer(), await peer()
    await stranger.call(node.key, node.listen, b"")
    with pytest.raises(ControlFailure, match="not supported"):
        await stranger._p2p._client.stream_open(
            node._p2p.peer_id, ("/libp2p/circuit/relay/0.2.0/hop",)
        )
