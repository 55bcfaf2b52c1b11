"""One round with the full-size run's updates, links and schedule, on the toy model.

A toy update stands for the 292 MB of a 1.1B model's, and the links are slowed to match. A block
takes 12 seconds. Training, hashing, disks and judging take next to no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from node.exchange.exchange import exchange_for
from node.protocol.errors import Unavailable
from node.protocol.record import Record
from node.protocol.tally import tally
from node.protocol.units import BLOCK_SECONDS
from tests.sim.world import MINER, VALIDATOR, World, cast

UPDATE_BYTES = 292e6
MINER_BITS, VALIDATOR_BITS = 100e6, 1e9


@dataclass(frozen=True)
class Load:
    """What a round's delivery and sharing cost, counted in bytes of pieces."""

    honest_averaged: int
    most_sent_to_mean: float
    """Of the validators."""
    most_received_to_updates: float
    """The most that a validator received, against the size of all updates."""
    most_uploads: float
    """The most that an honest miner sent to validators, in updates."""
    blocks_until_shared: int
    """From the commit block, until the last piece reached a validator."""


def play_round(folder: Path, validators: int, miners: Sequence[str], schedule: Any) -> Load:
    """`miners` are their kinds, and `schedule` the table of a run spec."""
    actors = cast(*[VALIDATOR] * validators, *miners)
    world = World(
        folder,
        0,
        actors,
        lag=2,
        exchange={"piece_size": 256},
        scoring={"samples": 16},
        schedule=schedule,
    )
    update, now = sum(exchange_for(world.run, 1).sizes), world.round(1)
    for actor in actors:
        bits = VALIDATOR_BITS if actor.validates else MINER_BITS
        actor.link.bandwidth = bits / 8 * update / UPDATE_BYTES
        actor.config = {"p2p": {"timeout": 30}}
    judges, honest = actors[:validators], [actor for actor in actors if actor.kind == MINER]

    async def script() -> Load:
        world.start()
        received, busy_until, uploads = [0] * validators, now.commit, 0
        for block in range(now.commit, now.tally):
            await world.chain.reached(block)
            if (so_far := [actor.link.down.carried for actor in judges]) != received:
                received, busy_until = so_far, block
            if block == now.deliver - 1:  # From the next block on, miners send to each other too.
                uploads = max(actor.link.up.carried for actor in honest)
        await world.chain.reached(now.tally)
        sent = [actor.link.up.carried for actor in judges]
        decided, adapters = tally(world.run, world.chain.subnet(now.tally), 1), judges[0].adapters
        if not (
            decided and adapters and (record := adapters.database.document(Record, decided.digest))
        ):
            raise Unavailable("the round was void")
        accepted = {entry.finding.hotkey for entry in record.body.accepted}
        return Load(
            honest_averaged=sum(actor.key.hotkey in accepted for actor in honest),
            most_sent_to_mean=round(max(sent) / mean(sent), 3),
            most_received_to_updates=round(max(received) / (update * len(miners)), 3),
            most_uploads=round(uploads / update, 3),
            blocks_until_shared=busy_until - now.commit,
        )

    return world.play(script(), lambda: BLOCK_SECONDS)
