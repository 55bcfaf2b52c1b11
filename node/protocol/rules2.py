"""Protocol 2's answers to the questions that the rest of muster asks of a round's rules."""

from collections.abc import Iterable, Sequence

from node.protocol.errors import Malformed
from node.protocol.messages import Manifest
from node.protocol.reasons import Reason, Status
from node.protocol.record import Entry, Finding, Head, Outcome
from node.protocol.rules import RunTotals, Trial, Verdicts
from node.protocol.units import MICRO
from node.protocol.v1.agreement import MAX_LOSS_GAP
from node.protocol.v1.rules import Protocol1
from node.protocol.verdicts import admission, tolerances
from node.protocol.verdicts.momentum import swarm_momentum
from node.protocol.verdicts.resting import at_rest
from node.protocol.verdicts.rulings import give_verdicts
from node.protocol.verdicts.swaps import is_blocked


class Protocol2(Protocol1):
    """Whatever is not overridden here is as in protocol 1."""

    record_format = 2
    shares = waits = ranks_by_stake = True
    pays_validators = False

    def exclusions(
        self, parent: Head, block_hash: str, submitters: Iterable[str], convicts: set[str]
    ) -> dict[str, Reason]:
        hotkeys = list(submitters)
        resting = dict.fromkeys(hotkeys if self.rests(parent) else (), Reason.RUN_RESTS)
        blocked = {
            hotkey: Reason.BLOCKED for hotkey in hotkeys if is_blocked(self.spec, parent, hotkey)
        }
        return resting | admission.exclusions(parent, self.round, hotkeys, convicts) | blocked

    def passed_over(
        self, parent: Head, block_hash: str, sound: Sequence[Finding]
    ) -> dict[str, Reason]:
        return admission.passed_over(self.spec, parent, block_hash, sound)

    def outer_momentum(self, entries: Sequence[Entry]) -> float:
        return swarm_momentum(self.spec.exchange, [entry.verdict.share for entry in entries])

    def run_totals(self, parent: Head, entries: Sequence[Entry], outcome: Outcome) -> RunTotals:
        learned = parent.progress + (outcome is Outcome.APPLIED)
        averaged = (e.verdict for e in entries if e.verdict.status is Status.SUCCESS)
        added = sum(verdict.claimed or 0 for verdict in averaged) * (outcome is Outcome.APPLIED)
        waste = admission.count_waste(parent, self.round, entries)
        return RunTotals(learned, waste, parent.tokens + added)

    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        verdicts = give_verdicts(self.spec, parent, self.round, findings, convicts)
        return at_rest(verdicts, parent, self.round) if self.rests(parent) else verdicts

    def manifest_fault(self, parent: Head, finding: Finding, manifest: Manifest) -> Reason | None:
        # Overlapped steps were taken in the parent's round, whose bounds may have been others.
        then, training = parent.run.rules(parent.round).spec.training, self.spec.training
        least = min(then.batch_sizes[0], training.batch_sizes[0])
        most = max(then.batch_sizes[-1], training.batch_sizes[-1])
        within_bounds = all(
            least * stretch.steps <= stretch.size(training.batch_size) <= most * stretch.steps
            for stretch in manifest.claim
        )
        fault = super().manifest_fault(parent, finding, manifest)
        return fault or (None if within_bounds else Reason.BAD_BLOCK_LIST)

    def rolls_back(self, parent: Head, trial: Trial) -> bool:
        """Decided on a fresh sample, since a miner could train on the public held-out set."""
        return (trial.rise or 0) > self.spec.scoring.max_loss_rise * MICRO

    def check_findings(self, theirs: Sequence[Finding], ours: Sequence[Finding]) -> None:
        tolerances.check_findings(theirs, ours)

    def check_trial(self, theirs: Trial, ours: Trial) -> None:
        super().check_trial(theirs, ours)
        if abs((theirs.rise or 0) - (ours.rise or 0)) > MAX_LOSS_GAP:
            raise Malformed("its rise in loss on the drawn sample is off")
        their_losses, our_losses = theirs.source_losses, ours.source_losses
        # The record of a round that is rolled back repeats its parent's, which is checked exactly.
        if (theirs.rise or 0) <= self.spec.scoring.max_loss_rise * MICRO and (
            their_losses.keys() != our_losses.keys()
            or any(abs(their_losses[key] - loss) > MAX_LOSS_GAP for key, loss in our_losses.items())
        ):
            raise Malformed("its held-out losses of the sources are off")
