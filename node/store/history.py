"""A round's files in a validator's Hub repo."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from node.protocol.spec import tag
from node.protocol.wire import FORMAT
from node.store.files import read_tensors, write_tensors

RECORD = "record.json"
AGGREGATE = "aggregate.safetensors"
UPDATES = "updates.safetensors"


def path(run_id: str, round_number: int, part: str) -> str:
    """In folders of a thousand rounds, as the Hub limits the entries of a folder."""
    return f"rounds/{run_id[:12]}/{round_number // 1000}/{round_number}.{part}"


def rounds_with(run_id: str, part: str, files: Iterable[str]) -> list[int]:
    pattern = re.compile(rf"rounds/{run_id[:12]}/\d+/(\d{{1,10}})\.{re.escape(part)}")
    return sorted(int(match[1]) for name in files if (match := pattern.fullmatch(name)))


def checkpoints(run_id: str, tags: Iterable[str]) -> list[tuple[int, int]]:
    """The (round, step) of each of a run's tags, oldest first."""
    found = (re.fullmatch(r"\w+\.(\d{1,10})\.(\d{1,10})", name) for name in tags)
    return sorted(
        (int(m[1]), int(m[2])) for m in found if m and m[0] == tag(run_id, int(m[1]), int(m[2]))
    )


def write_bundle(file: Path, blobs: Mapping[str, bytes]) -> None:
    """Pieces and manifests, each as a tensor of bytes under its digest."""
    tensors = {name: np.frombuffer(data, np.uint8) for name, data in blobs.items()}
    write_tensors(file, tensors, {"muster": str(FORMAT)})


def read_bundle(file: Path) -> dict[str, bytes]:
    return {name: tensor.tobytes() for name, tensor in read_tensors(file)[0].items()}
