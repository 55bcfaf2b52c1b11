"""Heartbeats: each round, a node tells the validators that it is alive, and what it is doing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import for_each
from node.failures.retries import Attempt
from node.peers.calls import Peers
from node.protocol.calls import Method
from node.protocol.errors import Unavailable
from node.protocol.messages import Heartbeat, Presence
from node.protocol.wire import Signer, seal

_AT_ONCE = 32


@dataclass(frozen=True)
class Heartbeats:
    """Signs and sends this node's heartbeats."""

    run_id: str
    signer: Signer
    peers: Peers

    async def greet(self, hotkeys: Sequence[str]) -> None:
        """Only opens connections. A signed heartbeat would tell any stranger the run's id."""

        async def call(hotkey: str) -> None:
            with suppress(Unavailable):
                await self.peers.call(hotkey, Method.HEARTBEAT)

        await for_each(hotkeys, call, _AT_ONCE)

    def sender(
        self,
        round_number: int,
        presence: Presence,
        listeners: Sequence[str],
        accusations: Sequence[str] = (),
    ) -> Attempt:
        """A function that sends to those who have not heard yet, and raises if any is left."""
        body = Heartbeat(
            run=self.run_id,
            round=round_number,
            signer=self.signer.hotkey,
            presence=presence,
            accusations=tuple(accusations),
        )
        raw, waiting = seal(body, self.signer).raw, list(listeners)

        async def send_all() -> None:
            errors = []

            async def send(hotkey: str) -> None:
                try:
                    await self.peers.call(hotkey, Method.HEARTBEAT, payload=raw)
                    waiting.remove(hotkey)
                except Unavailable as error:
                    errors.append(error)

            await for_each(list(waiting), send, _AT_ONCE)
            if errors:
                raise Unavailable(f"no heartbeat reached {errors[0]}")

        return send_all
