"""The decisions that the rest of muster asks of one round's rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from node.protocol.head import Head
from node.protocol.messages import Manifest, steps_in
from node.protocol.reasons import Reason
from node.protocol.record import Finding
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.protocol.units import MICRO
from node.protocol.verdicts import admission
from node.protocol.verdicts.rulings import Verdicts, give_verdicts
from node.protocol.verdicts.swaps import is_blocked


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
        return parent.rests(self.round)

    def oldest_block(self, parent: Head, hotkey: str, registered: int) -> int:
        """The first block whose data a hotkey may claim."""
        opened = parent.run.round(max(1, parent.round)).opens
        amended = parent.run.stage(self.round).work_since
        claimed = parent.standing(hotkey, registered).position
        return max(opened, amended, registered, claimed + 1 if claimed else 0)

    def exclusions(self, parent: Head, submitters: Iterable[str]) -> dict[str, Reason]:
        """The hotkeys whose updates this round does not take in, and why."""
        hotkeys = list(submitters)
        resting = dict.fromkeys(hotkeys if self.rests(parent) else (), Reason.RUN_RESTS)
        blocked = {
            hotkey: Reason.BLOCKED for hotkey in hotkeys if is_blocked(self.spec, parent, hotkey)
        }
        left_out = resting | admission.exclusions(parent, self.round, hotkeys) | blocked
        # More updates than the round has room for would crowd each other off the validators' links.
        rest = [hotkey for hotkey in hotkeys if hotkey not in left_out]
        room = self.spec.schedule.miners or len(rest)
        return left_out | admission.over_cap(parent, rest, room, parent.digest)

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
        steps = max(then.allowance(self.round - parent.round), self.most_steps(parent))
        return steps_in(manifest.claim) <= steps and all(
            least * stretch.steps <= stretch.size(training.batch_size) <= most * stretch.steps
            for stretch in manifest.claim
        )

    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        """Decide on every UID. `convicts` are proven to have signed a wrong piece."""
        return give_verdicts(self.spec, parent, self.round, findings, convicts)

    def rolls_back(self, loss_rise: int | None) -> bool:
        """Decided on a fresh sample, since a miner could train on the public held-out set."""
        return (loss_rise or 0) > self.spec.scoring.max_loss_rise * MICRO
