"""Searches a method's settings one key at a time, and keeps the best in a file beside this one."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from support.efficiency_runs import Settings

FOUND = Path(__file__).with_name("efficiency_settings.json")
FACTORS = {
    "learning_rate": 1.5,
    "batch": 2,
    "outer_momentum": 1.8,
    "outer_learning_rate": 1.4,
    "kept": 4,
    "weight_decay": 3,
    "decay": 2,
    "error_decay": 3,
}
"""By how much one try changes each key. `decay` is the share of the run in which the rate falls."""
_MOST = {"kept": 4096, "decay": 1.0}
_MEMORIES = ("outer_momentum", "error_decay")


def found() -> dict[str, dict[str, float]]:
    return dict(json.loads(FOUND.read_text()))


def keep(name: str, settings: Settings) -> None:
    lines = (
        f"  {json.dumps(k)}: {json.dumps(v)}"
        for k, v in sorted((found() | {name: settings}).items())
    )
    FOUND.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def moved(key: str, value: float, factor: float) -> float:
    """A momentum's memory is scaled, and not the momentum itself, which must stay under one."""
    if key in _MEMORIES:
        memory = factor * value / (1 - value)
        return round(memory / (1 + memory), 2)
    value = min(value * factor, _MOST.get(key, float("inf")))
    return max(1, round(value)) if key in ("batch", "kept") else float(f"{value:.2g}")


def search(
    loss_at: Callable[[Settings], float], start: Settings, keys: Iterable[str], tries: int
) -> Settings:
    """Each key is moved for as long as that helps, until none does or the tries are used up."""
    best, keys = dict(start), list(keys)
    tried, lowest, before = [best], loss_at(best), None
    while best != before:
        before = best
        for key in keys:
            for factor in (FACTORS[key], 1 / FACTORS[key]):
                while len(tried) < tries:
                    if (other := best | {key: moved(key, best[key], factor)}) in tried:
                        break
                    tried.append(other)
                    if not (loss := loss_at(other)) < lowest:
                        break
                    best, lowest = other, loss
                if best[key] != before[key]:
                    break
    return best
