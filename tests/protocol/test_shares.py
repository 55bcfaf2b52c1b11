"""What no claim, and no majority of a round's miners, can do to the aggregate."""

from random import Random

import pytest

from node.protocol.head import Head
from node.protocol.record import Outcome
from node.protocol.units import FACTOR_UNIT, NORM_UNIT
from tests.protocol.test_verdicts import PEERS, result, rounds, total
from tests.support import ERROR, ROUND_TOKENS, decide, make_run, probed, verdict

STEADY = {"warmup_steps": 0, "final_fraction": 1}
START = Head(make_run(training=STEADY))
LEAST_NORM = 0.1 * 6e-3 * 15**0.5 * 50
MOST_NORM = 6e-3 * 15 * 50
"""Of the 2,500 parameters that these runs have."""


def share(head, *uids):
    return sum(verdict(head, uid).share for uid in uids) / FACTOR_UNIT


def test_an_oversized_update_is_clipped_against_the_usual_norm():
    head = rounds(START, 2, probed(0, norm=300), *PEERS)
    assert verdict(head, 0).reason == "clipped"
    assert verdict(head, 0).factor / FACTOR_UNIT == pytest.approx(1.5 / 300 / 4)


@pytest.mark.parametrize("good_rounds", [0, 2, 30])
@pytest.mark.parametrize("batch", [16, 80, 4096])
@pytest.mark.parametrize("peers", [1, 3])
@pytest.mark.parametrize("norm", [1e-4, 1])
def test_a_huge_claim_without_work_sets_no_norm_and_takes_no_pay(good_rounds, batch, peers, norm):
    honest, random = PEERS[:peers], Random(batch)
    head = rounds(START, good_rounds, probed(0), *honest)
    for number in range(10):
        idle = probed(0, random.gauss(0, ERROR), batch=batch, gain=0, norm=norm)
        head = decide(head, [idle, *honest])
        assert verdict(head, 1).factor >= FACTOR_UNIT / peers * (0.85 if number else 0.33)
    assert total(head, 1) == (good_rounds + 10) * ROUND_TOKENS
    assert total(head, 0) <= good_rounds * ROUND_TOKENS


@pytest.mark.parametrize("crowd", [1, 50])
@pytest.mark.parametrize("norm", [1e-4, 1, 100])
def test_newcomers_have_no_weight_until_they_show_work_whatever_they_claim(crowd, norm):
    head, random = rounds(START, 2, *PEERS), Random(crowd)
    for _ in range(10):
        effects = (random.gauss(0, ERROR) for _ in range(crowd))
        idle = [probed(4 + i, e, batch=1024, gain=0, norm=norm) for i, e in enumerate(effects)]
        head = decide(head, [*PEERS, *idle])
        assert share(head, 1, 2, 3) > 0.899 and head.norm == NORM_UNIT
        assert verdict(head, 1).credit == ROUND_TOKENS
    assert not any(total(head, uid) for uid in range(4, 4 + crowd))


def test_newcomers_that_show_some_work_share_a_tenth():
    peers = [probed(uid, 0.7) for uid in (1, 2, 3)]
    crowd = [probed(uid, 0.6) for uid in range(4, 40)]
    head = decide(rounds(START, 5, *peers), [*peers, *crowd])
    assert verdict(head, 4).reason == "probation" and share(head, 1, 2, 3) == pytest.approx(1)
    head = decide(head, [*peers, *crowd])
    assert verdict(head, 4).reason == "grace" and share(head, 1, 2, 3) == pytest.approx(0.9, 1e-2)
    head = decide(head, [*peers, *crowd])
    assert share(head, 4) == share(head, 1) and total(head, 4) == 3 * ROUND_TOKENS


def test_while_nobody_is_proven_no_claim_counts_for_more_than_the_specs_usual_one():
    head = decide(START, [probed(0), probed(1, batch=1024), probed(2, batch=1024)])
    assert share(head, 0) == share(head, 1)


def test_small_proven_claims_do_not_vouch_for_a_huge_one_before_them():
    for batch in (80, 4096):
        head = decide(START, [probed(0, 0.0, batch=batch), *PEERS])
        assert total(rounds(head, 20, probed(0), *PEERS), 0) <= 20 * ROUND_TOKENS


