"""Proof that a miner served a wrong piece in the all-reduce: its own signature on that piece."""

from node.protocol.errors import Malformed
from node.protocol.messages import Attestation
from node.protocol.record import Head
from node.protocol.wire import Verify, unseal


def convict(parent: Head, accusation: str, verify: Verify | None) -> str:
    """The hotkey that is proven to have signed a wrong piece of the parent's aggregate."""
    claim = unseal(Attestation, accusation.encode(), verify).body
    pieces = parent.record.body.aggregate if parent.record else ()
    if claim.record != parent.digest or claim.index >= len(pieces):
        raise Malformed("the accusation is not about the last decided record")
    if claim.piece == pieces[claim.index]:
        raise Malformed("the accused piece is right")
    return claim.signer
