"""The reference workload: the small Llama that the demo, the tests and the benchmarks train."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from node.protocol.spec import Recipe

NETUID = 1
MODEL = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def recipe(
    data: Path, validators: Sequence[str], rounds: int, seed: int, /, **changes: Any
) -> Recipe:
    fields: dict[str, Any] = {
        "name": "demo",
        "netuid": NETUID,
        "rounds": rounds,
        "seed": seed,
        "checkpoint_every": 2,
        "model": {"config": MODEL},
        "data": {"path": str(data), "sequence_length": 128, "held_out": 512},
        "training": {"inner_steps": 15, "batch_size": 4},
        "exchange": {"piece_size": 1 << 15},
        "schedule": {"start_block": 1},
        "validators": {"first": validators},
    }
    return Recipe.model_validate(amended(fields, changes))


def amended(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields with these changes, which replace top-level values and add to tables."""
    return dict(fields) | {
        key: fields.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }
