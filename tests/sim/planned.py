"""Plays a planned run in the simulator, to check `muster plan`'s goodput against the real rounds.

The toy model stands for the real one: its links are slowed to match the size of the updates, and
one of its sequences counts as several. The plan supplies only what devices and links take. Who
trains when, and what is delivered, judged and averaged, is up to the nodes' own code.
"""

from itertools import cycle
from pathlib import Path

from node.exchange.exchange import exchange_for
from node.observe.events import Recorded
from node.planning.goodput import work
from node.planning.links import PAYLOAD_SHARE
from node.planning.scenario import Scenario
from node.protocol.messages import sequences_in
from node.protocol.record import Outcome
from tests.sim.devices import Pauses
from tests.sim.full_size import ROWS_PER_PROBE
from tests.sim.world import MINER, VALIDATOR, World, cast

SLOWEST_TOY_BATCH = 4
"""The toy's sequences in a step of the slowest miner."""


def simulated_goodput(folder: Path, scenario: Scenario, rounds: int = 2) -> float:
    """Over this many rounds, after a first one in which nothing can overlap."""
    spec, swarm, training = scenario.spec, scenario.swarm, scenario.spec.training
    steps_taken, tokens = work(scenario, min(swarm.speeds))
    scale = max(1.0, tokens / max(1, steps_taken) / spec.data.sequence_length / SLOWEST_TOY_BATCH)
    sizes = {
        key: max(1, round(size / scale))
        for key in ("min_batch_size", "batch_size", "max_batch_size")
        if (size := getattr(training, key))
    }
    steps = {key: getattr(training, key) for key in ("inner_steps", "overlap_steps")}
    # The toy's gradient is a sum over its batch, so a long round needs a low rate.
    rate = {"learning_rate": 0.1 / (training.inner_steps * max(sizes.values()))}
    actors = cast(*[VALIDATOR] * swarm.validators, *[MINER] * swarm.miners)
    judges, miners = actors[: swarm.validators], actors[swarm.validators :]
    world = World(
        folder,
        0,
        actors,
        lag=2,
        rounds=rounds + 2,
        training=sizes | steps | rate,
        exchange={"piece_size": 256},
        scoring={"samples": 16, "max_updates": spec.scoring.max_updates, "grace_rounds": 99},
        schedule=spec.schedule.model_dump(exclude={"start_block"}),
    )
    shrunk = sum(exchange_for(world.run, 1).sizes) / scenario.update_bytes
    tokens_per_sequence = scale * spec.data.sequence_length
    for actor in actors:
        mbit = swarm.validator_mbit if actor.validates else swarm.miner_mbit
        actor.link.bandwidth = mbit * 1e6 / 8 * PAYLOAD_SHARE * shrunk
        actor.sequence_seconds = scenario.judging.update / ROWS_PER_PROBE
        actor.config = {"p2p": {"timeout": 30}}
    for actor, speed in zip(miners, cycle(swarm.speeds), strict=False):
        actor.training_seconds = tokens_per_sequence / speed
        actor.pauses = Pauses(scenario.submitting, scenario.loading)
        # Under a spec that does not fit its swarm, an honest miner may well fail.
        world.promises.disturb(actor.key.hotkey, 0, world.round(rounds + 1).tally)

    async def script() -> None:
        world.start()
        await world.chain.reached(world.round(rounds + 1).tally + spec.schedule.lead_blocks)

    world.play(script(), lambda: swarm.block_seconds)
    records = (event.record for event in judges[0].seen(Recorded))
    averaged = sum(
        sequences_in(entry.finding.claim, sizes["batch_size"])
        for record in records
        if record.round > 1 and record.outcome is Outcome.APPLIED
        for entry in record.accepted
    )
    offered = sum(rounds * scenario.round_seconds / actor.training_seconds for actor in miners)
    return averaged / offered
