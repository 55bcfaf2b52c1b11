"""The records of protocol 2, which one validator proposed and which judged their own updates."""

from typing import Any

from pydantic import Field

from node.protocol.reasons import Reason
from node.protocol.record import Entry, Panel, Record, Result, Review
from node.protocol.wire import Document, Signed, Verify, unseal

_RESULTS = {
    **dict.fromkeys((Reason.ACCEPTED, Reason.CLIPPED, Reason.GRACE), Result.PASSED),
    Reason.PROBATION: Result.PASSED,
    Reason.UNPROVEN: Result.UNPROVEN,
    Reason.HARMFUL: Result.HARMFUL,
}


class _Record(Record, Document):
    panel: Panel = Field(Panel(validators=(), reporters=()), exclude=True)

    def may_be_signed_by(self, hotkey: str) -> bool:
        return True


def read_record(raw: bytes, verify: Verify | None) -> Signed[Record]:
    return upgraded(unseal(_Record, raw, verify), {})


def upgraded(old: Signed[Any], changes: dict[str, Any]) -> Signed[Record]:
    """The proposer stands for the whole panel, and each update is reviewed in its own round."""

    def reviewed(entry: Entry) -> Entry:
        if not (result := _RESULTS.get(entry.verdict.reason)):
            return entry
        review = Review(round=old.body.round, claimed=entry.verdict.claimed or 0, result=result)
        verdict = entry.verdict.model_copy(update={"review": review})
        return Entry(finding=entry.finding, verdict=verdict)

    fields = {name: value for name, value in old.body if name != "signer"} | changes
    fields["entries"] = tuple(map(reviewed, fields["entries"]))
    fields["panel"] = Panel(validators=(old.signer,), reporters=(old.signer,))
    return Signed(Record(**fields), old.digest, old.raw, old.signer)
