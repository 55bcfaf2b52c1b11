"""The tables of scripts/bench-incentives, and the targets that they miss."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

from node.rehearsal.cheats import CHEATS
from support.incentive_runs import FULL, MIXES, NO_WORK, SHORT_CHEAT, SOME_WORK, THIRDS, Json

HONEST = ("honest", *THIRDS)
POWER_TARGETS = {("2bit", 4020): 5, ("2bit", 18420): 2, ("thin", 4020): 3, ("thin", 18420): 1}


def label(run: Json) -> str:
    return "{codec}, {miners} miners, {sequences} sequences, seed {seed}".format(**run)


def credits(rounds: list[Json]) -> dict[str, int]:
    total: dict[str, int] = defaultdict(int)
    for number, played in enumerate(rounds):
        for name, entry in played["miners"].items():
            # The update that `replay` sends again was honest work the first time.
            if number or name != "replay":
                total[name] += entry["verdict"]["credit"]
    total["split"] = sum(total[name] for name in THIRDS[1:])
    return total


def bounds(name: str) -> tuple[float, float]:
    """Of a miner's pay, as a share of a full honest miner's."""
    if name == "slow":
        return 0.30, 0.36
    if name == SHORT_CHEAT:
        return 0, 1.1 * CHEATS["thinned"].effort / 3
    return 0, 0.01 if name in NO_WORK else 1.1 * (1 if name == "split" else CHEATS[name].effort)


def report_pay(runs: list[Json]) -> list[str]:
    missed, paid = [], [credits(run["played"]) for run in runs]
    print("| Pay | Target | " + " | ".join(map(label, runs)) + " |")
    for name in ["slow", "split", *SOME_WORK, SHORT_CHEAT, *NO_WORK]:
        low, high = bounds(name)
        shares = [each[name] / max(1, mean(each[key] for key in FULL)) for each in paid]
        print(f"| {name} | {low:.0%} to {high:.1%} | " + " | ".join(f"{s:.1%}" for s in shares))
        pairs = zip(runs, shares, strict=True)
        missed += [f"{name} at {label(run)}" for run, share in pairs if not low <= share <= high]
    return missed


def report_honest(runs: list[Json]) -> list[str]:
    missed, verdicts = [], []
    for run in runs:
        rounds = run.get("before", []) + run["played"]
        paid = [credits(rounds[:10])[name] for name in FULL]
        if (gap := 1 - min(paid) / max(1, *paid)) > 0.05:
            missed.append(f"equal pay at {label(run)}")
        print(f"Equal miners' pay after ten rounds differs by {gap:.1%} at {label(run)}")
        entries = (entry for played in rounds for entry in played["miners"].items())
        verdicts += [entry["verdict"] for name, entry in entries if name.startswith(HONEST)]
    out = [verdict["reason"] for verdict in verdicts if verdict["status"] != "SUCCESS"]
    print(f"Of {len(verdicts)} honest miner-rounds, these were left out: {out}")
    if len(verdicts) < 2000 or len(out) > 0.001 * len(verdicts):
        missed.append("at most 0.1% of 2,000 honest miner-rounds left out")
    return missed


def report_loss(runs: list[Json]) -> list[str]:
    missed, alone = [], {label(run): run["loss"] for run in runs if not run["mix"]}
    for run in runs:
        if run["mix"] and (without := alone.get(label(run))):
            found, cheats = run["loss"], ", ".join(MIXES[run["mix"] - 1])
            print(f"| {label(run)} | {cheats} | {without:.3f} | {found - without:+.3f} |")
            missed += [f"loss with {cheats} at {label(run)}"] * (found - without > 0.02)
    return missed


def report_sizes(runs: list[Json]) -> list[str]:
    missed = []
    for run in runs:
        paid, rounds = credits(run["played"]), [played["miners"] for played in run["played"]]
        shares = {
            name: paid[name] / sum(miners[name]["verdict"]["claimed"] for miners in rounds)
            for name in rounds[0]
        }
        print(f"Pay for each token at {label(run)}:", {k: f"{v:.1%}" for k, v in shares.items()})
        if min(shares.values()) < 0.95 * max(shares.values()):
            missed.append(f"equal pay for each token at {label(run)}")
    return missed


def report_power(runs: list[Json]) -> list[str]:
    missed = []
    for run in runs:
        entries = (entry for played in run["played"] for entry in played["miners"].values())
        tests = [entry["finding"]["probe"]["work"] for entry in entries]
        found = [test["deviations"] / 1e6 for test in tests]
        effect = mean(test["effect"] / 1e6 for test in tests)
        print(
            f"| {run['model']}, {label(run)}, {run['steps']} steps, {run['samples']} samples | "
            f"{mean(found):.1f} ({min(found):.1f} to {max(found):.1f}, of {len(found)}) | "
            f"effect {effect:.2f} |"
        )
        if mean(found) < POWER_TARGETS.get((run["codec"], run["sequences"]), 0):
            missed.append(f"power at {label(run)}")
    return missed


def report(folder: Path) -> int:
    """Print every table that the folder has runs for. Returns 1 if a target is missed."""
    runs = {
        kind: [json.loads(path.read_text()) for path in sorted(folder.glob(f"{kind}-*.json"))]
        for kind in ("pay", "loss", "sizes", "power")
    }
    missed = report_pay(runs["pay"]) + report_honest(runs["pay"] + runs["loss"])
    missed += report_loss(runs["loss"]) + report_sizes(runs["sizes"]) + report_power(runs["power"])
    print("\nMissed: " + "; ".join(missed) if missed else "\nAll targets are met.")
    return 1 if missed else 0
