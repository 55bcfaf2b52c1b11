"""Whose fault it is that a round was rolled back.

Damage to a few texts gives a probe large errors. So the benefit of the doubt that an update gets
comes from the errors of the others, which its miner cannot enlarge.
"""

from collections.abc import Mapping

from node.protocol.figures import Probe
from node.protocol.spec import ScoringSpec
from node.protocol.units import FACTOR_UNIT
from node.protocol.verdicts.harm import doubt, rise
from node.protocol.weighted import weighted_median

Undone = Mapping[str, tuple[Probe, int]]
"""By hotkey, the probe and the share of each update in an aggregate that was rolled back."""


def culprits(scoring: ScoringSpec, undone: Undone) -> set[str]:
    """The updates whose own part does much of the damage, and that are far worse than the rest.

    If most of the aggregate does damage, the step was too long, and nobody is to blame.
    """
    suspects = {
        hotkey: share
        for hotkey, (probe, share) in undone.items()
        # With its momentum, the outer step is up to twice as long as the aggregate.
        if 2 * rise(probe, min(1, 2 * share / FACTOR_UNIT)) > scoring.max_loss_rise
    }
    if 2 * sum(suspects.values()) > FACTOR_UNIT:
        return set()
    others = [each for hotkey, each in undone.items() if hotkey not in suspects]
    usual = weighted_median([(rise(probe, 1) + doubt(probe), share) for probe, share in others])
    return {key for key in suspects if rise(undone[key][0], 1) > usual + scoring.max_loss_rise}


def too_long(scoring: ScoringSpec, undone: Undone) -> set[str]:
    """The updates that would clearly have had the round rolled back on their own.

    Trusted hotkeys are excused, since their updates are as long as the owner's spec makes them.
    """
    limit = scoring.max_loss_rise + min((doubt(probe) for probe, _ in undone.values()), default=0)
    return {
        hotkey
        for hotkey, (probe, _) in undone.items()
        if rise(probe, 1) > limit and not scoring.trusts(hotkey)
    }
