"""One hotkey that runs from two folders."""

import asyncio

import pytest

from node.observe.events import Applied, Voted
from node.protocol.errors import ConfigError
from tests.sim.world import Actor, cast
from tests.support import applied, succeeded, troubles, when


@pytest.mark.parametrize("uid", [0, 3], ids=["validator", "miner"])
@pytest.mark.parametrize("blocks_later", [0, 150, 185])
def test_one_of_two_nodes_with_a_hotkey_says_so_and_stops(world, uid, blocks_later):
    actors = cast("validator", "validator", "validator", "miner")
    first, twin = actors[uid], Actor("twin", actors[uid].kind)
    twin.key, first.honest = first.key, False  # The promises assume one node for each hotkey.
    w = world(*actors, rounds=4)

    async def script():
        w.start()
        await asyncio.sleep(blocks_later)
        w.start(twin)
        tasks = {first.task: first, twin.task: twin}
        first.task = twin.task = None  # The world would end on the error that is expected here.
        (stopped,), (going,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        with pytest.raises(ConfigError, match="also runs elsewhere"):
            stopped.result()
        await going
        return tasks[stopped], tasks[going]

    stopped, survivor = w.play(script())
    assert applied(survivor)[-2:] == [3, 4] and "missed the deadline" not in troubles(stopped)
    assert succeeded(survivor if uid else w.actors[3])[-2:] == [3, 4]
    assert len({e.round for e in first.seen(Voted)} & {e.round for e in twin.seen(Voted)}) <= 1


def test_a_node_that_is_overwritten_twice_under_its_own_peer_key_stops(world):
    """As by a copy of its folder. Once may be its own write from before a restart."""
    w = world("validator", "miner", rounds=6)
    miner = w.actors[1]

    async def overwrite(number):
        await w.chain.reached(w.round(number).deliver)
        found = w.chain.subnet(w.chain.final).neurons[1].commitment
        await miner.adapters.chain.commit(found.encode() + b"copy/model")

    async def script():
        w.start()
        await overwrite(1)
        await when(w, miner, Applied, round=2)
        await overwrite(3)
        await miner.task

    with pytest.raises(ConfigError, match="also runs elsewhere"):
        w.play(script())
    assert succeeded(miner)[:2] == [1, 2]


def test_a_restarted_node_does_not_take_its_own_older_commitment_for_anothers(world):
    """The commit block shows its first peer key, and it starts for a third time under a second."""
    w = world("validator", "miner", rounds=2)
    miner = w.actors[1]

    async def script():
        w.start()
        for blocks, lost in ((2, 1), (12, 0)):
            await w.chain.reached(w.round(1).commit + blocks)
            await w.crash(miner)
            miner.peer_keys_lost += lost
            w.start(miner)
        await w.finished(3)

    w.play(script())
    assert succeeded(miner) == [1, 2]
