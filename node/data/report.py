"""What a run spec would train on, as `muster data` and `muster genesis` show it."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from node.data.masks import ids_of
from node.data.pinning import Pinned, PinnedSource
from node.data.tokens import Tokenizer
from node.protocol.errors import printable
from node.protocol.spec import Recipe

MANY_EPOCHS = 4
MOST_OF_A_ROUND = 1 / 4
"""The share of the data beyond which one update's sequences no longer stand out from the rest."""
_LISTED_FILES = 8
_SPAN_CHARACTERS = 400
Report = dict[str, Any]


class Span(NamedTuple):
    text: str
    tokens: int
    learned: bool


def report(data: Pinned, recipe: Recipe, miners: int = 1) -> Report:
    """Epochs are those of so many miners that take every step at `training.batch_size`."""
    training, weights = recipe.training, sum(source.spec.weight for source in data.sources)
    drawn = miners * recipe.rounds * training.inner_steps * training.batch_size
    sources = [_source(each, each.spec.weight / weights, drawn) for each in data.sources]
    totals = {
        key: sum(source[key] for source in sources)
        for key in ("documents", "tokens", "learned_tokens", "sequences")
    }
    return totals | {
        "sequence_length": recipe.data.sequence_length,
        "miners": miners,
        "run_tokens": drawn * recipe.data.sequence_length,
        "sources": sources,
        "advised_max_batch_size": _advised_max_batch_size(recipe, sources),
    }


def _advised_max_batch_size(recipe: Recipe, sources: list[Report]) -> int | None:
    """None if even the fastest miner's round leaves most of the data unseen."""
    training = recipe.training
    room = sum(source["sequences"] - source["held_out"] for source in sources if source["share"])
    advised = max(training.batch_size, int(MOST_OF_A_ROUND * room / training.inner_steps))
    return advised if advised < training.batch_sizes[-1] else None


def _source(source: PinnedSource, share: float, drawn: int) -> Report:
    tally, held_out = source.tally, len(source.corpus.held_out)
    return {
        "name": source.spec.name,
        "path": source.path and str(source.path),
        "repo": source.spec.repo,
        "revision": source.spec.revision,
        "share": share,
        "estimated": tally.estimated,
        "files": tally.files,
        "documents": tally.documents,
        "chats": tally.chats,
        "split_chats": tally.split_chats,
        "tokens": tally.tokens,
        "learned_tokens": tally.targets,
        "sequences": tally.sequences,
        "held_out": held_out,
        "epochs": drawn * share / max(1, tally.sequences - held_out),
        "skipped_files": tally.skipped_files,
        "skipped_rows": {reason: count for reason, count in tally.skipped_rows.items() if count},
        "unused_columns": sorted(tally.unused_columns),
        "fault": tally.fault.strip().removeprefix("(").removesuffix(")") or None,
    }


def add_samples(found: Report, data: Pinned, tokenizer: Tokenizer, count: int) -> None:
    """They are held-out sequences, which are cut like all others and need no further download."""
    for summary, source in zip(found["sources"], data.sources, strict=True):
        rows = source.corpus.held_out[:count]
        summary["samples"] = [[span._asdict() for span in spans(row, tokenizer)] for row in rows]


def spans(row: NDArray[np.int64], tokenizer: Tokenizer) -> Iterator[Span]:
    """A sequence as stretches of learned and of masked text, without the gap at its end."""
    learned = row >= 0
    end = max(np.flatnonzero(learned), default=0) + 1
    tokens = zip(ids_of(row[:end]).tolist(), learned.tolist(), strict=False)
    for is_learned, stretch in groupby(tokens, lambda pair: pair[1]):
        ids = [token for token, _ in stretch]
        yield Span(tokenizer.decode(ids), len(ids), is_learned)


def summary_lines(data: Pinned, recipe: Recipe) -> list[str]:
    return lines(report(data, recipe), _LISTED_FILES)


def lines(found: Report, listed_files: int | None = None) -> list[str]:
    shown = []
    for source in found["sources"]:
        place = source["repo"] or Path(source["path"]).name
        shown.append(printable(f"{source['name']} ({place}): {source['share']:.1%} of the mix"))
        facts = _facts(source, found["miners"], listed_files)
        shown += [f"  {printable(line, 1000)}" for line in facts]
        for number, sample in enumerate(source.get("samples", ()), 1):
            shown.append(f"  Sample {number}:")
            shown += [indent(_span_line(Span(**span)), "    ") for span in sample]
    if advised := found["advised_max_batch_size"]:
        shown.append(
            "Warning: a fast miner would see much of the data in every round, and its work could "
            f"not be proven. Lower training.max_batch_size to {advised}, or add data."
        )
    about = "about " * any(source["estimated"] for source in found["sources"])
    return [
        *shown,
        f"In all, {about}{found['tokens']:,} tokens. The run draws {found['run_tokens']:,} "
        f"with {_count(found['miners'], 'miner')}.",
    ]


def _facts(source: Report, miners: int, listed_files: int | None) -> Iterator[str]:
    about = "about " * source["estimated"]
    chats = f" ({_count(source['chats'], 'chat')})" * bool(source["chats"])
    learned = f", {source['learned_tokens']:,} of them learned" * bool(source["chats"])
    yield f"{_count(len(source['files']), 'file')}: {_some(source['files'], _LISTED_FILES)}"
    yield (
        f"{about}{_count(source['documents'], 'document')}{chats}, "
        f"{source['tokens']:,} tokens{learned}"
    )
    yield (
        f"{about}{_count(source['sequences'], 'sequence')}, {source['held_out']:,} held out; "
        f"{source['epochs']:,.2f} epochs with {_count(miners, 'miner')}"
    )
    by_reason: dict[str, list[str]] = {}
    for name, reason in source["skipped_files"].items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        limit = listed_files or 4 * _LISTED_FILES
        yield f"Skipped {_count(len(names), 'file')} ({reason}): {_some(names, limit)}"
    for reason, count in source["skipped_rows"].items():
        yield f"Skipped {about}{_count(count, 'row')} ({reason})"
    if source["unused_columns"]:
        yield f"Columns not trained on: {', '.join(source['unused_columns'])}"
    if source["split_chats"]:
        yield (
            f"Warning: {_count(source['split_chats'], 'chat')} longer than a sequence, and cut "
            "into parts. Raise data.sequence_length to keep them whole."
        )
    if source["epochs"] > MANY_EPOCHS:
        yield "Warning: with so many epochs the model may learn this source by heart."
    if source["fault"]:
        yield f"Warning: {source['fault']}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _some(names: list[str], limit: int) -> str:
    rest = len(names) - limit
    return ", ".join(names[:limit]) + f" and {rest:,} more" * (rest > 0)


def _span_line(span: Span) -> str:
    """repr keeps a terminal's control characters from acting."""
    text, half = span.text, _SPAN_CHARACTERS // 2
    shown = f"{text[:half]!r} ... {text[-half:]!r}" if len(text) > 2 * half else repr(text)
    return f"{'learned' if span.learned else 'masked':8}{shown}"
