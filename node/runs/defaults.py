"""The settings of a run spec that follow from its model, its data and its swarm.

Each is derived with the owner's own keys taken as given, and never replaces one of those. The
constants come from scripts/bench-efficiency, and docs/configuration.md gives the rules in words.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, floor, log2, sqrt
from typing import Any

from node.config.files import validate
from node.protocol.spec import Recipe, bounded_batch
from node.protocol.verdicts.momentum import USUAL_MINERS
from node.runs.provable import LEAST_ROUND_SEQUENCES

Values = dict[str, Any]
DERIVED = {
    "data": ("sequence_length", "held_out"),
    "training": (
        *("inner_steps", "batch_size", "min_batch_size", "max_batch_size", "swarm_batch_tokens"),
        *("optimizer", "learning_rate", "warmup_steps", "decay_rounds", "final_fraction"),
        "weight_decay",
    ),
    "exchange": ("piece_size", "error_decay", "outer_learning_rate", "outer_momentum"),
}
LENGTHS = ("sequence_length", "inner_steps", "batch_size")
TOKENS_A_PARAMETER = 20
"""What a new model is planned to train on, if its data and its rounds allow."""
PLANNED_EPOCHS, MOST_EPOCHS = 2, 4
"""A fine-tune is planned for the first. No run is let past the second."""
USUAL_STEPS = 30
"""The most that a round is planned to take. Miners drift apart in more."""
BATCH_FACTOR, MOST_RATE, MOST_MOMENTUM = 0.6, 0.04, 0.6
STEADY_BATCH_TOKENS = 512
SHORTEST_SEQUENCE, LONGEST_SEQUENCE, HELD_OUT_TOKENS = 128, 2048, 65_536


@dataclass(frozen=True)
class Expected:
    """The swarm that a run is made for."""

    miners: int
    is_timed: bool
    """Whether the chain's blocks come by the clock, so that miners size their batches to them."""


def expected_by(recipe: Recipe, miners: int | None = None, is_timed: bool = True) -> Expected:
    return Expected(miners or recipe.schedule.miners or USUAL_MINERS, is_timed)


def useful_batch(run_tokens: float, miners: int) -> float:
    """The tokens in one step of the swarm with which a run of this length learns most.

    Larger steps waste tokens. Smaller ones are more noise than signal for each miner.
    """
    return BATCH_FACTOR * sqrt(run_tokens * miners)


def miner_batch(run_tokens: float, miners: int, length: int) -> int:
    return max(1, round(useful_batch(run_tokens, miners) / miners / length))


def usual_rate(parameters: int, is_fresh: bool, has_adapters: bool) -> float:
    """For one miner. Muon's steps are scaled to AdamW's, so both can use it."""
    if is_fresh:
        rate = min(0.012, 0.009 * (250_000 / parameters) ** 0.3)
    else:
        rate = min(3e-3, 2e-4 * sqrt(135e6 / parameters) * (8 if has_adapters else 1))
    return float(f"{rate:.2g}")


def open_keys(recipe: Recipe) -> list[tuple[str, str]]:
    """The tables and keys that are muster's to choose.

    An owner who sets `batch_size` means that size, and one who sets `inner_steps` means those.
    """
    own = recipe.training.model_fields_set
    settled = {"min_batch_size", "max_batch_size"} if "batch_size" in own else set()
    if own & {"batch_size", "inner_steps", "max_batch_size"}:
        settled.add("swarm_batch_tokens")
    return [
        (table, key)
        for table, keys in DERIVED.items()
        for key in keys
        if key not in settled | getattr(recipe, table).model_fields_set
    ]


def values_of(recipe: Recipe, keys: list[tuple[str, str]]) -> dict[str, Values]:
    tables: dict[str, Values] = {}
    for table, key in keys:
        tables.setdefault(table, {})[key] = getattr(getattr(recipe, table), key)
    return tables


def as_published(recipe: Recipe, published: Recipe) -> Recipe:
    """What was derived for a run stays as it is until its owner names the key."""
    return _filled(recipe, values_of(published, open_keys(recipe)))


def with_sequences(recipe: Recipe, positions: int | None, width: int, longest_chat: int) -> Recipe:
    """As long as a model of this width can use, and one miner's step can hold. Chats stay whole."""
    step = useful_batch(_most_tokens(recipe, 1), 1)
    for_text = min(2 ** floor(log2(step)), 2 ** ceil(log2(width)), LONGEST_SEQUENCE)
    wanted = max(SHORTEST_SEQUENCE, multiple_of(16, longest_chat) or for_text)
    length = min(wanted, positions or wanted, 2 * LONGEST_SEQUENCE)
    return with_held_out(_filled(recipe, {"data": {"sequence_length": length}}))


