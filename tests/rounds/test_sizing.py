"""Simulated runs without an owner, whose records resize the round."""

import pytest

from node.observe.events import Applied, Judged, Recorded, Void
from node.protocol.reasons import Reason
from tests.sim.world import cast
from tests.support import play_through


def lengths(w, count):
    return [w.round(n).tally - w.round(n).opens for n in range(1, count + 1)]


def records(actor):
    return [event.record for event in actor.seen(Recorded)]


def test_a_round_grows_with_its_swarm_and_shrinks_again(world):
    w = world("validator", *["miner"] * 3, rounds=8, schedule={"miners": 2})
    short = w.run.spec.schedule.round_blocks
    long = short + 2 * w.run.spec.schedule.deliver_blocks

    async def script():
        w.start()
        await w.chain.reached(w.round(1).tally + 5)
        await w.chain.reached(w.round(4).tally - 1)
        await w.crash(w.actors[3])
        await w.finished(11)

    w.play(script())
    assert lengths(w, 8) == [short] * 2 + [long] * 4 + [short] * 2
    assert [len(each.accepted) for each in records(w.actors[0])[:8]] == [2, 2, 3, 3, 2, 2, 2, 2]
    left_out = (e for a in w.actors for e in a.seen(Judged) if e.reason is Reason.OVER_CAP)
    assert sorted(event.round for event in left_out) == [1, 2]


def test_more_validators_get_more_steps_in_the_relays(world):
    w = world(*["validator"] * 7, "miner", rounds=3, schedule={"share_blocks": 8, "slot_blocks": 5})
    play_through(w)
    before, after = (w.run.spec_in(number).schedule for number in (2, 3))
    assert (before.relay_room, after.relay_room) == (2, 4)
    assert before.round_blocks == after.round_blocks
    assert [len(each.panel.reporters) for each in records(w.actors[0])] == [7] * 4


def test_the_steps_follow_the_swarms_speed(world):
    """Two miners get through about 110 sequences each in a round, and later twice as many."""
    training = {"inner_steps": 8, "min_batch_size": 1, "max_batch_size": 64, "learning_rate": 0.005}
    training |= {"overlap_steps": 4, "swarm_batch_tokens": 16 * 16}
    w = world("validator", "miner", "miner", rounds=14, training=training)
    miners = w.actors[1:]

    async def script():
        for miner in miners:
            miner.training_seconds = 0.9
        w.start()
        await w.chain.reached(w.round(7).tally)
        for miner in miners:
            miner.training_seconds = 0.45
        await w.finished(17)

    w.play(script())
    decided = records(w.actors[0])
    steps = [w.run.spec_in(record.round).training.inner_steps for record in decided]
    assert steps[0] < steps[6] < steps[13]
    for index in (6, 13):
        tokens = sum(entry.verdict.claimed for entry in decided[index].accepted)
        assert tokens / steps[index] == pytest.approx(16 * 16, 0.25)


@pytest.mark.parametrize("kind", ["miner", "validator"])
def test_a_node_that_was_away_across_a_resize_catches_up(world, kind):
    actors = cast(kind, "validator", "validator", "miner", "miner", "miner")
    w, away = world(*actors, rounds=9, schedule={"miners": 2}), actors[0]

    async def script():
        w.start(*actors[:4])
        await w.chain.reached(w.round(1).tally + 5)
        await w.crash(away)
        w.promises.disturb(away.key.hotkey, w.chain.final, w.round(6).tally)
        w.start(*actors[4:])
        await w.chain.reached(w.round(3).tally + 5)
        await w.chain.reached(w.round(6).commit)
        w.start(away)
        await w.finished(12)

    w.play(script())
    assert lengths(w, 6)[-1] > lengths(w, 6)[2] == lengths(w, 6)[0]
    assert away.seen(Applied)[-1].state == actors[1].seen(Applied)[-1].state
    last = records(actors[1])[7]
    assert away.key.hotkey in {*last.panel.reporters, *(e.finding.hotkey for e in last.accepted)}
    assert not actors[1].seen(Void)
