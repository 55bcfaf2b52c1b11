"""Calls over libp2p streams. A request and its reply are each a length and a body.

The caller then sends one byte, to say that another request follows or that it is done. Without it,
closing the stream could cut the reply short. A burst of calls thus shares a few streams.
"""

import asyncio
import logging
import os
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import (
    ControlFailure,
    DispatchFailure,
    raise_if_failed,
    read_pbmsg_safe,
    write_pbmsg,
)
from hivemind.proto import p2pd_pb2
from hivemind.utils.multiaddr import Multiaddr

from node.peers.dial_guard import DialGuard
from node.peers.identity import PEER_ID_PREFIX
from node.peers.limits import Limits
from node.protocol.commitment import Address
from node.protocol.errors import Malformed, Unavailable, printable

PROTOCOL = "/muster/call/1"
CALLS_PER_PEER = 24
IDLE_SECONDS = 0.25
KEPT_CONNECTIONS = 1024
BACKLOG, ACCEPTED_AT_ONCE = 4096, 8
READ_AT_ONCE = 1 << 15
"""Bytes from each caller in one pass of the event loop, which reads from several callers."""
_DONE, _MORE = b"\1", b"\2"
_FAILURES = (OSError, EOFError, Malformed, ControlFailure, DispatchFailure, P2PDaemonError)

Stream = tuple[StreamReader, StreamWriter]
Admit = Callable[[str], Awaitable[bool]]
Handle = Callable[[str, bytes], Awaitable[bytes]]

logging.getLogger("hivemind").setLevel(logging.CRITICAL)


class _Daemon(P2P):  # type: ignore[misc]
    """p2pd, with the settings that hivemind has no arguments for."""

    command_prefix: ClassVar[ContextVar[list[str]]] = ContextVar("command_prefix")
    """What the next p2pd is started under. hivemind's `create` passes nothing of ours through."""

    def _make_process_args(self, *arguments: Any, **flags: Any) -> Any:
        del flags["dhtClient"]  # The chain is the address book. A DHT would dial whom it hears of.
        # p2pd ignores `-relay=0`, and would relay for strangers. Only its config file stops that.
        flags["f"] = Path(__file__).with_name("p2pd.json")
        # Without a manager of its own it gets libp2p's, which cuts 193 or more connections to 160.
        flags |= {"connManager": True, "connLo": KEPT_CONNECTIONS, "connHi": 2 * KEPT_CONNECTIONS}
        flags["noise"] = False  # That leaves TLS 1.3, whose AES the processor does in hardware.
        return P2P._make_process_args(*self.command_prefix.get(), *arguments, **flags)


