"""Who is judged when there is not room or time for all, and a run that waits for its miners."""

import pytest

from node.observe.events import Applied, Judged, Published, Recorded, Void
from node.protocol.head import Head
from node.protocol.rules import Rules
from tests.sim.world import cast
from tests.support import applied, play_through, play_until, reasons, succeeded, troubles, when


def test_bare_commitments_take_nobodys_place_under_the_cap(world):
    w = world(
        "validator", *["miner"] * 2, *["withholder"] * 14, rounds=2, scoring={"max_updates": 2}
    )
    play_through(w)
    assert succeeded(w.actors[1]) == succeeded(w.actors[2]) == [1, 2]


def test_where_the_cap_binds_proven_hotkeys_come_first(world):
    w = world("validator", *["miner"] * 5, rounds=7, scoring={"max_updates": 2})

    async def script():
        w.start(*w.actors[:3])
        await when(w, w.actors[0], Applied, round=4)
        w.start()
        await w.finished(8)

    w.play(script())
    assert reasons(w.actors[1])[4] == reasons(w.actors[2])[4] == "accepted"
    assert succeeded(w.actors[1]) == succeeded(w.actors[2]) == [1, 2, 3, 4, 5, 6, 7]
    assert {reasons(late)[n] for late in w.actors[3:] for n in (6, 7)} == {"over_cap"}
    # Strangers who are passed over do not scale up the credit of those who never are.
    record = w.actors[0].participant.follower.head.record.body
    assert all(record.standings[a.key.hotkey].credit <= 7 * 256 for a in w.actors[1:3])


def test_a_hotkey_that_keeps_wasting_time_sits_out_ever_longer(world):
    w = world("validator", "miner", "withholder", rounds=13)
    play_through(w)
    tried = [number for number, reason in reasons(w.actors[2]).items() if reason == "undelivered"]
    assert tried == [1, 2, 3, 4, 6, 9]
    assert set(reasons(w.actors[2]).values()) == {"undelivered", "backed_off"}


def test_a_miner_with_a_bad_link_is_not_banned_and_one_good_update_clears_it(world):
    w = world("validator", "miner", "miner", rounds=7)
    slow = w.actors[2]
    w.promises.disturb(slow.key.hotkey, 0, w.round(4).commit)

    async def script():
        w.start()
        for number in range(1, 5):
            await w.chain.reached(w.round(number).commit - 1)
            slow.link.side = 1
            await w.chain.reached(w.round(number).shared)
            slow.link.side = 0
        await w.finished(8)

    w.play(script())
    found = [reasons(slow)[n] for n in range(1, 7)]
    assert found == ["undelivered"] * 4 + ["backed_off", "probation"]  # It has shown no work yet.
    assert succeeded(slow) == [7] and not slow.participant.follower.head.waste


def slow_validators(world, seconds, **spec):
    """A probe passes 48 sequences, and a trial 112."""
    actors = cast(*["validator"] * 3, *["miner"] * 8)
    for actor, each in zip(actors, seconds, strict=False):
        actor.sequence_seconds = each
    return world(*actors, **spec)


@pytest.mark.parametrize("seconds", [(0.2, 0.2, 0.2), (0, 0.2, 0.25)])
def test_probing_that_cannot_finish_holds_up_no_miner_and_only_delays_its_pay(world, seconds):
    w = slow_validators(world, seconds, rounds=6, schedule={"judge_blocks": 30})
    play_through(w)
    miners, records = w.actors[3:], [event.record for event in w.actors[0].seen(Recorded)]
    for record in records[1:]:
        results = [entry.verdict.review.result for entry in record.entries[3:]]
        assert set(results) == {"passed", "unprobed"}
    assert all(len(succeeded(miner)) >= 5 for miner in miners)
    assert [records[-1].standings[miner.key.hotkey].credit for miner in miners] == [6 * 256] * 8


def test_one_slow_validator_costs_nobody_a_round_or_a_probe(world):
    w = slow_validators(world, (0, 0, 0.5), rounds=3)
    play_through(w)
    assert [succeeded(miner) for miner in w.actors[3:]] == [[1, 2, 3]] * 8
    assert [event.credit for event in w.actors[3].seen(Judged)][-1] == 256
    assert "longer than the schedule" in troubles(w.actors[2])


def test_a_trial_that_outlasts_the_voting_is_named_as_the_cause_of_void_rounds(world):
    w = slow_validators(world, (1, 1, 1))
    play_until(w, 2)
    void = w.actors[0].seen(Void)[0]
    assert (void.round, void.cause) == (1, "slow_judging")
    assert "longer than the schedule" in troubles(w.actors[0])


def test_a_validator_that_missed_a_round_fetches_its_updates_to_probe_them(world):
    w = world(*["validator"] * 3, "miner", "miner", rounds=3)
    away, leaving = w.actors[:2]

    async def script():
        w.start(*w.actors[1:])
        await when(w, leaving, Applied, round=1)
        w.start(away)
        await w.crash(leaving)
        return (await when(w, w.actors[2], Recorded)).record

    assert [entry.verdict.review.result for entry in w.play(script()).accepted] == ["passed"] * 2


def test_validators_that_fall_silent_leave_no_small_one_to_decide_alone(world):
    w = world(*["validator"] * 3, "miner", rounds=2)

    async def script():
        w.start()
        await when(w, w.actors[3], Applied, round=1)
        for actor in w.actors[1:3]:
            await w.crash(actor)
        await when(w, w.actors[3], Void, round=8)
        w.start()
        await w.finished(10)

    w.play(script())
    assert applied(w.actors[3]) == [1, 9]


def test_a_run_waits_for_its_least_number_of_miners_and_then_takes_all_its_rounds(world):
    w = world(
        "validator", "miner", "miner", rounds=2, checkpoint_every=1, scoring={"min_miners": 2}
    )
    validator, early, late = w.actors

    async def script():
        w.start(early)
        await when(w, early, Void, round=1)
        w.start(validator)
        await when(w, validator, Applied, round=4)
        waiting = validator.participant.follower.head
        w.start(late)
        await w.finished(8)
        return waiting

    waiting = w.play(script())
    assert {reasons(early)[n] for n in (2, 3, 4)} == {"too_few_miners"}
    assert succeeded(early) == succeeded(late) == [5, 6] and "not learning" in troubles(early)
    assert [event.tag.split(".")[1] for event in validator.seen(Published)] == ["5", "6"]
    first, fifth = Rules.of(w.run, 1), Rules.of(w.run, 5)
    assert fifth.learning_rate(waiting, 1) == first.learning_rate(Head(w.run), 1)


def test_a_run_that_has_not_learned_does_not_end(world):
    w = world("validator", "idle", rounds=2)
    play_until(w, 4)
    head = w.actors[1].participant.follower.head
    assert (head.round, head.progress, head.final) == (4, 0, False)
