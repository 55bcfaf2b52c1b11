"""The decisions that the rest of muster asks of one round's rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from node.protocol.head import Head
from node.protocol.messages import Manifest, steps_in
from node.protocol.reasons import Reason, Status
from node.protocol.record import Entry, Finding, Outcome, Waste
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.protocol.units import MICRO
from node.protocol.verdicts import admission
from node.protocol.verdicts.resting import at_rest
from node.protocol.verdicts.rulings import Verdicts, give_verdicts
from node.protocol.verdicts.swaps import is_blocked


@dataclass(frozen=True)
class RunTotals:
    """A record's running totals, beside its standings."""

    learned: int
    waste: dict[str, Waste]
    tokens: int


@dataclass(frozen=True)
class Rules:
    """One round's settings, and what follows from them. An amendment may change the next round's.

    `parent` is always the newest record that was decided before this round.
    """

    spec: RunSpec
    round: int

    @classmethod
    def of(cls, run: Run, round_number: int) -> "Rules":
        return cls(run.spec_in(round_number), round_number)

    def most_steps(self, parent: Head) -> int:
        """The most steps that an update may claim. Void rounds since the parent add theirs."""
        return self.spec.training.allowance(self.round - parent.round)

    def learning_rate(self, parent: Head, steps_taken: int) -> float:
        """The rate of a miner's next step, after this many on top of the parent's state."""
        training = self.spec.training
        return training.rate(parent.progress * training.inner_steps + steps_taken, self.spec.rounds)

    def rests(self, parent: Head) -> bool:
        """Whether nobody trains: the run is paused or ended, or it waits for its extension."""
        return self.spec.paused or self.spec.ended or parent.progress >= self.spec.rounds

    def oldest_block(self, parent: Head, hotkey: str, registered: int) -> int:
        """The first block whose data a hotkey may claim."""
        opened = parent.run.round(max(1, parent.round)).opens
        amended = parent.run.stage(self.round).work_since
        claimed = parent.standing(hotkey, registered).position
        return max(opened, amended, registered, claimed + 1 if claimed else 0)

    def exclusions(
        self, parent: Head, submitters: Iterable[str], convicts: set[str]
    ) -> dict[str, Reason]:
        """The hotkeys whose updates are not judged in this round, and why."""
        hotkeys = list(submitters)
        resting = dict.fromkeys(hotkeys if self.rests(parent) else (), Reason.RUN_RESTS)
        blocked = {
            hotkey: Reason.BLOCKED for hotkey in hotkeys if is_blocked(self.spec, parent, hotkey)
        }
        return resting | admission.exclusions(parent, self.round, hotkeys, convicts) | blocked

    def manifest_fault(self, parent: Head, finding: Finding, manifest: Manifest) -> Reason | None:
        """What is wrong with a manifest, as far as that can be told without its pieces."""
        if manifest.signer != finding.hotkey:
            return Reason.BAD_MANIFEST
        made_for = manifest.run, manifest.round, manifest.parent
        if made_for != (parent.run.id, self.round, parent.digest):
            return Reason.STALE_PARENT
        blocks = [stretch.block for stretch in manifest.claim]
        in_order = (
            blocks
            and all(earlier < later for earlier, later in pairwise(blocks))
            and self.oldest_block(parent, finding.hotkey, finding.registered) <= blocks[0]
            and blocks[-1] <= self.spec.schedule.round(self.round).commit
        )
        return None if in_order and self._fits_bounds(parent, manifest) else Reason.BAD_BLOCK_LIST

    def _fits_bounds(self, parent: Head, manifest: Manifest) -> bool:
        # Overlapped steps were taken in the parent's round, whose bounds may have been others.
        then, training = parent.run.spec_in(parent.round).training, self.spec.training
        least = min(then.batch_sizes[0], training.batch_sizes[0])
        most = max(then.batch_sizes[-1], training.batch_sizes[-1])
        return steps_in(manifest.claim) <= self.most_steps(parent) and all(
            least * stretch.steps <= stretch.size(training.batch_size) <= most * stretch.steps
            for stretch in manifest.claim
        )

    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        """Decide on every UID. `convicts` are proven to have signed a wrong piece."""
        verdicts = give_verdicts(self.spec, parent, self.round, findings, convicts)
        return at_rest(verdicts, parent, self.round) if self.rests(parent) else verdicts

    def rolls_back(self, loss_rise: int | None) -> bool:
        """Decided on a fresh sample, since a miner could train on the public held-out set."""
        return (loss_rise or 0) > self.spec.scoring.max_loss_rise * MICRO

    def run_totals(self, parent: Head, entries: Sequence[Entry], outcome: Outcome) -> RunTotals:
        applied = outcome is Outcome.APPLIED
        averaged = (e.verdict for e in entries if applied and e.verdict.status is Status.SUCCESS)
        added = sum(verdict.claimed or 0 for verdict in averaged)
        waste = admission.count_waste(parent, self.round, entries)
        return RunTotals(parent.progress + applied, waste, parent.tokens + added)
