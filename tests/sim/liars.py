"""Dishonest validators. Each reports something false, or treats its peers differently."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from node.daemon.assembly import Conduct
from node.exchange.state import State
from node.peers.service import Answer, Service
from node.proof.inputs import RoundInputs
from node.proof.judge import Draft, Judge
from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.errors import Malformed, Refused
from node.protocol.figures import LIMIT, Probe, WorkTest
from node.protocol.messages import Holdings
from node.protocol.reasons import Reason
from node.protocol.relay import step_ends
from node.protocol.reports import Report, Sighting, TrialReport
from node.protocol.seats import Seats
from node.protocol.wire import canonical, seal
from node.validator.relay import Relay
from node.validator.sharing import UpdateSharing


class Forger(Judge):
    """Votes for a state that the aggregate does not lead to."""

    def draft(self, inputs: RoundInputs) -> Draft:
        draft = super().draft(inputs)
        return replace(draft, after=State.at_rest(draft.after.layout, draft.after.weights + 1))


def _probe(figure: int, error: int = 1) -> Probe:
    work = WorkTest(deviations=figure, effect=figure, effect_error=error)
    return Probe(work=work, gain=figure, gain_error=error, curvature=-figure, curvature_error=error)


def lying(sighting: dict[str, Any], trial: dict[str, Any], **report: Any) -> type[Relay[Any]]:
    """A relay that makes these changes to every sighting, to the trial and to the report."""

    def forged(own: Report | TrialReport) -> Report | TrialReport:
        if isinstance(own, TrialReport):
            return own.model_copy(update=trial)
        known = {each.uid: each for each in own.sightings}
        everyone = (known.get(uid) or Sighting(uid=uid) for uid in range(max(known, default=0) + 3))
        sightings = tuple(each.model_copy(update=sighting) for each in everyone)
        return own.model_copy(update={"sightings": sightings, **report})

    class Lying(Relay[Any]):
        async def agree(self, seats: Seats, blocks: range, own: Any) -> list[Any]:
            return await super().agree(seats, blocks, own and forged(own))

    return Lying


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


class TwoFaced(Relay[Any]):
    """Shows one validator something else than the others."""

    async def agree(self, seats: Seats, blocks: range, own: Any) -> list[Any]:
        self._own, self._ends = own, step_ends(blocks, seats.stakes.values())
        return await super().agree(seats, blocks, own)

    def is_favourite(self, request: Request) -> bool:
        return request.sender == min(self.peers.other_validators(), default="")


class Equivocating(TwoFaced):
    """Signs a second report or trial for one validator."""

    async def serve(self, request: Request, payload: bytes) -> Answer:
        answer = await super().serve(request, payload)
        if not (self._own and self.is_favourite(request)):
            return answer
        other = {"sightings": ()} if isinstance(self._own, Report) else {"rise": LIMIT}
        return Reply(), seal(self._own.model_copy(update=other), self.signer).raw


class Lingering(TwoFaced):
    """Answers one validator only, in the last block of each step."""

    async def serve(self, request: Request, payload: bytes) -> Answer:
        answer = await super().serve(request, payload)
        if not self.is_favourite(request) or await self.chain.head() + 1 not in self._ends:
            raise Refused("not yet")
        return answer


class Teasing(Service):
    """Gives its documents to one validator only."""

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


_CENSORING = lying({"holds": False, "presence": None, "fault": Reason.BAD_MANIFEST}, {})
LIARS = {
    "censor": Conduct(relay=_CENSORING),
    "slanderer": Conduct(relay=lying({"probe": _probe(-LIMIT)}, {"rise": LIMIT})),
    "flatterer": Conduct(
        relay=lying({"holds": True, "probe": _probe(LIMIT, LIMIT)}, {"rise": -LIMIT, "loss": 0})
    ),
    "hurrier": Conduct(relay=lying({"probe": None}, {"state": "f" * 64})),
    "babbler": Conduct(
        relay=lying({}, {"source_losses": {"x": 1}}, accusations=("{}",), amendments=("{}", "x"))
    ),
    "forger": Conduct(),
    "hoarder": Conduct(sharing=Hoarding, relay=_CENSORING),
    "dripper": Conduct(sharing=Dripping),
    "equivocator": Conduct(sharing=Dripping, relay=Equivocating),
    "lingerer": Conduct(relay=Lingering),
    "teaser": Conduct(service=Teasing),
    "dawdler": Conduct(service=Dawdling),
}
FALSE_JUDGES: dict[str, type[Judge]] = {"forger": Forger}
