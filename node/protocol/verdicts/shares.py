"""How much an update weighs in the aggregate, which follows its miner's proven work.

A claim costs nothing to make, and is tested only after it has been averaged. So a proven hotkey
counts for little more than it has been proven at, and the others share a small part between them.
Even a small part can wreck a step, so one that has shown no sign of work gets none.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from node.protocol.figures import Account, Standing
from node.protocol.spec import RunSpec
from node.protocol.units import MICRO
from node.protocol.verdicts.credit import IDLE

GROWTH = 2
"""How many times its proven size a claim may count for."""
PROVEN_TO_UNPROVEN = 9
"""The proven hotkeys together weigh at least this many times as much as all others."""


@dataclass(frozen=True)
class Candidate:
    """A well-formed update of this round, and its miner's standing after the last one's review."""

    tokens: int
    steps: int
    norm: int
    standing: Standing
    trusted: bool

    @property
    def is_proven(self) -> bool:
        return self.trusted or self.standing.account.is_proven

    @property
    def has_shown_work(self) -> bool:
        return self.trusted or self.standing.account.confidence >= IDLE


def most_tokens(spec: RunSpec, account: Account, rounds: int) -> int:
    """What a claim can count for before it is probed, this many rounds after the parent record.

    An unproven one counts for no more than the spec's usual update, whatever others claim.
    """
    usual = spec.training.inner_steps * spec.step_tokens
    size = GROWTH * account.size
    if not account.is_proven:
        size = min(size, usual) if account.confidence >= IDLE else usual
    return size * min(rounds, spec.training.carry_rounds)


def backed(spec: RunSpec, candidate: Candidate, rounds: int) -> int:
    """The update's tokens that count, less what its miner's last probe has taken off."""
    most = most_tokens(spec, candidate.standing.account, rounds)
    tokens = candidate.tokens if candidate.trusted else min(candidate.tokens, most)
    return max(1, tokens * (MICRO - candidate.standing.discount) // MICRO)


def with_unproven_bounded(weights: Mapping[str, int], proven: set[str]) -> dict[str, int]:
    room = sum(weights[hotkey] for hotkey in proven) // PROVEN_TO_UNPROVEN
    wanted = sum(weight for hotkey, weight in weights.items() if hotkey not in proven)
    if not proven or wanted <= room:
        return dict(weights)
    return {
        hotkey: weight if hotkey in proven else max(1, weight * room // wanted)
        for hotkey, weight in weights.items()
    }


def voices(weights: Mapping[str, int]) -> dict[str, int]:
    """Each hotkey's say in a median, which is never more than all the others' together."""
    total = sum(weights.values())
    return {key: min(weight, total - weight or weight) for key, weight in weights.items()}
