"""Drafts a round's record from its updates, and checks another validator's."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from cachetools import LRUCache

from node.data.corpus import Corpus
from node.exchange.exchange import Part, exchange_stepping
from node.exchange.state import State
from node.proof.inputs import RoundInputs
from node.proof.meter import WorkMeter
from node.proof.prober import Prober
from node.protocol.accusations import convict
from node.protocol.adoption import adopt, check_adoption, newly_adopted
from node.protocol.figures import Probe, Trial
from node.protocol.reasons import Reason, Status
from node.protocol.record import Finding, Outcome, Record
from node.protocol.turns import EVERY_TURN, reach_of, turn_of
from node.protocol.verdicts import admission, tolerances
from node.protocol.wire import Verify, digest_of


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

    def __init__(self, corpus: Corpus, meter: WorkMeter, verify: Verify) -> None:
        self._meter, self._verify = meter, verify
        self.use(corpus)
        self._trials: LRUCache[tuple[str, str], Trial] = LRUCache(maxsize=16)
        """By the round's seed and the new state's digest, as most proposals lead to one state."""
        # What is known of one round's updates, so that checking a proposal repeats little.
        self._round = "", ""
        self._norms: dict[str, int | Reason] = {}
        self._probes: LRUCache[tuple[str | None, ...], dict[str, Probe]] = LRUCache(maxsize=16)
        """By the set of well-formed updates, on which probes depend. So a proposal with another
        set does not cost a validator the probes of its own."""

    def use(self, corpus: Corpus) -> None:
        """Judge with this data from now on. It may change only between rounds."""
        self._prober = Prober(corpus, self._meter)

    def probe_in_turns(self, inputs: RoundInputs) -> Generator[int, None, None]:
        """Probes one update at each step, and gives the reach so far. The caller may stop early.

        `draft` and `check` then find those probes done.
        """
        findings = self._examine(inputs)
        turns = [
            turn_of(inputs.parent, inputs.block_hash, f.hotkey) for f in _queue(inputs, findings)
        ]
        reaches = iter([*turns, EVERY_TURN])
        yield next(reaches)
        for _ in self._probe(inputs, findings):
            yield next(reaches)

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        return self._conclude(inputs, self._findings(inputs), signer, None)

    def check(self, inputs: RoundInputs, proposal: Record) -> Draft:
        """Raises Malformed unless the measurements match ours and all else follows from them."""
        check_adoption(inputs.parent, proposal, self._verify)
        inputs = replace(inputs, amendments=newly_adopted(inputs.parent, proposal))
        theirs = [entry.finding for entry in proposal.entries]
        inputs = replace(inputs, reach=reach_of(inputs.parent, proposal))
        tolerances.check_findings(theirs, self._findings(inputs))
        trial = Trial(proposal.trial_loss, proposal.loss_rise, proposal.source_losses)
        draft = self._conclude(inputs, theirs, proposal.signer, trial)
        tolerances.check_record(proposal, draft.record)
        return draft

    def _convicts(self, inputs: RoundInputs) -> set[str]:
        return {convict(inputs.parent, each, self._verify) for each in inputs.accusations}

    def _findings(self, inputs: RoundInputs) -> list[Finding]:
        findings = self._examine(inputs)
        probes = {finding.hotkey: probe for finding, probe in self._probe(inputs, findings)}
        return [f.model_copy(update={"probe": probes.get(f.hotkey)}) for f in findings]

    def _examine(self, inputs: RoundInputs) -> list[Finding]:
        """The findings without their probes. One with a norm and no obstacle is to be probed."""
        parent, rules, seed = inputs.parent, inputs.rules, inputs.block_hash
        if self._round != (seed, parent.digest):
            self._round = seed, parent.digest
            self._norms.clear()
            self._probes.clear()
        submitters = [f.hotkey for f in inputs.arrivals if f.manifest]
        left_out = rules.exclusions(parent, submitters, self._convicts(inputs))
        findings = [self._check_form(inputs, f, left_out.get(f.hotkey)) for f in inputs.arrivals]
        sound = [finding for finding in findings if finding.norm]
        late = (f.hotkey for f in sound if turn_of(parent, seed, f.hotkey) >= inputs.reach)
        unprobed = dict.fromkeys(late, Reason.OUT_OF_TIME) | admission.passed_over(
            rules.spec, parent, seed, sound
        )
        return [_stopped(f, unprobed[f.hotkey]) if f.hotkey in unprobed else f for f in findings]

    def _check_form(
        self, inputs: RoundInputs, arrival: Finding, exclusion: Reason | None
    ) -> Finding:
        """The finding with the update's claim and norm, or with why it cannot be probed."""
        if not (digest := arrival.manifest):
            return arrival
        if exclusion:
            return _stopped(arrival, exclusion)
        if arrival.obstacle or not (manifest := inputs.manifests.get(digest)):
            return _stopped(arrival, arrival.obstacle or Reason.UNDELIVERED)
        if fault := inputs.rules.manifest_fault(inputs.parent, arrival, manifest):
            return _stopped(arrival, fault)
        if digest not in self._norms:
            self._norms[digest] = inputs.exchange.inspect(manifest.pieces, inputs.read)
        if isinstance(norm := self._norms[digest], Reason):
            return _stopped(arrival, norm)
        return arrival.model_copy(update={"claim": manifest.claim, "norm": norm})

    def _probe(
        self, inputs: RoundInputs, findings: Sequence[Finding]
    ) -> Iterator[tuple[Finding, Probe]]:
        sound, queue = [finding for finding in findings if finding.norm], _queue(inputs, findings)
        known = self._probes.setdefault(tuple(finding.manifest for finding in sound), {})
        wanted = [finding for finding in queue if finding.hotkey not in known]
        fresh: Iterator[Probe] = self._prober.probe_all(inputs, sound, wanted)
        for finding in queue:
            if finding.hotkey not in known:
                known[finding.hotkey] = next(fresh)
            yield finding, known[finding.hotkey]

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
            stepping = exchange_stepping(parent.run, inputs.round, verdicts.entries)
            outcome, state = Outcome.APPLIED, stepping.step(inputs.state, pieces)
            trial = self._trial(inputs, state)
            if their_trial:
                tolerances.check_trial(their_trial, trial, rules.rolls_back(their_trial.rise))
                trial = their_trial
            if rules.rolls_back(trial.rise):
                outcome = Outcome.ROLLED_BACK
                state = State.at_rest(state.layout, inputs.state.weights, state.allocator)
        claimed = {stretch.block for finding in findings for stretch in finding.claim}
        totals = rules.run_totals(parent, verdicts.entries, outcome)
        record = Record(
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
            norm_is_limited=verdicts.norm_is_limited,
            outcome=outcome,
            aggregate=tuple(map(digest_of, pieces)),
            trial_loss=trial.held_out_loss,
            loss_rise=trial.rise,
            loss=trial.held_out_loss if outcome is Outcome.APPLIED else parent.loss,
            source_losses=(trial if outcome is Outcome.APPLIED else parent).source_losses,
            state=state.digest,
            learned=totals.learned,
            waste=totals.waste,
            tokens=totals.tokens,
            amendments=adopt(parent.run, inputs.round, inputs.amendments, self._verify).amendments,
        )
        return Draft(record, pieces, state)

    def _trial(self, inputs: RoundInputs, state: State) -> Trial:
        if (key := (inputs.block_hash, state.digest)) not in self._trials:
            self._trials[key] = self._prober.trial(inputs, state)
        return self._trials[key]


def _stopped(finding: Finding, reason: Reason) -> Finding:
    return finding.model_copy(update={"obstacle": reason})


def _queue(inputs: RoundInputs, findings: Sequence[Finding]) -> list[Finding]:
    """The updates that are to be probed, in the order of their turns."""
    due = (finding for finding in findings if finding.norm and not finding.obstacle)
    return sorted(
        due, key=lambda finding: turn_of(inputs.parent, inputs.block_hash, finding.hotkey)
    )
