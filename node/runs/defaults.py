"""The settings of a run spec that follow from its model, its data and the owner's machine.

Each is derived with the owner's own keys taken as given, and never replaces one of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, sqrt
from typing import Any

from node.protocol.errors import ConfigError
from node.protocol.spec import LoraSpec, Recipe
from node.training.needs import Needs

Values = dict[str, Any]
ROUNDS = 6
"""A short run has this many. Each costs a validator about 130 sequences of measuring."""
MOST_INNER_STEPS = 50
MOST_EPOCHS = 4
LEAST_STEPS_AN_EPOCH = 32
CPU_FLOP_A_CORE = 1.2e13
"""About four minutes' work. On a CPU, the data is repeated only as far as that allows."""
_LORA_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Machine:
    memory: int
    """The bytes of its device that a node's models may take."""
    is_gpu: bool
    bf16: bool
    cores: int


@dataclass(frozen=True)
class ModelFacts:
    config: Mapping[str, Any]
    parameters: int
    projections: Mapping[str, int]
    """By name, the inputs and outputs of all the linear layers that bear it."""


def sequence_length(model: ModelFacts, machine: Machine, longest_chat: int, tokens: int) -> int:
    """Long enough to keep chats whole, and short enough for little data to give many sequences."""
    for_text = min(1024 if machine.is_gpu else 128, tokens // 128)
    wanted = max(32, longest_chat, for_text if machine.is_gpu or not longest_chat else 0)
    positions = model.config.get("max_position_embeddings") or model.config.get("n_positions")
    most = 4096 if machine.is_gpu else 1024
    return int(min(_multiple_of(16, wanted), most, positions or most))


def held_out(machine: Machine) -> int:
    return 256 if machine.is_gpu else 32


def completed(
    chosen: Values, draft: Recipe, model: ModelFacts, machine: Machine, sequences: int, miners: int
) -> Values:
    """`chosen` with all that it leaves open. `draft` is `chosen`, validated.

    `sequences` is the number that the data has to train on, and `miners` the number expected.
    """
    lora = draft.lora or _lora_if_needed(draft, model, machine)
    trained = _adapter_parameters(lora, model) if lora else model.parameters
    batch, inner_steps, rounds = _lengths(chosen, draft, model, machine, sequences, miners)
    steps = step_sizes(model.parameters, not draft.model.pretrained, bool(lora), miners > 1)
    training = steps["training"] | {
        "warmup_steps": min(200, 2 + rounds * inner_steps // 30),
        "decay_rounds": ceil(rounds / 3),
        "inner_steps": inner_steps,
        "batch_size": batch,
    }
    piece = _multiple_of(256, trained / max(16, 4 * miners))
    exchange: Values = {"piece_size": min(max(4096, piece), 1 << (22 if trained > 1e10 else 20))}
    exchange |= steps["exchange"]
    derived: Values = {"rounds": rounds, "training": training, "exchange": exchange}
    if lora and not draft.lora:
        derived["lora"] = lora.model_dump(mode="json")
    return overlaid(derived, chosen)


def step_sizes(parameters: int, is_fresh: bool, has_adapters: bool, is_swarm: bool) -> Values:
    """The keys that decide how far the inner and the outer optimizer go, by their tables."""
    rate = usual_rate(parameters, is_fresh, has_adapters)
    if is_fresh:
        return {
            "training": {"optimizer": "muon", "learning_rate": rate, "weight_decay": 0.1},
            "exchange": {},
        }
    # A trained model is near a minimum, which the usual outer momentum overshoots.
    outer_rate, momentum = (0.7, 0.3) if is_swarm else (1.0, 0.0)
    return {
        "training": {"optimizer": "adamw", "learning_rate": rate, "weight_decay": 0.0},
        "exchange": {"outer_learning_rate": outer_rate, "outer_momentum": momentum},
    }


def for_fine_tuning(recipe: Recipe, parameters: int, published: Recipe | None = None) -> Recipe:
    """A spec's plain defaults suit a tiny new model, and would wreck a trained one.

    So a fine-tune that names no rate gets its own. Once it is `published`, it keeps what it has.
    """
    if not recipe.model.pretrained or "learning_rate" in recipe.training.model_fields_set:
        return recipe
    tables = {}
    for name, derived in step_sizes(parameters, False, bool(recipe.lora), True).items():
        own, known = getattr(recipe, name), dict(getattr(published, name)) if published else derived
        unset = derived.keys() - own.model_fields_set
        tables[name] = own.model_copy(update={key: known[key] for key in unset})
    return recipe.model_copy(update=tables)


def overlaid(defaults: Mapping[str, Any], chosen: Mapping[str, Any]) -> Values:
    """The chosen keys, and for each table the defaults of those that are missing."""
    tables = {
        key: value | chosen[key]
        for key, value in defaults.items()
        if isinstance(value, dict) and isinstance(chosen.get(key), dict)
    }
    return {**defaults, **chosen, **tables}


def _lengths(
    chosen: Values, draft: Recipe, model: ModelFacts, machine: Machine, sequences: int, miners: int
) -> tuple[int, int, int]:
    """The batch, the steps of a round, and the rounds. The swarm sees the data at least once."""
    own, training, length = chosen.get("training", {}), draft.training, draft.data.sequence_length
    most = max(2, (16_384 if machine.is_gpu else 512) // length)
    batch = min(max(2, sequences // LEAST_STEPS_AN_EPOCH), most)
    batch = min(max(batch, training.min_batch_size or 1), training.max_batch_size or 100_000)
    batch = training.batch_size if "batch_size" in own else batch
    drawn: float = MOST_EPOCHS * sequences
    if not machine.is_gpu:
        drawn = min(drawn, machine.cores * CPU_FLOP_A_CORE / (6 * model.parameters * length))
    steps = max(drawn, sequences / miners) / batch
    inner_steps = max(min(int(steps / ROUNDS), MOST_INNER_STEPS), 2, training.overlap_steps)
    inner_steps = training.inner_steps if "inner_steps" in own else inner_steps
    rounds = max(round(steps / inner_steps), ceil(sequences / miners / batch / inner_steps))
    return batch, inner_steps, draft.rounds if "rounds" in chosen else rounds


def usual_rate(parameters: int, is_fresh: bool, has_adapters: bool) -> float:
    """Larger models take smaller steps. Muon's steps are scaled to AdamW's, so both can use it."""
    if is_fresh:
        rate = min(6e-3, 6e-3 * (250_000 / parameters) ** 0.21)
    else:
        rate = 2e-4 * sqrt(135e6 / parameters)
        rate = min(3e-3, rate * (8 if has_adapters else 1))
    return float(f"{rate:.1g}")


def _lora_if_needed(draft: Recipe, model: ModelFacts, machine: Machine) -> LoraSpec | None:
    """For a validator that also trains, and so holds the model twice."""

    def need(trained: int, frozen: int) -> int:
        spec = draft.model_copy(update={"training": training})
        return Needs(spec, model.config, trained, frozen).device(True, True, bf16=machine.bf16)

    optimizer = "adamw" if draft.model.pretrained else "muon"
    training = draft.training.model_copy(update={"optimizer": optimizer})
    if (least := need(model.parameters, 0)) <= machine.memory:
        return None
    if draft.model.pretrained:
        lora = LoraSpec(modules=tuple(name for name in _LORA_MODULES if name in model.projections))
        if (least := need(_adapter_parameters(lora, model), model.parameters)) <= machine.memory:
            return lora
    raise ConfigError(
        f"a model of {model.parameters:,} parameters needs about {least / 1e9:.1f} GB here"
        f"{', even with LoRA' * bool(draft.model.pretrained)}, and the "
        f"{'GPU' if machine.is_gpu else 'machine'} has {machine.memory / 1e9:.1f} GB to spare: "
        "take a smaller model, or a shorter data.sequence_length"
    )


def _adapter_parameters(lora: LoraSpec, model: ModelFacts) -> int:
    """Where peft chooses the layers, they are taken to be a query and a value projection."""
    names = lora.modules or ("q_proj", "v_proj")
    sides = sum(model.projections.get(name.rpartition(".")[2], 0) for name in names)
    return lora.rank * (sides or model.parameters // 5000)


def _multiple_of(unit: int, least: float) -> int:
    return unit * ceil(least / unit)
