"""The rule by which records resize a round."""

from itertools import pairwise

import pytest

from node.chain.keys import verify
from node.protocol.adoption import adopt, next_amendment
from node.protocol.schedule import KEPT_BLOCKS, MOST_RELAY_STEPS, Schedule
from node.protocol.sizing import MAX_SIZINGS, Demand, Sizing, fitting, resized, sized, with_next
from node.protocol.timeline import amended_spec
from node.protocol.wire import seal
from tests.support import key, make_run

PHASES = {"train": 57, "deliver": 16, "share": 8, "judge": 9, "slot": 5, "lead": 5}
BATCH = 1000
RUN = make_run(
    owner=key("owner").hotkey,
    schedule={f"{name}_blocks": n for name, n in PHASES.items()} | {"slots": 1, "miners": 64},
    training={"inner_steps": 160, "overlap_steps": 80, "warmup_steps": 1600}
    | {"max_batch_size": 64, "swarm_batch_tokens": BATCH},
)


def swarm(miners=64, steps=160, relay_steps=2):
    return Demand(miners, relay_steps, steps * BATCH)


def after(*demands, run=RUN, first=1):
    """The run once each of these has been seen by a record."""
    for number, demand in enumerate(demands, first):
        spec = amended_spec(run.spec, run.amendments, number)
        run = run.on(run.course._replace(sizings=with_next(run.sizings, spec, number, demand)))
    return run


def amended(run, number, changes):
    raw = seal(next_amendment(run, changes, 0), key("owner")).raw
    return adopt(run, number, [raw.decode()], verify)


def lengths(run, count):
    rounds = [run.round(number) for number in range(1, count + 1)]
    assert all(one.tally == other.opens for one, other in pairwise(rounds))
    assert all(run.round_at(each.opens) == run.round_at(each.tally - 1) == each for each in rounds)
    return [each.tally - each.opens for each in rounds]


def test_a_swarm_that_fits_changes_nothing():
    assert not after(swarm(), swarm(1), Demand(0, 1, 0), swarm(steps=199), swarm(steps=129)).sizings


@pytest.mark.parametrize(("miners", "blocks", "room"), [(65, 132, 128), (256, 196, 256)])
def test_a_round_grows_after_two_rounds_of_notice(miners, blocks, room):
    run = after(swarm(miners))
    assert lengths(run, 4) == [100, 100, blocks, blocks]
    assert [run.spec_in(number).schedule.miners for number in (2, 3)] == [64, room]


def test_growth_never_waits_and_shrinking_does():
    run = after(swarm(128), swarm(256), *[swarm(10)] * 6)
    assert lengths(run, 9) == [100, 100, 132, 196, 196, 196, 196, 100, 100]


def test_miners_that_come_and_go_add_ever_fewer_sizings_and_always_find_room_again():
    run = after(*[swarm(64), swarm(65)] * 500)
    starts = [each.holds_from for each in run.sizings]
    assert len(starts) < 150
    assert sum(start <= 100 for start in starts) > 3 * sum(start > 900 for start in starts)
    assert lengths(run, 1000)[500:].count(132) > 450


def test_the_sizings_of_a_record_are_bounded():
    full = tuple(Sizing(holds_from=number + 1) for number in range(MAX_SIZINGS))
    assert with_next(full, RUN.spec, 10**6, swarm(256)) == full


def test_more_validators_get_their_steps_out_of_the_training_phase():
    usual, twelve, most = (
        after(swarm(relay_steps=steps)).spec_in(3).schedule for steps in (2, 6, MOST_RELAY_STEPS)
    )
    assert (usual.relay_room, twelve.relay_room, most.relay_room) == (2, 6, MOST_RELAY_STEPS)
    assert (twelve.round_blocks, twelve.train_blocks) == (100, 42)
    assert most.train_blocks == 38 and most.round_blocks > 100


@pytest.mark.parametrize(("wanted", "steps"), [(200, 200), (40, 40), (1, 10), (10**15, 640)])
def test_the_steps_follow_the_tokens_within_bounds(wanted, steps):
    training = after(swarm(steps=wanted)).spec_in(3).training
    assert (training.inner_steps, training.overlap_steps) == (steps, steps // 2)


def test_unknown_tokens_leave_the_steps_as_they_are():
    assert after(swarm(steps=40), *[swarm(steps=0)] * 9).spec_in(12).training.inner_steps == 40


def test_steps_that_the_owner_has_fixed_hold():
    fixed = make_run(training={"inner_steps": 160})
    assert not after(swarm(10**6, 10**6), run=fixed).sizings


@pytest.mark.parametrize("steps", [10, 640])
def test_new_steps_make_no_jump_in_the_learning_rate(steps):
    def rate(spec, progress):
        return spec.training.rate(progress * spec.training.inner_steps, spec.rounds)

    other = resized(RUN.spec, Sizing(holds_from=1, inner_steps=steps))
    for progress in (5, 20, 90):
        assert rate(other, progress) == pytest.approx(rate(RUN.spec, progress), 0.03)


@pytest.mark.parametrize("relay_steps", [1, MOST_RELAY_STEPS])
@pytest.mark.parametrize("changes", [{}, {"miners": 1}, {"train_blocks": 6, "judge_blocks": 60}])
def test_no_swarm_makes_a_schedule_that_the_chain_would_not_bear(changes, relay_steps):
    schedule = RUN.spec.schedule.model_copy(update=changes)
    spec = RUN.spec.model_copy(update={"schedule": schedule})
    largest = sized(schedule, fitting(spec, Demand(2**32, relay_steps, 2**63)))
    now = Schedule.model_validate(largest.model_dump()).round(1)
    assert now.shared - now.commit < KEPT_BLOCKS and largest.miners <= spec.scoring.max_updates


def test_an_amendment_changes_the_smallest_round_and_the_sizing_holds_on_top():
    run = amended(after(swarm(128)), 3, {"schedule.deliver_blocks": 20})
    assert lengths(run, 6) == [100, 100, 132, 132, 144, 144]


def test_an_amendment_and_a_sizing_can_begin_in_one_round():
    run = after(swarm(128), run=amended(RUN, 1, {"schedule.train_blocks": 67}))
    assert lengths(run, 4) == [100, 100, 142, 142]
    assert run.stage(3).work_since == 0


def test_a_round_shrinks_once_the_owner_has_made_room_for_its_miners():
    run = amended(after(swarm(128)), 2, {"schedule.miners": 128})
    assert lengths(after(*[swarm(128)] * 6, run=run, first=2), 8)[-3:] == [132, 100, 100]


def test_an_owner_can_fix_the_steps_again():
    changes = {"training.swarm_batch_tokens": None, "training.inner_steps": 90}
    run = amended(after(swarm(steps=40)), 2, changes)
    assert [run.spec_in(number).training.inner_steps for number in (2, 3, 4)] == [160, 40, 90]
