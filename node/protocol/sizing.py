"""How a round follows its swarm: the miners that it has room for, the relay's steps, and its steps.

A record that finds the round unfit adds a sizing, which holds two rounds later, as an amendment
does. The spec's own values are those of the smallest round.
"""

from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from node.protocol.amendments import NOTICE_ROUNDS, Amendments
from node.protocol.schedule import KEPT_BLOCKS, MOST_RELAY_STEPS, Schedule
from node.protocol.spec import Recipe, TrainingSpec
from node.protocol.wire import Model, absent_unless_set

R = TypeVar("R", bound=Recipe)
MAX_SIZINGS = 1024
FEWEST_STEPS, MOST_STEPS = 1 / 16, 4
"""As multiples of the spec's `inner_steps`."""
NOTABLE_CHANGE = 1.25


class Sizing(Model):
    """How the rounds from `holds_from` on depart from the spec."""

    holds_from: Annotated[int, Field(ge=1, lt=2**32)]
    groups: Annotated[int, Field(ge=1, le=KEPT_BLOCKS)] = absent_unless_set(1)
    """The round has room for this many times `schedule.miners`."""
    relay_steps: Annotated[int, Field(ge=1, le=MOST_RELAY_STEPS)] = absent_unless_set(1)
    inner_steps: Annotated[int, Field(ge=1, le=100_000)] | None = absent_unless_set()


Sizings = Annotated[tuple[Sizing, ...], Field(max_length=MAX_SIZINGS, fail_fast=True)]


class Course(NamedTuple):
    """All that has changed a run's settings since it was published."""

    amendments: Amendments = ()
    sizings: Sizings = ()

    def begins_with(self, start: "Course") -> bool:
        return all(own[: len(other)] == other for own, other in zip(self, start, strict=True))

    @property
    def length(self) -> int:
        return len(self.amendments) + len(self.sizings)


class Demand(NamedTuple):
    """What one round showed of the swarm."""

    miners: int
    relay_steps: int
    tokens: int
    """The proven tokens of one round. It is 0 while they are not known."""


def fitting(spec: Recipe, demand: Demand, holds_from: int = 1) -> Sizing:
    """The smallest sizing that suits this swarm."""
    schedule, training, steps = spec.schedule, spec.training, None
    if training.swarm_batch_tokens and demand.tokens:
        least, most = (round(each * training.inner_steps) for each in (FEWEST_STEPS, MOST_STEPS))
        steps = min(max(demand.tokens // training.swarm_batch_tokens, least, 1), most, 100_000)
    groups = -(-min(demand.miners, spec.scoring.max_updates) // (schedule.miners or 2**32))
    return Sizing(
        holds_from=holds_from,
        groups=min(max(1, groups), KEPT_BLOCKS),
        relay_steps=demand.relay_steps if demand.relay_steps > schedule.relay_room else 1,
        inner_steps=steps,
    )


def with_next(sizings: Sizings, spec: Recipe, round_number: int, demand: Demand) -> Sizings:
    """A record's sizings, from its parent's. `spec` is the amended one, without any sizing.

    A round grows as soon as it must. Any other change waits, and the longer the more there have
    been, so that nodes that come and go cannot fill the records with sizings.
    """
    last = sizings[-1] if sizings else Sizing(holds_from=1)
    wanted = fitting(spec, demand, round_number + NOTICE_ROUNDS)
    old_steps = last.inner_steps or spec.training.inner_steps
    steps = wanted.inner_steps or old_steps
    if max(steps, old_steps) < NOTABLE_CHANGE * min(steps, old_steps):
        wanted = wanted.model_copy(update={"inner_steps": last.inner_steps})
    if sizings and round_number < last.holds_from + NOTICE_ROUNDS + len(sizings) // 4:
        wanted = Sizing(
            holds_from=wanted.holds_from,
            groups=max(wanted.groups, last.groups),
            relay_steps=max(wanted.relay_steps, last.relay_steps),
            inner_steps=last.inner_steps,
        )
    is_same = wanted == last.model_copy(update={"holds_from": wanted.holds_from})
    return sizings if is_same or len(sizings) == MAX_SIZINGS else (*sizings, wanted)


def sized(schedule: Schedule, sizing: Sizing) -> Schedule:
    """Each further group of miners adds its time for delivery, and as much for training.

    The relay's further steps are taken from the training phase, up to a third of it.
    """
    relayed = schedule.model_copy(
        update={"relay_steps": max(schedule.relay_steps, sizing.relay_steps)}
    )
    for_relay = relayed.round_blocks - schedule.round_blocks
    spare = min(schedule.train_blocks // 3, schedule.train_blocks - schedule.lead_blocks - 1)
    before_pruning = KEPT_BLOCKS - 1 - schedule.share_blocks - for_relay
    groups = min(sizing.groups, max(1, before_pruning // schedule.deliver_blocks))
    added = (groups - 1) * schedule.deliver_blocks if schedule.miners else 0
    changes = {
        "train_blocks": schedule.train_blocks + added - min(for_relay, spare),
        "deliver_blocks": schedule.deliver_blocks + added,
        "miners": schedule.miners and schedule.miners * groups,
    }
    return relayed.model_copy(update=changes)


def stepped(training: TrainingSpec, sizing: Sizing) -> TrainingSpec:
    """The warm-up keeps its length in rounds, so that new steps make no jump in the rate."""
    if not (training.swarm_batch_tokens and (steps := sizing.inner_steps)):
        return training
    scaled = {
        key: -(-getattr(training, key) * steps // training.inner_steps)
        for key in ("inner_steps", "overlap_steps", "warmup_steps")
    }
    return training.model_copy(update=scaled)


def resized(spec: R, sizing: Sizing) -> R:
    schedule, training = sized(spec.schedule, sizing), stepped(spec.training, sizing)
    return spec.model_copy(update={"schedule": schedule, "training": training})
