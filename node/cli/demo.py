"""`muster demo`: its options and its closing report. `node.rehearsal.demo` plays the run."""

import json
from pathlib import Path
from shlex import quote
from typing import Any

from node.cli.common import Commands, Options, add, at_least, path, run_async
from node.protocol.errors import printable

# The kinds of adversary. They are repeated here because importing their module would slow down
# --help. A test checks that the two lists agree.
UPDATE_CHEATS = (
    *("malformed", "nan", "noise", "scaled", "flipped", "copier", "replay", "wrong-data", "lazy"),
    *("truncated", "overfit", "head-only", "cropped", "strided", "thinned", "rider", "shaper"),
    *("coaster", "overclaimer", "empty-piece", "bluffer", "intruder", "boaster", "saboteur"),
    *("swollen", "shrunk", "faint", "null", "repeater"),
)
KINDS = (
    *UPDATE_CHEATS,
    *("switcher", "bad-reducer"),
    *("selective", "crowder", "withholder", "old-record"),
)


def add_commands(commands: Commands) -> None:
    parser = add(commands, "demo", demo, "train a small model with a whole swarm on this machine")
    option, positive = parser.add_argument, at_least(1, int)
    option(
        "--dir",
        type=path,
        default="muster-demo",
        metavar="D",
        help="where to work (default: %(default)s)",
    )
    option("--miners", type=positive, default=3, help="honest miners (default: %(default)s)")
    option("--validators", type=positive, default=1, help="(default: %(default)s)")
    option("--rounds", type=positive, default=8, help="(default: %(default)s)")
    option(
        "--data",
        type=path,
        metavar="FILE_OR_FOLDER",
        help="text (default: Python's standard library)",
    )
    option(
        "--seed", type=at_least(0, int), default=0, help="for weights, keys and blocks (default: 0)"
    )
    option(
        "--adversary",
        action="append",
        default=[],
        choices=KINDS,
        metavar="KIND",
        help=f"add a cheat; repeatable: {', '.join(KINDS)}",
    )
    option("--json", action="store_true", help="print nothing but the summary")


def demo(options: Options) -> None:
    from node.rehearsal.demo import Plan, run_demo

    def say(line: str) -> None:
        if not options.json:
            print(line, flush=True)

    plan = Plan(
        options.dir,
        options.miners,
        options.validators,
        options.rounds,
        options.data,
        options.seed,
        options.adversary,
    )
    summary = run_async(run_demo(plan, say))
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        _report(summary, options)


def _report(summary: dict[str, Any], options: Options) -> None:
    """Print how each UID fared, where the results are, and a sample of the model's text."""
    from node.tables import table

    last, folder = summary["rounds"][-1], Path(summary["checkpoint"]).parent
    header = "UID", "node", "last status", "reason", "chain weight", "incentive"
    rows = []
    for uid, kind in summary["nodes"].items():
        pay = (f"{summary[key].get(uid, 0):.3f}" for key in ("weights", "incentives"))
        rows.append([uid, kind, last["statuses"][uid], last["reasons"][uid], *pay])
    print("\n" + table(header, rows, numbers=["UID"]))
    print(f"\nAgreed checkpoint:  {summary['checkpoint']}")
    print(f"Miner's checkpoint: {summary['miner_checkpoint']}")
    print(f"Summary:            {folder / 'summary.json'}")
    print(f"Check it:           muster audit {quote(summary['checkpoint'])}")
    config = quote(str(folder / "nodes" / "0" / "config.toml"))
    print(f"Ask about a UID:    muster explain {options.validators} --config {config}")
    print("\nA sample of the model's text:\n", flush=True)
    from node.training.fresh import sample_text

    text = sample_text(
        Path(summary["checkpoint"]), "The " if options.data else "def ", 124, options.seed
    )
    for line in text.splitlines():
        print("  | " + " " * (len(line) - len(line.lstrip(" "))) + printable(line))
