"""The tables of scripts/bench-incentives, and the targets that they miss."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

from node.rehearsal.kinds import CHEATS
from support.incentive_runs import FULL, NO_WORK, SHORT_CHEAT, SOME_WORK, THIRDS, Json

HONEST = ("honest", *THIRDS)
HONEST_ROUNDS = {"replay": 1, "overclaimer": 2, "bluffer": 2}
"""These cheats begin with real work, whose pay is not counted."""
POWER_TARGETS = {("2bit", 4020): 5, ("2bit", 18420): 2, ("thin", 4020): 3, ("thin", 18420): 1}


def label(run: Json) -> str:
    return "{codec}, {miners} miners, {sequences} sequences, seed {seed}".format(**run)


def credits(rounds: list[Json]) -> dict[str, int]:
    total: dict[str, int] = defaultdict(int)
    for played in rounds:
        for name, entry in played["miners"].items():
            total[name] += entry["verdict"]["credit"]
    for name in HONEST_ROUNDS.keys() & total.keys():
        claims = (each["miners"][name]["verdict"] for each in rounds[: HONEST_ROUNDS[name]])
        total[name] = max(0, total[name] - sum(claim.get("claimed", 0) for claim in claims))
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
        shares = [
            each[name] / max(1, mean(each[key] for key in FULL)) if name in each else None
            for each in paid
        ]
        cells = ("" if share is None else f"{share:.1%}" for share in shares)
        print(f"| {name} | {low:.0%} to {high:.1%} | " + " | ".join(cells))
        pairs = ((run, share) for run, share in zip(runs, shares, strict=True) if share is not None)
        missed += [f"{name} at {label(run)}" for run, share in pairs if not low <= share <= high]
    return missed


def report_honest(runs: list[Json]) -> list[str]:
    missed, reviews = [], []
    for run in runs:
        rounds = run.get("before", []) + run["played"]
        names = [name for name in rounds[0]["miners"] if name.startswith("honest")]
        # The eleventh record pays for the tenth round.
        paid = [credits(rounds[:11])[name] for name in names]
        claimed = sum(each["miners"][names[0]]["verdict"]["claimed"] for each in rounds[:10])
        gap = 1 - min(paid) / max(1, *paid)
        missed += [f"equal pay at {label(run)} beside {run['cheat']}"] * (gap > 0.02)
        if not run["cheat"]:
            print(
                f"Equal miners' pay after ten rounds differs by {gap:.1%}, and is at least "
                f"{min(paid) / claimed:.1%} of their claims, at {label(run)}"
            )
        entries = (entry for played in rounds for entry in played["miners"].items())
        reviews += [e["verdict"].get("review") for name, e in entries if name.startswith(HONEST)]
    results = [review["result"] for review in reviews if review]
    failed = [result for result in results if result != "passed"]
    print(f"Of {len(results)} honest updates, these did not pass: {failed}")
    if len(results) < 2000 or len(failed) > 0.001 * len(results):
        missed.append("at most 0.1% of 2,000 honest updates fail")
    return missed


def report_loss(runs: list[Json]) -> list[str]:
    """Beside a minority, the loss is to be that of the honest miners alone. Else it is to fall."""

    def setting(run: Json) -> str:
        return f"{label(run)}, {run['rounds']} rounds"

    missed, alone = [], {setting(run): run["loss"] for run in runs if not run["cheat"]}
    for run in runs:
        if run["cheat"] and (without := alone.get(setting(run))):
            cheats, gap = f"{run['cheats']} {run['cheat']}", run["loss"] - without
            losses = [played["loss"] for played in run["played"]]
            fall = losses[len(losses) // 2] - losses[-1]
            undone = sum(played["outcome"] == "rolled_back" for played in run["played"])
            paid = credits(run["played"])
            pay = paid["cheat-0"] / max(1, paid["honest-0"])
            print(
                f"| {setting(run)} | {cheats} | {without:.3f} | {gap:+.3f} | fell {fall:.3f} in "
                f"the second half | {undone} rolled back | paid {pay:.0%} |"
            )
            is_met = gap <= 0.02 if run["cheats"] < run["miners"] else fall > 0
            missed += [f"loss with {cheats} at {label(run)}"] * (not is_met)
    return missed


def report_sizes(runs: list[Json]) -> list[str]:
    missed = []
    for run in runs:
        paid, rounds = credits(run["played"]), [played["miners"] for played in run["played"]]
        shares = {
            name: paid[name] / sum(miners[name]["verdict"].get("claimed", 0) for miners in rounds)
            for name in rounds[0]
        }
        print(f"Pay for each token at {label(run)}:", {k: f"{v:.1%}" for k, v in shares.items()})
        if min(shares.values()) < 0.95 * max(shares.values()):
            missed.append(f"equal pay for each token at {label(run)}")
    return missed


def report_power(runs: list[Json]) -> list[str]:
    missed = []
    for run in runs:
        entries = (entry for played in run["played"][1:] for entry in played["miners"].values())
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
