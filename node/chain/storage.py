"""What muster reads from the chain's storage, and what the values mean. Nothing here does I/O."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from node.chain.link import BEST_BLOCK, Item
from node.protocol.spec import RAO_PER_TAO
from node.protocol.subnet import Neuron, SubnetSettings, commitment_for

MOST_WEIGHT = 65535
_OF_THE_SUBNET = (
    *("Tempo", "LastEpochBlock", "PendingEpochAt", "SubnetEpochIndex", "BlocksSinceLastStep"),
    *("ImmunityPeriod", "ActivityCutoff", "ActivityCutoffFactorMilli", "SubnetOwner"),
    *("WeightsSetRateLimit", "WeightsVersionKey", "MinAllowedWeights", "SubnetworkN"),
    *("CommitRevealWeightsEnabled", "RevealPeriodEpochs", "SubnetEpochConsensus"),
)


def settings_items(netuid: int) -> list[Item]:
    return [
        BEST_BLOCK,
        ("Commitments", "MaxSpace", []),
        # The key is the subnet's first mechanism and first channel. Older runtimes lack the item.
        ("Commitments", "CommitBurnConfig", [(netuid, 0)]),
        *(("SubtensorModule", name, [netuid]) for name in _OF_THE_SUBNET),
    ]


def by_name(items: Sequence[Item], values: Sequence[Any]) -> dict[str, Any]:
    return {name: value for (_, name, _), value in zip(items, values, strict=True)}


def settings_from(stored: Mapping[str, Any], finalized: int) -> SubnetSettings:
    """`stored` holds the values of `settings_items`, by their names."""
    best, tempo = int(stored["Number"]), max(1, int(stored["Tempo"]))
    # Newer runtimes scale the cutoff with the tempo, and no longer use the old item.
    factor, last_epoch = stored["ActivityCutoffFactorMilli"], stored["LastEpochBlock"]
    return SubnetSettings(
        tempo=tempo,
        next_epoch=(best if last_epoch is None else int(last_epoch)) + tempo,
        finality_lag=max(0, best - finalized),
        commitment_budget=int(stored["MaxSpace"]),
        commitments_burn=bool((stored["CommitBurnConfig"] or {}).get("enabled")),
        immunity=int(stored["ImmunityPeriod"]),
        activity_cutoff=int(factor) * tempo // 1000 if factor else int(stored["ActivityCutoff"]),
        weights_rate_limit=int(stored["WeightsSetRateLimit"]),
        least_weights=int(stored["MinAllowedWeights"]),
        reveal_epochs=int(stored["RevealPeriodEpochs"])
        if stored["CommitRevealWeightsEnabled"]
        else 0,
        owner=str(stored["SubnetOwner"]),
        null_consensus=stored["SubnetEpochConsensus"] in ("Null", {"Null": None}),
    )


def commitment_items(netuid: int, graph: Mapping[str, Any]) -> list[Item]:
    """Only those of registered hotkeys: the chain also keeps those of all who ever were."""
    return [("Commitments", "CommitmentOf", [netuid, hotkey]) for hotkey in graph["hotkeys"]]


def neurons_from(run_id: str, graph: Mapping[str, Any], slots: Sequence[Any]) -> tuple[Neuron, ...]:
    """`slots` holds the values of `commitment_items`."""

    def column(name: str, uid: int) -> int:
        # The columns that an epoch fills are shorter until one has run.
        return int(values[uid]) if uid < len(values := graph.get(name) or ()) else 0

    def neuron(uid: int, slot: Mapping[str, Any]) -> Neuron:
        raw = plain_bytes(slot.get("info", {}).get("fields") or [])
        return Neuron(
            uid=uid,
            hotkey=str(graph["hotkeys"][uid]),
            coldkey=str(graph["coldkeys"][uid]),
            registered=column("block_at_registration", uid),
            stake=column("total_stake", uid),
            permit=bool(column("validator_permit", uid)),
            weights_block=column("last_update", uid),
            commitment=commitment_for(run_id, raw),
            commitment_block=int(slot.get("block", 0)),
            incentive=column("incentives", uid) / MOST_WEIGHT,
        )

    return tuple(neuron(uid, slot or {}) for uid, slot in enumerate(slots))


def emissions_from(graph: Mapping[str, Any], tempo: int) -> dict[str, float]:
    """The metagraph has each UID's rao for a whole epoch, and none until one has run."""
    paid = zip(graph.get("hotkeys") or (), graph.get("emission") or (), strict=False)
    return {str(hotkey): int(rao) / RAO_PER_TAO / tempo for hotkey, rao in paid}


def plain_bytes(fields: list[Any]) -> bytes:
    """The bytes of a commitment's plain fields. Strangers may have written any other kind."""
    return b"".join(
        bytes.fromhex(value.removeprefix("0x"))
        for field in fields
        if isinstance(field, dict)
        for kind, value in field.items()
        if kind.startswith("Raw") and re.fullmatch("(0x)?([0-9a-f]{2})*", str(value))
        if isinstance(value, str)
    )


def weights_item(netuid: int, uid: int) -> Item:
    return "SubtensorModule", "Weights", [netuid, uid]


def shares_from(row: Sequence[Sequence[int]] | None) -> dict[int, float]:
    """A validator's pairs of UID and weight, as shares that add up to one."""
    total = sum(weight for _, weight in row or ())
    return {int(uid): weight / total for uid, weight in row or () if weight}
