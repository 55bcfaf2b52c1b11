"""Where a run stands and what lies ahead of it, for the status page and the model card."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from node.protocol.amendments import DATA_PIN, Rewind, Settings, differences, with_changes
from node.protocol.errors import printable
from node.protocol.head import Head
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.protocol.units import MICRO

MAX_VALUE_CHARACTERS = 400


@dataclass(frozen=True)
class Change:
    """An adopted amendment, in words."""

    number: int
    holds_from: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Outlook:
    """As of one round, on top of the newest record."""

    rounds: int
    """The run's length, with every amendment that is adopted so far."""
    rounds_left: int
    blocks_left: int
    """If all of those rounds learn."""
    learning_rate: float
    resting: bool
    amendments: tuple[Change, ...]
    last_round: int | None = None
    """The number of the last round that trains, if all until then learn."""
    closing: bool = False
    """Whether training is over, and only the last updates are still to be judged and paid."""


def outlook_of(head: Head, round_number: int) -> Outlook:
    run, rules = head.run, Rules.of(head.run, round_number)
    last = run.stages[-1]
    left = last.spec.rounds - head.progress
    if last.spec.ended:
        left = min(left, last.first - round_number)
    left = 0 if head.is_trained else max(0, left)
    blocks = run.round(round_number + left).opens - run.round(round_number).opens
    return Outlook(
        rounds=last.spec.rounds,
        rounds_left=left,
        blocks_left=blocks,
        learning_rate=rules.learning_rate(head, 0),
        resting=rules.rests(head),
        amendments=changes_of(run),
        last_round=head.shown_round if head.is_trained else round_number + max(0, left - 1),
        closing=head.is_trained and not head.final,
    )


def changes_of(run: Run) -> tuple[Change, ...]:
    """Each is told against the spec that the amendments before it lead to."""
    settings: Settings = {}
    changes, old = [], run.spec
    for number, each in enumerate(run.amendments, 1):
        settings |= each.amendment.body.changes
        new = with_changes(run.spec, settings)
        lines = (*describe_rewind(each.amendment.body.rewind), *describe(old, new))
        changes.append(Change(number, each.holds_from, lines))
        old = new
    return tuple(changes)


def describe_rewind(rewind: Rewind | None) -> list[str]:
    return [f"rewind to round {rewind.round}, at loss {rewind.loss / MICRO:.4f}"] if rewind else []


def describe(old: RunSpec, new: RunSpec) -> list[str]:
    """One line for each difference. Of a list of hotkeys, it gives those added and removed."""
    changed = differences(old, new)
    if any(key.startswith("data.") for key in changed):
        changed.pop(DATA_PIN, None)  # The other lines say what has changed it.
    return [line for key, values in changed.items() for line in _lines(key, *values)]


def _lines(key: str, before: Any, after: Any) -> Iterator[str]:
    if key == "data.sources":
        yield from _mix_lines(*({each["name"]: each for each in mix} for mix in (before, after)))
    elif key == DATA_PIN or key.endswith(".digest"):
        yield f"{key}: {str(before)[:12]} -> {str(after)[:12]} (other tokens)"
    elif isinstance(before, list) and isinstance(after, list):
        moves = [f"+ {_shown(item)}" for item in after if item not in before]
        moves += [f"- {_shown(item)}" for item in before if item not in after]
        yield f"{key}: {', '.join(moves) or 'in another order'}"
    else:
        yield f"{key}: {_shown(before)} -> {_shown(after)}"


def _mix_lines(before: dict[str, Settings], after: dict[str, Settings]) -> Iterator[str]:
    if before == after:
        yield "data.sources: in another order"
    for name in before | after:
        if name not in after:
            yield f"data.sources: - {name}"
        elif name not in before:
            place = _shown(after[name]["repo"] or after[name]["path"])
            yield f"data.sources: + {name}, from {place}, with weight {after[name]['weight']:g}"
        else:
            for key in before[name] | after[name]:
                if (old := before[name].get(key)) != (new := after[name].get(key)):
                    yield from _lines(f"data.sources.{name}.{key}", old, new)


def _shown(value: Any) -> str:
    if value is None:
        return "its default"
    return printable(json.dumps(value, ensure_ascii=False), MAX_VALUE_CHARACTERS)
