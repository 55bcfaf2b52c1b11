import pytest

from node.miner.pacing import Pace
from node.observe.events import Applied, Recorded
from node.protocol.messages import sequences_in, steps_in
from node.protocol.reasons import Status
from node.protocol.spec import Recipe
from tests.support import key, when

STEPS = 20
PACED = {"inner_steps": STEPS, "batch_size": 8, "min_batch_size": 2, "max_batch_size": 200}
SCHEDULE = {"train_blocks": 200, "deliver_blocks": 12, "slot_blocks": 6, "lead_blocks": 6}


def paced_world(world, seconds, rounds=4, **training):
    kinds = ["validator", *["miner"] * len(seconds)]
    w = world(*kinds, rounds=rounds, training=PACED | training, schedule=SCHEDULE)
    for miner, each in zip(w.actors[1:], seconds, strict=True):
        miner.training_seconds = each
    return w


def play(w, *during):
    async def script():
        w.start()
        for change in during:
            await change()
        await w.finished(w.run.spec.rounds + 1)

    w.play(script())
    records = [event.record for event in w.actors[0].seen(Recorded) if not event.closing]
    return [[record.entry(miner.key.hotkey) for record in records] for miner in w.actors[1:]]


def sequences(entries):
    return sum(sequences_in(entry.finding.claim, 0) for entry in entries)


def test_unequal_miners_each_fill_the_round_with_all_of_its_steps(world):
    seconds = [0.1, 0.4, 1.6]
    w = paced_world(world, seconds)
    for entries, each in zip(play(w), seconds, strict=True):
        assert {entry.verdict.status for entry in entries} == {Status.SUCCESS}
        assert {steps_in(entry.finding.claim) for entry in entries} == {STEPS}
        offered = 3 * w.run.spec.schedule.round_blocks / each
        assert sequences(entries[1:]) / offered > 0.95


def test_a_miner_that_slows_down_late_in_a_round_still_commits(world):
    w = paced_world(world, [0.1], rounds=3)
    miner = w.actors[1]

    async def slow_down():
        await when(w, miner, Applied, round=1)
        await w.chain.reached(w.round(2).commit - 60)
        miner.training_seconds *= 4

    (entries,) = play(w, slow_down)
    assert [entry.verdict.status for entry in entries] == [Status.SUCCESS] * 3
    assert sequences(entries[2:]) < sequences(entries[:1]) / 2


def test_a_miner_too_slow_for_the_smallest_batch_takes_fewer_steps(world):
    (entries,) = play(paced_world(world, [15], rounds=3))
    for entry in entries:
        assert entry.verdict.status is Status.SUCCESS
        assert sequences([entry]) == 2 * steps_in(entry.finding.claim) < STEPS


def test_a_miner_too_fast_for_the_largest_batch_takes_most_steps_on_fresh_weights(world):
    w = paced_world(world, [0.001], rounds=3)
    (entries,) = play(w)
    claim = entries[2].finding.claim
    stale = steps_in(tuple(s for s in claim if s.block < w.round(3).opens - 1))
    assert (stale, sequences(entries[2:])) == (STEPS // 5, STEPS * 200)


def test_one_slow_first_step_is_soon_forgotten():
    pace, sizes = Pace(), range(2, 1000)
    assert pace.batch_size(sizes, 9, 100) == 2
    pace.note(2, 60)
    pace.note(2, 0.2)
    assert pace.batch_size(sizes, 9, 100) == 100
    assert pace.batch_size(sizes, 9, 0.1) == 0


@pytest.mark.parametrize(
    ("training", "overlap"),
    [({}, 3), ({"inner_steps": 100}, 20), ({"overlap_steps": 0}, 0)],
)
def test_new_runs_overlap_unless_told_not_to(training, overlap):
    fields = {"name": "a", "netuid": 1, "rounds": 1, "model": {"config": {}}}
    fields |= {"validators": {"first": [key("v").hotkey]}}
    recipe = Recipe.model_validate(fields | ({"training": training} if training else {}))
    assert recipe.training.overlap_steps == overlap
