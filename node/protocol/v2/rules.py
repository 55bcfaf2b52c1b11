"""Protocol 2's answers to the questions that the rest of muster asks of a round's rules."""

from collections.abc import Sequence

from node.protocol.errors import Malformed
from node.protocol.record import Finding, Head
from node.protocol.rules import Trial, Verdicts
from node.protocol.units import MICRO
from node.protocol.v1.agreement import MAX_LOSS_GAP
from node.protocol.v1.rules import Protocol1
from node.protocol.v2 import agreement
from node.protocol.v2.verdicts import give_verdicts


class Protocol2(Protocol1):
    """Whatever is not overridden here is as in protocol 1."""

    record_format = 2

    def verdicts(self, parent: Head, findings: Sequence[Finding], convicts: set[str]) -> Verdicts:
        return give_verdicts(self.spec, parent, self.round, findings, convicts)

    def rolls_back(self, parent: Head, trial: Trial) -> bool:
        """Decided on a fresh sample, since a miner could train on the public held-out set."""
        return (trial.rise or 0) > self.spec.scoring.max_loss_rise * MICRO

    def check_findings(self, theirs: Sequence[Finding], ours: Sequence[Finding]) -> None:
        agreement.check_findings(theirs, ours)

    def check_trial(self, theirs: Trial, ours: Trial) -> None:
        super().check_trial(theirs, ours)
        if abs((theirs.rise or 0) - (ours.rise or 0)) > MAX_LOSS_GAP:
            raise Malformed("its rise in loss on the drawn sample is off")
