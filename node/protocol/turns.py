"""The order in which updates are probed, so that judging can stop at a deadline.

Each hotkey has a number, its *turn*. Those that have gone longest without a probe come first, and
the commit block's hash settles ties. A validator's *reach* is the turn of the first update that it
had no time for. Reaches can be compared between validators, even if those hold different updates.
"""

from collections.abc import Iterable

from node.protocol.draws import draw
from node.protocol.head import Head
from node.protocol.reasons import Reason
from node.protocol.record import Record

_TIES = 2**30
EVERY_TURN = 2**32 * _TIES
"""The reach of a validator that has probed everything."""


def turn_of(parent: Head, block_hash: str, hotkey: str) -> int:
    standing = parent.standings.get(hotkey)
    probed_in = (
        parent.run.round_at(standing.position).number if standing and standing.position else 0
    )
    return probed_in * _TIES + draw(_TIES, "turn", block_hash, hotkey)


def reach_of(parent: Head, record: Record) -> int:
    late = (e.finding for e in record.entries if e.finding.obstacle is Reason.OUT_OF_TIME)
    return min((turn_of(parent, record.block_hash, f.hotkey) for f in late), default=EVERY_TURN)


def majority_reach(reports: Iterable[tuple[int, int]], total_stake: int) -> int | None:
    """The furthest that more than half of the stake has got, from pairs of reach and stake.

    If most of the stake is honest and reports, this lies between two honest reaches, whatever the
    rest say. None if the reports are from no majority.
    """
    stake = 0
    for reach, weight in sorted(reports, reverse=True):
        stake += weight
        if 2 * stake > total_stake:
            return reach
    return None
