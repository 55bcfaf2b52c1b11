"""`muster bench`, which times training and judging on this machine."""

from dataclasses import asdict
from importlib.metadata import version
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    at_least,
    device,
    path,
    print_json,
    progress,
)

if TYPE_CHECKING:
    from node.protocol.spec import Recipe
    from node.training.model import LanguageModel

ANY_HOTKEY = "A" * 48
LEAST_LENGTH = 8
JUDGING_SECONDS = 60
"""If timing the judge would take longer than this, it is timed with fewer samples."""


def _sizes(text: str) -> list[int]:
    return [at_least(1, int)(part) for part in text.split(",") if part.strip()]


def add_commands(commands: Commands) -> None:
    parser = add(commands, "bench", bench, "measure how fast this machine trains and judges")
    option, source = parser.add_argument, parser.add_mutually_exclusive_group()
    source.add_argument("--spec", type=path, metavar="FILE", help="a run spec, for its model")
    source.add_argument(
        "--model", help="or a Hub repo, folder or config.json (default: the demo's)"
    )
    option("--batch-sizes", type=_sizes, nargs="+", metavar="N", help="(default: 1 2 4 8)")
    option("--sequence-lengths", type=_sizes, nargs="+", metavar="N", help="(default: the run's)")
    option("--method", choices=("full", "lora"), help="(default: the run's, or full)")
    option("--steps", type=at_least(1, int), default=5, help="timed for each row (default: 5)")
    option("--device", type=device, default="auto", help="cpu, cuda or cuda:N")
    option("--threads", type=at_least(1, int), metavar="N", help="torch's (default: its own)")
    option("--no-judging", action="store_true", help="time only training")
    option("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    option("--checkpointing", action="store_true", help="recompute activations")
    option("--memory-gb", type=at_least(0.01, float), help="use no more than this for the steps")
    option("--out", type=path, default="throughput.csv", help="added to (default: %(default)s)")
    add_json(parser)


def _subject(options: Options) -> "Recipe":
    from node.config.files import load_recipe
    from node.protocol.spec import LoraSpec, ModelSpec
    from node.rehearsal import reference

    if options.spec:
        recipe = load_recipe(options.spec)
    else:
        model = ModelSpec(config=options.model or reference.MODEL)
        recipe = reference.recipe(Path(), [ANY_HOTKEY], 1, 0).model_copy(update={"model": model})
    if options.method:
        lora = (recipe.lora or LoraSpec()) if options.method == "lora" else None
        recipe = recipe.model_copy(update={"lora": lora})
    return recipe


def bench(options: Options) -> None:
    from node.planning.throughput import Row, read_table, write_table

    recipe = _subject(options)
    spec, lora, usual_length = recipe.model, recipe.lora, recipe.data.sequence_length
    rows = read_table(options.out) if options.out.exists() else []

    import torch

    from node.planning.bench import bounded_memory, device_name, time_steps
    from node.planning.speed import name_with_size
    from node.training import fresh
    from node.training.devices import pick_device, uses_bf16
    from node.training.model import LanguageModel, with_adapters

    if options.threads:
        torch.set_num_threads(options.threads)
    where, config = pick_device(options.device), fresh.described(spec)
    bf16 = uses_bf16(options.precision, where)
    batches = list(chain(*options.batch_sizes or [[1, 2, 4, 8]]))
    lengths = list(chain(*options.sequence_lengths or [[usual_length]]))
    module = fresh.skeleton(config)
    fresh.require_positions(module, max(lengths))
    name, method = name_with_size(config, module.num_parameters()), "lora" if lora else "full"
    progress(f"Building {name} with random weights, for {device_name(where)}")
    module = fresh.skeleton(config, str(where))
    model, earlier = LanguageModel(with_adapters(module, lora) if lora else module), len(rows)
    for length, batch in product(lengths, batches):
        fixed = {"batch_size": batch, "min_batch_size": None, "max_batch_size": None}
        step = recipe.training.model_copy(update=fixed)
        with bounded_memory(options.memory_gb, where):
            seconds = time_steps(model, step, length, options.steps, bf16, options.checkpointing)
        speed = seconds and options.steps * batch * length / seconds
        shape, release = (1.0, float(length), float(batch)), f"muster-{version('muster-node')}"
        rows.append(Row(method, name, device_name(where), *shape, release, speed, seconds))
        write_table(options.out, rows)
        found = f"{speed:,.0f} tokens/s" if speed else "out of memory"
        progress(f"batch {batch} of {length} tokens: {found}")
    speed = max(row.dataset_tokens_per_second or 0 for row in rows[earlier:])
    judging: dict[str, Any] = {}
    if speed and not options.no_judging:
        length = usual_length if usual_length in lengths else lengths[0]
        data = recipe.data.model_copy(update={"sequence_length": max(LEAST_LENGTH, length)})
        judging = _judge(options, model, recipe.model_copy(update={"data": data}), bf16, speed)
    if options.json:
        print_json([asdict(row) | judging for row in rows[earlier:]])
    else:
        print(f"Wrote {len(rows) - earlier} rows to {options.out}.")


def _judge(
    options: Options, model: "LanguageModel", recipe: "Recipe", bf16: bool, speed: float
) -> dict[str, Any]:
    """The fields that each row of the JSON gets. They are None if memory runs out."""
    from node.planning.bench import bounded_memory, surviving_out_of_memory
    from node.planning.bench_judging import affordable_samples, time_judging

    say = progress if options.json else print
    samples, times = affordable_samples(recipe, speed, JUDGING_SECONDS), None
    with bounded_memory(options.memory_gb, model.device), surviving_out_of_memory(model):
        times = time_judging(model, recipe, bf16, samples)
    what = f"Judging {recipe.scoring.samples} samples of {recipe.data.sequence_length} tokens"
    if times:
        scaled = f", scaled up from {samples} samples" * (samples < recipe.scoring.samples)
        each, once = times.update_seconds, times.round_seconds
        say(f"{what} takes {each:.3g} s an update, and {once:,.1f} s once a round{scaled}.")
    else:
        say(f"{what} ran out of memory.")
    return {
        "judge_seconds": times and times.update_seconds,
        "judge_round_seconds": times and times.round_seconds,
        "judge_timed_samples": samples,
    }
