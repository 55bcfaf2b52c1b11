"""One run of scripts/bench-efficiency: a method with some settings, on a model and a swarm."""

import json
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from node.chain.keys import Key
from node.daemon.startup import keep_freed_memory
from node.exchange.codecs import TwoBit
from node.protocol.spec import Recipe
from node.protocol.wire import digest_of
from node.rehearsal import reference
from node.rehearsal.honest_swarm import HonestSwarm
from node.runs import defaults
from node.runs.genesis import Created, create
from node.training.devices import has_bf16
from support.rivals import DiLoCo, IsoLoCo, SparseLoCo


def _fresh(length: int, **sizes: int) -> dict[str, Any]:
    return {"model": {"config": reference.MODEL | sizes}, "data": {"sequence_length": length}}


def _trained(name: str, **tables: Any) -> dict[str, Any]:
    return {"model": {"config": None, "pretrained": name}, "data": {"held_out": 32}} | tables


MODELS = {
    "small": _fresh(64, hidden_size=64, intermediate_size=176),
    "reference": _fresh(128),
    "large": _fresh(128, hidden_size=256, intermediate_size=576, num_hidden_layers=4),
    "distilgpt2": _trained("distilbert/distilgpt2"),
    "distilgpt2-lora": _trained("distilbert/distilgpt2", lora={}),
    "smollm2": _trained("HuggingFaceTB/SmolLM2-135M"),
    "smollm2-lora": _trained("HuggingFaceTB/SmolLM2-135M", lora={}),
}
"""How each run's spec departs from the reference."""
CENTRAL = ("muon", "adamw")
SWARMS: dict[str, tuple[type[HonestSwarm], str, str]] = {
    "muster": (HonestSwarm, "muon", "2bit"),
    "diloco": (DiLoCo, "adamw", "fp32"),
    "muloco": (DiLoCo, "muon", "fp32"),
    "sparseloco": (SparseLoCo, "adamw", "fp32"),
    "isoloco": (IsoLoCo, "adamw", "fp32"),
}
"""Each one's swarm, inner optimizer and codec."""
CENTRAL_ROUNDS = 12
"""A central run exchanges nothing. Its rounds only mark where the rate begins to fall."""
Settings = Mapping[str, float]


@dataclass(frozen=True)
class Case:
    """What one run is made of. muster's defaults hold wherever `settings` are silent."""

    data: str
    model: str
    method: str
    tokens: int
    miners: int
    rounds: int
    seed: int
    spread: float = 1
    """How many times as fast as the slowest miner the fastest is."""
    equal_bytes: bool = False
    """Whether a rival may upload no more in the run than muster does."""
    settings: Settings = field(default_factory=dict)


def tables_of(model: str) -> dict[str, Any]:
    return reference.amended(MODELS[model], {"data": {"include": ["*.txt"]}})


@cache
def genesis(data: str, model: str, seed: int) -> Created:
    validators = [Key.from_phrase("validator").hotkey]
    recipe = reference.recipe(Path(data), validators, 1, seed, **tables_of(model))
    with tempfile.TemporaryDirectory() as folder:
        return create(recipe, "bench/efficiency", Path(folder))


