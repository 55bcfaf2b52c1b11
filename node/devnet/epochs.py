"""What the chain does at each epoch, and whom it evicts, as far as muster depends on it.

The files that are named are Subtensor's, under `pallets/subtensor/src/`. Bonds are left out: a
validator's dividends are taken to follow its active stake.
"""

from typing import Any

from node.chain.storage import MOST_WEIGHT
from node.devnet.settings import Settings

State = dict[str, Any]
MAX_VALIDATORS = 128
KAPPA = 32767 / 65535
_EMISSION = 10**9


def after_epoch(neurons: list[State], settings: Settings, block: int) -> list[State]:
    """The neurons with new incentives, emissions and permits (`epoch/run_epoch.rs`)."""
    cutoff = settings.cutoff_factor * settings.tempo // 1000
    stakes = _normalized(
        {
            uid: neuron["total_stake"]
            for uid, neuron in enumerate(neurons)
            if neuron["validator_permit"] and neuron["last_update"] + cutoff >= block
        }
    )
    rows = {
        uid: _normalized({to: weight for to, weight in neurons[uid]["weights"] if to != uid})
        for uid in stakes
    }
    paid = {target for row in rows.values() for target in row}
    ranks = {to: _rank([(rows[uid].get(to, 0), stakes[uid]) for uid in stakes]) for to in paid}
    incentives = _normalized(ranks)
    by_stake = sorted(range(len(neurons)), key=lambda uid: -neurons[uid]["total_stake"])
    permitted = {uid for uid in by_stake[:MAX_VALIDATORS] if neurons[uid]["total_stake"]}
    return [
        neuron
        | {
            "incentives": int(incentives.get(uid, 0) * MOST_WEIGHT),
            "emission": round((incentives.get(uid, 0) + stakes.get(uid, 0)) * _EMISSION),
            "validator_permit": uid in permitted,
        }
        for uid, neuron in enumerate(neurons)
    ]


def _rank(votes: list[tuple[float, float]]) -> float:
    """Of pairs of weight and stake. No weight counts for more than half of the stake supports."""
    support = consensus = 0.0
    for consensus, stake in sorted(votes, reverse=True):  # noqa: B007
        if (support := support + stake) >= KAPPA:
            break
    return sum(min(weight, consensus) * stake for weight, stake in votes)


def _normalized(values: dict[int, float]) -> dict[int, float]:
    total = sum(values.values())
    return {key: value / total for key, value in values.items() if value}


def evicted(neurons: list[State], settings: Settings, block: int) -> int:
    """The UID that a newcomer takes on a full subnet (`subnets/registration.rs`).

    It has the lowest emission, and of equals it is the oldest. An immune one goes only if all are.
    """

    def place(uid: int) -> tuple[bool, int, int]:
        since = neurons[uid]["block_at_registration"]
        return block - since < settings.immunity, neurons[uid].get("emission", 0), since

    return min(range(len(neurons)), key=place)
