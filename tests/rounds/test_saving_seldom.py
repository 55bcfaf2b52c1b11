"""A large model's state and optimizer are saved only every few rounds, and a restart copes."""

import asyncio

import pytest

from node.observe.events import Applied, Committed, Judged, Restored, Trouble
from node.protocol.reasons import Status
from node.results.node_folder import NodeFolder
from node.store import saved_state
from node.store.folder import Folder
from tests.sim.world import Actor
from tests.support import when

SPACING = 4
NO_ROOM = {"storage": {"keep_rounds": 1, "max_gb": 1e-9}}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(saved_state, "SAVED_BYTES_A_ROUND", 1)
    monkeypatch.setattr(saved_state, "MOST_ROUNDS_BETWEEN_SAVES", SPACING)


@pytest.fixture
def written(monkeypatch):
    """The folder and the round of each state that is written in full."""
    found, save_state = [], Folder.save_state

    def note(folder, head, state):
        found.append((folder.path.name, head.round))
        save_state(folder, head, state)

    monkeypatch.setattr(Folder, "save_state", note)
    return found


def pair():
    return Actor("validator", "validator", config=NO_ROOM), Actor("miner", "miner", config=NO_ROOM)


@pytest.mark.parametrize("stopped_after", [3, 4, 7])
def test_nodes_that_all_stop_get_the_newest_state_back_from_their_own_disks(
    world, written, stopped_after
):
    w = world(*pair(), rounds=10)
    validator, miner = w.actors

    async def script():
        w.start()
        committed = await when(w, miner, Committed, round=stopped_after + 1)
        await w.chain.reached(w.chain.final + 1)
        for actor in w.actors:
            await w.crash(actor)
        w.start()
        await asyncio.sleep(0)
        for actor in w.actors:
            follower, applied = actor.participant.follower, actor.seen(Applied)[-1]
            assert (follower.head.round, follower.state.digest) == (stopped_after, applied.state)
        model = miner.participant.training.model
        assert model.submission.manifest.digest == committed.manifest
        assert model.trainer.optimizer_state()["velocity"].any()
        await w.finished(11)

    w.play(script())
    for actor in w.actors:
        assert [number for name, number in written if name == actor.name] == [4, 8, 11]
        assert [event.round for event in actor.seen(Applied)] == [*range(1, 12)]
    assert [event.status for event in miner.seen(Judged, closing=False)] == [Status.SUCCESS] * 10
    assert not miner.seen(Restored) + validator.seen(Trouble)


def test_a_miner_saves_only_its_optimizer_and_only_now_and_then(world, monkeypatch):
    w, saved = world(*pair(), rounds=9), []
    miner = w.actors[1]
    monkeypatch.setattr(
        Folder, "save_work", lambda _, tensors, __: saved.append((miner.seen(Committed), *tensors))
    )

    async def script():
        w.start()
        await w.finished(10)

    w.play(script())
    assert [(len(commits), *names) for commits, *names in saved] == [
        (4, "optimizer/velocity"),
        (8, "optimizer/velocity"),
    ]


def test_the_tools_find_the_newest_state_of_a_stopped_node(world, written):
    w = world(*pair(), rounds=10)
    miner = w.actors[1]

    async def script():
        w.start()
        await when(w, miner, Committed, round=8)

    w.play(script())
    (folder := w.folder(miner)).genesis = w.root / "genesis"
    head, state = NodeFolder(folder, w.run).last_state()
    assert max(number for _, number in written) == 4
    assert (head.round, state.digest) == (7, miner.seen(Applied)[-1].state)


@pytest.mark.parametrize("restarts", [True, False])
def test_a_lost_aggregate_is_made_up_for(world, written, restarts):
    """A node that starts fetches it again, and one that runs on writes its next state in full."""
    w = world("validator", "miner", rounds=6)
    miner = w.actors[1]

    async def script():
        w.start()
        await when(w, miner, Committed, round=3)
        digest = miner.adapters.database.decided(1, 1)[0].body.aggregate[0]
        (w.folder(miner).path / "store.pieces/2.aggregate").unlink()
        assert miner.adapters.database.find_piece(digest) is None
        if restarts:
            w.promises.lost_disk(miner.key.hotkey)
            await w.crash(miner)
            w.start()
            await asyncio.sleep(0)
            assert miner.participant.follower.head.round == 1
        await w.finished(9)

    w.play(script())
    assert miner.seen(Applied)[-1].state == w.actors[0].seen(Applied)[-1].state
    assert min(n for name, n in written if name == "miner-1") == (4 if restarts else 3)
