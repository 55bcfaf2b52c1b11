"""Upper limits on what an owner writes in a run spec, beyond which a value must be a slip.

They hold for new specs only. A run that is already published opens whatever its values are.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from node.protocol.errors import ConfigError, printable
from node.protocol.spec import Recipe

MAX_LAYERS = 1000
MAX_NUMBER = 2**31 - 1
"""The limit of every number that has none of its own."""
MAX_START_DELAY = 365 * 7200
"""The blocks by which a run's start may lie ahead of the chain: a year."""
_LIMITS: dict[str, float] = {
    "seed": 2**63,
    "data.sequence_length": 2**20,
    "data.held_out": 2**20,
    "training.learning_rate": 10,
    "training.weight_decay": 100,
    "schedule.train_blocks": 10**6,
}


def check_limits(recipe: Recipe, source: str) -> None:
    for key, value in numbers_in(recipe.model_dump()):
        if not abs(value) <= (limit := limit_of(key)):
            raise ConfigError(printable(f"{source}: {key} is over the limit of {limit:,}"))


def limit_of(key: str) -> float:
    if key.startswith("model.config."):
        name = key.rpartition(".")[2]
        return MAX_LAYERS if name.endswith(("layers", "n_layer")) else 10**12
    return 10**18 if "tokens" in key else _LIMITS.get(key, MAX_NUMBER)


def numbers_in(value: Any, key: str = "") -> Iterator[tuple[str, float]]:
    """Every number in nested tables and lists, with its dotted key."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from numbers_in(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from numbers_in(inner, key)
    elif isinstance(value, int | float):
        yield key, value


def check_start(recipe: Recipe, head: int) -> None:
    if (start := recipe.schedule.start_block or 0) > head + MAX_START_DELAY:
        raise ConfigError(
            f"schedule.start_block is {start:,}, over a year ({MAX_START_DELAY:,} blocks) after "
            f"the chain's block {head:,}. It is a block number, and can be left out."
        )
