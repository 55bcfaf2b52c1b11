"""Gives a run's local data to the devnet, for the partners. Only its tokens leave this machine."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from node.daemon.equipment import data_access
from node.data.corpus import Corpus
from node.data.local import LocalCorpus
from node.data.opening import own_place
from node.protocol.errors import ConfigError
from node.protocol.spec import RunSpec, SourceSpec
from node.publishing import shared_data
from node.runs.opened_run import OpenedRun

ONLY_TOKENS = "the tokens of its texts and chats, and no file or other column."


async def share(opened: OpenedRun, specs: Iterable[RunSpec], say: Callable[[str], None]) -> None:
    """Push each local source that the devnet lacks."""
    there = await shared_data.listing(opened.hub, opened.config, opened.run)
    done = {name.partition("/")[0] for name in there}
    for spec in specs:
        for source in spec.data.mix:
            if not source.repo and own_place(source) not in done:
                corpus = await asyncio.to_thread(_find, opened, spec, source)
                await shared_data.push(
                    opened.hub, opened.run, saved(source, corpus, opened.scratch)
                )
                done.add(own_place(source))
                say(f"The devnet now serves {source.name}: {ONLY_TOKENS}")


def saved(source: SourceSpec, corpus: Corpus, scratch: Path) -> dict[str, Path]:
    """A local source's file of tokens, by the place in a node's `data` where it is found."""
    assert isinstance(corpus, LocalCorpus)
    scratch.mkdir(parents=True, exist_ok=True)
    corpus.save(file := scratch / corpus.digest)
    return {f"{own_place(source)}/{file.name}": file}


def _find(opened: OpenedRun, spec: RunSpec, source: SourceSpec) -> Corpus:
    access = data_access(opened.config, None)
    place = access.places(spec.data, source)[0]
    try:
        return access.for_source(spec.data, source, opened.tokenizer())
    except ConfigError:
        raise ConfigError(
            f"{place} is not the run's source {source.name}: point `data` in the config at it, "
            "or give --no-data"
        ) from None
