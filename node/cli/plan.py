"""`muster plan`, which tells how a run would go with some swarm, or how fast some GPUs train."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    at_least,
    path,
    print_json,
    progress,
    run_async,
)
from node.cli.source import add_source, open_run
from node.protocol.errors import ConfigError, MusterError

if TYPE_CHECKING:
    from node.protocol.spec import Recipe


def add_commands(commands: Commands) -> None:
    parser = add(commands, "plan", plan, "say how a run would go: learning, time, cost and links")
    option, question = parser.add_argument, parser.add_mutually_exclusive_group()
    count, rate, money = at_least(1, int), at_least(0.001, float), at_least(0.0, float)
    question.add_argument("--spec", type=path, metavar="FILE", help="the run spec")
    question.add_argument("--predict", type=path, metavar="CSV", help="or rows to predict")
    add_source(parser)
    option("--miners", type=count, metavar="N", help="(default: scoring.max_updates)")
    option("--validators", type=count, metavar="V", help="(default: those in validators.first)")
    option(
        "--tokens-per-second",
        type=rate,
        nargs="+",
        metavar="T",
        help="a miner's speed; with several, equally many miners have each",
    )
    option("--gpu", nargs="+", default=[], metavar="NAME", help="or its GPUs, as A100 or 8xH100")
    option("--table", type=path, metavar="CSV", help="or measured throughput, as bench writes it")
    option(
        "--judge-seconds",
        type=rate,
        metavar="S",
        help="a validator's time for one update, as bench gives it (default: an A100's, estimated)",
    )
    option("--miner-mbit", type=rate, default=100, metavar="MBIT", help="each way (default: 100)")
    option("--validator-mbit", type=rate, default=1000, metavar="MBIT", help="(default: 1000)")
    option("--price-per-hour", "--price", type=money, metavar="P", help="of a miner, for the cost")
    option("--validator-price", type=money, metavar="P", help="(default: a miner's)")
    option("--budget", type=at_least(0.01, float), metavar="B", help="the most to spend in all")
    option("--block-time", type=at_least(0.01, float), default=12, help="seconds (default: 12)")
    add_json(parser)


def plan(options: Options) -> None:
    if options.predict:
        return _predict(options)
    if (options.spec and options.repo) or not (options.spec or options.repo or options.config):
        raise ConfigError("give either --spec, or a published run with --repo or --config")
    if not (options.gpu or options.tokens_per_second or options.table):
        raise ConfigError("give the miners' speed, with --gpu, --tokens-per-second or --table")
    for name in ("validator_price", "budget"):
        if vars(options)[name] is not None and options.price_per_hour is None:
            raise ConfigError(f"--{name.replace('_', '-')} needs --price-per-hour")
    from node.config.files import load_recipe
    from node.planning.throughput import read_table

    recipe, config = (
        (load_recipe(options.spec), None) if options.spec else run_async(_published(options))
    )
    table = read_table(options.table, say=progress) if options.table else []
    if options.table and not any(row.dataset_tokens_per_second for row in table):
        raise ConfigError(f"{options.table} has no row with a dataset_tokens_per_second")

    from node.planning.scenario import Swarm
    from node.planning.whole_run import Money, plan_run, scenario_of

    swarm = Swarm(
        miners=options.miners or recipe.scoring.max_updates,
        validators=options.validators or len(recipe.validators.first),
        speeds=tuple(options.tokens_per_second or ()),
        block_seconds=options.block_time,
        miner_mbit=options.miner_mbit,
        validator_mbit=options.validator_mbit,
        judge_seconds=options.judge_seconds,
    )
    price, other = options.price_per_hour, options.validator_price
    other = price if other is None else other
    money = None if price is None else Money(price, other, options.budget)
    found = plan_run(*scenario_of(recipe, swarm, config), table, options.gpu, money)
    (print_json if options.json else _report)(found)
    if count := len(found["problems"]):
        raise MusterError(f"the plan has {count} problem{'s' * (count > 1)}")


async def _published(options: Options) -> tuple["Recipe", dict[str, Any]]:
    """The run's spec with all amendments that it has adopted, and its model's config."""
    from node.chain.keys import verify
    from node.protocol.adoption import as_amended_in
    from node.protocol.timeline import amended_spec
    from node.publishing.archive import download_description
    from node.store import checkpoint

    async with open_run(options, needs_records=False) as (published, _):
        run, folder = published.run, published.scratch / "description"
        await download_description(published.hub, run.spec.genesis.repo, run.id, folder)
        if rounds := published.rounds():
            run = as_amended_in(run, (await published.record(rounds[-1])).body, verify)
        spec = amended_spec(run.spec, run.amendments, run.stages[-1].first)
        return spec, checkpoint.without_metadata(checkpoint.read_config(folder))


def _predict(options: Options) -> None:
    from node.planning.speed import SpeedModel
    from node.planning.throughput import read_table

    if not options.table:
        raise ConfigError("--predict needs --table, the measurements to predict from")
    model = SpeedModel(read_table(options.table, say=progress))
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


def _report(found: Any) -> None:
    import tomli_w

    from node.planning import upkeep
    from node.planning.problems import amount, figure
    from node.protocol.schedule import COMMITMENT_BUDGET

    def link(node: str) -> str:
        up, down = (figure(found[f"{node}_{way}_mbit"]) for way in ("upload", "download"))
        disk, written = found[f"{node}_disk_gb"], amount(found[f"{node}_written_gb_per_day"] * 1e9)
        return (
            f"{up} Mbit/s up, {down} down, {found[f'{node}_gpu_gb']:g} GB on its GPU and "
            f"{disk:g} GB of disk; writes {written} a day"
        )

    def length(hours: float) -> str:
        return f"{figure(hours / 24)} days" if hours >= 48 else f"{figure(hours)} hours"

    speeds, alone, better = found["tokens_per_second"], found["one_machine"], found["suggested"]
    speed = " to ".join(map(figure, sorted({min(speeds), max(speeds)})))
    low, high = found["efficiency_range"]
    source = "as measured" if found["judging_measured"] else "estimated for an A100"
    rows = {
        "Run": "{run}, with {parameters:,} parameters".format_map(found),
        "Swarm": f"{found['miners']} mining at {speed} tokens/s, {found['validators']} validating",
        "Goodput": "{goodput:.2f}, with {averaged_updates} updates averaged".format_map(found),
        "Round": f"{found['round_blocks']:,} blocks or {figure(found['round_seconds'])} s, "
        f"of which {found['settling_share']:.0%} is settling",
        "Steps": f"{found['inner_steps']:,} a round, of {found['step_tokens']:,} tokens "
        f"across the swarm; taking all needs {figure(found['needed_tokens_per_second'])} tokens/s",
        "Length": f"{found['rounds']:,} rounds and {found['total_steps']:,} steps in "
        f"{length(found['run_hours'])}, for {found['run_tokens']:,} tokens",
        "Cost": "give --price-per-hour" if found["cost"] is None else f"{found['cost']:,.2f}",
        "Learning": f"an efficiency of about {found['efficiency']:.0%}, likely {low:.0%} to "
        f"{high:.0%}: {found['efficiency_source']}",
        "Instead": f"one machine with eight GPUs learns as much in {length(alone['hours'])}"
        + ("" if alone["cost"] is None else f", for {alone['cost']:,.2f}"),
        "Growth": f"beyond {found['most_useful_miners']:,} such miners, twice as many would "
        "learn under a quarter faster",
        "Judging": f"{figure(found['deciding_seconds'])} s before the vote; a probe takes "
        f"{figure(found['judge_seconds_per_update'])} s, {source}, so a round has time for "
        f"{found['probed_updates']}",
        "Update": amount(found["update_bytes"]),
        "Miner": link("miner"),
        "Validator": link("validator"),
        "Chain": f"a hotkey commits at most {found['commitment_bytes_per_epoch']:,} bytes "
        f"an epoch, of the usual budget of {COMMITMENT_BUDGET:,}",
        "Hub": f"{amount(found['hub_storage_gb'] * 1e9)} for each validator that publishes, or "
        f"{amount(found['hub_bounded_storage_gb'] * 1e9)} with hub.keep_checkpoints = "
        f"{upkeep.KEPT_CHECKPOINTS} and hub.keep_aggregates = false",
        "Hub calls": f"{found['hub_commits_per_hour']:g} commits an hour of "
        f"{upkeep.HUB_COMMITS_PER_HOUR}; in five minutes, {found['hub_api_calls_per_5_minutes']:,} "
        f"calls of {upkeep.HUB_API_CALLS:,} and {found['hub_downloads_per_5_minutes']:,} "
        f"downloads of {upkeep.HUB_DOWNLOADS:,}",
    }
    print(*(f"{name:11}{text}" for name, text in rows.items()), "", sep="\n")
    for each in found["hardware"]:
        pace = "keeps up" if each["keeps_up"] else f"takes {each['steps_per_round']} steps a round"
        doubts = _doubts(each["notes"])
        print(
            f"{each['number_gpus']} x {each['gpu_model']}: "
            f"{each['dataset_tokens_per_second']:,.0f} tokens/s, {pace}, goodput "
            f"{each['goodput']:.2f}; about {each['gpu_memory_gb']:g} GB each{doubts}"
        )
    print(*([f"Problem: {each}" for each in found["problems"]] or ["No problems found."]), sep="\n")
    print(
        f"\nSuggested, for an efficiency of {better['efficiency']:.0%} and a goodput of "
        f"{better['goodput']:.2f}, in {length(better['run_hours'])}:\n\n"
        f"{tomli_w.dumps(better['spec']).strip()}"
    )
    for problem in better["problems"]:
        print(f"\nA problem even so: {problem}")
