"""How much of a claim counts, so that no one hotkey's word sets a weight, a norm or a standard.

A claim costs nothing to make, and a larger one is harder to test. So a proven hotkey counts for
little more than it has been proven at, and an unproven one for little more than most others claim.
"""

from collections.abc import Mapping
from statistics import median_low

from node.protocol.head import Head
from node.protocol.record import Outcome

GROWTH = 2
"""How many times its proven size, or the usual claim, a claim may count for."""
AFTER_A_ROLLBACK, AFTER_A_RISE, AFTER_A_FALL = 0.5, 0.7, 1.1


def backed(claims: Mapping[str, int], proven: Mapping[str, int]) -> dict[str, int]:
    """By hotkey, the tokens that count. `proven` has them for the hotkeys that are proven."""
    usual = median_low(proven.get(key, tokens) for key, tokens in claims.items()) if claims else 0
    return {key: proven.get(key, min(tokens, GROWTH * usual)) for key, tokens in claims.items()}


def voices(weights: Mapping[str, int]) -> dict[str, int]:
    """Each hotkey's say in a median, which is never more than all the others' together."""
    total = sum(weights.values())
    return {key: min(weight, total - weight or weight) for key, weight in weights.items()}


def norm_limit(parent: Head) -> int | None:
    """The most that this round's usual norm may be, if a recent aggregate raised the loss.

    Most miners can raise the median norm at will. So a step that was rolled back is tried again at
    half the size. Until the median is back under the limit, that follows the loss of fresh data.
    """
    if not (record := parent.record and parent.record.body):
        return None
    if record.outcome is Outcome.ROLLED_BACK:
        return max(1, int(record.norm * AFTER_A_ROLLBACK))
    if not record.norm_is_limited:
        return None
    return int(record.norm * (AFTER_A_RISE if (record.loss_rise or 0) > 0 else AFTER_A_FALL)) + 1
