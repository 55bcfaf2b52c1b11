"""Finds the owner's copy of a run's local data, and gives it to the devnet for the partners."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from node.daemon.equipment import data_access
from node.data.opening import own_place
from node.data.pinning import PinnedSource
from node.data.sources import SourceReader
from node.protocol.errors import ConfigError
from node.protocol.spec import RunSpec, SourceSpec
from node.publishing import shared_data
from node.runs.opened_run import OpenedRun


async def share(opened: OpenedRun, specs: Iterable[RunSpec], say: Callable[[str], None]) -> None:
    """Push the files of each local source that the devnet lacks, and no other file."""
    there = await shared_data.listing(opened.hub, opened.config, opened.run)
    done = {name.partition("/")[0] for name in there}
    for spec in specs:
        for source in spec.data.mix:
            if not source.repo and own_place(source) not in done:
                found = await asyncio.to_thread(_find, opened, spec, source)
                await shared_data.push(opened.hub, opened.run, found.files)
                done.add(own_place(source))
                say(f"The devnet now serves {source.name}: {described(found)}")


def described(source: PinnedSource) -> str:
    count, unused = len(source.files), sorted(source.tally.unused_columns)
    whole = f", whole, so also the columns {', '.join(unused)}" if unused else ""
    return f"{count:,} file{'s' * (count != 1)} from {source.path}{whole}."


def _find(opened: OpenedRun, spec: RunSpec, source: SourceSpec) -> PinnedSource:
    places: list[Path] = data_access(opened.config, None).places(spec.data, source)
    for place in places:
        reader = SourceReader(spec.data, source, opened.tokenizer())
        with suppress(ConfigError):
            if (corpus := reader.from_disk(place)).digest == source.digest:
                return PinnedSource(source, corpus, reader.tally, place)
    raise ConfigError(
        f"{places[0]} is not the run's source {source.name}: point `data` in the config at it, "
        "or give --no-data"
    )
