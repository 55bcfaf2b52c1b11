"""Whose updates a round takes in, and in which order they are probed."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from node.protocol.draws import shuffled
from node.protocol.head import Head
from node.protocol.reasons import MISSING, Reason, Status
from node.protocol.record import Entry, Finding, Record, Waste
from node.protocol.spec import RunSpec

WASTEFUL = MISSING | {Reason.STALE_PARENT, Reason.BAD_BLOCK_LIST, Reason.UNPROVEN, Reason.FAINT}
"""Failures that an honest miner may have too, and so earn no strike towards a ban."""
FORGIVEN_ROUNDS = 3
LONGEST_PAUSE = 8


def exclusions(parent: Head, round_number: int, submitters: Iterable[str]) -> dict[str, Reason]:
    """The submitters whose conduct keeps their updates from being received."""
    left_out = {}
    for hotkey in submitters:
        standing, waste = parent.standings.get(hotkey), parent.waste.get(hotkey)
        if standing and standing.banned_until >= round_number:
            left_out[hotkey] = Reason.BANNED
        elif waste and waste.until >= round_number:
            left_out[hotkey] = Reason.BACKED_OFF
    return left_out


def over_cap(parent: Head, hotkeys: Sequence[str], cap: int, seed: str) -> dict[str, Reason]:
    """Proven hotkeys come first, and the seed draws among equals."""
    if len(hotkeys) <= cap:
        return {}
    queue = sorted(shuffled(hotkeys, "cap", seed), key=lambda key: not parent.is_established(key))
    return dict.fromkeys(queue[cap:], Reason.OVER_CAP)


def passed_over(
    spec: RunSpec, parent: Head, block_hash: str, sound: Sequence[Finding]
) -> dict[str, Reason]:
    """`scoring.max_updates` counts only updates that arrived well formed."""
    hotkeys = [finding.hotkey for finding in sound]
    if len(sound) < spec.scoring.min_miners:
        return dict.fromkeys(hotkeys, Reason.TOO_FEW_MINERS)
    return over_cap(parent, hotkeys, spec.scoring.max_updates, block_hash)


def probing_order(record: Record) -> list[Entry]:
    """Doubtful hotkeys come first, but take only every other turn, so that a crowd starves nobody.

    The commit block draws the order, so no miner knew whether its update would be probed.
    """
    pending = {entry.finding.hotkey: entry for entry in record.pending}
    drawn = [pending[hotkey] for hotkey in shuffled(pending, "turn", record.block_hash)]
    doubtful = [entry for entry in drawn if entry.verdict.reason is not Reason.ACCEPTED]
    proven = [entry for entry in drawn if entry.verdict.reason is Reason.ACCEPTED]
    return [entry for pair in zip_longest(doubtful, proven) for entry in pair if entry]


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
