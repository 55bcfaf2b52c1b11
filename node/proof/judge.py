"""A validator's work on updates: it averages and tries this round's, and probes the last's."""

from dataclasses import dataclass, replace

from node.data.corpus import Corpus
from node.exchange.exchange import Part, exchange_stepping
from node.exchange.state import State
from node.proof.inputs import RoundInputs, Updates
from node.proof.losses import held_out_losses, mean_loss
from node.proof.meter import WorkMeter
from node.proof.prober import Prober
from node.protocol.accusations import convict
from node.protocol.amendments import data_of
from node.protocol.deciding import Decision
from node.protocol.errors import Unavailable
from node.protocol.figures import Trial
from node.protocol.head import Head
from node.protocol.reasons import Reason
from node.protocol.record import Finding, Outcome, Record
from node.protocol.units import MICRO
from node.protocol.verdicts import admission
from node.protocol.wire import Verify, digest_of

TRIAL_ROWS = 48


@dataclass(frozen=True)
class Draft:
    """A round's verdicts and aggregate, before that has been tried. None of it is measured."""

    decision: Decision
    pieces: list[bytes]
    digests: list[str]
    before: State
    after: State

    def conclude(self, trial: Trial | None) -> tuple[Record, State]:
        """The record and its state, given the validators' combined trial of `after`."""
        state = self.after
        if self.decision.outcome(trial) is Outcome.ROLLED_BACK:
            state = State.at_rest(state.layout, self.before.weights, state.allocator)
        return self.decision.record(self.digests, trial, state.digest), state


class Judge:
    """Holds the model and the data. Only `trial` and `prober` use the device."""

    def __init__(self, corpus: Corpus, meter: WorkMeter, verify: Verify) -> None:
        self._meter, self._verify = meter, verify
        self._corpus = self._earlier_corpus = corpus

    def use(self, corpus: Corpus) -> None:
        """Judge with this data from now on. It may change only between rounds."""
        self._earlier_corpus, self._corpus = self._corpus, corpus

    def prober(self, head: Head, state: State, updates: Updates, round_number: int) -> Prober:
        """For the head's updates, in this later round, whose data may be another."""
        then, now = head.run.spec_in(head.round), head.run.spec_in(round_number)
        corpus = self._corpus if data_of(then) == data_of(now) else self._earlier_corpus
        if corpus is self._corpus and data_of(then) != data_of(now):
            raise Unavailable(f"the data of round {head.round} is not open any more")
        return Prober(head, state, updates, corpus, self._meter)

    def draft(self, inputs: RoundInputs) -> Draft:
        """Check each update's form, give the verdicts, and take the outer step."""
        facts, exchange = replace(inputs.facts, findings=self._examine(inputs)), inputs.exchange
        claimed = {stretch.block for finding in facts.findings for stretch in finding.claim}
        hashes = tuple(pair for pair in facts.data_hashes if pair[0] in claimed)
        decision = Decision(inputs.parent, replace(facts, data_hashes=hashes), self._verify)
        accepted = [(e.verdict, inputs.updates.reader(e.finding)) for e in decision.accepted]
        if not accepted:
            return Draft(decision, [], [], inputs.state, inputs.state)

        def reduce(index: int) -> tuple[bytes, str]:
            parts = (Part(verdict.factor, verdict.share, read(index)) for verdict, read in accepted)
            return (piece := exchange.reduce(index, parts)), digest_of(piece)

        reduced = exchange.per_piece(reduce)
        pieces, digests = [piece for piece, _ in reduced], [digest for _, digest in reduced]
        stepping = exchange_stepping(inputs.parent.run, facts.round, decision.verdicts.entries)
        return Draft(decision, pieces, digests, inputs.state, stepping.step(inputs.state, pieces))

    def trial(self, draft: Draft) -> Trial:
        """The held-out loss draws the curve. A sample that nobody could train on decides."""
        batch = self._corpus.draw(TRIAL_ROWS, "trial", draft.decision.facts.block_hash).batch
        old, new = (mean_loss(self._meter, s.weights, batch) for s in (draft.before, draft.after))
        loss, source_losses = held_out_losses(self._meter, self._corpus, draft.after.weights)
        return Trial(loss, round((new - old) * MICRO), source_losses)

    def _examine(self, inputs: RoundInputs) -> list[Finding]:
        """The findings with each update's claim and norm, or with why it cannot be averaged."""
        parent, facts, rules = inputs.parent, inputs.facts, inputs.rules
        left_out = rules.exclusions(parent, (f.hotkey for f in facts.findings if f.manifest))
        convicts = (convict(parent, each, self._verify) for each in facts.accusations)
        left_out |= dict.fromkeys(convicts, Reason.BANNED)
        findings = [_checked(inputs, f, left_out.get(f.hotkey)) for f in facts.findings]
        sound = [finding for finding in findings if finding.norm]
        unused = admission.passed_over(rules.spec, parent, facts.block_hash, sound)
        return [_stopped(f, unused[f.hotkey]) if f.hotkey in unused else f for f in findings]


def _checked(inputs: RoundInputs, arrival: Finding, exclusion: Reason | None) -> Finding:
    if not arrival.manifest:
        return arrival
    if obstacle := exclusion or arrival.obstacle:
        return _stopped(arrival, obstacle)
    manifest = inputs.updates.manifests[arrival.manifest]
    if fault := inputs.rules.manifest_fault(inputs.parent, arrival, manifest):
        return _stopped(arrival, fault)
    if isinstance(norm := inputs.exchange.inspect(manifest.pieces, inputs.updates.read), Reason):
        return _stopped(arrival, norm)
    return arrival.model_copy(update={"claim": manifest.claim, "norm": norm})


def _stopped(finding: Finding, reason: Reason) -> Finding:
    return finding.model_copy(update={"obstacle": reason})
