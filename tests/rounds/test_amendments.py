"""An owner steers a simulated run, while nodes crash, come late and are cut off."""

from dataclasses import replace

import pytest

from node.observe.events import Amended, Applied, Judged, Recorded, Trouble, Void, Voted
from node.protocol.adoption import next_amendment
from node.protocol.amendments import DATA_PIN
from node.protocol.commitment import Pointer
from node.protocol.messages import steps_in
from node.protocol.rewards import weights
from node.protocol.spec import TrainingSpec
from node.protocol.wire import seal
from node.store import history
from tests.sim import toy
from tests.sim.owner import KEY, Owner
from tests.sim.world import Actor, cast
from tests.support import applied, key, reasons, succeeded, troubles

THREE = ["validator"] * 3


@pytest.fixture
def owned(world):
    return lambda *actors, **spec: world(*actors, owner=KEY.hotkey, **spec)


def records(actor):
    return {event.record.round: event.record for event in actor.seen(Recorded)}


def hotkeys(*actors):
    return [actor.key.hotkey for actor in actors]


def only(*validators):
    return dict.fromkeys(("validators.first", "validators.allowed"), hotkeys(*validators))


async def opening(w, number):
    """Wait in steps, since an amendment may move the round meanwhile."""
    while w.chain.final < w.round(number).opens + 5:
        await w.chain.reached(w.chain.final + 1)


async def take_down(w, actor):
    w.promises.disturb(actor.key.hotkey, w.chain.final, w.chain.final)
    await w.crash(actor)


def test_new_rate_batches_data_and_windows_cost_no_round_and_no_miner(owned):
    w = owned("validator", "miner", "miner", rounds=6, training={"overlap_steps": 1})
    changes = {
        "training.learning_rate": 0.02,
        "training.batch_size": 12,
        "exchange.outer_momentum": 0.2,
        "schedule.train_blocks": 55,
        DATA_PIN: toy.corpus(1).digest,
    }

    async def script():
        Owner(w).amend(changes, at=4)
        w.start()
        await w.finished(7)

    w.play(script())
    assert not [event for actor in w.actors for event in actor.seen(Trouble) + actor.seen(Void)]
    for miner in w.actors[1:]:
        assert succeeded(miner) == [1, 2, 3, 4, 5, 6]
        assert [(e.number, e.holds_from) for e in miner.seen(Amended)] == [(1, 4)]
        assert miner.participant.training.model.corpus is toy.corpus(1)
    claimed = [r.entries[1].verdict.claimed for r in records(w.actors[0]).values()][:6]
    assert claimed == [2 * 8 * 16] * 3 + [2 * 12 * 16] * 3
    assert records(w.actors[0])[6].tokens == 2 * sum(claimed)
    lengths = [w.round(n).tally - w.round(n).opens for n in (3, 4)]
    assert lengths[1] == lengths[0] + 15 and w.round(4).opens == w.round(3).tally


def test_a_pause_uses_up_no_rounds_and_moves_no_pay(owned):
    w = owned("validator", "miner", "miner", rounds=4)
    owner, validator = Owner(w), w.actors[0]

    async def script():
        owner.amend({"paused": True})
        owner.amend({"paused": False}, at=7)
        w.start()
        await w.finished(9)

    w.play(script())
    assert succeeded(w.actors[1]) == [1, 2, 7, 8]
    assert {reasons(w.actors[1])[number] for number in range(3, 7)} == {"run_rests"}
    seen = records(validator)
    assert seen[6].state == seen[2].state and seen[6].standings == seen[3].standings
    assert weights(seen[6]) and not troubles(validator)
    assert f"{w.run.id[:12]}.3.0" in w.repos[f"{validator.name}/model"]


def test_a_run_that_is_extended_in_its_last_round_waits_for_that_and_can_be_ended(owned):
    w = owned("validator", "miner", rounds=2)
    owner = Owner(w)

    async def script():
        w.start()
        await opening(w, 2)
        owner.amend({"rounds": 50})
        await opening(w, 4)
        owner.amend({"ended": True})
        await w.finished(7)

    w.play(script())
    assert succeeded(w.actors[1]) == [1, 2, 4, 5] and applied(w.actors[1])[-1] == 6
    assert f"{w.run.id[:12]}.6.0" in w.repos[f"{w.actors[0].name}/model"]


def test_a_blocked_miner_is_left_out_and_keeps_its_credit(owned):
    w = owned("validator", "miner", "miner", rounds=5)
    blocked = w.actors[1]

    async def script():
        Owner(w).amend({"blocked": hotkeys(blocked)})
        w.start()
        await w.finished(6)

    w.play(script())
    assert [reasons(blocked)[number] for number in (3, 4, 5)] == ["blocked"] * 3
    earned = sum(event.credit for event in blocked.seen(Judged))
    assert records(blocked)[5].standings[blocked.key.hotkey].credit == earned > 0


def test_a_node_without_the_new_data_is_told_ahead_sits_out_and_comes_back(owned):
    w = owned("validator", "miner", "miner", rounds=6)
    lacking = w.actors[2]
    lacking.corpora = 1

    async def script():
        Owner(w).amend({DATA_PIN: toy.corpus(2).digest}, at=4)
        w.start()
        await opening(w, 3)
        assert "other data from round 4" in troubles(lacking)
        await opening(w, 5)
        lacking.corpora = 3
        await w.finished(7)

    w.play(script())
    assert succeeded(lacking) == [1, 2, 3, 6] and applied(lacking) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("train_blocks", [25, 90])
