"""Summaries of the files that training runs leave behind. No weights are loaded."""

import base64
import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from node.config.files import read_at_most
from node.protocol.errors import ConfigError, printable
from node.protocol.reasons import Status
from node.results.loss_curves import RESULTS, curve
from node.store import checkpoint
from node.text import decode_text

MAX_BYTES = 4 << 20
KNOWN_FILES = (checkpoint.CONFIG, "results.json", "model_device_summary.json", "_sharding")
Summary = dict[str, Any]


def inspect(path: Path) -> Summary:
    """Sum up a file, whose kind is told by its contents, or the first known file in a folder."""
    if path.is_dir():
        if not (found := [path / name for name in KNOWN_FILES if (path / name).is_file()]):
            raise ConfigError(f"{path} holds none of {', '.join(KNOWN_FILES)}")
        path = found[0]
    try:
        data = json.loads(decode_text(read_at_most(path, "file", MAX_BYTES), path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {printable(error)}") from None
    if not (kind := _kind(data)):
        raise ConfigError(f"{path} is none of {', '.join(KNOWN_FILES)}")
    readers: dict[str, Callable[[Any], Summary]] = {
        "checkpoint": lambda config: _checkpoint(config, path.parent),
        "results": _results,
        "device summary": _devices,
        "sharding": _sharding,
    }
    try:
        return {"kind": kind, **readers[kind](data)}
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ConfigError(f"{path} is not a valid {kind} file: {printable(error, 200)}") from None


def _kind(data: object) -> str | None:
    if not (data and isinstance(data, dict)):
        return None
    if {"model_type", *checkpoint.METADATA_KEYS} & data.keys():
        return "checkpoint"
    if "parameter_counts_by_device" in data:
        return "device summary"
    if all(isinstance(value, str) and "sharding_type" in value for value in data.values()):
        return "sharding"
    return "results" if all(isinstance(value, dict) for value in data.values()) else None


def _checkpoint(config: dict[str, Any], folder: Path) -> Summary:
    counts = Counter(
        str(s).strip().upper() for s in (config.get("all_reduce_scores") or {}).values()
    )
    summary = {
        "model_type": config.get("model_type"),
        "uids": counts.total(),
        "status_counts": dict.fromkeys(map(str, Status), 0) | counts,
        **{key: config.get(key) for key in ("inner_step", "block_list", "last_allreduce_block")},
    }
    if (folder / checkpoint.RUN).is_file():
        run = checkpoint.read_run(folder)
        if (pinned := run.spec.genesis).config == checkpoint.config_digest(config):
            return summary | {
                "parameters": pinned.parameters + pinned.frozen,
                "trained_parameters": pinned.parameters,
                "run": run.id,
                "run_name": run.spec.name,
            }
    from node.training.fresh import skeleton

    try:
        architecture = {k: v for k, v in config.items() if k not in checkpoint.METADATA_KEYS}
        return summary | {"parameters": skeleton(architecture).num_parameters()}
    except ConfigError as error:
        return summary | {"parameters": None, "note": str(error)}


def _results(data: Any) -> Summary:
    def describe(points: list[tuple[str, float]]) -> Summary:
        picks = {
            "first": points[:1],
            "last": points[-1:],
            "best": sorted(points, key=lambda p: p[1])[:1],
        }
        found = {name: {"tag": p[0][0], "loss": p[0][1]} for name, p in picks.items() if p}
        return {"tags": len(points), **found}

    results = RESULTS.validate_python(data)
    return {"repos": {repo: describe(curve(losses)) for repo, losses in results.items()}}


def _devices(data: Any) -> Summary:
    counts = {name: int(count) for name, count in data["parameter_counts_by_device"].items()}
    total, peaks = sum(counts.values()), data.get("cuda_peak_memory_reserved_gib_by_device") or {}
    devices = {
        name: {
            "parameters": count,
            "share": count / total,
            "gib": (data.get("parameter_gib_by_device") or {}).get(name),
            "peak_reserved_gib": peaks.get(name.removeprefix("cuda:")),
        }
        for name, count in counts.items()
    }
    balance = min(counts.values()) / max(counts.values())
    return {"parameters": total, "devices": devices, "balance": balance}


def _sharding(data: dict[str, str]) -> Summary:
    def place(entry: dict[str, Any]) -> str:
        return str(
            entry.get("device_str") or f"{entry['sharding_type']} {entry.get('shape', '')}".strip()
        )

    tensors = {
        base64.b64decode(key.strip(), b"-_").decode(): place(json.loads(value))
        for key, value in data.items()
    }
    factors = [name for name in tensors if re.search(r"lora_[ab]\b", name.lower())]
    return {"tensors": tensors, "lora_factors": factors, "devices": Counter(tensors.values())}


def lines(summary: Summary, indent: str = "") -> list[str]:
    found = []
    for key, value in summary.items():
        if isinstance(value, dict) and value:
            found += [f"{indent}{printable(key)}:", *lines(value, indent + "  ")]
        else:
            forms = {int: ",", float: ".4f"}
            plain = key.endswith(("block", "step")) or type(value) not in forms
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            shown = text if plain else format(value, forms[type(value)])
            found.append(f"{indent}{printable(key)}: {printable(shown, 4000)}")
    return found
