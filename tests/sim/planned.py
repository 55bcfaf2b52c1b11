"""Plays a planned run in the simulator, to check `muster plan` against the real rounds.

The toy model stands for the real one: its links are slowed to match the size of the updates, and
one of its steps or sequences counts as several. The plan supplies only what devices and links take.
How long a round is, who trains when, and what is delivered, probed and averaged, is up to the
nodes' own code. Claims are trusted, as the toy says nothing of the real model's proof.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from pathlib import Path
from typing import Any
from unittest.mock import patch

from node.exchange.exchange import exchange_for
from node.observe.events import Recorded
from node.planning.goodput import work
from node.planning.links import PAYLOAD_SHARE
from node.planning.scenario import Judging, Scenario
from node.proof.judge import Judge
from node.proof.prober import Prober
from node.protocol.amendments import NOTICE_ROUNDS
from node.protocol.record import Outcome
from tests.sim import toy
from tests.sim.devices import Pauses
from tests.sim.time import VirtualLoop
from tests.sim.world import MINER, VALIDATOR, World, cast

SLOWEST_TOY_BATCH = 4
"""The toy's sequences in a step of the slowest miner."""
TOY_STEPS = 40
"""In a round. Much fewer would be so long that waiting for one to end would cost goodput."""


@dataclass(frozen=True)
class Played:
    """The rounds that count, in the real run's units."""

    round_blocks: int
    inner_steps: int
    averaged_updates: int
    probed_updates: int
    goodput: float


def slow_links(world: World, scenario: Scenario) -> None:
    """So that the toy's update takes as long to send as the real one."""
    swarm, shrunk = scenario.swarm, sum(exchange_for(world.run, 1).sizes) / scenario.update_bytes
    for actor in world.actors:
        mbit = swarm.validator_mbit if actor.validates else swarm.miner_mbit
        actor.link.bandwidth = mbit * 1e6 / 8 * PAYLOAD_SHARE * shrunk
        actor.config = {"p2p": {"timeout": 30}}


@contextmanager
def slow_judges(times: Judging) -> Iterator[None]:
    """While this is open, each part of judging takes its planned time on the virtual clock."""

    def slowed(owner: type, name: str, seconds: float) -> Any:
        real = getattr(owner, name)

        def method(*arguments: Any) -> Any:
            loop = asyncio.get_running_loop()
            assert isinstance(loop, VirtualLoop)
            loop.spent += seconds
            return real(*arguments)

        return patch.object(owner, name, method)

    with (
        slowed(Judge, "draft", times.drafting),
        slowed(Judge, "trial", times.trial),
        slowed(Prober, "_prepare", times.preparing),
        slowed(Prober, "probe_next", times.probe),
    ):
        yield


def _toy_training(scenario: Scenario) -> tuple[dict[str, Any], int, float]:
    """The toy's table, the real steps in one of its steps, and the tokens in a sequence of it."""
    training, length = scenario.recipe.training, scenario.recipe.data.sequence_length
    merged = ceil(min(training.inner_steps, scenario.spec.training.inner_steps) / TOY_STEPS)
    steps, tokens = work(scenario, min(scenario.swarm.speeds))
    steps = min(steps, training.inner_steps)
    scale = max(1.0, tokens / max(1, steps) / length / SLOWEST_TOY_BATCH)
    table: dict[str, Any] = {
        key: max(1, round(size / scale))
        for key in ("min_batch_size", "batch_size", "max_batch_size")
        if (size := getattr(training, key))
    }
    table |= {
        key: ceil(getattr(training, key) / merged) for key in ("inner_steps", "overlap_steps")
    }
    # The toy's gradient is a sum over its batch, so a long round needs a low rate.
    table["learning_rate"] = 0.1 / (table["inner_steps"] * max(table.values()))
    if wanted := training.swarm_batch_tokens:
        table["swarm_batch_tokens"] = ceil(wanted / (scale * length) * toy.DATA.sequence_length)
    return table, merged, merged * scale * length


def simulate(
    folder: Path,
    scenario: Scenario,
    rounds: int = 1,
    first: int | None = None,
    say: Callable[[str], None] = print,
) -> Played:
    """So many rounds count, from the `first`.

    By default that is the second round with room for all miners, in which all have overlapped.
    The steps may take until round 8 to settle.
    """
    recipe, swarm = scenario.recipe, scenario.swarm
    training, merged, sequence_tokens = _toy_training(scenario)
    first = first or 2 + NOTICE_ROUNDS * (scenario.spec.schedule != recipe.schedule)
    counted = range(first, first + rounds)
    actors = cast(*[VALIDATOR] * swarm.validators, *[MINER] * swarm.miners)
    judge, miners = actors[0], actors[swarm.validators :]
    world = World(
        folder,
        0,
        actors,
        lag=2,
        rounds=counted.stop,
        training=training,
        exchange={"piece_size": 256},
        scoring={"max_updates": recipe.scoring.max_updates, "test_work": False},
        schedule=recipe.schedule.model_dump(exclude={"start_block"}),
    )
    slow_links(world, scenario)
    for actor, speed in zip(miners, cycle(swarm.speeds), strict=False):
        actor.training_seconds = sequence_tokens / speed
        actor.pauses = Pauses(scenario.submitting, scenario.loading)

    def played(numbers: range) -> Played:
        records = [e.record for e in judge.seen(Recorded) if e.record.round in numbers]
        blocks = world.round(numbers[-1]).tally - world.round(numbers[0]).opens
        offered = sum(blocks * swarm.block_seconds / actor.training_seconds for actor in miners)
        accepted = [e for r in records if r.outcome is Outcome.APPLIED for e in r.accepted]
        sequences = sum(entry.verdict.claimed or 0 for entry in accepted) / toy.DATA.sequence_length
        probes = sum(bool(entry.finding.probe) for record in records for entry in record.entries)
        return Played(
            round_blocks=blocks // len(numbers),
            inner_steps=merged * world.run.spec_in(numbers[0]).training.inner_steps,
            averaged_updates=len(accepted) // len(numbers),
            probed_updates=probes // len(numbers),
            goodput=round(sequences / offered, 3),
        )

    async def script() -> None:
        world.start()
        for number in range(1, counted.stop):
            now = world.round(number)
            for actor in miners:  # Under a spec that does not fit, an honest miner may well fail.
                world.promises.disturb(actor.key.hotkey, now.opens, now.commit)
            await world.chain.reached(now.tally + 1)
            say(f"round {number} of {counted[-1]}: {played(range(number, number + 1))}")

    with slow_judges(scenario.judging):
        world.play(script(), lambda: swarm.block_seconds)
    return played(counted)