@pytest.mark.parametrize("effect", [3.0, 1.5])
def test_a_miner_that_really_speeds_up_is_soon_weighed_and_paid_for_it(effect):
    peers = [probed(uid, effect) for uid in (1, 2, 3)]
    head = rounds(START, 10, probed(0, effect), *peers)
    head = decide(head, [faster := probed(0, effect / 4, batch=64), *peers])
    assert share(head, 0) / share(head, 1) == pytest.approx(2)
    head = rounds(head, 9, faster, *peers)
    assert share(head, 0) / share(head, 1) == pytest.approx(16)
    assert total(head, 0) >= (10 + 7 * 16) * ROUND_TOKENS


@pytest.mark.parametrize("norm", [0.05, 4, 1000])
def test_two_thirds_of_the_proven_miners_cannot_move_the_usual_norm(norm):
    head = rounds(
        rounds(START, 2, *PEERS), 20, probed(1), probed(2, norm=norm), probed(3, norm=norm)
    )
    assert head.norm == NORM_UNIT and verdict(head, 1).reason == "accepted"


@pytest.mark.parametrize(("norm", "moved"), [(0.01, 0.5), (1000, 1.5)])
def test_all_of_them_move_it_only_a_little_in_a_round(norm, moved):
    head = decide(rounds(START, 2, *PEERS), [probed(uid, norm=norm) for uid in (1, 2, 3)])
    assert head.norm == moved * NORM_UNIT


def test_the_usual_norm_follows_the_learning_rate():
    split = [probed(1, norm=0.01), probed(2, norm=0.1), probed(3)]
    head = rounds(Head(make_run(training={"warmup_steps": 300})), 2, *split)
    assert head.norm / NORM_UNIT == pytest.approx(0.1 * 23 / 8, 0.02)


def test_no_majority_sets_a_first_norm_beyond_what_the_steps_could_reach():
    head = decide(START, [probed(uid, norm=1000) for uid in (1, 2, 3)])
    assert head.norm / NORM_UNIT == pytest.approx(MOST_NORM, 1e-3)


def test_a_step_that_wrecked_the_model_is_retried_far_shorter():
    head = decide(START, PEERS, outcome=Outcome.ROLLED_BACK, loss_rise=2_000_000)
    assert decide(head, PEERS).norm == NORM_UNIT / 4


def test_faint_updates_are_neither_averaged_nor_paid_even_if_they_are_most():
    faint = [probed(uid, norm=LEAST_NORM / 5) for uid in (2, 3)]
    head = rounds(START, 3, probed(1), *faint)
    assert [verdict(head, uid).reason for uid in (1, 2, 3)] == ["clipped", "faint", "faint"]
    assert head.norm >= LEAST_NORM * NORM_UNIT and total(head, 2) == 0
    assert verdict(decide(START, faint), 2).status == "SUCCESS"


def test_a_step_that_was_rolled_back_is_retried_shorter_until_the_updates_are_short_again():
    swollen = [probed(uid, norm=4) for uid in (1, 2, 3)]
    head, norms = decide(START, swollen, outcome=Outcome.ROLLED_BACK), []
    for rise in (1, -1, -1):
        norms.append((head := decide(head, swollen, loss_rise=rise)).norm / NORM_UNIT)
    assert norms == pytest.approx([2, 1.4, 1.54], abs=1e-3)
    assert verdict(head, 2).reason == "clipped"
    assert not decide(head, PEERS).record.body.norm_is_limited


def test_a_step_that_one_miner_wrecked_is_retried_at_full_size_without_it():
    wrecker = probed(0, gain=0.0, curvature=5.0)
    head = decide(
        rounds(START, 2, probed(0), *PEERS), [wrecker, *PEERS], outcome=Outcome.ROLLED_BACK
    )
    assert result(head, 0) == "harmful"
    head = decide(head, [probed(0), *PEERS])
    assert head.norm == NORM_UNIT and share(head, 0) == 0


def test_a_miner_that_does_harm_whenever_it_is_let_in_gets_ever_fewer_chances():
    head, chances = rounds(START, 2, probed(0), *PEERS), []
    for number in range(70):
        is_let_in = verdict(decide(head, [probed(0), *PEERS]), 0).status == "SUCCESS"
        chances += [number] * is_let_in
        head = decide(head, [probed(0, gain=-1 if is_let_in else 0.01), *PEERS])
    assert chances == [0, 3, 8, 17, 34, 67]
