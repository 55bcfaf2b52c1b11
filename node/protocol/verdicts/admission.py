"""Whose updates a round takes in, and which of those are probed if not all can be."""

from collections.abc import Iterable, Sequence

from node.protocol.draws import shuffled
from node.protocol.head import Head
from node.protocol.reasons import MISSING, Reason, Status
from node.protocol.record import Entry, Finding, Waste
from node.protocol.spec import RunSpec
from node.protocol.verdicts.rulings import is_established

WASTEFUL = MISSING | {Reason.STALE_PARENT, Reason.BAD_BLOCK_LIST, Reason.UNPROVEN}
"""Failures that an honest miner may have too, and so earn no strike towards a ban."""
FORGIVEN_ROUNDS = 3
LONGEST_PAUSE = 8


def exclusions(
    parent: Head, round_number: int, submitters: Iterable[str], convicts: set[str]
) -> dict[str, Reason]:
    """The submitters whose updates are not even received. The cap plays no part in this."""
    left_out = {}
    for hotkey in submitters:
        standing, waste = parent.standings.get(hotkey), parent.waste.get(hotkey)
        if hotkey in convicts or (standing and standing.banned_until >= round_number):
            left_out[hotkey] = Reason.BANNED
        elif waste and waste.until >= round_number:
            left_out[hotkey] = Reason.BACKED_OFF
    return left_out


def passed_over(
    spec: RunSpec, parent: Head, block_hash: str, sound: Sequence[Finding]
) -> dict[str, Reason]:
    """The cap counts only updates that arrived well formed, and proven hotkeys come first."""
    hotkeys = [finding.hotkey for finding in sound]
    if len(sound) < spec.scoring.min_miners:
        return dict.fromkeys(hotkeys, Reason.TOO_FEW_MINERS)
    if len(sound) <= spec.scoring.max_updates:
        return {}
    proven = {finding.hotkey for finding in sound if is_established(spec, parent, finding)}
    queue = sorted(shuffled(hotkeys, "cap", block_hash), key=lambda hotkey: hotkey not in proven)
    return dict.fromkeys(queue[spec.scoring.max_updates :], Reason.OVER_CAP)


def count_waste(parent: Head, round_number: int, entries: Sequence[Entry]) -> dict[str, Waste]:
    """After a few wasted rounds in a row, a hotkey sits out 1, 2, 4 and then 8 rounds for each.

    One accepted update clears its count.
    """
    waste = {}
    for entry in entries:
        hotkey, known = entry.finding.hotkey, parent.waste.get(entry.finding.hotkey)
        if entry.verdict.reason in WASTEFUL:
            rounds = 1 + (known.rounds if known else 0)
            doublings = min(rounds - FORGIVEN_ROUNDS - 1, LONGEST_PAUSE.bit_length() - 1)
            pause = 1 << doublings if doublings >= 0 else 0
            waste[hotkey] = Waste(rounds=rounds, until=round_number + pause)
        elif known and entry.verdict.status is not Status.SUCCESS:
            waste[hotkey] = known
    return waste
