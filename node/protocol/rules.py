"""The decisions that the rest of muster asks of one round's rules."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from node.protocol.figures import Standing
from node.protocol.head import Head
from node.protocol.messages import Claim, Manifest, steps_in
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

    def usual_steps(self, parent: Head) -> int:
        """This round's steps, and those of the void rounds since the parent."""
        return self.spec.training.allowance(self.round - parent.round)

    def most_steps(self, parent: Head, standing: Standing) -> int:
        """The most steps that an update may claim. The rounds that its miner missed add theirs."""
        return self.spec.training.allowance(self.round - self._last_attended(parent, standing))

    def _last_attended(self, parent: Head, standing: Standing) -> int:
        """A hotkey that has claimed nothing yet may have missed any round."""
        missed = standing.missed if standing.position else self.spec.training.carry_rounds - 1
        return max(0, parent.round - missed)

    def learning_rate(self, parent: Head, steps_taken: int) -> float:
        """The rate of a miner's next step, after this many on top of the parent's state."""
        training = self.spec.training
        return training.rate(parent.progress * training.inner_steps + steps_taken, self.spec.rounds)

    def rests(self, parent: Head) -> bool:
        return parent.rests(self.round)

    def oldest_block(self, parent: Head, standing: Standing) -> int:
        """The first block whose data a hotkey may claim."""
        opened = parent.run.round(max(1, self._last_attended(parent, standing))).opens
        amended, claimed = parent.run.stage(self.round).work_since, standing.position
        return max(opened, amended, standing.registered, claimed + 1 if claimed else 0)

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
        standing = parent.standing(finding.hotkey, finding.registered)
        in_order = (
            blocks
            and all(earlier < later for earlier, later in pairwise(blocks))
            and self.oldest_block(parent, standing) <= blocks[0]
            and blocks[-1] <= self.spec.schedule.round(self.round).commit
        )
        is_sound = in_order and self._fits_bounds(parent, standing, manifest.claim)
        return None if is_sound else Reason.BAD_BLOCK_LIST

    def _fits_bounds(self, parent: Head, standing: Standing, claim: Claim) -> bool:
        # Overlapped and carried steps were taken in earlier rounds, which may have had others.
        since, training = self._last_attended(parent, standing), self.spec.training
        earlier = (parent.run.spec_in(number) for number in range(since, parent.round + 1))
        settings = [training, *(spec.training for spec in earlier)]
        least = min(each.batch_sizes[0] for each in settings)
        most = max(each.batch_sizes[-1] for each in settings)
        steps = max(each.allowance(self.round - since) for each in settings)
        return steps_in(claim) <= steps and all(
            least * stretch.steps <= stretch.size(training.batch_size) <= most * stretch.steps
            for stretch in claim
        )

    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        """Decide on every UID. `convicts` are proven to have signed a wrong piece."""
        return give_verdicts(self.spec, parent, self.round, findings, convicts)

    def rolls_back(self, loss_rise: int | None) -> bool:
        """Decided on a fresh sample, since a miner could train on the public held-out set."""
        return (loss_rise or 0) > self.spec.scoring.max_loss_rise * MICRO
