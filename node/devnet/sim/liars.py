"""Dishonest validators. Each approves of anything, and proposes something false."""

from dataclasses import replace

from node.proof.inputs import RoundInputs
from node.proof.judge import Draft, Judge
from node.protocol.reasons import Reason
from node.protocol.record import Record
from node.protocol.units import MICRO
from node.protocol.v1.figures import WINDOWS


class Liar(Judge):
    """A judge that approves of any proposal. Its subclasses also draft false ones."""

    def check(self, inputs: RoundInputs, proposal: Record) -> Draft:
        return Draft(proposal, [], inputs.state)


class Censor(Liar):
    """Calls the first update missing, though it holds it."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        victim = next((f for f in inputs.arrivals if f.manifest), None)
        missing = {"obstacle": Reason.UNDELIVERED}
        arrivals = [f.model_copy(update=missing) if f is victim else f for f in inputs.arrivals]
        return super().draft(replace(inputs, arrivals=arrivals), signer)


class Slanderer(Liar):
    """Reports that the first update shows no work, and draws all the right conclusions."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        findings = self._findings(inputs)
        for index, finding in enumerate(findings):
            if finding.probe:
                probe = finding.probe.model_copy(update={"ranks": (-MICRO // 2,) * WINDOWS})
                findings[index] = finding.model_copy(update={"probe": probe})
                break
        return self._conclude(inputs, findings, signer, None)


class Forger(Liar):
    """Names a state that the aggregate does not lead to."""

    def draft(self, inputs: RoundInputs, signer: str) -> Draft:
        draft = super().draft(inputs, signer)
        return replace(draft, record=draft.record.model_copy(update={"state": "f" * 64}))


LIARS: dict[str, type[Judge]] = {"censor": Censor, "slanderer": Slanderer, "forger": Forger}
