"""Validators that write a newer commitment format than others can read."""

import asyncio
from dataclasses import replace

import pytest

from node.observe.events import Void
from node.protocol.commitment import unreadable_format
from node.protocol.subnet import commitment_for
from tests.sim.world import cast
from tests.support import applied, troubles


def seen_as_newer(world, reader, writers):
    """Show `reader` the commitments of `writers` in a format that it does not know."""
    subnet, hotkeys = reader.adapters.chain.subnet, {actor.key.hotkey for actor in writers}

    def rewritten(neuron):
        if neuron.hotkey not in hotkeys or not neuron.commitment:
            return neuron
        raw = replace(neuron.commitment, format=200).encode()
        return replace(
            neuron,
            commitment=commitment_for(world.run.id, raw),
            unreadable_format=unreadable_format(world.run.id, raw),
        )

    async def through_old_eyes(block):
        found = await subnet(block)
        return replace(found, neurons=tuple(map(rewritten, found.neurons)))

    reader.adapters.chain.subnet = through_old_eyes


@pytest.mark.parametrize("newer_stake", [9000, 100])
def test_a_newer_commitment_format_never_splits_the_run(world, newer_stake):
    actors = cast("validator", "validator", "miner", "miner")
    newer, older = actors[:2]
    newer.stake = newer_stake
    w = world(*actors, rounds=9)

    async def script():
        w.start()
        await asyncio.sleep(0.01)
        seen_as_newer(w, older, [newer])
        await w.chain.reached(w.round(8).tally + 10)

    w.play(script())  # It raises if any round has two states.
    share = "90%" if newer_stake > older.stake else "9%"
    assert (
        "this node must upgrade: it reads commitments up to format 1, "
        f"and cannot count the votes of {share} of the stake, in format 200 (UID 0)"
    ) in troubles(older)
    assert applied(newer) == list(range(1, 9)) and not older.seen(Void)
    assert applied(older) == ([] if newer_stake > older.stake else applied(newer))
