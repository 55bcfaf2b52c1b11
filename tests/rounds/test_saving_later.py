"""A large model's miner commits first, and saves its optimizer state and error feedback after."""

import asyncio
import errno

import numpy as np
import pytest

from node.miner import saved_work
from node.observe.events import Committed, Delivered, Judged, Trouble
from node.protocol.reasons import Status
from node.store.folder import Folder
from tests.support import when


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(saved_work, "SAVED_AT_ONCE_BYTES", 0)


async def restarted(w, miner):
    await w.crash(miner)
    w.start()
    await asyncio.sleep(0.01)
    return miner.participant.training.model


def test_the_work_is_saved_after_the_commitment_and_a_restart_has_all_of_it(world):
    w = world("validator", "miner", rounds=3, training={"overlap_steps": 0})
    miner, saved_by_then = w.actors[1], []
    w.watchers.append(
        lambda _, e: (
            isinstance(e, Committed) and saved_by_then.append(w.folder(miner).work.exists())
        )
    )

    async def script():
        w.start()
        await when(w, miner, Delivered, round=2)
        model = miner.participant.training.model
        reborn = await restarted(w, miner)
        for old, new in (
            (model.residual, reborn.residual),
            (model.submission.residual, reborn.submission.residual),
            (
                model.trainer.optimizer_state()["velocity"],
                reborn.trainer.optimizer_state()["velocity"],
            ),
        ):
            assert old.any() and np.array_equal(old, new)

    w.play(script())
    assert saved_by_then == [False, True]


@pytest.mark.parametrize("codec", ["2bit", "thin"])
@pytest.mark.parametrize("first_lost", [1, 2])
def test_an_update_whose_work_was_never_saved_is_delivered_after_a_restart(
    world, monkeypatch, codec, first_lost
):
    w = world("validator", "miner", rounds=3, exchange={"codec": codec})
    miner, save_work = w.actors[1], Folder.save_work

    def fail_from_then_on(folder, *work):
        if len(miner.seen(Committed)) >= first_lost:
            raise OSError(errno.ENOSPC, "No space left on device")
        save_work(folder, *work)

    monkeypatch.setattr(Folder, "save_work", fail_from_then_on)

    async def script():
        w.start()
        committed = await when(w, miner, Committed, round=first_lost)
        await when(w, miner, Trouble, task="saving the work")
        assert len(miner.seen(Delivered)) == first_lost - 1
        reborn = await restarted(w, miner)
        assert reborn.submission.manifest.digest == committed.manifest
        assert reborn.trainer.optimizer_state()["velocity"].any() == (first_lost > 1)
        await w.finished(4)

    w.play(script())
    assert [event.status for event in miner.seen(Judged, closing=False)] == [Status.SUCCESS] * 3
    assert len({event.manifest for event in miner.seen(Committed)}) == 3
