"""A checkpoint's weights: one safetensors file, shards with an index, or a LoRA run's adapters.

Nodes train a mixture's experts as a few fused tensors, which transformers 4 cannot read. The files
hold such a tensor as its parts, under their usual names, and say in their header how those join.
To callers, that table is one more untrained tensor, `PARTS`, so a run pins it with the others.
"""

import json
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter

from node.exchange.layout import Layout
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.protocol.errors import Malformed
from node.store.files import Tensors, read_tensors, write_bytes, write_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"

PARTS = "muster.parts"

Shards = Mapping[str, str]
"""Tensor -> file."""
_Shape = tuple[NonNegativeInt, ...]
_Parts = Sequence[tuple[str, _Shape]]
_TABLE = TypeAdapter(dict[str, tuple[_Shape, _Parts]])
"""Tensor -> its shape, and the names and shapes of its parts in their order."""


def stored_as(parts: Mapping[str, _Parts], tensors: Tensors) -> Tensors:
    """What to add to these tensors, so that some of them are stored as their `parts`."""
    table = {name: (tensors[name].shape, parts[name]) for name in sorted(parts) if name in tensors}
    return {PARTS: np.frombuffer(_TABLE.dump_json(table), np.uint8)} if table else {}


def plan_shards(tensors: Tensors, max_bytes: int) -> dict[str, str]:
    numbers, used = {}, [0]
    for name in sorted(tensors):
        if name != PARTS and used[-1] and used[-1] + tensors[name].nbytes > max_bytes:
            used.append(0)
        used[-1] += tensors[name].nbytes
        numbers[name] = len(used)
    if len(used) == 1:
        return dict.fromkeys(tensors, WEIGHTS)
    return {name: f"model-{n:05}-of-{len(used):05}.safetensors" for name, n in numbers.items()}


def write_weights(folder: Path, tensors: Tensors, shards: Shards) -> tuple[str, ...]:
    """Write straight from the tensors' memory, which for a large model is a mapped file."""
    notes = {"format": "pt"}
    if PARTS in tensors:
        notes[PARTS] = tensors[PARTS].tobytes().decode()
        tensors, shards = _split(tensors, shards)
    files = sorted(set(shards.values()))
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if shards[name] == file}
        write_tensors(folder / file, part, notes)
    if len(files) > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": shards}
        write_bytes(folder / INDEX, json.dumps(index, indent=2, sort_keys=True).encode())
    return tuple(files)


def read_weights(
    folder: Path, files: tuple[str, ...], allocator: Allocator = DEFAULT_ALLOCATOR
) -> tuple[Tensors, dict[str, str]]:
    tensors: Tensors = {}
    shards: dict[str, str] = {}
    table = None
    for file in files:
        found, notes = read_tensors(folder / file, allocator)
        if found.keys() & tensors.keys():
            raise Malformed(f"{file} repeats a tensor of another shard")
        tensors |= found
        shards |= dict.fromkeys(found, file)
        table = notes.get(PARTS, table)
    if table:
        try:
            _join(tensors, shards, table.encode(), allocator)
        except (ValueError, KeyError):
            raise Malformed(f"{files[0]} does not hold the parts that its header names") from None
    return tensors, shards


def _split(tensors: Tensors, shards: Shards) -> tuple[Tensors, Shards]:
    """The parts are views of the tensor, and go into its file."""
    tensors, shards = dict(tensors), dict(shards)
    del shards[PARTS]
    for name, (_, parts) in _TABLE.validate_json(tensors.pop(PARTS).tobytes()).items():
        values, file = tensors.pop(name).reshape(-1), shards.pop(name)
        for part, shape in parts:
            tensors[part], values = values[: prod(shape)].reshape(shape), values[prod(shape) :]
            shards[part] = file
    return tensors, shards


def _join(tensors: Tensors, shards: dict[str, str], raw: bytes, allocator: Allocator) -> None:
    table = _TABLE.validate_json(raw)
    layout = Layout(tuple((name, shape) for name, (shape, _) in table.items()))
    if layout.size > sum(tensor.size for tensor in tensors.values()):
        raise ValueError
    for name, whole in layout.views(allocator.blank(layout.size)).items():
        parts = table[name][1]
        if any((tensors[p].shape, tensors[p].dtype) != (shape, whole.dtype) for p, shape in parts):
            raise ValueError
        np.concatenate([tensors.pop(part).reshape(-1) for part, _ in parts], out=whole.reshape(-1))
        tensors[name], shards[name] = whole, min(shards.pop(part) for part, _ in parts)
    tensors[PARTS], shards[PARTS] = np.frombuffer(raw, np.uint8), min(shards.values())
