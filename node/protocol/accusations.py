"""Proof that a miner served a wrong piece in the all-reduce: its own signature on that piece."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.protocol.messages import MAX_ACCUSATIONS, Attestation
from node.protocol.wire import Verify, unseal


def convict(parent: Head, accusation: str, verify: Verify | None) -> str:
    """The hotkey that is proven to have signed a wrong piece of the parent's aggregate."""
    claim = unseal(Attestation, accusation.encode(), verify).body
    pieces = parent.record.body.aggregate if parent.record else ()
    if claim.record != parent.digest or claim.index >= len(pieces):
        raise Malformed("the accusation is not about the last decided record")
    if claim.piece == pieces[claim.index]:
        raise Malformed("the accused piece is right")
    return parent.swaps.get(claim.signer, claim.signer)


def sift(
    parent: Head, known: Mapping[str, str], accusations: Iterable[str], verify: Verify
) -> dict[str, str]:
    """`known` with those accusations that hold, by the accused's hotkey.

    Of too many, those against the first hotkeys are kept, so that all validators keep the same.
    """
    found = dict(known)
    for accusation in sorted(set(accusations).difference(known.values())):
        with suppress(Malformed):
            # Only a hotkey that is in the run counts, or throwaway keys could fill the list.
            if (convicted := convict(parent, accusation, verify)) in parent.standings:
                found.setdefault(convicted, accusation)
    return dict(sorted(found.items())[:MAX_ACCUSATIONS])
