"""Who may be called and who may call. The chain is the address book."""

from contextlib import suppress

from node.config.schema import NodeConfig
from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.commitment import Address
from node.protocol.errors import Malformed, Refused, Unavailable, printable
from node.protocol.subnet import Neuron, Subnet
from node.protocol.tally import ranked
from node.roles.context import Node
from node.store.deny import DenyList


def dialable(neuron: Neuron, config: NodeConfig) -> Address | None:
    """A stranger must not be able to point us at our own network."""
    address = neuron.commitment.address if neuron.commitment else None
    return address if address and (address.ip.is_global or config.p2p.allow_private) else None


class Peers:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._deny = DenyList(node.folder.deny)
        self._book = Subnet(-1, "", ())

    async def refresh(self) -> Subnet:
        subnet = await self._node.subnet()
        if subnet.block > self._book.block:
            self._book = subnet
        return self._book

    def validators(self, subnet: Subnet | None = None) -> list[Neuron]:
        """Best rank first. This node is among them if it is one."""
        subnet, run = subnet or self._book, self._node.run
        return ranked(run, subnet, run.round_at(subnet.block).number)

    def other_validators(self, subnet: Subnet | None = None) -> list[str]:
        return [n.hotkey for n in self.validators(subnet) if n.hotkey != self._node.hotkey]

    def _welcome(self, neuron: Neuron) -> bool:
        return self._deny.keys().isdisjoint((neuron.hotkey, neuron.coldkey))

    def hotkeys_of(self, peer: str) -> list[str]:
        """Anyone can name a stranger's peer key, so a call must also say whose it is."""
        return [n.hotkey for n in self._book.by_peer.get(peer, ()) if self._welcome(n)]

    async def admits(self, peer: str) -> bool:
        if peer not in self._book.by_peer:
            with suppress(
                Unavailable
            ):  # It may have joined since. This reads the chain once a block.
                await self.refresh()
        return bool(self.hotkeys_of(peer))

    async def call(
        self,
        hotkey: str,
        method: Method,
        digest: str | None = None,
        index: int = 0,
        payload: bytes = b"",
    ) -> tuple[Reply, bytes]:
        """Raises Refused if the peer says no, and Unavailable if it says nothing sensible."""
        neuron = self._book.by_hotkey.get(hotkey)
        if not (neuron and neuron.commitment and self._welcome(neuron)):
            raise Unavailable(f"{hotkey} is denied, or is not in the run")
        address = dialable(neuron, self._node.config)
        request = Request(method=method, sender=self._node.hotkey, digest=digest, index=index)
        try:
            raw = await self._node.transport.call(
                neuron.commitment.peer, address, pack(request, payload)
            )
            reply, body = unpack(Reply, raw)
        except (Unavailable, Malformed) as error:
            raise Unavailable(f"UID {neuron.uid}: {error}") from None
        if reply.error is not None:
            raise Refused(f"UID {neuron.uid} says: {printable(reply.error)}")
        return reply, body
