"""A miner's link belongs to its update first."""

from node.observe.events import Committed, Delivered, Entered, Phase, Published
from tests.sim.world import cast
from tests.support import play_through, when


def publishing_miner(world):
    validator, miner = cast("validator", "miner")
    miner.config, miner.link.delay = {"hub": {"repo": "miner/model"}}, 1
    return world(validator, miner, rounds=3, checkpoint_every=1), miner


def test_a_checkpoint_is_uploaded_only_after_the_update(world):
    w, miner = publishing_miner(world)
    play_through(w)
    order = [type(event) for event in miner.events if isinstance(event, Delivered | Published)]
    assert order == [Delivered, Published] * 3


def test_an_overdue_upload_does_not_begin_during_a_delivery(world):
    w, miner = publishing_miner(world)
    phases = []

    async def script():
        w.start()
        await when(w, miner, Committed, round=1)
        hub, real = miner.adapters.hub, miner.adapters.hub.push
        hub_is_back = when(w, miner, Entered, round=2, phase=Phase.DELIVERING)

        async def tags(repo):
            await hub_is_back
            return []

        async def push(*arguments):
            phases.append(miner.seen(Entered)[-1].phase)
            await real(*arguments)

        hub.tags, hub.push = tags, push
        await w.finished(5)

    w.play(script())
    assert phases and Phase.DELIVERING not in phases
