"""`muster bench` and `muster plan`, which tell whether some hardware keeps up with a run."""

from dataclasses import asdict
from importlib.metadata import version
from itertools import chain, product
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
from node.protocol.errors import ConfigError

if TYPE_CHECKING:
    from node.protocol.spec import LoraSpec, ModelSpec, TrainingSpec
    from node.tools.throughput import Row


def _sizes(text: str) -> list[int]:
    return [at_least(1, int)(part) for part in text.split(",") if part.strip()]


def add_commands(commands: Commands) -> None:
    parser = add(commands, "bench", bench, "measure this machine's training throughput")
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
    option("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    option("--checkpointing", action="store_true", help="recompute activations")
    option("--memory-gb", type=at_least(0.01, float), help="use no more than this for the steps")
    option("--out", type=path, default="throughput.csv", help="added to (default: %(default)s)")
    add_json(parser)

    parser = add(
        commands, "plan", plan, "say whether hardware keeps up with a run, and on what link"
    )
    option, question = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    option("--table", type=path, required=True, metavar="CSV", help="measured throughput")
    question.add_argument("--spec", type=path, metavar="FILE", help="the run spec")
    question.add_argument("--predict", type=path, metavar="CSV", help="or rows to predict")
    option("--block-time", type=at_least(0.01, float), default=12, help="seconds (default: 12)")
    add_json(parser)


def _name(config: dict[str, Any], parameters: int) -> str:
    """The model's name with its size in it, by which `plan` scales from one model to another."""
    size = f"{parameters / 1e9:.3g}b" if parameters >= 1e9 else f"{parameters / 1e6:.3g}m"
    return f"{config['model_type']}-{size}"


def _subject(options: Options) -> tuple["ModelSpec", "LoraSpec | None", "TrainingSpec", int]:
    from node.config.files import load_recipe
    from node.devnet.reference import MODEL
    from node.protocol.spec import DataSpec, LoraSpec, ModelSpec, TrainingSpec

    if options.spec:
        recipe = load_recipe(options.spec)
        model, lora, training, data = recipe.model, recipe.lora, recipe.training, recipe.data
    else:
        model = ModelSpec(config=options.model or MODEL)
        lora, training, data = None, TrainingSpec(), DataSpec()
    if options.method:
        lora = (lora or LoraSpec()) if options.method == "lora" else None
    return model, lora, training, data.sequence_length


def bench(options: Options) -> None:
    from node.tools.throughput import Row, read_table, write_table

    spec, lora, training, usual_length = _subject(options)
    rows = read_table(options.out) if options.out.exists() else []

    from node.tools.bench import bounded_memory, device_name, time_steps
    from node.training import fresh
    from node.training.devices import pick_device, uses_bf16
    from node.training.model import LanguageModel, with_adapters

    where, config = pick_device(options.device), fresh.described(spec)
    bf16 = uses_bf16(options.precision, where)
    batches = list(chain(*options.batch_sizes or [[1, 2, 4, 8]]))
    lengths = list(chain(*options.sequence_lengths or [[usual_length]]))
    module = fresh.skeleton(config)
    fresh.require_positions(module, max(lengths))
    name, method = _name(config, module.num_parameters()), "lora" if lora else "full"
    progress(f"Building {name} with random weights, for {device_name(where)}")
    module = fresh.skeleton(config, str(where))
    model, earlier = LanguageModel(with_adapters(module, lora) if lora else module), len(rows)
    for length, batch in product(lengths, batches):
        step = training.model_copy(update={"batch_size": batch})
        with bounded_memory(options.memory_gb, where):
            seconds = time_steps(model, step, length, options.steps, bf16, options.checkpointing)
        speed = seconds and options.steps * batch * length / seconds
        shape, release = (1.0, float(length), float(batch)), f"muster-{version('muster-node')}"
        rows.append(Row(method, name, device_name(where), *shape, release, speed, seconds))
        write_table(options.out, rows)
        found = f"{speed:,.0f} tokens/s" if speed else "out of memory"
        progress(f"batch {batch} of {length} tokens: {found}")
    if options.json:
        print_json([asdict(row) for row in rows[earlier:]])
    else:
        print(f"Wrote {len(rows) - earlier} rows to {options.out}.")


def plan(options: Options) -> None:
    from node.tools.speed import SpeedModel
    from node.tools.throughput import read_table

    model = SpeedModel(table := read_table(options.table, say=progress))
    if options.spec:
        return _report(_plan_run(options, table), options.json)
    if not (rows := read_table(options.predict, measured=False, say=progress)):
        raise ConfigError(f"{options.predict} has no rows")
    found = [model.predict(row) for row in rows]
    if options.json:
        return print_json([asdict(each) for each in found])
    for row, each in zip(rows, found, strict=True):
        shape = f"batch {row.batch_size:g} of {row.tokens_per_sample:g} tokens"
        asked = f"{row.method} {row.model_name}, {row.number_gpus:g} x {row.gpu_model}, {shape}"
        print(f"{asked}: {each.dataset_tokens_per_second:,.0f} tokens/s{_doubts(each.notes)}")


def _doubts(notes: tuple[str, ...]) -> str:
    return f"\n    extrapolated: {'; '.join(notes)}" if notes else ""


def _plan_run(options: Options, table: list["Row"]) -> dict[str, Any]:
    from node.config.files import load_recipe
    from node.tools import plan
    from node.training import fresh
    from node.training.model import LanguageModel, with_adapters
    from node.training.needs import Needs

    recipe = load_recipe(options.spec)
    module = fresh.skeleton(config := fresh.described(recipe.model))
    size = module.num_parameters()
    trained = LanguageModel(
        with_adapters(module, recipe.lora) if recipe.lora else module
    ).layout.size
    needs, training = Needs(recipe, config, trained, size if recipe.lora else 0), recipe.training
    tokens = (training.inner_steps - training.overlap_steps) * recipe.step_tokens
    machines = plan.hardware(needs, _name(config, size), table, options.block_time)
    return {
        "run": recipe.name,
        "parameters": size,
        "inner_steps": training.inner_steps,
        "round_seconds": recipe.schedule.round_blocks * options.block_time,
        "needed_tokens_per_second": tokens / plan.training_seconds(needs, options.block_time),
        "update_bytes": needs.update,
        "miner_disk_gb": round(needs.disk(True, False, 1, 4) / 1e9, 1),
        **plan.links(needs, options.block_time),
        "hardware": [asdict(each) for each in machines],
    }


def _report(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(found)
    print(
        "{run}: {parameters:,} parameters, and a round of {round_seconds:,.0f} s.\n"
        "All {inner_steps} steps take {needed_tokens_per_second:,.0f} tokens/s. "
        "A slower miner earns in proportion.\n"
        "An update is {update_bytes:,} bytes. A miner needs {miner_upload_mbit:.3g} Mbit/s up, "
        "{miner_download_mbit:.3g} down, and about {miner_disk_gb:g} GB of disk.\n"
        "A validator needs {validator_download_mbit:,.0f} Mbit/s down.\n".format_map(found)
    )
    for each in found["hardware"]:
        verdict = (
            "keeps up" if each["keeps_up"] else f"takes {each['steps_per_round']} steps a round"
        )
        print(
            "{number_gpus} x {gpu_model}: {dataset_tokens_per_second:,.0f} tokens/s, ".format_map(
                each
            )
            + f"{verdict}; about {each['gpu_memory_gb']:g} GB each{_doubts(each['notes'])}"
        )
