"""The records of protocol 2, which one validator proposed and which judged their own updates."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from node.protocol import explanation, voids
from node.protocol.explanation import Explanation
from node.protocol.figures import Standing
from node.protocol.reasons import Reason
from node.protocol.record import Entry, Panel, Record
from node.protocol.verdicts import credit
from node.protocol.voids import Cause, VoidRound
from node.protocol.wire import Document, Signed, Verify, unseal

_PROVEN, _FULL = 4.0, 0.95
"""The evidence that proved work, and the level beside its peers at which it was paid in full."""
_MEANINGS = {
    Reason.UNPROVEN: "Beside its peers' updates, this one shows far less work on its data than it "
    "claims.",
    Reason.HARMFUL: "A step along the update clearly or repeatedly raises the loss.",
    Reason.PROBATION: "The update is left out until there is enough evidence of work.",
    Reason.OVER_CAP: "There were more updates than a round judges, and this one was not drawn.",
}
"""The reasons that meant something else than they do today."""
_VOIDS = {
    Cause.NO_VOTES: (
        "too much of the stake did not vote in time",
        "Those validators are down, cannot write to the chain, or judge too slowly for the "
        "schedule. Their logs say which.",
    ),
    Cause.SPLIT: (
        "the validators voted for different records",
        "They could not reach each other, refused each other's records, or ran out of time to "
        "check them. Their logs say which.",
    ),
    Cause.SLOW_JUDGING: (
        "judging took longer than the schedule allows",
        "Judge on a faster device, or make a run with a longer schedule or fewer scoring.samples.",
    ),
}


class EarlierVoid(VoidRound):
    """A void round of an earlier protocol, in the words that were true of it."""

    meanings = voids.MEANINGS | _VOIDS


class _Record(Record, Document):
    panel: Panel = Field(Panel(validators=(), reporters=()), exclude=True)

    def may_be_signed_by(self, hotkey: str) -> bool:
        return True


def read_record(raw: bytes, verify: Verify | None) -> Signed[Record]:
    return upgraded(unseal(_Record, raw, verify), {})


def upgraded(old: Signed[Any], changes: dict[str, Any]) -> Signed[Record]:
    """The proposer stands for the whole panel."""
    fields = {name: value for name, value in old.body if name != "signer"} | changes
    fields["panel"] = Panel(validators=(old.signer,), reporters=(old.signer,))
    return Signed(Record(**fields), old.digest, old.raw, old.signer)


def explain(record: Record, entry: Entry) -> Explanation:
    told = explanation.explain(record, entry, _pay)
    if told.reason is Reason.SILENT:
        told = replace(told, remedy="Start the node, and check that it reaches the validators.")
    return replace(told, meaning=_MEANINGS.get(told.reason, told.meaning))


def _pay(_: Record, entry: Entry, standing: Standing | None, pending: int) -> str:
    paid, claimed = entry.verdict.credit, entry.verdict.claimed
    if not (claimed and standing and entry.is_accepted):
        waiting = f" Claims of {pending:,} tokens are not paid yet." if pending else ""
        return (f"Credited with {paid:,} tokens." if paid else "No credit.") + waiting
    confidence = standing.account.confidence
    if entry.verdict.reason is Reason.GRACE:
        return (
            f"No credit yet. Your claims of {pending:,} tokens are paid once the work is proven: "
            f"the evidence stands at {confidence:.1f} of the {_PROVEN:g} needed."
        )
    if paid >= claimed:
        more = f", and {paid - claimed:,} for other rounds" if paid > claimed else ""
        proven = confidence >= _PROVEN
        why = "Your recent rounds prove the work." if proven else "The run trusts your hotkey."
        return f"Credited with all {claimed:,} tokens claimed{more}. {why}"
    if (level := credit.level(standing.account, doubt=1)) < _FULL:
        return (
            f"Credited with {paid:,} of the {claimed:,} tokens claimed. Your recent updates fit "
            f"their assigned data {max(level, 0):.0%} as well as your peers' do, and full pay "
            f"takes {_FULL:.0%}."
        )
    return (
        f"No credit yet. Your work is proven, and your claims of {pending:,} tokens are paid once "
        "more of the other miners' work is."
    )
