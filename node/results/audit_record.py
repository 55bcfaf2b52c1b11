"""Checks one record: that it follows from its findings, and that those are true of the updates."""

from collections.abc import Mapping
from dataclasses import replace

from node.chain.keys import verify
from node.exchange.exchange import exchange_for
from node.exchange.state import State
from node.proof.inputs import RoundInputs, Updates
from node.proof.judge import Judge
from node.protocol.deciding import Decision, Facts
from node.protocol.errors import Malformed
from node.protocol.figures import Trial
from node.protocol.head import Head
from node.protocol.messages import Manifest
from node.protocol.record import Finding, Record
from node.protocol.wire import unseal
from node.results.audit_tolerances import check_trial
from node.results.replay import require_pieces

_RUNNING_TOTALS = "the running totals do not follow from the verdicts"
_OUTCOME = "the outcome does not follow from the losses"
_COUNTS = "the counts of rounds and of tokens do not follow from the rest"
_MISMATCHES = {
    **dict.fromkeys(("standings", "norm", "norm_is_limited", "pays"), _RUNNING_TOTALS),
    **dict.fromkeys(("outcome", "loss", "trial_loss", "loss_rise"), _OUTCOME),
    **dict.fromkeys(("learned", "waste", "tokens"), _COUNTS),
    "source_losses": "the sources' losses changed, although the model did not",
}


def check_derivation(parent: Head, record: Record) -> None:
    """Raises Malformed unless all of the record follows from its findings and its trial."""
    facts = Facts.behind(parent, record)
    pending = {entry.finding.uid for entry in parent.record.body.pending} if parent.record else ()
    if any(f.norm and not f.claim for f in facts.findings):
        raise Malformed("it has an update without steps")
    if any(f.probe and f.uid not in pending for f in facts.findings):
        raise Malformed("it has a probe of no update")
    decision = Decision(parent.after_swaps(facts.findings), facts, verify)
    trial = Trial(record.trial_loss, record.loss_rise, record.source_losses)
    ours = decision.record(record.aggregate, trial if decision.accepted else None, record.state)
    for their, our in zip(record.entries, ours.entries, strict=True):
        if their != our:
            uid = our.finding.uid
            raise Malformed(f"the verdict on UID {uid} does not follow from its findings")
    for name in Record.model_fields:
        if getattr(record, name) != getattr(ours, name):
            raise Malformed(_MISMATCHES.get(name, f"its '{name}' does not follow from the rest"))


def updates_in(blobs: Mapping[str, bytes], parent: Head, record: Record) -> Updates:
    """The record's updates, from a published bundle."""
    manifests, exchange = {}, exchange_for(parent.run, record.round)
    for finding in (entry.finding for entry in record.entries):
        if finding.manifest and finding.examined:
            manifest = unseal(Manifest, blobs.get(finding.manifest, b""), verify)
            if manifest.digest != finding.manifest:
                raise Malformed(f"the manifest of UID {finding.uid} is not the one on record")
            what = f"UID {finding.uid}'s update"
            require_pieces(blobs, exchange.needed(manifest.body.pieces), what)
            manifests[manifest.digest] = manifest.body
    return Updates(manifests, blobs.__getitem__)


def check_aggregate(
    judge: Judge, parent: Head, state: State, record: Record, updates: Updates
) -> list[bytes]:
    """Examines, averages and tries the updates again. Returns the pieces of their aggregate."""
    theirs = [entry.finding for entry in record.entries]
    facts = replace(Facts.behind(parent, record), findings=[f.on_arrival() for f in theirs])
    try:
        draft = judge.draft(RoundInputs(parent, state, facts, updates))
    except KeyError:
        raise Malformed("it leaves out an update for no reason that holds") from None
    for their, our in zip(theirs, draft.decision.facts.findings, strict=True):
        if wrong := [n for n in Finding.model_fields if getattr(their, n) != getattr(our, n)]:
            raise Malformed(f"it has the wrong {wrong[0]} for UID {our.uid}")
    claimed = {stretch.block for finding in theirs for stretch in finding.claim}
    if lacking := claimed - dict(record.data_hashes).keys():
        raise Malformed(f"it lacks the hash of block {min(lacking)}")
    if tuple(draft.digests) != record.aggregate:
        raise Malformed("its aggregate is not that of its updates")
    if draft.pieces:
        check_trial(record, judge.trial(draft))
    return draft.pieces
