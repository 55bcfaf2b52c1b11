"""From the agreed reports to the one record that a validator votes for."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from node.concurrency import cancel_all
from node.exchange.state import State
from node.following.follower import Follower
from node.observe.events import Emit, Trouble
from node.peers.fetcher import Fetcher
from node.ports import Chain
from node.proof.inputs import RoundInputs, Updates
from node.proof.judge import Draft, Judge
from node.protocol.accusations import sift
from node.protocol.adoption import adoptable
from node.protocol.deciding import Facts
from node.protocol.errors import Unavailable
from node.protocol.figures import Trial
from node.protocol.head import Head
from node.protocol.record import Finding, Panel, Record
from node.protocol.relay import step_ends, steps_needed
from node.protocol.reports import Reports, TrialReport, combined_trial, is_majority
from node.protocol.rules import Rules
from node.protocol.schedule import STEP_BLOCKS, Round
from node.protocol.seats import Seats
from node.protocol.subnet import Subnet
from node.protocol.voids import Cause, VoidRound
from node.protocol.wire import Signed, Signer, Verify, seal
from node.store.database import Database
from node.validator.fetching import gather
from node.validator.inbox import Inbox
from node.validator.probing import on_device
from node.validator.relay import Relay


@dataclass(eq=False, kw_only=True)
class Deciding:
    """Nothing here is this validator's own judgement, except its one trial among the others'."""

    chain: Chain
    follower: Follower
    judge: Judge
    inbox: Inbox
    trials: Relay[TrialReport]
    new_fetcher: Callable[[], Fetcher]
    database: Database
    signer: Signer
    verify: Verify
    emit: Emit

    async def decide(
        self, now: Round, subnet: Subnet, seats: Seats, reports: Reports
    ) -> tuple[Signed[Record], State]:
        """The record, stored for peers to fetch, and its state. Raises if there is none."""
        if not is_majority(seats.stakes, reports.reporters):
            raise Unavailable("the reports that reached this node are from too little of the stake")
        drafting = asyncio.ensure_future(self._draft(now, subnet, seats, reports))
        trying = asyncio.ensure_future(self._try(drafting))
        try:
            trial = await self._agree_on_trial(now, seats, drafting, trying)
            record, state = await asyncio.to_thread((await drafting).conclude, trial)
        finally:
            await cancel_all([drafting])
            await cancel_all([trying])
        signed = await asyncio.to_thread(seal, record, self.signer)
        await asyncio.to_thread(self.database.add_document, signed, now.number)
        return signed, state

    async def _draft(self, now: Round, subnet: Subnet, seats: Seats, reports: Reports) -> Draft:
        parent = self.follower.head.after_swaps(subnet.neurons)
        expected = self.inbox.expected(now, subnet)
        findings = _findings(parent, now, subnet, reports, expected)
        _require_contact(findings, self.signer.hotkey)
        arrived = [f for f in findings if f.hotkey in expected and not f.obstacle]
        holders = {finding.hotkey: reports.holders(finding.uid) for finding in arrived}
        held = await self.inbox.updates(now)
        updates = await gather(held, self.new_fetcher(), holders, self.database)
        convicted = await asyncio.to_thread(sift, parent, {}, reports.accusations, self.verify)
        facts = Facts(
            round=now.number,
            block_hash=subnet.hash,
            panel=Panel(
                validators=seats.validators,
                reporters=tuple(reports.reporters),
                relay_steps=steps_needed(seats.stakes.values()),
            ),
            findings=findings,
            data_hashes=await self._data_hashes(parent, now, arrived, updates),
            accusations=tuple(sorted(convicted.values())),
            amendments=await asyncio.to_thread(
                adoptable, parent.run, now.number, reports.amendments, self.verify
            ),
            can_rewind=reports.can_rewind,
        )
        inputs = RoundInputs(parent, self.follower.state, facts, updates)
        draft = await asyncio.to_thread(self.judge.draft, inputs)
        await asyncio.to_thread(self.database.add_pieces, draft.pieces, now.number, True)
        return draft

    async def _data_hashes(
        self, parent: Head, now: Round, arrived: list[Finding], updates: Updates
    ) -> tuple[tuple[int, str], ...]:
        """Only a sound manifest's blocks are looked up, as a stranger could name any."""
        rules, blocks = Rules.of(parent.run, now.number), set[int]()
        for finding in arrived:
            manifest = updates.manifests[finding.manifest or ""]
            if not rules.manifest_fault(parent, finding, manifest):
                blocks |= {stretch.block for stretch in manifest.claim}
        return tuple([(block, await self.chain.block_hash(block)) for block in sorted(blocks)])

    async def _try(self, drafting: "asyncio.Future[Draft]") -> TrialReport | None:
        if not (draft := await asyncio.shield(drafting)).pieces:
            return None
        trial = await on_device(lambda: self.judge.trial(draft))
        return TrialReport(
            run=draft.decision.parent.run.id,
            round=draft.decision.facts.round,
            signer=self.signer.hotkey,
            state=draft.after.digest,
            loss=trial.held_out_loss,
            rise=trial.rise or 0,
            source_losses=trial.source_losses,
        )

    async def _agree_on_trial(
        self,
        now: Round,
        seats: Seats,
        drafting: "asyncio.Future[Draft]",
        trying: "asyncio.Future[TrialReport | None]",
    ) -> Trial | None:
        """A validator whose own trial is late or fails can still vote, by the others' trials."""
        blocks = range(now.judged, now.agreed)
        due = step_ends(blocks, seats.stakes.values())[0] - STEP_BLOCKS
        if is_majority(seats.stakes, [self.signer.hotkey]):
            due = now.tally
        with suppress(Unavailable):
            await self.chain.before(due, asyncio.wait([trying]))
        if not trying.done() or await self.chain.head() > now.agreed:
            late = f"it was due here at block {min(due, now.agreed)}"
            void = VoidRound(now.number, Cause.SLOW_JUDGING, late)
            self.emit(Trouble("judging", f"{void.meaning}. {void.remedy}"))
            self.follower.foresee(void)
        if drafting.done() and not drafting.result().pieces:
            return None
        own = trying.result() if trying.done() and not trying.exception() else None
        said = await self.trials.agree(seats, blocks, own)
        draft = await self.chain.before(now.tally, _result_of(drafting))
        trial = combined_trial(seats.stakes, said, draft.after.digest)
        if draft.pieces and not trial:
            failure = trying.exception() if trying.done() else None
            raise failure or Unavailable("too little of the stake has tried this node's aggregate")
        return trial


async def _result_of(drafting: "asyncio.Future[Draft]") -> Draft:
    return await drafting


def _findings(
    parent: Head, now: Round, subnet: Subnet, reports: Reports, expected: frozenset[str]
) -> list[Finding]:
    submissions = subnet.submissions(now.number)
    entries = parent.record.body.pending if parent.record else ()
    pending = {(entry.finding.uid, entry.finding.registered) for entry in entries}
    return [
        Finding(
            uid=neuron.uid,
            hotkey=neuron.hotkey,
            registered=neuron.registered,
            validates=neuron.sets_weights,
            presence=reports.presence(neuron.uid),
            manifest=submissions.get(neuron.hotkey),
            obstacle=reports.obstacle(neuron.uid) if neuron.hotkey in expected else None,
            probe=reports.probe(neuron.uid) if (neuron.uid, neuron.registered) in pending else None,
        )
        for neuron in subnet.neurons
    ]


def _require_contact(findings: list[Finding], me: str) -> None:
    others = [finding for finding in findings if finding.hotkey != me]
    heard = any(f.presence or (f.manifest and not f.obstacle) for f in others)
    if any(finding.obstacle for finding in others) and not heard:
        raise Unavailable("nothing arrived from anyone, which is more likely this node's fault")
