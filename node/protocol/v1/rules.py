"""Protocol 1's answers to the questions that the rest of muster asks of a round's rules."""

from collections.abc import Iterable, Sequence

from node.protocol.errors import Malformed
from node.protocol.messages import Manifest
from node.protocol.reasons import Reason
from node.protocol.record import Finding, Head
from node.protocol.rules import Rules, Trial, Verdicts
from node.protocol.units import MICRO
from node.protocol.v1 import admission, agreement
from node.protocol.v1.verdicts import give_verdicts


class Protocol1(Rules):
    """The rules that `Run.rules` gives for every round of a protocol 1 run."""

    def oldest_block(self, parent: Head, hotkey: str, registered: int) -> int:
        return admission.oldest_block(parent, self.round, hotkey, registered)

    def exclusions(
        self, parent: Head, block_hash: str, submitters: Iterable[str], convicts: set[str]
    ) -> dict[str, Reason]:
        return admission.exclusions(parent, self.round, block_hash, submitters, convicts)

    def manifest_fault(self, parent: Head, finding: Finding, manifest: Manifest) -> Reason | None:
        return admission.manifest_fault(parent, self.round, finding, manifest)

    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        return give_verdicts(parent, self.round, findings, convicts)

    def rolls_back(self, parent: Head, trial: Trial) -> bool:
        return trial.held_out_loss > parent.loss + self.spec.scoring.max_loss_rise * MICRO

    def check_findings(self, theirs: Sequence[Finding], ours: Sequence[Finding]) -> None:
        agreement.check_findings(theirs, ours)

    def check_trial(self, theirs: Trial, ours: Trial) -> None:
        agreement.check_loss(theirs.held_out_loss, ours.held_out_loss)
        if (theirs.rise is None) != (ours.rise is None):
            raise Malformed("its trial of the aggregate is that of another protocol")
