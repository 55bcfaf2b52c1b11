"""Peers that break no rule that can be proven, but drag their feet or play both sides."""

import asyncio

import numpy as np
import pytest

from node.daemon.assembly import Conduct
from node.miner.all_reduce.all_reduce import AllReduce
from node.miner.delivery import Delivery
from node.miner.local_model import LocalModel
from node.observe.events import Applied, Reduced, Void
from node.protocol.calls import Method, Reply, Request
from node.protocol.commitment import NIL, Pointer
from node.protocol.errors import Refused
from node.protocol.messages import Attestation, Heartbeat, Presence
from node.protocol.wire import seal
from node.rehearsal.adversaries import ADVERSARIES
from node.rehearsal.cheats import EmptyPiece
from tests.sim.network import TIMEOUT
from tests.sim.world import cast
from tests.support import applied, play_through, reasons, succeeded, troubles, when


def with_dishonest_third_validator(stake):
    actors = cast("validator", "validator", "validator", "miner", "miner")
    actors[2].stake, actors[2].honest = stake, False
    return actors


@pytest.mark.parametrize(("delay", "answers"), [(2.8, False), (0.4, True)])
def test_a_validator_that_takes_updates_and_then_dawdles_cannot_fail_their_miners(
    world, delay, answers
):
    w = world(*with_dishonest_third_validator(1), rounds=6, seed=1, exchange={"piece_size": 256})
    queue = asyncio.Lock()

    async def script():
        w.start()
        await asyncio.sleep(0.01)
        handlers = w.actors[2].participant.service.handlers

        async def dawdle(request, payload, honest=handlers[Method.PIECE]):
            async with queue:
                await asyncio.sleep(delay)
            if not answers:
                raise Refused("not held here")
            return await honest(request, payload)

        handlers[Method.PIECE] = dawdle
        await w.finished(8)

    w.play(script())
    assert succeeded(w.actors[3]) == succeeded(w.actors[4]) == [1, 2, 3, 4, 5, 6]


def test_a_validator_that_withdraws_its_vote_at_the_last_moment_voids_nothing(world):
    w = world(*with_dishonest_third_validator(1999), rounds=3)
    liar = w.actors[2]

    async def script():
        w.start()
        for number in (1, 2, 3):
            await w.chain.reached(w.round(number).tally - 3)
            await liar.participant.role.announcer.cast(Pointer(number, "f" * 64))
        await w.finished(4)

    w.play(script())
    assert succeeded(w.actors[3]) == [1, 2, 3] and not w.actors[3].seen(Void)


def test_an_owner_that_is_always_busy_is_soon_passed_over(world, monkeypatch):
    class Busy(AllReduce):
        async def serve(self, request, payload):
            await asyncio.sleep(2)
            return Reply(busy=True), b""

    monkeypatch.setitem(ADVERSARIES, "busy", Conduct(all_reduce=Busy))
    w = world("validator", "miner", "miner", "busy", rounds=2)

    async def script():
        w.start()
        await when(w, w.actors[1], Applied)
        return w.chain.final - w.round(1).tally

    assert w.play(script()) <= 8


def test_a_tiny_update_in_the_opening_round_does_not_blind_the_proof(world, monkeypatch):
    class Tiny(LocalModel):
        def encode(self, exchange, change):
            return super().encode(exchange, change[0 : len(change)] * np.float32(1e-6))

    monkeypatch.setitem(ADVERSARIES, "tiny", Conduct(model=Tiny))
    w = world("validator", "miner", "tiny", rounds=4)
    play_through(w)
    assert succeeded(w.actors[1]) == [1, 2, 3, 4]


def test_void_rounds_do_not_fill_the_disk(world):
    w = world(
        "validator", "miner", rounds=99, exchange={"codec": "fp32"}, training={"carry_rounds": 16}
    )
    miner = w.actors[1]

    async def size(number):
        await when(w, miner, Void, round=number)
        return miner.adapters.database.size()

    async def script():
        w.start(miner)
        return await size(4), await size(14)

    early, late = w.play(script())
    assert late <= early + 4096


def test_a_miner_that_misses_the_commit_deadline_stops_training_earlier(world):
    w = world(
        "validator",
        "miner",
        rounds=2,
        training={"inner_steps": 9999, "learning_rate": 1e-3},
    )
    miner = w.actors[1]

    async def script():
        w.start()
        await asyncio.sleep(0.01)
        commit = miner.adapters.chain.commit

        async def slowly(raw):
            await asyncio.sleep(6)
            await commit(raw)

        miner.adapters.chain.commit = slowly
        await w.finished(5)

    w.play(script())
    assert "missed the deadline" in troubles(miner) and len(succeeded(miner)) == 2


def test_an_accusation_that_is_stale_by_the_time_of_judging_voids_nothing(world):
    w = world("validator", "miner", "miner", rounds=4)
    validator, _, rogue = w.actors

    async def script():
        w.start()
        old = await when(w, validator, Applied, round=1)
        stamp = {"run": w.run.id, "signer": rogue.key.hotkey}
        wrong = Attestation(**stamp, round=1, record=old.record, index=0, piece=NIL)
        accusations = (seal(wrong, rogue.key).raw.decode(),)
        beat = Heartbeat(**stamp, round=3, presence=Presence.TRAINING, accusations=accusations)
        await w.chain.reached(w.round(2).tally)
        assert validator.participant.follower.head.round == 1
        request = Request(method=Method.HEARTBEAT, sender=rogue.key.hotkey)
        await validator.participant.service.handlers[request.method](
            request, seal(beat, rogue.key).raw
        )
        await w.finished(6)

    w.play(script())
    assert applied(validator) == [1, 2, 3, 4]


def test_an_empty_piece_that_reaches_half_of_the_stake_is_malformed(world, monkeypatch):
    class ToOne(Delivery):
        async def deliver(self, now, subnet, manifest):
            await self.upload(manifest, w.actors[0].key.hotkey)

    monkeypatch.setitem(ADVERSARIES, "odd", Conduct(model=EmptyPiece, delivery=ToOne))
    w = world("validator", "validator", "miner", "odd", rounds=3)
    play_through(w)
    assert succeeded(w.actors[2]) == [1, 2, 3] and reasons(w.actors[3])[1] == "malformed"


def test_an_owner_that_serves_each_piece_just_in_time_is_soon_passed_over(world):
    w = world("validator", "miner", "miner", rounds=2, exchange={"piece_size": 256})
    honest, dawdler = w.actors[1:]
    honest.config = {"p2p": {"inbound": False}}  # So the other owns all nine pieces.

    async def script():
        w.start()
        await when(w, dawdler, Applied, round=1)
        handlers = dawdler.participant.service.handlers

        async def slowly(request, payload, serve=handlers[Method.REDUCED]):
            await asyncio.sleep(0.8 * TIMEOUT)
            return await serve(request, payload)

        handlers[Method.REDUCED] = slowly
        await w.finished(3)

    w.play(script())
    before, after = honest.seen(Reduced)
    assert before.from_validators == 0 and after.from_miners < before.from_miners
    assert after.from_validators > 0 and succeeded(honest) == [1, 2]
