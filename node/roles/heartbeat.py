"""Tells the validators that this node is alive."""

from collections.abc import Sequence

from node.protocol.calls import Method
from node.protocol.errors import Unavailable
from node.protocol.messages import Heartbeat, Presence
from node.protocol.wire import seal
from node.roles.context import Node
from node.roles.peers import Peers
from node.roles.tasks import each


class Pulse:
    """One round's heartbeat, and who has yet to hear it."""

    def __init__(
        self,
        node: Node,
        peers: Peers,
        round_number: int,
        presence: Presence,
        listeners: Sequence[str],
        accusations: Sequence[str] = (),
    ) -> None:
        body = Heartbeat(
            **node.stamp(round_number), presence=presence, accusations=tuple(accusations)
        )
        self._raw = seal(body, node.signer).raw
        self._peers = peers
        self._waiting = list(listeners)

    async def send(self) -> None:
        """Raises if any listener is left."""
        errors = []

        async def send(hotkey: str) -> None:
            try:
                await self._peers.call(hotkey, Method.HEARTBEAT, payload=self._raw)
                self._waiting.remove(hotkey)
            except Unavailable as error:
                errors.append(error)

        await each(list(self._waiting), send, parallel=32)
        if errors:
            raise Unavailable(f"no heartbeat reached {errors[0]}")
