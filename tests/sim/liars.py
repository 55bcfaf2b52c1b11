"""Dishonest validators. Each approves of anything, and proposes something false."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from node.daemon.assembly import Conduct
from node.peers.service import Answer, Service
from node.proof.inputs import RoundInputs
from node.proof.judge import Draft, Judge
from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.errors import Malformed
from node.protocol.inventories import Inventories
from node.protocol.messages import Holdings, Inventory
from node.protocol.reasons import Reason
from node.protocol.record import Record
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.units import MICRO
from node.protocol.wire import canonical, seal
from node.validator.inventory_relay import InventoryRelay
from node.validator.sharing import UpdateSharing
from node.validator.timed_probing import TimedProbing


class Liar(Judge):
    """A judge that approves of any proposal. Its subclasses also draft false ones."""

    def check(self, inputs: RoundInputs, proposal: Record) -> Draft:
        return Draft(proposal, [], inputs.state)


class Censor(Liar):
    """Calls the first update missing, though it holds it."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        victim = next((f for f in inputs.arrivals if f.manifest), None)
        missing = {"obstacle": Reason.UNDELIVERED}
        arrivals = [f.model_copy(update=missing) if f is victim else f for f in inputs.arrivals]
        return super().draft(replace(inputs, arrivals=arrivals), signer)


class Slanderer(Liar):
    """Reports that the first update is harmful, and draws all the right conclusions."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        findings = self._findings(inputs)
        for index, finding in enumerate(findings):
            if finding.probe:
                probe = finding.probe.model_copy(update={"gain": -MICRO})
                findings[index] = finding.model_copy(update={"probe": probe})
                break
        return self._conclude(inputs, findings, signer, None)


class Forger(Liar):
    """Names a state that the aggregate does not lead to."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        draft = super().draft(inputs, signer)
        return replace(draft, record=draft.record.model_copy(update={"state": "f" * 64}))


class Hurrier(Liar):
    """Pretends to have run out of time before the first probe."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        return super().draft(replace(inputs, reach=0), signer)


class Slowpoke(TimedProbing):
    """Tells the others that it has probed nothing."""

    async def serve(self, request: Request, payload: bytes) -> Answer:
        return Reply(), bytes(8)


class Hoarding(UpdateSharing):
    """Gives receipts for updates, and tells no other validator of them."""

    async def serve(self, request: Request, payload: bytes) -> Answer:
        return Reply(), canonical(Holdings(uids=()))


class Dripping(UpdateSharing):
    """Tells only one validator of its updates, just before they take stock or start to judge."""

    async def serve(self, request: Request, payload: bytes) -> Answer:
        now, block = await self.inbox.round_and_block()
        moment = now.offered if now.number % 2 else now.shared
        if block >= moment - 1 and request.sender == min(self.peers.other_validators(), default=""):
            return await super().serve(request, payload)
        return Reply(), canonical(Holdings(uids=()))


class Denying(InventoryRelay):
    """Signs an inventory in which every update is lacking."""

    async def agree(
        self, now: Round, subnet: Subnet, uids: Sequence[int], accusations: Sequence[str]
    ) -> Inventories:
        return await super().agree(now, subnet, (), accusations)


class Equivocating(InventoryRelay):
    """Shows one validator an empty inventory, and the others its true one."""

    async def serve(self, request: Request, payload: bytes) -> Answer:
        if request.sender != min(self.peers.other_validators(), default=""):
            return await super().serve(request, payload)
        empty = Inventory(run=self.run.id, round=request.index, signer=self.signer.hotkey, uids=())
        return Reply(), seal(empty, self.signer).raw


class Teasing(Service):
    """Gives its documents, and so its proposals, to one validator only."""

    async def handle(self, peer: str, message: bytes) -> bytes:
        with suppress(Malformed):
            request, _ = unpack(Request, message)
            shunned = sorted(self._peers.other_validators())[1:]
            if request.method is Method.DOCUMENT and request.sender in shunned:
                return pack(Reply(error="not held here"))
        return await super().handle(peer, message)


class Dawdling(Service):
    """Offers all that it holds, and gives a piece of it only just within a call's timeout."""

    async def handle(self, peer: str, message: bytes) -> bytes:
        with suppress(Malformed):
            if unpack(Request, message)[0].method in (Method.PIECE, Method.PUT):
                await asyncio.sleep(0.8 * self._peers.config.timeout)
        return await super().handle(peer, message)


LIARS: dict[str, type[Judge]] = {
    "censor": Censor,
    "slanderer": Slanderer,
    "forger": Forger,
    "hurrier": Hurrier,
    "hoarder": Censor,
    "dripper": Censor,
    "dawdler": Censor,
    "equivocator": Censor,
    "teaser": Liar,
}
SCHEMERS = {
    "hurrier": Conduct(probing=Slowpoke),
    "hoarder": Conduct(sharing=Hoarding, relay=Denying),
    "dripper": Conduct(sharing=Dripping),
    "equivocator": Conduct(sharing=Dripping, relay=Equivocating),
    "teaser": Conduct(service=Teasing),
    "dawdler": Conduct(service=Dawdling),
}
"""The liars that also misbehave towards their peers, and how."""
