"""The records that a validator could vote for in one round: its own, and those of others."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from node.exchange.state import State
from node.failures.reporting import tolerating
from node.observe.events import Emit, Trouble
from node.peers.fetcher import Fetcher
from node.ports import Chain
from node.proof.inputs import RoundInputs
from node.proof.judge import Draft, Judge
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.reasons import MISSING
from node.protocol.record import Finding, Record
from node.protocol.rules import Rules
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import eligible
from node.protocol.turns import EVERY_TURN, reach_of
from node.protocol.wire import Signed, Signer, seal
from node.store.database import Database
from node.validator.fetching import UpdateFetching
from node.validator.held_updates import HeldUpdates
from node.validator.inbox import Agreement, Arrivals
from node.validator.timed_probing import TimedProbing

_FASTER = "Judge on a faster device, or make a run with a longer schedule.judge_blocks."


@dataclass(eq=False, kw_only=True)
class Proposals:
    """Drafts this validator's record, and checks another's by judging the same updates again."""

    now: Round
    subnet: Subnet
    """As of the round's commit block."""
    parent: Head
    state: State
    judge: Judge
    updates: HeldUpdates
    update_fetching: UpdateFetching
    probing: TimedProbing
    new_fetcher: Callable[[], Fetcher]
    chain: Chain
    database: Database
    signer: Signer
    emit: Emit

    def __post_init__(self) -> None:
        self.parent = self.parent.after_swaps(self.subnet.neurons)
        self._rules = Rules.of(self.parent.run, self.now.number)
        self._agreed = Agreement(frozenset(), frozenset(), ())
        self._arrivals: Arrivals | None = None
        self._amendments: tuple[str, ...] = ()
        self._agreed_reach: int | None = None
        self._own: Draft | None = None
        self._newest_state: State | None = None
        self._approved: dict[str, bool] = {}

    async def draft(
        self, arrivals: Arrivals, agreed: Agreement, amendments: tuple[str, ...] = ()
    ) -> None:
        """Judge what has arrived here. Others' records will be held to what was `agreed`."""
        self._agreed, me = agreed, {self.signer.hotkey}
        if arrivals.missing.keys() - me and not {*arrivals.held, *arrivals.presences} - me:
            raise Unavailable("nothing arrived from anyone, which is more likely this node's fault")
        self._arrivals, self._amendments = arrivals, amendments
        await self._draft_once()

    async def _draft_once(self) -> None:
        if self._arrivals and not self._own:
            inputs = replace(await self._inputs(self._arrivals), amendments=self._amendments)
            inputs = replace(inputs, reach=await self._probe_what_fits(inputs))
            self._own = await asyncio.to_thread(self.judge.draft, inputs, self.signer.hotkey)

    async def _probe_what_fits(self, inputs: RoundInputs) -> int:
        """Returns the reach of this round's record. Raises if this validator falls short of it."""
        now, first = self.now, self._agreed_reach is None
        until = now.judged if await self.chain.head() < now.judged else await self._one_more_slot()
        own = await self.probing.probe(inputs, until, report=first)
        if self._agreed_reach is None:
            await self.chain.wait(now.judged)
            self._agreed_reach = await self.probing.agreed_reach(now, self.subnet, own)
        if own < self._agreed_reach:
            raise Unavailable(f"this node probed fewer updates in time than most. {_FASTER}")
        if self._agreed_reach < EVERY_TURN:
            self.emit(Trouble("judging", f"most validators ran out of time. {_FASTER}"))
        return self._agreed_reach

    async def _one_more_slot(self) -> int:
        return await self.chain.head() + self._rules.spec.schedule.slot_blocks

    async def propose(self) -> str | None:
        """Sign this validator's draft and let peers fetch it. Returns its digest, if it has one."""
        with tolerating(self.emit, "judging"):
            await self._draft_once()  # Again, in case the data or the chain was out of reach.
        if not self._own:
            return None
        record = await asyncio.to_thread(seal, self._own.record, self.signer)
        await self._approve(record, self._own)
        return record.digest

    async def approves(self, digest: str, voters: Sequence[str], last_resort: bool) -> bool:
        """Whether a record holds in full. One that could not be fetched is tried again later.

        One that judges other updates than were agreed on is checked only as a `last_resort`. That
        takes all probes again, so a liar could use it to keep the others from their votes.
        """
        if digest not in self._approved:
            try:
                await self._check(digest, voters, last_resort)
            except Unavailable as error:
                self.emit(Trouble("checking record", f"{digest[:12]}: {error}"))
            except Malformed as error:
                self.emit(Trouble("refusing record", f"{digest[:12]}: {error}"))
                self._approved[digest] = False
        return self._approved.get(digest, False)

    def state_of(self, record: Record) -> State | None:
        """The record's state, if judging has computed it already."""
        state = self._newest_state
        return state if state and state.digest == record.state else None

    async def _check(self, digest: str, voters: Sequence[str], last_resort: bool) -> None:
        deadline = await self.update_fetching.deadline(self.now)
        fetching = self.new_fetcher().document(Record, digest, voters)
        record = await self.chain.before(deadline, fetching)
        body = record.body
        if (body.round, body.parent) != (self.now.number, self.parent.digest):
            raise Malformed("it is not for this round, on the last decided record")
        proposer = self.subnet.by_hotkey.get(body.signer)
        if not (proposer and eligible(self._rules.spec, proposer)):
            raise Malformed("it is not signed by a validator")

        findings = [entry.finding for entry in body.entries]
        missing = {f.hotkey: f.obstacle for f in findings if f.obstacle and f.obstacle in MISSING}
        if wronged := sorted(missing.keys() & self._agreed.insisted):
            raise Malformed(
                f"it calls the update of {wronged[0]} missing, which arrived here in time"
            )
        reach = reach_of(self.parent, body)
        if reach < (EVERY_TURN if self._agreed_reach is None else self._agreed_reach):
            raise Malformed("it leaves updates unjudged that most of the stake had time for")
        needed = {f.hotkey for f in findings if f.examined} & self.updates.committed.keys()
        if not last_resort and self._departs(needed, set(missing), body.accusations):
            raise Unavailable("it judges other updates than were agreed on, so it is checked last")
        await self.update_fetching.gather(self.now, self.updates, needed, voters)
        if not needed <= self.updates.held:
            raise Unavailable("not all of the updates that it judges can be had")

        presences = {f.hotkey: f.presence for f in findings if f.presence}
        inputs = await self._inputs(Arrivals(presences, missing, body.accusations))
        inputs = replace(inputs, reach=reach)
        if await self.probing.probe(inputs, await self._one_more_slot()) < EVERY_TURN:
            raise Unavailable("there was no time to probe all that it judges")
        await self._approve(record, await asyncio.to_thread(self.judge.check, inputs, body))

    def _departs(self, judged: set[str], missing: set[str], accusations: Sequence[str]) -> bool:
        if not self._arrivals:
            return False
        other_updates = judged & self._agreed.absent or missing & self._arrivals.held
        return bool(other_updates) or accusations != self._agreed.accusations

    async def _approve(self, record: Signed[Record], draft: Draft) -> None:
        """Store a record and its aggregate, as a voter must be able to serve both to peers."""
        await asyncio.to_thread(self.database.add_pieces, draft.pieces, self.now.number, True)
        await asyncio.to_thread(self.database.add_document, record, self.now.number)
        self._approved[record.digest] = True
        self._newest_state = draft.state  # Only one is kept, as each is twice the model's size.

    async def _inputs(self, arrivals: Arrivals) -> RoundInputs:
        findings, manifests, blocks = [], {}, set()
        for neuron in self.subnet.neurons:
            digest = self.updates.committed.get(neuron.hotkey)
            finding = Finding(
                uid=neuron.uid,
                hotkey=neuron.hotkey,
                registered=neuron.registered,
                validates=neuron.sets_weights,
                presence=arrivals.presences.get(neuron.hotkey),
                manifest=digest,
                obstacle=arrivals.missing.get(neuron.hotkey) if digest else None,
            )
            findings.append(finding)
            if not digest or finding.obstacle:
                continue
            if neuron.hotkey in self.updates.held:
                manifests[digest] = manifest = self.updates.manifests[neuron.hotkey]
                if not self._rules.manifest_fault(self.parent, finding, manifest):
                    blocks |= {stretch.block for stretch in manifest.claim}
        return RoundInputs(
            parent=self.parent,
            state=self.state,
            round=self.now.number,
            block_hash=self.subnet.hash,
            arrivals=findings,
            manifests=manifests,
            read=self.database.piece,
            block_hashes={block: await self.chain.block_hash(block) for block in sorted(blocks)},
            accusations=arrivals.accusations,
        )
