"""`muster rehearse`: its options and its report. `node.rehearsal.rehearse` plays the run."""

from typing import Any

from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    at_least,
    path,
    print_json,
    progress,
    token_in_environment,
)
from node.cli.demo import UPDATE_CHEATS
from node.protocol.errors import ConfigError


def add_commands(commands: Commands) -> None:
    parser = add(commands, "rehearse", rehearse, "try a run spec in one process, with no chain")
    option, positive = parser.add_argument, at_least(1, int)
    option("spec", type=path, metavar="SPEC", help="the run spec, in TOML")
    option("--miners", type=positive, default=4, help="honest miners (default: %(default)s)")
    option("--rounds", type=positive, default=8, help="(default: %(default)s)")
    option("--seed", type=at_least(0, int), default=0, help="for keys and blocks (default: 0)")
    option(
        "--adversary",
        action="append",
        default=[],
        choices=UPDATE_CHEATS,
        metavar="KIND",
        help=f"add a cheat; repeatable: {', '.join(UPDATE_CHEATS)}",
    )
    option("--no-trials", action="store_true", help="do not try other rates, or one miner alone")
    option("--data-hub", metavar="URL", help="where data.repo is (default: huggingface.co)")
    add_json(parser)


def rehearse(options: Options) -> None:
    from node.config.files import load_recipe
    from node.devnet.settings import MAX_UIDS

    if (uids := options.miners + len(options.adversary)) > MAX_UIDS:
        raise ConfigError(f"that makes {uids} UIDs, and a subnet has {MAX_UIDS}")
    recipe = load_recipe(options.spec, for_chain=False)

    from node.config.schema import hub_endpoint
    from node.daemon.startup import keep_freed_memory
    from node.hub.client import HubClient
    from node.rehearsal.rehearse import Cast, rehearse

    keep_freed_memory()
    cast = Cast(
        options.miners, options.adversary, options.rounds, options.seed, not options.no_trials
    )
    where = None, options.data_hub
    data_hub = HubClient(hub_endpoint(*where), token_in_environment(*where))
    summary = rehearse(recipe, cast, data_hub, progress)
    if options.json:
        print_json(summary)
    else:
        _report(summary)


def _report(summary: dict[str, Any]) -> None:
    from node.tables import table

    last, judging = summary["rounds"][-1], summary["judging"]
    rows = (
        [uid, kind, last["statuses"][uid], last["reasons"][uid], f"{summary['pay'][uid]:.0%}"]
        for uid, kind in summary["nodes"].items()
    )
    print("\n" + table(["UID", "node", "last status", "reason", "tokens paid"], rows, ["UID"]))
    if trials := summary["trials"]:
        rows = (
            [name, each["miners"], f"{each['learning_rate']:g}", _loss(each["loss"])]
            for name, each in trials.items()
        )
        print(f"\nAs whole runs of {last['round']} rounds:\n")
        print(table(["trial", "miners", "rate", "loss"], rows, ["miners", "rate", "loss"]))
    print(f"\nLoss:    {summary['initial_loss']:.4f} to {last['loss']:.4f} on held-out data.")
    print(f"Proof:   {_proof(summary['proof'])}")
    print(
        f"Judging: {judging['seconds_per_update']:.2g} s an update on this {judging['device']}. "
        f"The schedule's {judging['seconds_allowed']:g} s fit {judging['updates_in_time']:,}."
    )
    print("\nWhat to change:" if summary["problems"] else "\nNo problems found.")
    for problem in summary["problems"]:
        print(f"- {problem}")


def _loss(loss: float | None) -> str:
    return "diverged" if loss is None else f"{loss:.4f}"


def _proof(proof: dict[str, Any]) -> str:
    if proof["trusted"]:
        return "not needed, as the run trusts its miners."
    if proof["deviations"] is None:
        return "no update was tested."
    evidence = f"{proof['deviations']:.1f} standard deviations a round"
    if proof["round"]:
        return f"every honest miner is proven and paid by round {proof['round']} ({evidence})."
    if proof["rounds_needed"]:
        return f"not yet. At {evidence}, it would take about {proof['rounds_needed']:,} rounds."
    return f"no sign of honest work ({evidence})."
