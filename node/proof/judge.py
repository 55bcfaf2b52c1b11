"""Drafts a round's record from its updates, and checks another validator's."""

from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from node.data.corpus import Corpus, SampledCorpus
from node.proof import v1
from node.proof.inputs import RoundInputs
from node.proof.v2 import prober as v2
from node.proof.v2.meter import WorkMeter
from node.protocol.accusations import convict
from node.protocol.reasons import Reason, Status
from node.protocol.record import Finding, Outcome, Record
from node.protocol.rules import Trial, check_record
from node.protocol.run import Run
from node.protocol.wire import Verify, digest_of
from node.reduce.exchange import Part
from node.reduce.state import State


@dataclass(frozen=True)
class Draft:
    """An unsigned record, with the pieces of its aggregate and the state that it leads to."""

    record: Record
    pieces: list[bytes]
    state: State


class Judge:
    """Measures the updates, which gives findings, and derives the rest of a record from those.

    Measurements differ a little between machines. All that follows from them is exact.
    """

    def __init__(self, run: Run, corpus: Corpus, meter: WorkMeter, verify: Verify) -> None:
        self._prober: v1.Prober | v2.Prober
        if run.spec.protocol == 1:
            self._prober = v1.Prober(run, corpus, meter)
        else:
            assert isinstance(corpus, SampledCorpus)
            self._prober = v2.Prober(corpus, meter)
        self._verify = verify
        self._trials: LRUCache[tuple[str, str], Trial] = LRUCache(maxsize=16)
        """By the round's seed and the new state's digest, as most proposals lead to one state."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        return self._conclude(inputs, self._findings(inputs), signer, None)

    def check(self, inputs: RoundInputs, proposal: Record) -> Draft:
        """Raises Malformed unless the measurements match ours and all else follows from them."""
        theirs = [entry.finding for entry in proposal.entries]
        inputs.rules.check_findings(theirs, self._findings(inputs))
        trial = Trial(proposal.trial_loss, proposal.loss_rise)
        draft = self._conclude(inputs, theirs, proposal.signer, trial)
        check_record(proposal, draft.record)
        return draft

    def _convicts(self, inputs: RoundInputs) -> set[str]:
        return {convict(inputs.parent, each, self._verify) for each in inputs.accusations}

    def _findings(self, inputs: RoundInputs) -> list[Finding]:
        submitters = [f.hotkey for f in inputs.arrivals if f.manifest]
        left_out = inputs.rules.exclusions(
            inputs.parent, inputs.block_hash, submitters, self._convicts(inputs)
        )
        findings = [_check_form(inputs, f, left_out.get(f.hotkey)) for f in inputs.arrivals]
        sound = [finding for finding in findings if finding.norm]
        taken = self._prober.probe_all(inputs, sound, sound)
        probes = {finding.hotkey: probe for finding, probe in zip(sound, taken, strict=True)}
        return [f.model_copy(update={"probe": probes.get(f.hotkey)}) for f in findings]

    def _conclude(
        self,
        inputs: RoundInputs,
        findings: Sequence[Finding],
        signer: str,
        their_trial: Trial | None,
    ) -> Draft:
        """Give the verdicts, average the accepted updates, and try the outer step along that."""
        parent, rules, exchange = inputs.parent, inputs.rules, inputs.exchange
        verdicts = rules.verdicts(parent, findings, self._convicts(inputs))
        accepted = [
            (entry.verdict, inputs.manifests[entry.finding.manifest].pieces)
            for entry in verdicts.entries
            if entry.verdict.status is Status.SUCCESS and entry.finding.manifest
        ]

        def reduce(index: int) -> bytes:
            parts = (
                Part(v.factor, v.share, inputs.read(digests[index])) for v, digests in accepted
            )
            return exchange.reduce(index, parts)

        outcome, state, trial, pieces = Outcome.EMPTY, inputs.state, Trial(parent.loss), []
        if accepted:
            pieces = exchange.per_piece(reduce)
            outcome, state = Outcome.APPLIED, exchange.step(inputs.state, pieces)
            trial = self._trial(inputs, state)
            if their_trial:
                rules.check_trial(their_trial, trial)
                trial = their_trial
            if rules.rolls_back(parent, trial):
                outcome = Outcome.ROLLED_BACK
                state = State.at_rest(state.layout, inputs.state.weights, state.allocator)
        claimed = {stretch.block for finding in findings for stretch in finding.claim}
        record = Record(
            format=rules.record_format,
            run=parent.run.id,
            round=inputs.round,
            signer=signer,
            parent=parent.digest,
            parent_round=parent.round,
            block_hash=inputs.block_hash,
            data_hashes=tuple((block, inputs.block_hashes[block]) for block in sorted(claimed)),
            accusations=inputs.accusations,
            entries=verdicts.entries,
            standings=verdicts.standings,
            norm=verdicts.norm,
            outcome=outcome,
            aggregate=tuple(map(digest_of, pieces)),
            trial_loss=trial.held_out_loss,
            loss_rise=trial.rise,
            loss=trial.held_out_loss if outcome is Outcome.APPLIED else parent.loss,
            state=state.digest,
        )
        return Draft(record, pieces, state)

    def _trial(self, inputs: RoundInputs, state: State) -> Trial:
        if (key := (inputs.block_hash, state.digest)) not in self._trials:
            self._trials[key] = self._prober.trial(inputs, state)
        return self._trials[key]


def _check_form(inputs: RoundInputs, arrival: Finding, exclusion: Reason | None) -> Finding:
    """The finding with the update's claim and norm, or with the reason why it cannot be probed."""

    def stopped(reason: Reason) -> Finding:
        return arrival.model_copy(update={"obstacle": reason})

    if not arrival.manifest:
        return arrival
    if exclusion:
        return stopped(exclusion)
    if arrival.obstacle or not (manifest := inputs.manifests.get(arrival.manifest)):
        return stopped(arrival.obstacle or Reason.UNDELIVERED)
    if fault := inputs.rules.manifest_fault(inputs.parent, arrival, manifest):
        return stopped(fault)
    if isinstance(norm := inputs.exchange.inspect(manifest.pieces, inputs.read), Reason):
        return stopped(norm)
    return arrival.model_copy(update={"claim": manifest.claim, "norm": norm})
