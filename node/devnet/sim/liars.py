"""Dishonest validators. Each approves of anything, and proposes something false."""

from dataclasses import replace

from node.proof.examiner import Docket, Draft, Examiner
from node.protocol.reasons import Reason
from node.protocol.record import Record
from node.protocol.units import MICRO
from node.protocol.v1.figures import WINDOWS


class Liar(Examiner):
    def check(self, docket: Docket, proposal: Record) -> Draft:
        return Draft(proposal, [], docket.state)


class Censor(Liar):
    """Calls the first update missing, though it holds it."""

    def draft(self, docket: Docket, signer: str) -> Draft:
        victim = next((f for f in docket.arrivals if f.manifest), None)
        missing = {"obstacle": Reason.UNDELIVERED}
        arrivals = [f.model_copy(update=missing) if f is victim else f for f in docket.arrivals]
        return super().draft(replace(docket, arrivals=arrivals), signer)


class Slanderer(Liar):
    """Reports that the first update shows no work, and draws all the right conclusions."""

    def draft(self, docket: Docket, signer: str) -> Draft:
        findings = self._examine(docket)
        for index, finding in enumerate(findings):
            if finding.probe:
                probe = finding.probe.model_copy(update={"ranks": (-MICRO // 2,) * WINDOWS})
                findings[index] = finding.model_copy(update={"probe": probe})
                break
        return self._conclude(docket, findings, signer, None)


class Forger(Liar):
    """Names a state that the aggregate does not lead to."""

    def draft(self, docket: Docket, signer: str) -> Draft:
        draft = super().draft(docket, signer)
        return replace(draft, record=draft.record.model_copy(update={"state": "f" * 64}))


LIARS: dict[str, type[Examiner]] = {"censor": Censor, "slanderer": Slanderer, "forger": Forger}
