"""What a run's amendments and sizings add up to: stages of rounds, each with one spec."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.protocol.amendments import Adopted, differences, is_about_data, with_changes
from node.protocol.sizing import Course, resized
from node.protocol.spec import RunSpec


@dataclass(frozen=True)
class Stage:
    """The rounds from `first` until the next stage begins."""

    first: int
    spec: RunSpec
    """Its `schedule.start_block` is moved so that the schedule gives these rounds' true blocks."""
    work_since: int = 0
    """No older block may be claimed, as its steps were taken on other data or batches."""
    validators_since: int = 1
    """The round in which the list of validators last changed."""

    @property
    def opens(self) -> int:
        return self.spec.schedule.round(self.first).opens


def amended_spec(published: RunSpec, amendments: Sequence[Adopted], round_number: int) -> RunSpec:
    """Of two amendments that hold and set one key, the one with the higher number wins.

    So an owner can act at once while another change is planned for later, and can call that off.
    """
    holding = (each.amendment.body for each in amendments if each.holds_from <= round_number)
    changes = {key: value for body in holding for key, value in body.changes.items()}
    return with_changes(published, changes) if changes else published


def stages_of(published: RunSpec, course: Course) -> tuple[Stage, ...]:
    """Raises Malformed if the spec of any round would not be valid."""
    stages, before = [Stage(1, published)], published
    amended_from = {each.holds_from for each in course.amendments}
    sizings, sizing = {each.holds_from: each for each in course.sizings}, None
    for first in sorted({*amended_from, *sizings}):
        last, spec, changed = stages[-1], before, {}
        if first in amended_from:
            spec = amended_spec(published, course.amendments, first)
            changed, before = differences(before, spec), spec
        if sizing := sizings.get(first, sizing):
            spec = resized(spec, sizing)
        opens = last.spec.schedule.round(first).opens
        moved = {"start_block": opens - (first - 1) * spec.schedule.round_blocks}
        new_work = any(is_about_data(key) or "batch_size" in key for key in changed)
        new_validators = changed.keys() & {"validators.first", "validators.allowed"}
        stages.append(
            Stage(
                first,
                spec.model_copy(update={"schedule": spec.schedule.model_copy(update=moved)}),
                opens if new_work else last.work_since,
                first if new_validators else last.validators_since,
            )
        )
    return tuple(stages)