def with_held_out(recipe: Recipe) -> Recipe:
    """Validators measure it in every round, so longer sequences are fewer."""
    held_out = min(512, max(32, HELD_OUT_TOKENS // recipe.data.sequence_length))
    return _filled(recipe, {"data": {"held_out": held_out}})


def with_lengths(
    recipe: Recipe, parameters: int, sequences: int | None, expected: Expected
) -> Recipe:
    """The batches and the steps. `sequences` is the data's number of them, if that is known."""
    training, length, miners = recipe.training, recipe.data.sequence_length, expected.miners
    data = sequences * length if sequences else float("inf")
    wanted = PLANNED_EPOCHS * data if recipe.model.pretrained else TOKENS_A_PARAMETER * parameters
    tokens = min(wanted, MOST_EPOCHS * data, _most_tokens(recipe, miners))
    own, batch = training.model_fields_set, miner_batch(tokens, miners, length)
    in_a_round = max(LEAST_ROUND_SEQUENCES, tokens / recipe.rounds / miners / length)
    if "inner_steps" in own:
        batch = max(ceil(LEAST_ROUND_SEQUENCES / training.inner_steps), batch)
    batch = bounded_batch(batch, training.min_batch_size, training.max_batch_size)
    batch = training.batch_size if "batch_size" in own else batch
    least = training.overlap_steps if "overlap_steps" in own else 1
    steps = max(min(ceil(in_a_round / batch), USUAL_STEPS), least)
    steps = training.inner_steps if "inner_steps" in own else steps
    derived: Values = {"inner_steps": steps, "batch_size": batch}
    if expected.is_timed:
        # One miner may supply the whole swarm's batch, unless that would wear the data out.
        room = MOST_EPOCHS * data / (recipe.rounds * steps * miners * length)
        most = int(min(miners * batch, max(batch, room), 100_000))
        derived |= {"min_batch_size": 1, "max_batch_size": most}
        if 1 < most == miners * batch and room >= 4 * most:
            derived["swarm_batch_tokens"] = most * length
    return _filled(recipe, {"training": derived})


def with_step_sizes(recipe: Recipe, parameters: int, trained: int, miners: int) -> Recipe:
    """How far the inner and the outer optimizer go, and the pieces of `trained` parameters."""
    is_fresh, steps = not recipe.model.pretrained, recipe.training.inner_steps
    rate = usual_rate(parameters, is_fresh, bool(recipe.lora))
    # The more steps a round has, the steadier its direction is, and the further it can be followed.
    outer_rate, momentum = 1.0, min(round(0.22 + 0.03 * steps, 2), MOST_MOMENTUM)
    if not is_fresh:  # A trained model is near a minimum, which the usual step overshoots.
        outer_rate, momentum = 0.7, 0.3
        if not recipe.lora:  # The noise of very small batches would undo what it has learned.
            rate *= min(1, sqrt(recipe.step_tokens / STEADY_BATCH_TOKENS))
    elif recipe.exchange.codec == "thin":  # Its aggregate grows no steadier with more miners.
        rate, momentum = 2 / 3 * rate, MOST_MOMENTUM
    elif not recipe.training.warmup_steps:  # Full steps from the first would be rolled back.
        rate *= 2 / 3
    elif recipe.training.optimizer == "muon":
        # A few of Muon's steps are mostly noise, which the mean of many miners cancels.
        rate = min(rate * min(max(1, 4 * miners / steps), miners) ** 0.45, MOST_RATE)
    if miners == 1:
        outer_rate, momentum = 1.0, 0.0
    training = {
        "optimizer": "muon" if is_fresh else "adamw",
        "learning_rate": float(f"{rate:.2g}"),
        "weight_decay": 0.03 if is_fresh else 0.0,
        **rate_schedule(recipe.rounds, steps),
        "final_fraction": 0.02,
    }
    piece = multiple_of(256, trained / max(8, 4 * miners))
    exchange = {
        "piece_size": min(max(4096, piece), 1 << (22 if trained > 1e10 else 20)),
        "error_decay": 0.5,
        "outer_learning_rate": outer_rate,
        "outer_momentum": momentum,
    }
    return _filled(recipe, {"training": training, "exchange": exchange})


def rate_schedule(rounds: int, inner_steps: int) -> dict[str, int]:
    """The rate is stable between its rise and its fall, so a run can be extended until then."""
    warmup_steps = min(2000, 2 + rounds * inner_steps // 30)
    return {"warmup_steps": warmup_steps, "decay_rounds": ceil(rounds / 2)}


def multiple_of(unit: int, least: float) -> int:
    return unit * ceil(least / unit)


def _most_tokens(recipe: Recipe, miners: int) -> float:
    """Of the longest run whose rounds have room for its steps, when each is a `useful_batch`."""
    return (recipe.rounds * USUAL_STEPS * BATCH_FACTOR) ** 2 * miners


def _filled(recipe: Recipe, derived: Mapping[str, Values]) -> Recipe:
    tables, wanted = {}, open_keys(recipe)
    for name, values in derived.items():
        own = getattr(recipe, name)
        tables[name] = {key: value for key, value in values.items() if (name, key) in wanted}
        tables[name] |= {key: getattr(own, key) for key in own.model_fields_set}
    return validate(Recipe, dict(recipe) | tables, "with its derived settings, the run spec")
