"""An amendment: a change to the run spec that the run's owner has signed.

Amendments are numbered, and each names the one before it, so none can be replayed or reordered.
One counts once a decided record carries it. `timeline.py` says what they add up to.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from node.protocol.errors import Malformed, printable
from node.protocol.spec import DataSpec, RunSpec, SourceLosses
from node.protocol.wire import (
    Count,
    Digest,
    Document,
    Model,
    Signed,
    absent_unless_set,
    canonical,
    parse,
    unseal,
)

NOTICE_ROUNDS = 2
"""An amendment holds no sooner than this many rounds after the record that adopts it. Miners work
on the next round before they have that record, and need its end for their deadlines."""
MAX_AMENDMENTS, MAX_TOTAL_BYTES = 256, 1 << 20
"""Every record repeats all of a run's amendments, and its size is bounded."""

DATA_PIN = "genesis.data"
_FIXED = {
    "it is part of what the run is": (
        *("format", "protocol", "name", "netuid", "owner", "seed", "schedule.start_block"),
    ),
    "it shapes the model or its files": ("model", "lora", "shard_mb", "genesis"),
    "nodes size their memory by it when they start": ("data.sequence_length",),
    "nodes build their optimizer from it when they start": (
        *("training.optimizer", "training.weight_decay", "training.gradient_clip"),
    ),
    "miners carry state in this encoding from round to round": (
        *("exchange.codec", "exchange.piece_size", "exchange.thin_width"),
    ),
}
"""Why a key, or a whole table, cannot be amended. Everything else can."""

Settings = dict[str, Any]
"""Values in their JSON form, by keys such as `rounds` and `training.learning_rate`."""


class Rewind(Model):
    """An earlier round to go on from, with what its record says of the model."""

    round: Count
    state: Digest
    loss: Count
    source_losses: SourceLosses = absent_unless_set({})
    norm: Count
    learned: Count
    tokens: Count


class Amendment(Document):
    """`round` is the round from which the owner wants it to hold."""

    kind = "amendment"
    max_bytes = 64 << 10
    number: Annotated[int, Field(ge=1)]
    previous: Digest
    """The amendment before this one, or the run's id."""
    changes: Settings
    rewind: Rewind | None = absent_unless_set()


class Adopted(Model):
    """An amendment as records carry it."""

    signed: Annotated[str, Field(max_length=Amendment.max_bytes)]
    holds_from: Annotated[int, Field(ge=1, lt=2**32)]
    """The round that the owner asked for, or a later one if it was adopted too late for that."""

    @property
    def amendment(self) -> Signed[Amendment]:
        return _read(self.signed)


Amendments = Annotated[tuple[Adopted, ...], Field(max_length=MAX_AMENDMENTS, fail_fast=True)]


@lru_cache(maxsize=2 * MAX_AMENDMENTS)
def _read(signed: str) -> Signed[Amendment]:
    return unseal(Amendment, signed.encode(), None)


def settings_of(spec: RunSpec) -> Settings:
    flat: dict[str, Any] = {}
    for name, value in spec:
        inner = isinstance(value, BaseModel)
        flat |= {f"{name}.{key}": each for key, each in value} if inner else {name: value}
    return {key: to_jsonable_python(value) for key, value in flat.items()}


def differences(old: RunSpec, new: RunSpec) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that differs."""
    before, after = settings_of(old), settings_of(new)
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
    }


def is_about_data(key: str) -> bool:
    return key.startswith("data.") or key == DATA_PIN


def data_of(spec: RunSpec) -> tuple[DataSpec, str]:
    """Equal for two specs that train on the same sequences. The digest omits a mix's weights."""
    return spec.data, spec.genesis.data


def refuse_fixed(old: RunSpec, new: RunSpec) -> None:
    """Raises Malformed with each key that differs and cannot be amended."""
    refusals = [
        f"{key} cannot be amended, as {why}"
        for key in differences(old, new)
        for why, fixed in _FIXED.items()
        if key != DATA_PIN and (key in fixed or key.partition(".")[0] in fixed)
    ]
    if refusals:
        raise Malformed("; ".join(refusals))


def changes_between(old: RunSpec, new: RunSpec) -> Settings:
    """The data changes as a whole, so that it always fits the digest that pins it."""
    refuse_fixed(old, new)
    changed = differences(old, new)
    new_data = any(map(is_about_data, changed))
    return {
        key: value
        for key, value in settings_of(new).items()
        if key in changed or (new_data and is_about_data(key))
    }


def with_changes(spec: RunSpec, changes: Mapping[str, Any]) -> RunSpec:
    """Raises Malformed unless the result is a valid spec that keeps all that is fixed."""
    fields = spec.model_dump(mode="json")
    for key, value in changes.items():
        table, _, name = key.rpartition(".")
        if not isinstance(place := fields.get(table) if table else fields, dict):
            raise Malformed(printable(f"{key} is not a setting of this run"))
        place[name] = value
    try:
        amended = parse(RunSpec, canonical(fields))
    except ValueError:
        raise Malformed("a setting is not a finite number") from None
    refuse_fixed(spec, amended)
    return amended
