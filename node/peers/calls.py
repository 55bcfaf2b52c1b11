"""Who may be called and who may call. The chain is the address book."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from hmac import compare_digest

from node.chain.registration import newest_subnet
from node.config.schema import P2pConfig
from node.ports import Chain, Transport
from node.protocol.calls import Method, Reply, Request, key_to, pack, unpack
from node.protocol.commitment import Address
from node.protocol.errors import Malformed, Refused, Unavailable, printable
from node.protocol.head import Head
from node.protocol.run import Run
from node.protocol.subnet import Neuron, Subnet
from node.protocol.tally import offering, record_keepers
from node.protocol.verdicts.swaps import is_blocked
from node.store.deny import DenyList


@dataclass(eq=False)
class Peers:
    """The other nodes of the run, as the chain last showed them. All calls go through here."""

    run: Run
    hotkey: str
    chain: Chain
    transport: Transport
    config: P2pConfig
    deny: DenyList
    head: Callable[[], Head] | None = None
    """The newest decided record, which tells of hotkeys that were swapped from blocked ones."""
    _book: Subnet = field(default=Subnet(-1, "", ()), init=False)

    async def refresh(self) -> Subnet:
        subnet = await newest_subnet(self.chain)
        if subnet.block > self._book.block:
            self._book = subnet
        return self._book

    def validators(self, subnet: Subnet | None = None) -> list[Neuron]:
        """Active ones first. This node is among them if it is one."""
        subnet = subnet or self._book
        return offering(self.run, subnet, self.run.round_at(subnet.block).number)

    def record_keepers(self) -> list[Neuron]:
        return record_keepers(self.run, self._book)

    def other_validators(self, subnet: Subnet | None = None) -> list[str]:
        return [n.hotkey for n in self.validators(subnet) if n.hotkey != self.hotkey]

    def dialable(self, neuron: Neuron) -> Address | None:
        """Its address, unless that is private: a stranger must not point us at our own network."""
        address = neuron.commitment.address if neuron.commitment else None
        return address if address and (address.ip.is_global or self.config.allow_private) else None

    def _is_welcome(self, neuron: Neuron) -> bool:
        return self.deny.keys().isdisjoint((neuron.hotkey, neuron.coldkey))

    def require_access(self, request: Request) -> None:
        """Raises Refused if the run is private, and the caller is blocked or was never told of it.

        Anyone can register on a subnet and name a run in a commitment, so that is not enough.
        """
        if not self.run.is_private:
            return
        if self._is_blocked(request.sender):
            raise Refused("the run is private, and its owner has blocked your hotkey")
        if (key := self._key_of(request.sender)) and not compare_digest(request.key or "", key):
            raise Refused("the run is private, and the call does not show that you know its id")

    def _is_blocked(self, hotkey: str) -> bool:
        spec = self.run.spec_in(self.run.round_at(self._book.block).number)
        return is_blocked(spec, self.head() if self.head else Head(self.run), hotkey)

    def _key_of(self, hotkey: str) -> str | None:
        """The id of a run that began as a public one is no secret."""
        return key_to(self.run.id, hotkey) if self.run.spec.is_private else None

    def hotkeys_of(self, peer: str) -> list[str]:
        """The hotkeys whose commitment names this peer key.

        There can be several, as anyone can name a stranger's key. So a call says whose it is.
        """
        return [n.hotkey for n in self._book.by_peer.get(peer, ()) if self._is_welcome(n)]

    async def admits(self, peer: str) -> bool:
        if peer not in self._book.by_peer:
            # It may have joined since. Strangers can cause at most one read of the chain a block.
            with suppress(Unavailable):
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
        if not (neuron and neuron.commitment and self._is_welcome(neuron)):
            raise Unavailable(f"{hotkey} is denied, or is not in the run")
        key = self._key_of(self.hotkey)
        request = Request(method=method, sender=self.hotkey, digest=digest, index=index, key=key)
        try:
            raw = await self.transport.call(
                neuron.commitment.peer, self.dialable(neuron), pack(request, payload)
            )
            reply, body = unpack(Reply, raw)
        except (Unavailable, Malformed) as error:
            raise Unavailable(f"UID {neuron.uid}: {error}") from None
        if reply.error is not None:
            raise Refused(f"UID {neuron.uid} says: {printable(reply.error)}")
        return reply, body
