"""The calls that muster writes to the chain. Nothing here does I/O."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from bittensor.intents.weights import DEFAULT_COMMIT_REVEAL_VERSION, normalize

from node.chain.link import Call

FIELD_BYTES = 128
Row = list[tuple[int, int]]


def commitment_call(netuid: int, raw: bytes) -> Call:
    parts = [raw[start : start + FIELD_BYTES] for start in range(0, len(raw), FIELD_BYTES)]
    fields = [{f"Raw{len(part)}": "0x" + part.hex()} for part in parts]
    return "Commitments", "set_commitment", {"netuid": netuid, "info": {"fields": [fields]}}


def weights_row(shares: Mapping[int, float], stored: Mapping[str, Any]) -> Row:
    """The shares in 16 bits. `stored` holds the values of `settings_items`, by their names.

    The chain counts zeros towards a subnet's least number of weights, so they fill a short row and
    pay nobody. It ignores `MaxWeightsLimit`, so nothing is clipped.
    """
    row = dict(zip(*normalize(list(shares), list(shares.values())), strict=True))
    spare = (uid for uid in range(stored["SubnetworkN"] or 0) if uid not in row)
    zeros = dict.fromkeys(islice(spare, max(0, stored["MinAllowedWeights"] - len(row))), 0)
    return sorted((row | zeros).items())


def weights_call(
    netuid: int,
    row: Row,
    stored: Mapping[str, Any],
    public_key: bytes,
    timelock: Callable[..., tuple[bytes, int]],
) -> Call:
    """In the open, or hidden until the next epoch if the subnet has commit-reveal."""
    uids, weights = map(list, zip(*row, strict=True))
    target, version = {"netuid": netuid, "mecid": 0}, stored["WeightsVersionKey"] or 0
    if not stored["CommitRevealWeightsEnabled"]:
        arguments = {"dests": uids, "weights": weights, "version_key": version}
        return "SubtensorModule", "set_mechanism_weights", target | arguments
    sealed, reveal_round = timelock(
        uids=uids,
        weights=weights,
        version_key=version,
        hotkey=public_key,
        current_block=stored["Number"],
        tempo=stored["Tempo"],
        last_epoch_block=stored["LastEpochBlock"],
        pending_epoch_at=stored["PendingEpochAt"],
        subnet_epoch_index=stored["SubnetEpochIndex"],
        blocks_since_last_step=stored["BlocksSinceLastStep"],
        subnet_reveal_period_epochs=stored["RevealPeriodEpochs"],
    )
    arguments = {
        "commit": "0x" + sealed.hex(),
        "reveal_round": reveal_round,
        "commit_reveal_version": DEFAULT_COMMIT_REVEAL_VERSION,
    }
    return "SubtensorModule", "commit_timelocked_mechanism_weights", target | arguments
