"""Drafts a round's record from its updates, and checks another validator's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from node.proof.prober import Prober, Setting
from node.protocol.accusations import convict
from node.protocol.messages import Manifest
from node.protocol.reasons import Reason, Status
from node.protocol.record import Finding, Head, Outcome, Record
from node.protocol.rules import check_record
from node.protocol.v1.admission import exclusions, manifest_fault, typical_norm
from node.protocol.v1.agreement import check_findings, check_loss
from node.protocol.v1.figures import Probe
from node.protocol.v1.verdicts import give_verdicts
from node.protocol.wire import Verify, digest_of
from node.reduce.exchange import Exchange, Part
from node.reduce.state import State


@dataclass(frozen=True)
class Docket:
    """A round's material, before anything is measured."""

    parent: Head
    state: State
    round: int
    block_hash: str
    arrivals: Sequence[Finding]
    """Per UID: who it is, its heartbeat, its commitment, and any reason its update is missing."""
    manifests: Mapping[str, Manifest]
    """By digest, the updates that are held in full."""
    read: Callable[[str], bytes]
    block_hashes: Mapping[int, str]
    accusations: tuple[str, ...] = ()


@dataclass(frozen=True)
class Draft:
    record: Record
    pieces: list[bytes]
    state: State


class Examiner:
    def __init__(self, exchange: Exchange, prober: Prober, verify: Verify) -> None:
        self._exchange = exchange
        self._prober = prober
        self._verify = verify
        # Proposals mostly repeat the draft, so measurements are kept until the round changes.
        self._seed = ""
        self._probes: dict[tuple[str, int], Probe] = {}
        self._losses: dict[str, int] = {}

    def draft(self, docket: Docket, signer: str) -> Draft:
        return self._conclude(docket, self._examine(docket), signer, None)

    def check(self, docket: Docket, proposal: Record) -> Draft:
        """Raises Malformed unless the measurements match ours and all else follows from them."""
        theirs = [entry.finding for entry in proposal.entries]
        check_findings(theirs, self._examine(docket))
        draft = self._conclude(docket, theirs, proposal.signer, proposal.trial_loss)
        check_record(proposal, draft.record)
        return draft

    def _convicts(self, docket: Docket) -> set[str]:
        return {convict(docket.parent, each, self._verify) for each in docket.accusations}

    def _examine(self, docket: Docket) -> list[Finding]:
        if self._seed != docket.block_hash:
            self._seed, self._probes, self._losses = docket.block_hash, {}, {}
        submitters = [f.hotkey for f in docket.arrivals if f.manifest]
        left_out = exclusions(
            docket.parent, docket.round, docket.block_hash, submitters, self._convicts(docket)
        )
        findings = [self._inspect(docket, f, left_out.get(f.hotkey)) for f in docket.arrivals]
        typical = typical_norm(docket.parent, (f.norm for f in findings if f.norm))
        setting = Setting(docket.state, docket.block_hash, docket.block_hashes, typical)
        return [self._probe(docket, setting, finding) for finding in findings]

    def _inspect(self, docket: Docket, arrival: Finding, exclusion: Reason | None) -> Finding:
        def stopped(reason: Reason) -> Finding:
            return arrival.model_copy(update={"obstacle": reason})

        if not arrival.manifest:
            return arrival
        if exclusion:
            return stopped(exclusion)
        if arrival.obstacle or not (manifest := docket.manifests.get(arrival.manifest)):
            return stopped(arrival.obstacle or Reason.UNDELIVERED)
        if fault := manifest_fault(docket.parent, docket.round, arrival, manifest):
            return stopped(fault)
        if isinstance(norm := self._exchange.inspect(manifest.pieces, docket.read), Reason):
            return stopped(norm)
        return arrival.model_copy(update={"claim": manifest.claim, "norm": norm})

    def _probe(self, docket: Docket, setting: Setting, finding: Finding) -> Finding:
        if not (finding.manifest and finding.norm):
            return finding
        if (key := (finding.manifest, setting.typical_norm)) not in self._probes:
            manifest = docket.manifests[finding.manifest]
            update = self._exchange.decoded(lambda index: docket.read(manifest.pieces[index]))
            self._probes[key] = self._prober.probe(setting, manifest, update, finding.norm)
        return finding.model_copy(update={"probe": self._probes[key]})

    def _conclude(
        self, docket: Docket, findings: Sequence[Finding], signer: str, their_loss: int | None
    ) -> Draft:
        parent = docket.parent
        judgement = give_verdicts(parent, docket.round, findings, self._convicts(docket))
        accepted = [
            (entry.verdict, docket.manifests[entry.finding.manifest].pieces)
            for entry in judgement.entries
            if entry.verdict.status is Status.SUCCESS and entry.finding.manifest
        ]
        outcome, state, trial_loss, pieces = Outcome.EMPTY, docket.state, parent.loss, []
        if accepted:
            pieces = self._exchange.per_piece(
                lambda i: self._exchange.reduce(
                    i, (Part(v.factor, v.share, docket.read(names[i])) for v, names in accepted)
                )
            )
            outcome, state = Outcome.APPLIED, self._exchange.step(docket.state, pieces)
            if state.digest not in self._losses:
                self._losses[state.digest] = self._prober.loss(state.weights)
            trial_loss = self._losses[state.digest]
            if their_loss is not None:
                check_loss(their_loss, trial_loss)
                trial_loss = their_loss
            if parent.run.rules(docket.round).rolls_back(parent, trial_loss):
                outcome = Outcome.ROLLED_BACK
                state = State.at_rest(state.layout, docket.state.weights, state.allocator)
        claimed = {stretch.block for finding in findings for stretch in finding.claim}
        record = Record(
            run=parent.run.id,
            round=docket.round,
            signer=signer,
            parent=parent.digest,
            parent_round=parent.round,
            block_hash=docket.block_hash,
            data_hashes=tuple((block, docket.block_hashes[block]) for block in sorted(claimed)),
            accusations=docket.accusations,
            entries=judgement.entries,
            standings=judgement.standings,
            norm=judgement.norm,
            outcome=outcome,
            aggregate=tuple(map(digest_of, pieces)),
            trial_loss=trial_loss,
            loss=trial_loss if outcome is Outcome.APPLIED else parent.loss,
            state=state.digest,
        )
        return Draft(record, pieces, state)
