"""Measures the model, the data and this machine, for `defaults.py`."""

import os
from collections import Counter
from itertools import islice
from pathlib import Path

import torch

from node.data.reading import read
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.data.units import units_of
from node.protocol.spec import DataSpec, ModelSpec
from node.runs.defaults import Machine, ModelFacts
from node.training import fresh
from node.training.devices import has_bf16, pick_device
from node.training.needs import DEVICE_OVERHEAD, HOST_OVERHEAD, host_memory

SAMPLED_UNITS = 20_000
_TEXT_UNIT_TOKENS = 128


def machine(device_name: str) -> Machine:
    device = pick_device(device_name)
    if is_gpu := device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory - DEVICE_OVERHEAD
    else:  # A quarter is left for the agreed state, the devnet and other programs.
        memory = host_memory()[0] * 3 // 4 - HOST_OVERHEAD
    return Machine(max(0, memory), is_gpu, has_bf16(device), len(os.sched_getaffinity(0)))


def model_facts(spec: ModelSpec) -> ModelFacts:
    """No weights are loaded."""
    module = fresh.skeleton(config := fresh.described(spec))
    projections: Counter[str] = Counter()
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear):
            projections[name.rpartition(".")[2]] += layer.in_features + layer.out_features
    return ModelFacts(config, module.num_parameters(), projections)


def lengths(data: DataSpec, tokenizer: Tokenizer) -> tuple[int, int]:
    """From the start of each local source: the longest chat but for outliers, and all tokens."""
    chats, tokens = list[int](), 0
    for source in data.mix:
        parts = read(Path(source.path or ""), source, Tally())
        units = units_of(parts, tokenizer, _TEXT_UNIT_TOKENS, source.loss == "all", Tally())
        for unit in islice(units, SAMPLED_UNITS):
            tokens += len(unit.tokens)
            chats += [len(unit.tokens)] * unit.is_chat
    chats = sorted(chats) or [0]
    return min(chats[-1], 2 * chats[len(chats) * 99 // 100]), tokens