class Libp2pTransport:
    """The `Transport` port, over p2pd: the libp2p daemon that hivemind starts as a child."""

    def __init__(
        self,
        identity: Path,
        listen: Address,
        max_bytes: int,
        timeout: float,
        announced: Callable[[Address], Address | None] = lambda listen: listen,
    ) -> None:
        """`announced` gives the address on chain. A node that has none does not listen at all."""
        self.sent = self.received = 0
        self.listen, self._announced = listen, announced
        self._addresses: dict[str, Address | None] = {}
        """Where each peer was last called. p2pd may dial nothing else."""
        self._guard: DialGuard | None = None
        self._identity, self._max_bytes, self._timeout = identity, max_bytes, timeout
        self._limits = Limits()
        self._turnstile = asyncio.Lock()
        self._gates: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._second, self._dialled = 0, set[tuple[str, Address]]()
        self._idle: dict[str, dict[Stream, asyncio.TimerHandle]] = {}
        self._p2p: Any = None
        self._server: asyncio.Server | None = None

    async def start(self, admit: Admit, handle: Handle) -> None:
        self._admit, self._handle = admit, handle
        os.environ["LIBP2P_TCP_REUSEPORT"] = "false"  # Keeps two nodes off one port.
        # With a thread for every core, p2pd spends a fifth of its time handing work between them.
        os.environ.setdefault("GOMAXPROCS", str(max(1, (os.cpu_count() or 1) // 4)))
        try:
            self._guard = guard = DialGuard(lambda address: address in self._addresses.values())
            _Daemon.command_prefix.set(guard.command)
            with _reserved(self.listen) as listen:
                announced = self._announced(listen)
                # The defaults would probe the router, and tell peers every address of this machine.
                self._p2p = p2p = await _Daemon.create(
                    host_maddrs=[_multiaddr(listen)],
                    announce_maddrs=announced and [_multiaddr(announced)],
                    no_listen=not announced,
                    identity_path=str(self._identity),
                    auto_nat=False,
                    nat_port_map=False,
                    use_relay=False,
                    check_if_identity_free=False,
                    dht_mode="client",
                    startup_timeout=60,
                )
            guard.watch(p2p._child.pid)
            control = p2p._client.control
            self._server = await _listen(control.listen_maddr["unix"], self._accept)
            await control.stream_handler(PROTOCOL, None)
        except _FAILURES as error:
            await self.stop()
            raise Unavailable(f"cannot start p2pd: {printable(error)}") from None
        self.listen = listen

    async def died(self) -> None:
        """Returns when p2pd exits, which hivemind does not notice."""
        await self._p2p._child.wait()

    async def restart(self) -> None:
        await self.stop()
        await self.start(self._admit, self._handle)

    async def stop(self) -> None:
        server, p2p, self._server, self._p2p = self._server, self._p2p, None, None
        self._dialled = set()
        for peer in list(self._idle):
            while stream := self._take(peer):
                _close(stream[1])
        if self._guard:
            self._guard.close()
        if server:
            server.close()
        if p2p:
            with suppress(ProcessLookupError):
                p2p._child.kill()
            # hivemind would signal it again, which can reap it behind asyncio's back.
            await p2p._child.wait()
            await p2p.shutdown()
            Path(p2p.daemon_listen_maddr["unix"]).unlink(missing_ok=True)

    async def call(self, peer: str, address: Address | None, request: bytes) -> bytes:
        """Without an address, the call goes over a connection that the peer has opened."""
        async with self._gates.setdefault(peer, asyncio.Semaphore(CALLS_PER_PEER)):
            try:
                async with asyncio.timeout(self._timeout):
                    if stream := self._take(peer):
                        stream[1].write(_MORE)
                    reader, writer = stream = stream or await self._open(peer, address)
                    try:
                        await self._write(writer, request)
                        reply = await self._read(reader)
                    except BaseException:
                        _close(writer)
                        raise
                    self._park(peer, stream)
                    return reply
            except _FAILURES as error:
                cause = "it closed the stream" if isinstance(error, EOFError) else printable(error)
                raise Unavailable(cause or f"no answer in {self._timeout:g} s") from None

    def _park(self, peer: str, stream: Stream) -> None:
        def finish() -> None:
            self._take(peer, stream)
            stream[1].write(_DONE)
            _close(stream[1])

        timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, finish)
        self._idle.setdefault(peer, {})[stream] = timer

    def _take(self, peer: str, stream: Stream | None = None) -> Stream | None:
        """An idle stream: this one, or else the one that was used last."""
        if not (idle := self._idle.get(peer)):
            return None
        idle.pop(stream := stream or next(reversed(idle))).cancel()
        if not idle:
            del self._idle[peer]
        return stream

    async def _open(self, peer: str, address: Address | None) -> Stream:
        if not (p2p := self._p2p):
            raise Unavailable("p2pd is restarting")
        peer_id = PeerID(PEER_ID_PREFIX + bytes.fromhex(peer))
        self._addresses[peer] = address
        # Connecting costs a trip to p2pd, and within a burst of calls p2pd knows the way.
        if (second := int(asyncio.get_running_loop().time())) != self._second:
            self._second, self._dialled = second, set()
        if address and (peer, address) not in self._dialled:
            await p2p._client.connect(peer_id, [Multiaddr(_multiaddr(address))])
            self._dialled.add((peer, address))
        return await _new_stream(p2p, peer_id)

    async def _accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        writer.transport.max_size = READ_AT_ONCE  # type: ignore[attr-defined]
        try:
            with suppress(*_FAILURES, Unavailable):
                async with asyncio.timeout(self._timeout):
                    caller = await _caller(reader)
                while await self._serve(caller, reader, writer):
                    # Buffered calls start one by one, or a crowd's would hog the loop.
                    async with self._turnstile:
                        await asyncio.sleep(0)
        finally:
            _close(writer)

    async def _serve(self, peer: str, reader: StreamReader, writer: StreamWriter) -> bool:
        """Answer one call. Returns True if the caller has another for this stream."""
        now = asyncio.get_running_loop().time
        async with asyncio.timeout(self._timeout) as deadline:
            if not await self._admit(peer):
                return False
            async with self._limits.turn(peer):
                await self._write(writer, await self._handle(peer, await self._read(reader)))
            deadline.reschedule(now() + self._timeout + IDLE_SECONDS)
            with self._limits.stream(peer):
                return await reader.read(1) == _MORE

    async def _read(self, reader: StreamReader) -> bytes:
        if (size := int.from_bytes(await reader.readexactly(4))) > self._max_bytes:
            raise Malformed(f"a message of {size} bytes is over the size limit")
        body = await reader.readexactly(size)
        self.received += 4 + size
        return body

    async def _write(self, writer: StreamWriter, body: bytes) -> None:
        writer.write(len(body).to_bytes(4) + body)
        await writer.drain()
        self.sent += 4 + len(body)


@contextmanager
def _reserved(listen: Address) -> Iterator[Address]:
    """Chooses a port if none is given, and keeps it for p2pd, which must know what to announce."""
    if listen.port:
        yield listen
        return
    with socket.socket(socket.AF_INET if listen.ip.version == 4 else socket.AF_INET6) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((str(listen.ip), 0))
        yield Address(listen.ip, holder.getsockname()[1])


async def _new_stream(p2p: Any, peer: PeerID) -> Stream:
    """As hivemind's `stream_open`, which leaves its socket open if the peer cannot be reached."""
    reader, writer = await p2p._client.control.daemon_connector.open_connection()
    try:
        wanted = p2pd_pb2.StreamOpenRequest(peer=peer.to_bytes(), proto=[PROTOCOL])
        request = p2pd_pb2.Request(type=p2pd_pb2.Request.STREAM_OPEN, streamOpen=wanted)
        await write_pbmsg(writer, request)
        await read_pbmsg_safe(reader, response := p2pd_pb2.Response())
        raise_if_failed(response)
    except BaseException:
        _close(writer)
        raise
    return reader, writer


async def _listen(
    path: str, accept: Callable[[StreamReader, StreamWriter], Awaitable[None]]
) -> asyncio.Server:
    """In place of hivemind's own listener, which loses the streams of a burst beyond 100."""
    server = await asyncio.start_unix_server(accept, path, backlog=ACCEPTED_AT_ONCE)
    # asyncio accepts a whole backlog without a pause, so only the kernel is told of the long one.
    with server.sockets[0].dup() as listener:
        listener.listen(BACKLOG)
    return server


async def _caller(reader: StreamReader) -> str:
    """p2pd starts each stream by naming the peer, whom it has authenticated."""
    await read_pbmsg_safe(reader, info := p2pd_pb2.StreamInfo())
    return bytes(info.peer).removeprefix(PEER_ID_PREFIX).hex()


def _close(writer: StreamWriter) -> None:
    # close() would wait for ever to hand unsent bytes to a peer that has stopped reading.
    if writer.transport.get_write_buffer_size():
        writer.transport.abort()
    writer.close()


def _multiaddr(address: Address) -> str:
    return f"/ip{address.ip.version}/{address.ip}/tcp/{address.port}"
