"""The checks that need no model: who is judged, and whether a manifest is in order."""

from collections.abc import Iterable
from itertools import pairwise
from math import sqrt

from node.protocol.draws import shuffled
from node.protocol.messages import Manifest, steps_in
from node.protocol.reasons import Reason
from node.protocol.record import Finding, Head
from node.protocol.standing import BaseStanding
from node.protocol.units import NORM_UNIT
from node.protocol.v1.calibration import weighted_median


def oldest_block(parent: Head, round_number: int, hotkey: str, registered: int) -> int:
    """The first block that a hotkey may claim on top of this parent."""
    opened = parent.run.round(max(1, parent.round)).opens
    amended = parent.run.stage(round_number).work_since
    claimed = parent.standing(hotkey, registered, BaseStanding).position
    return max(opened, amended, registered, claimed + 1 if claimed else 0)


def manifest_fault(
    parent: Head, round_number: int, finding: Finding, manifest: Manifest
) -> Reason | None:
    spec = parent.run.rules(round_number).spec
    if manifest.signer != finding.hotkey:
        return Reason.BAD_MANIFEST
    if (manifest.run, manifest.round, manifest.parent) != (
        parent.run.id,
        round_number,
        parent.digest,
    ):
        return Reason.STALE_PARENT
    blocks = [stretch.block for stretch in manifest.claim]
    if not (
        blocks
        and all(earlier < later for earlier, later in pairwise(blocks))
        and oldest_block(parent, round_number, finding.hotkey, finding.registered) <= blocks[0]
        and blocks[-1] <= spec.schedule.round(round_number).commit
        and steps_in(manifest.claim) <= spec.training.allowance(round_number - parent.round)
    ):
        return Reason.BAD_BLOCK_LIST
    return None


def exclusions(
    parent: Head, round_number: int, block_hash: str, submitters: Iterable[str], convicts: set[str]
) -> dict[str, Reason]:
    """The submitters that are not judged this round: the banned, and those over the cap."""
    left_out = {}
    queue = []
    for hotkey in shuffled(submitters, "cap", block_hash):
        if (known := parent.standings.get(hotkey)) and known.banned_until >= round_number:
            left_out[hotkey] = Reason.BANNED
        else:
            queue.append(hotkey)
    left_out |= dict.fromkeys(queue[parent.run.spec.scoring.max_updates :], Reason.OVER_CAP)
    # A new convict frees no place: by now, those over the cap have been told not to upload.
    return left_out | dict.fromkeys(convicts.intersection(queue), Reason.BANNED)


def typical_norm(parent: Head, norms: Iterable[int]) -> int:
    """The length that probing steps are measured against.

    This is the parent record's typical norm, kept within what the optimizer can produce. Strangers
    can sway that norm while a run is new, and steps far too short or too long show nothing.
    """
    spec, training = parent.run.spec, parent.run.spec.training
    rates = [training.rate((parent.round + k) * training.inner_steps, spec.rounds) for k in (0, 1)]
    unit = NORM_UNIT * sqrt(spec.genesis.parameters)
    least, most = 0.2 * min(rates) * unit, 0.5 * max(rates) * training.inner_steps * unit
    found = parent.norm or weighted_median([(norm, 1) for norm in norms], 0)
    return max(1, round(min(max(found, least), most)))
