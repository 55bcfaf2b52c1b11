"""When the devnet makes a block: on a timer, or as soon as every connected client wants one."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from node.devnet.chain_state import ChainState

NOMINAL_BLOCK_TIME = 1.0
_GATE_POLL_SECONDS = 0.05


class Gate(Protocol):
    """Lets the program that hosts a devnet hold its blocks back."""

    def note(self, connected: Collection[str]) -> None:
        """Is told the namespaces of the clients' tokens, whenever one comes or goes."""

    def may_make_block(self) -> bool: ...


class Clock:
    """Makes the chain's blocks, and wakes the clients that wait for one."""

    def __init__(
        self,
        chain_state: ChainState,
        block_time: float | None,
        max_hold: float,
        min_block_time: float = 0,
        gate: Gate | None = None,
    ) -> None:
        """With no `block_time`, a busy client holds the chain for up to `max_hold` seconds."""
        self._chain_state, self._block_time, self._max_hold = chain_state, block_time, max_hold
        self._min_block_time, self._gate = min_block_time, gate
        self._clients: dict[object, str] = {}
        self._waiting: set[object] = set()
        self._overdue: set[object] = set()
        self._changed, self._sealed = asyncio.Event(), asyncio.Event()

    @property
    def block_time(self) -> float:
        return self._block_time or NOMINAL_BLOCK_TIME

    @property
    def on_demand(self) -> bool:
        return not self._block_time

    @contextmanager
    def connected(self, client: object, namespace: str = "") -> Iterator[None]:
        self._clients[client] = namespace
        self._tell_gate()
        try:
            yield
        finally:
            del self._clients[client]
            for clients in (self._waiting, self._overdue):
                clients.discard(client)
            self._tell_gate()
            self._changed.set()

    def _tell_gate(self) -> None:
        if self._gate:
            self._gate.note(self._clients.values())

    def want(self, client: object, after: int) -> None:
        """Note that this client waits for a final block beyond `after`."""
        self._overdue.discard(client)
        if self._chain_state.final <= after and client in self._clients:
            self._waiting.add(client)
            self._changed.set()

    async def final_after(self, block: int) -> int:
        """The newest final block, once that has moved on from `block`."""
        if self._chain_state.final <= block:
            await self._sealed.wait()
        return self._chain_state.final

    async def run(self) -> None:
        while True:
            final = self._chain_state.final
            await (asyncio.sleep(self._block_time) if self._block_time else self._demand())
            if self._gate and not self._gate.may_make_block():
                await asyncio.sleep(_GATE_POLL_SECONDS)
                continue
            while (
                self._chain_state.final == final
            ):  # A new chain's first blocks only make up the lag.
                self._chain_state.seal()
            self._waiting.clear()
            self._sealed.set()
            self._sealed = asyncio.Event()

    async def _demand(self) -> None:
        if self._min_block_time:
            await asyncio.sleep(self._min_block_time)
        while not self._waiting:
            await self._change()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._max_hold):
                while not self._waiting or self._clients.keys() - self._waiting - self._overdue:
                    await self._change()
        # A frozen client is waited for once, and then not until it asks for a block again.
        self._overdue = self._clients.keys() - self._waiting

    async def _change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