@pytest.mark.parametrize("hub_up", [True, False])
def test_nodes_that_were_down_throughout_follow_new_validators_on_new_windows(
    owned, train_blocks, hub_up
):
    """The first validator has most of the stake, and goes on alone by the old rules."""
    old, new = Actor("old", "validator", 5000), Actor("new", "validator")
    miner, away, late = cast("miner", "miner", "miner")
    w = owned(old, new, miner, away, late, rounds=11, validators=only_names(old))

    async def script():
        w.start(old, miner, away)
        await opening(w, 2)
        await take_down(w, away)
        Owner(w).amend(only(new) | {"schedule.train_blocks": train_blocks})
        await opening(w, 3)
        w.start(new)
        await opening(w, 5)
        await w.crash(old)
        await opening(w, 9)
        away.link.hub_up = late.link.hub_up = hub_up
        w.start(away, late)
        await w.finished(13)

    w.play(script())
    assert new.seen(Voted)[0].round == 4 and not miner.seen(Void)
    assert applied(away)[-1] == applied(late)[-1] == 11
    assert 11 in succeeded(away) and 11 in succeeded(late)


def only_names(*validators):
    return {name.partition(".")[2]: value for name, value in only(*validators).items()}


def test_a_removed_validator_cannot_lead_a_late_node_astray(owned):
    """It never hears of its removal, as if it were dishonest, and decides a history of its own."""
    old, new = Actor("old", "validator", 5000), Actor("new", "validator")
    miner, late = cast("miner", "miner")
    w = owned(old, new, miner, late, rounds=9, validators=only_names(old))

    async def script():
        w.start(old, new, miner)
        Owner(w).amend(only(new))
        await opening(w, 3)
        await w.crash(old)
        await opening(w, 7)
        rogue = records(miner)[1].model_copy(update={"round": 7, "amendments": ()})
        rogue = seal(rogue, old.key)
        w.repos[f"{old.name}/model"]["main"][history.path(w.run.id, 7, history.RECORD)] = rogue.raw
        said = w.chain.subnet(w.chain.final).by_hotkey[old.key.hotkey].commitment
        pointer = Pointer(7, rogue.digest)
        await old.adapters.chain.commit(replace(said, vote=pointer, decided=pointer).encode())
        await opening(w, 8)
        w.start(late)
        await w.finished(10)

    w.play(script())
    assert late.seen(Applied)[-1].state == miner.seen(Applied)[-1].state


@pytest.mark.parametrize("seed", range(3))
def test_an_owner_who_signs_two_amendments_with_one_number_gets_one_of_them(owned, seed):
    w = owned(*THREE, "miner", "miner", rounds=8, seed=seed)
    owner, (first, second, third, _, away) = Owner(w), w.actors

    async def script():
        w.start()
        await opening(w, 1)
        await take_down(w, away)
        owner.amend({"schedule.train_blocks": 30, "exchange.outer_momentum": 0.1})
        second.link.thawed.clear()
        third.link.hub_up = False
        await w.chain.reached(w.round(1).commit + 3)
        owner.amend({"schedule.train_blocks": 70, "exchange.outer_momentum": 0.9}, rival=True)
        second.link.thawed.set()
        await opening(w, 2)
        third.link.hub_up = True
        await opening(w, 6)
        w.start(away)
        await w.finished(10)

    w.play(script())
    told = {event.changes for actor in w.actors for event in actor.seen(Amended)}
    assert len(told) == 1 and all(applied(actor)[-1] == 8 for actor in w.actors)
    assert not first.seen(Void)


def test_what_the_owner_did_not_sign_is_reported_and_never_adopted(owned):
    w = owned("validator", "miner", rounds=2)
    stranger = key("stranger")
    forged = next_amendment(w.run, {"rounds": 9}, 0).model_copy(update={"signer": stranger.hotkey})

    async def script():
        Owner(w).post(1, seal(forged, stranger).raw)
        w.start()
        await w.finished(3)

    w.play(script())
    assert "amendment 1 is forged" in troubles(w.actors[0]) and not w.run.amendments


def test_batch_bounds_and_scoring_change_from_their_round_on(owned):
    w = owned("validator", "miner", "miner", rounds=4)
    changes = {"training.min_batch_size": 4, "training.max_batch_size": 16}

    async def script():
        Owner(w).amend(changes | {"scoring.max_updates": 1})
        w.start()
        await w.finished(5)

    w.play(script())
    seen = records(w.actors[0])
    assert [len(record.accepted) for record in seen.values()] == [2, 2, 1, 1, 0]
    per_step = [
        e.verdict.claimed / steps_in(e.finding.claim) / 16 for n in (2, 4) for e in seen[n].accepted
    ]
    assert per_step[:2] == [8, 8] and 8 < per_step[2] <= 16


def test_a_stable_rate_lets_a_run_be_extended_and_then_annealed():
    spec = TrainingSpec(
        learning_rate=1, inner_steps=10, warmup_steps=4, decay_rounds=2, final_fraction=0.2
    )
    assert [spec.rate(step, 10) for step in (0, 3, 50, 80, 90, 100)] == pytest.approx(
        [0.25, 1, 1, 1, 0.6, 0.2]
    )
    assert [spec.rate(step, 20) for step in (50, 80, 180, 190)] == pytest.approx([1, 1, 1, 0.6])