def spec_of(case: Case) -> Recipe:
    made, given, rounds = genesis(case.data, case.model, case.seed), case.settings, case.rounds
    size, length = made.state.layout.size, made.run.spec.data.sequence_length
    miners, exchange = case.miners, dict[str, Any]()
    training: dict[str, Any] = {}
    if case.method != "muster":
        training = {"overlap_steps": 0, "final_fraction": 0.0}
    if case.method in CENTRAL:
        miners, rounds, training["optimizer"] = 1, CENTRAL_ROUNDS, case.method
        exchange = {"codec": "fp32", "outer_learning_rate": 1.0, "outer_momentum": 0.0}
    elif case.method != "muster":
        _, training["optimizer"], exchange["codec"] = SWARMS[case.method]
        if case.equal_bytes and case.method == "sparseloco":
            bits = SparseLoCo.bits_a_parameter(int(given["kept"]))
            rounds = int(rounds * 8 * TwoBit().size(size) / size / bits)
        elif case.equal_bytes:
            exchange["codec"] = "2bit"
    batch = int(given.get("batch", defaults.miner_batch(case.tokens, miners, length)))
    total_steps = ceil(case.tokens / (miners * batch * length))
    training |= {"batch_size": batch, "inner_steps": (steps := ceil(total_steps / rounds))}
    rounds = ceil(total_steps / steps)
    if case.spread > 1:
        training |= {"min_batch_size": 1, "max_batch_size": 100_000}
    if "decay" in given:
        training["decay_rounds"] = round(given["decay"] * rounds)
    for table, keys in (
        (training, ("learning_rate", "weight_decay", "overlap_steps", "warmup_steps")),
        (exchange, ("outer_learning_rate", "outer_momentum", "error_decay", "codec")),
    ):
        table |= {key: given[key] for key in keys if key in given}
    own = {key: getattr(made.run.spec, key) for key in ("name", "netuid", "model", "lora", "data")}
    own |= {"validators": made.run.spec.validators, "rounds": rounds}
    recipe = Recipe.model_validate(own | {"training": training, "exchange": exchange})
    return defaults.with_step_sizes(recipe, made.run.spec.genesis.size, size, miners)


def settings_of(case: Case) -> Settings:
    """All that a search can change of muster's."""
    training, exchange = (spec := spec_of(case)).training, spec.exchange
    return {
        "learning_rate": training.learning_rate,
        "batch": training.batch_size,
        "outer_momentum": exchange.outer_momentum,
        "outer_learning_rate": exchange.outer_learning_rate,
        "weight_decay": training.weight_decay,
        "decay": (training.decay_rounds or 0) / spec.rounds,
        "error_decay": exchange.error_decay,
    }


def train(case: Case) -> dict[str, Any]:
    """The loss at up to eight points of the run, each with its tokens."""
    torch.set_num_threads(1)
    keep_freed_memory()
    spec, is_central = spec_of(case), case.method in CENTRAL
    speeds = np.geomspace(1, case.spread, 1 if is_central else case.miners)
    kind = HonestSwarm if is_central else SWARMS[case.method][0]
    made = genesis(case.data, case.model, case.seed)
    is_tuned = bool(spec.model.pretrained)
    bf16 = made.run.spec.genesis.size > 1e6 and has_bf16(torch.device("cpu"))  # Else it is slower.
    swarm = kind(made, spec, list(speeds / speeds.mean()), case.seed, bf16)
    if isinstance(swarm, SparseLoCo):
        swarm.kept = int(case.settings["kept"])
    curve = []
    for part in np.array_split(range(spec.rounds), 1 if is_central or is_tuned else 8):
        loss = swarm.play(len(part)).loss()
        curve.append((swarm.tokens, loss))
    bits = 8 * sum(swarm.exchange.sizes) / made.state.layout.size
    if isinstance(swarm, SparseLoCo):
        bits = swarm.bits_a_parameter(swarm.kept)
    return {
        "loss": loss,
        "tokens": swarm.tokens,
        "rounds": spec.rounds,
        "uploaded_bytes": round(spec.rounds * bits * made.state.layout.size / 8),
        "curve": curve,
        "training": spec.training.model_dump(),
        "exchange": spec.exchange.model_dump(),
    }


def result(case: Case, kept: Path) -> dict[str, Any]:
    """A run whose case and spec are the same as those of one in `kept` is not repeated."""
    spec, key = spec_of(case), asdict(case)
    tables = spec.training.model_dump(), spec.exchange.model_dump(exclude={"piece_size"})
    key["settings"] = case.settings.get("kept"), *tables
    if case.method in CENTRAL:
        key |= {"miners": 1, "rounds": 0, "spread": 1}
    file = kept / f"{digest_of(json.dumps(key, sort_keys=True).encode())[:16]}.json"
    if not file.exists():
        found = train(case)
        file.write_text(json.dumps(found | {"case": asdict(case)}))
        what = f"{case.model} {case.method}, {found['tokens']:,} tokens, {dict(case.settings)}"
        print(f"{what}: {found['loss']:.4f}", file=sys.stderr, flush=True)
    return dict(json.loads(file.read_text()))
