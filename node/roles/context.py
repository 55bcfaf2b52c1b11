"""What every part of a running node shares."""

from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from node.config.schema import NodeConfig
from node.observe.events import Emit, Entered, Phase, Trouble
from node.protocol.errors import ConfigError, Malformed, Unavailable
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.protocol.subnet import Neuron, Subnet
from node.protocol.wire import Signer, Verify
from node.reduce.exchange import Exchange
from node.roles.ports import Chain, Hub, Transport
from node.roles.tasks import beside, together
from node.store.database import Database
from node.store.folder import Folder

T = TypeVar("T")
Attempt = Callable[[], Coroutine[Any, Any, object]]

SETBACKS = (Unavailable, Malformed, OSError)
"""Failures that a node reports and outlives."""
ATTEMPTS = 4


@dataclass(frozen=True)
class Node:
    run: Run
    config: NodeConfig
    signer: Signer
    verify: Verify
    chain: Chain
    transport: Transport
    hub: Hub
    folder: Folder
    database: Database
    exchange: Exchange
    emit: Emit

    @property
    def spec(self) -> RunSpec:
        return self.run.spec

    @property
    def hotkey(self) -> str:
        return self.signer.hotkey

    def stamp(self, round_number: int) -> dict[str, Any]:
        """The fields that every signed document has."""
        return {"run": self.run.id, "round": round_number, "signer": self.hotkey}

    async def subnet(self) -> Subnet:
        return await self.chain.subnet(await self.chain.head())

    def me(self, subnet: Subnet) -> Neuron:
        return registered(subnet, self.hotkey, self.spec.netuid)

    @contextmanager
    def phase(self, round_number: int, phase: Phase) -> Iterator[None]:
        self.emit(Entered(round_number, phase))
        try:
            yield
        finally:
            self.emit(Entered(round_number, Phase.WAITING))

    @contextmanager
    def tolerating(self, task: str) -> Iterator[None]:
        try:
            yield
        except SETBACKS as error:
            self.emit(Trouble(task, str(error)))

    async def before(self, block: int, work: Coroutine[Any, Any, T]) -> T:
        """Give up on work when a block is reached, so that no slow peer can hold up a round."""

        async def expire() -> T:
            await self.chain.reached(block)
            raise Unavailable(f"not done by block {block}")

        return await beside(expire(), work)

    async def persist(self, deadline: int, tasks: Mapping[str, Attempt]) -> bool:
        """Try named tasks side by side, a few times over the blocks left. True if all worked."""
        left = dict(tasks)

        async def attempt(name: str) -> None:
            with self.tolerating(name):
                await self.before(deadline, left[name]())
                del left[name]

        for chances in range(ATTEMPTS, 0, -1):
            if await self.chain.head() >= deadline:
                break
            await together(*map(attempt, list(left)))
            if not left or chances == 1:
                break
            head = await self.chain.head()
            await self.chain.wait(min(deadline, head + max(1, (deadline - head) // (2 * chances))))
        return not left


def registered(subnet: Subnet, hotkey: str, netuid: int) -> Neuron:
    if not (neuron := subnet.by_hotkey.get(hotkey)):
        raise ConfigError(
            f"hotkey {hotkey} is not registered on subnet {netuid}: "
            "use `btcli subnets register`, or `muster devnet register` on a devnet"
        )
    return neuron
