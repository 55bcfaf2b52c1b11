"""Measures a run's model and its data, for the settings that follow from them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from node.data.reading import read
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.data.units import units_of
from node.protocol.spec import DataSpec, ModelSpec, Recipe
from node.runs import defaults
from node.training import fresh

SAMPLED_UNITS = 20_000
_TEXT_UNIT_TOKENS = 128


@dataclass(frozen=True)
class ModelFacts:
    config: Mapping[str, Any]
    parameters: int
    projections: Mapping[str, int]
    """By name, the inputs and outputs of all the linear layers that bear it."""
    width: int
    positions: int | None


def model_facts(spec: ModelSpec) -> ModelFacts:
    """No weights are loaded."""
    config = fresh.described(spec)
    return facts_of(fresh.skeleton(config), config)


def facts_of(module: Any, config: Mapping[str, Any]) -> ModelFacts:
    projections: Counter[str] = Counter()
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear):
            projections[name.rpartition(".")[2]] += layer.in_features + layer.out_features
    width = module.get_input_embeddings().weight.shape[1]
    positions = getattr(module.config.get_text_config(), "max_position_embeddings", None) or 0
    limit = positions if positions > 0 else None
    return ModelFacts(config, module.num_parameters(), projections, width, limit)


def with_sequences(recipe: Recipe, model: ModelFacts, tokenizer: Tokenizer) -> Recipe:
    """The data is read ahead only if its chats have a say in the length."""
    is_open = "sequence_length" not in recipe.data.model_fields_set
    longest_chat = lengths(recipe.data, tokenizer)[0] if is_open else 0
    return defaults.with_sequences(recipe, model.positions, model.width, longest_chat)


def lengths(data: DataSpec, tokenizer: Tokenizer) -> tuple[int, int]:
    """From the start of each local source: the longest chat but for outliers, and all tokens."""
    chats, tokens = list[int](), 0
    for source in (each for each in data.mix if each.path):
        parts = read(Path(source.path or ""), source, Tally())
        units = units_of(parts, tokenizer, _TEXT_UNIT_TOKENS, source.loss == "all", Tally())
        for unit in islice(units, SAMPLED_UNITS):
            tokens += len(unit.tokens)
            chats += [len(unit.tokens)] * unit.is_chat
    chats = sorted(chats) or [0]
    return min(chats[-1], 2 * chats[len(chats) * 99 // 100]), tokens
