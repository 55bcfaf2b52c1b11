"""A round's files in a validator's Hub repo."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from node.protocol import formats
from node.protocol.errors import ConfigError, printable
from node.protocol.run import tag
from node.store.files import format_in, read_tensors

RECORD = "record.json"
AGGREGATE = "aggregate.safetensors"
UPDATES = "updates.safetensors"
_TAG = re.compile(r"([0-9a-f]{12})\.(\d{1,10})\.(\d{1,10})")


def path(run_id: str, round_number: int, part: str) -> str:
    """Where a round's file lies.

    A folder holds a thousand rounds, as the Hub limits its entries.
    """
    return f"rounds/{run_id[:12]}/{round_number // 1000}/{round_number}.{part}"


def updates_shard(number: int) -> str:
    """The part that holds a further shard of a round's updates. They are counted from 0."""
    return f"updates-{number}.safetensors" if number else UPDATES


def files_of_updates(run_id: str, files: Iterable[str]) -> dict[int, list[str]]:
    """All shards among these files, by round."""
    pattern = re.compile(rf"rounds/{run_id[:12]}/\d+/(\d{{1,10}})\.updates(-\d+)?\.safetensors")
    found: dict[int, list[str]] = {}
    for match in filter(None, map(pattern.fullmatch, files)):
        found.setdefault(int(match[1]), []).append(match[0])
    return found


def rounds_with(run_id: str, part: str, files: Iterable[str]) -> list[int]:
    pattern = re.compile(rf"rounds/{run_id[:12]}/\d+/(\d{{1,10}})\.{re.escape(part)}")
    return sorted(int(match[1]) for name in files if (match := pattern.fullmatch(name)))


def spec_path(run_id: str) -> str:
    """Where the run spec lies beside the rounds, which can then be read before any checkpoint."""
    return f"rounds/{run_id[:12]}/run.json"


def described_runs(files: Iterable[str]) -> list[str]:
    """The start of each run's id that has a `spec_path` among these files."""
    found = (re.fullmatch(r"rounds/([0-9a-f]{12})/run\.json", name) for name in files)
    return [match[1] for match in found if match]


def run_of_tag(name: str) -> str | None:
    """The first twelve characters of its run's id, if this is a checkpoint's tag."""
    return match[1] if (match := _TAG.fullmatch(name)) else None


def position_of(name: str) -> tuple[int, int]:
    """The round and the step of a checkpoint's tag."""
    if not (match := _TAG.fullmatch(name)):
        raise ConfigError(printable(f"{name} is not a checkpoint's tag, which is RUN.ROUND.STEP"))
    return int(match[2]), int(match[3])


def checkpoints(run_id: str, tags: Iterable[str]) -> list[tuple[int, int]]:
    """The (round, step) of each of a run's tags, oldest first."""
    found = (re.fullmatch(r"\w+\.(\d{1,10})\.(\d{1,10})", name) for name in tags)
    return sorted(
        (int(m[1]), int(m[2])) for m in found if m and m[0] == tag(run_id, int(m[1]), int(m[2]))
    )


class Bundle(Mapping[str, bytes]):
    """Pieces and manifests, each as a tensor of bytes under its digest."""

    def __init__(self, file: Path) -> None:
        self._tensors, notes = read_tensors(file)
        formats.BUNDLE.require(format_in(notes), file.name)
        self.size = file.stat().st_size

    def __getitem__(self, digest: str) -> bytes:
        return self._tensors[digest].tobytes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
