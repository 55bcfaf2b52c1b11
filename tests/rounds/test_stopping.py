"""A miner may be stopped at any time, and is paid for every step that it has taken."""

import asyncio
from random import Random

import numpy as np
import pytest

from node.miner import saved_work
from node.miner.local_model import LocalModel
from node.observe.events import Committed, Judged, Recorded, Trouble
from node.protocol.messages import Manifest, Stretch
from node.protocol.reasons import ABSENT, Reason
from node.protocol.record import Finding
from node.protocol.rules import Rules
from tests.sim import toy
from tests.support import when

TRAINING = {"inner_steps": 6, "overlap_steps": 2, "min_batch_size": 2, "max_batch_size": 16}


@pytest.fixture
def steps_taken(monkeypatch):
    """The hotkey, the block and the sequences of every step."""
    taken, step = [], LocalModel.step

    def noted(model, number, block, block_hash, size=0):
        taken.append((model.signer.hotkey, block, size))
        return step(model, number, block, block_hash, size)

    monkeypatch.setattr(LocalModel, "step", noted)
    return taken


def slow_miners(world, **spec):
    w = world("validator", "miner", "miner", "miner", training=TRAINING, **spec)
    for actor in w.actors:
        actor.training_seconds = 2.0
    return w


def require_credit_for_every_step(w, miner, steps_taken):
    standing = w.actors[0].participant.follower.head.standings[miner.key.hotkey]
    own = [(block, size) for hotkey, block, size in steps_taken if hotkey == miner.key.hotkey]
    # The steps that overlap the last round's decision have no round to go into.
    assert standing.position >= w.round(w.run.spec.rounds - 1).commit
    tokens = (
        sum(size for block, size in own if block <= standing.position) * toy.DATA.sequence_length
    )
    entries = [event.record.entry(miner.key.hotkey) for event in w.actors[0].seen(Recorded)]
    assert sum(entry.verdict.claimed or 0 for entry in entries) == tokens
    # A thin update keeps only its largest values, so the small steps after a start show less.
    assert (
        (0.99 if w.run.spec.exchange.codec == "thin" else 1) * tokens <= standing.credit <= tokens
    )


@pytest.mark.parametrize(
    ("seed", "codec", "is_large"),
    [(0, "2bit", False), (1, "2bit", True), (2, "thin", False), (3, "2bit", False)],
)
def test_a_miner_that_is_stopped_at_20_random_moments_is_credited_with_every_step(
    world, monkeypatch, steps_taken, seed, codec, is_large
):
    if is_large:
        monkeypatch.setattr(saved_work, "rounds_between_saves", lambda _: 8)
    w = slow_miners(world, seed=seed, rounds=18, exchange={"codec": codec})
    miner, random = w.actors[1], Random(seed)

    async def script():
        w.start()
        length = w.round(2).opens - w.round(1).opens
        for _ in range(20):
            await asyncio.sleep(random.uniform(0.1, 0.7) * length)
            await w.stop(miner)
            w.promises.disturb(miner.key.hotkey, w.chain.final, w.chain.final + length // 2)
            await asyncio.sleep(random.uniform(0, 0.2) * length)
            w.start()
        assert w.chain.final < w.round(18).opens
        await w.finished(19)

    w.play(script())
    require_credit_for_every_step(w, miner, steps_taken)


@pytest.mark.parametrize(
    ("begins", "ends", "reasons"),
    [
        (-32, 2, [Reason.NO_SUBMISSION]),
        (-2, 30, [Reason.UNDELIVERED]),
        (-32, 105, [Reason.SILENT, Reason.NO_SUBMISSION]),
    ],
)
def test_the_steps_of_a_round_that_was_missed_go_into_the_next_update(
    world, steps_taken, begins, ends, reasons
):
    w = slow_miners(world, rounds=7)
    miner, commit = w.actors[1], w.round(4).commit

    async def script():
        w.start()
        await w.chain.reached(commit + begins)
        await w.stop(miner)
        w.promises.disturb(miner.key.hotkey, commit, commit + ends)
        await w.chain.reached(commit + ends)
        w.start()
        await w.finished(8)

    w.play(script())
    assert [event.reason for event in miner.seen(Judged) if event.reason in ABSENT] == reasons
    require_credit_for_every_step(w, miner, steps_taken)


def test_a_stopped_miner_goes_on_from_the_same_weights_and_optimizer(world):
    w = slow_miners(world, rounds=4)
    miner = w.actors[1]

    async def script():
        w.start()
        await w.chain.reached(w.round(3).opens + 15)
        await w.stop(miner)
        old = miner.participant.training.model
        w.start()
        await asyncio.sleep(0.01)
        new = miner.participant.training.model
        assert new is not old and new.claim == old.claim and new.steps
        for read in (
            lambda model: model.trainer.weights(),
            lambda model: model.residual,
            lambda model: model.trainer.optimizer_state()["velocity"],
        ):
            assert read(old).any() and np.array_equal(read(old), read(new))
        await when(w, miner, Committed, round=3)
        assert not w.folder(miner).steps.exists()

    w.play(script())


def test_damaged_steps_are_named_and_left_out(world):
    w = slow_miners(world, rounds=3)
    miner = w.actors[1]

    async def script():
        w.start()
        await w.chain.reached(w.round(2).opens + 10)
        await w.stop(miner)
        (path := w.folder(miner).steps).write_bytes(path.read_bytes()[:-1] + b"?")
        w.start()
        await w.finished(4)

    w.play(script())
    assert (
        "does not match its digest" in miner.seen(Trouble, task="loading the saved steps")[0].text()
    )
    assert len(miner.seen(Committed)) == 3


def test_only_a_miner_that_missed_rounds_may_claim_their_steps_and_at_most_two_rounds_worth(world):
    w = world("validator", "miner", "miner", rounds=8, training={"overlap_steps": 0})
    steady, absent = w.actors[1:]

    def fault(actor, first_round, rounds):
        head = w.actors[0].participant.follower.head
        claim = (Stretch(block=w.round(first_round).opens + 30, steps=2 * rounds),)
        hotkey, number = actor.key.hotkey, head.round + 1
        manifest = Manifest(
            run=w.run.id, round=number, signer=hotkey, parent=head.digest, claim=claim, pieces=()
        )
        finding = Finding(uid=0, hotkey=hotkey, registered=head.standings[hotkey].registered)
        return Rules.of(w.run, number).manifest_fault(head, finding, manifest)

    async def script():
        w.start()
        await w.chain.reached(w.round(2).opens - 1)
        await w.crash(absent)
        await w.chain.reached(w.round(3).opens + 5)
        assert fault(absent, 2, 2) is None and fault(steady, 2, 1) is None
        assert fault(absent, 2, 3) is fault(steady, 2, 2) is Reason.BAD_BLOCK_LIST
        await w.chain.reached(w.round(7).opens + 5)
        assert fault(absent, 4, 3) is None
        assert fault(absent, 3, 3) is fault(absent, 4, 4) is Reason.BAD_BLOCK_LIST

    w.play(script())
