"""A checkpoint's weights: one safetensors file, shards with an index, or a LoRA run's adapters."""

import json
from collections.abc import Mapping
from pathlib import Path

from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.protocol.errors import Malformed
from node.store.files import Tensors, read_tensors, write_bytes, write_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"

Shards = Mapping[str, str]
"""Tensor -> file."""


def plan_shards(tensors: Tensors, max_bytes: int) -> dict[str, str]:
    numbers, used = {}, [0]
    for name in sorted(tensors):
        if used[-1] and used[-1] + tensors[name].nbytes > max_bytes:
            used.append(0)
        used[-1] += tensors[name].nbytes
        numbers[name] = len(used)
    if len(used) == 1:
        return dict.fromkeys(tensors, WEIGHTS)
    return {name: f"model-{n:05}-of-{len(used):05}.safetensors" for name, n in numbers.items()}


def write_weights(folder: Path, tensors: Tensors, shards: Shards) -> tuple[str, ...]:
    """Write straight from the tensors' memory, which for a large model is a mapped file."""
    files = sorted(set(shards.values()))
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if shards[name] == file}
        write_tensors(folder / file, part, {"format": "pt"})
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
    for file in files:
        if (found := read_tensors(folder / file, allocator)[0]).keys() & tensors.keys():
            raise Malformed(f"{file} repeats a tensor of another shard")
        tensors |= found
        shards |= dict.fromkeys(found, file)
    return tensors, shards
