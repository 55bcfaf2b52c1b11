from math import sqrt
from random import Random

import pytest

from node.protocol.errors import Malformed
from node.protocol.explanation import explain
from node.protocol.head import Head
from node.protocol.messages import Manifest, Stretch
from node.protocol.record import Outcome
from node.protocol.rewards import weights
from node.protocol.rules import Rules
from node.protocol.units import FACTOR_UNIT, NORM_UNIT
from node.protocol.verdicts.tolerances import check_findings
from tests.support import (
    ERROR,
    ROUND_TOKENS,
    arrival,
    decide,
    key,
    make_run,
    probed,
    verdict,
)

START = Head(make_run())


PEERS = [probed(1), probed(2), probed(3)]


def rounds(head, count, *findings):
    for _ in range(count):
        head = decide(head, findings)
    return head


def total(head, uid):
    standing = head.standings.get(key(uid).hotkey)
    return standing.credit if standing else 0


def words(head, uid):
    record = head.record.body
    return explain(record, next(e for e in record.entries if e.finding.uid == uid)).lines()[0]


def test_clear_work_is_averaged_and_paid_in_its_first_round():
    head = decide(START, PEERS)
    assert (verdict(head, 1).credit, verdict(head, 1).factor) == (ROUND_TOKENS, FACTOR_UNIT // 3)
    assert words(head, 1) == (
        "round 1: SUCCESS (accepted). Credited with all 7,680 tokens claimed. "
        "Your recent rounds prove the work. Your share of the pay is 33.3%."
    )


def test_weak_evidence_is_averaged_at_once_and_paid_in_arrears():
    weak = [probed(uid, 0.35) for uid in range(3)]
    head = rounds(START, 4, *weak)
    assert (verdict(head, 0).reason, verdict(head, 0).factor) == ("grace", FACTOR_UNIT // 3)
    assert weights(head.record.body) == {}
    assert "Your claims of 30,720 tokens are paid once the work is proven" in words(head, 0)
    assert verdict(decide(head, weak), 0).credit == 5 * ROUND_TOKENS


def test_an_update_without_work_is_left_out_until_its_miner_is_proven():
    head = decide(START, [probed(0, 0.0), *PEERS])
    assert (verdict(head, 0).status, verdict(head, 0).reason) == ("FAIL", "unproven")
    assert verdict(decide(head, [probed(0, 0.3)]), 0).reason == "probation"
    head = decide(head, [probed(0), *PEERS])
    assert (verdict(head, 0).reason, total(head, 0)) == ("accepted", ROUND_TOKENS)


def test_good_rounds_do_not_pay_for_an_idle_one():
    head = decide(rounds(START, 10, probed(0), *PEERS), [probed(0, 0.0), *PEERS])
    assert (verdict(head, 0).reason, total(head, 0)) == ("unproven", 10 * ROUND_TOKENS)


@pytest.mark.parametrize("good", [1, 10])
@pytest.mark.parametrize(
    ("evidence", "reason"),
    [(1.9, "unproven"), (2.0, "accepted"), (2.9, "accepted"), (3.3, "accepted")],
)
def test_one_weak_round_undoes_a_proof_only_without_signs_of_work(good, evidence, reason):
    head = rounds(START, good, probed(0), *PEERS)
    head = decide(head, [probed(0, evidence * ERROR), *PEERS])
    assert verdict(head, 0).reason == reason


@pytest.mark.parametrize(
    ("evidence", "reason"), [(2.9, "unproven"), (3.0, "grace"), (3.9, "grace")]
)
def test_a_weak_first_round_refutes_a_newcomer_only_without_clear_signs_of_work(evidence, reason):
    head = decide(START, [probed(0, evidence * ERROR), *PEERS])
    assert (verdict(head, 0).reason, total(head, 0)) == (reason, 0)
    assert verdict(head, 0).factor < 0.01 * verdict(head, 1).factor


def test_a_newcomer_that_keeps_showing_a_little_work_earns_next_to_nothing():
    head = rounds(START, 20, probed(0, 3.5 * ERROR), *PEERS)
    assert total(head, 0) < 0.001 * total(head, 1)


@pytest.mark.parametrize("evidence", [2.01, 3.01])
@pytest.mark.parametrize("good", [1, 4, 9, 12, 19])
def test_weak_rounds_among_good_ones_earn_no_more_than_their_compute(good, evidence):
    head, effect = START, evidence * ERROR
    for _ in range(3):
        head = decide(rounds(head, good, probed(0), *PEERS), [probed(0, effect), *PEERS])
    compute = (good + (effect / 3) ** 2) / (good + 1)
    assert total(head, 0) <= 1.1 * compute * total(head, 1)


@pytest.mark.parametrize("compute", [0.1, 0.25, 0.5, 0.75, 0.85, 0.95])
def test_an_overstated_claim_earns_no_more_than_its_compute(compute):
    head = rounds(START, 20, probed(0, 3 * sqrt(compute)), *PEERS)
    assert total(head, 0) <= 1.1 * compute * total(head, 1)


def test_a_miner_is_told_why_it_is_paid_less():
    head = decide(START, [probed(0, 2.2), *PEERS])
    assert "fit their assigned data 79% as well as your peers' do" in words(head, 0)


def test_a_crowd_of_imitators_does_not_lower_the_standard():
    head = rounds(START, 10, *PEERS, *(probed(uid, 1.5) for uid in range(4, 10)))
    assert total(head, 1) == 10 * ROUND_TOKENS and total(head, 4) < 0.05 * total(head, 1)


@pytest.mark.parametrize(("steps", "batch"), [(5, 4), (15, 1), (15, 64)])
def test_honest_claims_of_other_sizes_are_paid_by_their_tokens(steps, batch):
    size = steps * batch / 60
    head = rounds(START, 10, probed(0, 3 / sqrt(size), steps=steps, batch=batch), *PEERS)
    assert total(head, 0) == pytest.approx(size * total(head, 1))
    assert verdict(head, 0).factor / verdict(head, 1).factor == pytest.approx(size)


def test_claiming_few_steps_does_not_excuse_a_weak_effect():
    weak_peers = [probed(uid, 0.8) for uid in (1, 2, 3)]
    head = rounds(START, 20, probed(0, 0.8, steps=1), *weak_peers)
    assert total(head, 0) < 0.01 * 20 * ROUND_TOKENS / 15


@pytest.mark.parametrize("steps", [12, 14])
@pytest.mark.parametrize("compute", [0.6, 1.0])
def test_leaving_out_a_few_steps_buys_no_leeway_for_the_others(steps, compute):
    weak_peers = [probed(uid, 0.8) for uid in (1, 2, 3)]
    head = rounds(START, 40, probed(0, 0.8 * sqrt(compute * 15 / steps), steps=steps), *weak_peers)
    fair = compute * steps / 15 * total(head, 1)
    assert (0.99 if compute == 1 else 0) * fair <= total(head, 0) <= 1.1 * fair


@pytest.mark.parametrize(("codec", "least", "most"), [("2bit", 0.99, 1), ("thin", 0, 0.7)])
def test_only_a_dense_codec_gives_short_claims_leeway(codec, least, most):
    start = Head(make_run(exchange={"codec": codec}))
    weak_peers = [probed(uid, 1.0) for uid in (1, 2, 3)]
    head = rounds(start, 20, probed(0, 0.8 * sqrt(3), steps=5), *weak_peers)
    assert least <= 3 * total(head, 0) / total(head, 1) <= most


@pytest.mark.parametrize("effect", [1.0, 3.0])
def test_noise_leaves_equal_miners_equal_and_none_out(effect):
    random, head, left_out = Random(0), START, 0
    for _ in range(30):
        head = decide(head, [probed(uid, random.gauss(effect, ERROR)) for uid in range(8)])
        left_out += 8 - len(head.record.body.accepted)
    totals = [total(head, uid) for uid in range(8)]
    assert left_out == 0 and min(totals) > 0.95 * max(totals)


def test_a_few_proven_tokens_never_shut_out_the_rest():
    large = [probed(uid, 0.1, batch=1228) for uid in (1, 2, 3)]
    head = rounds(START, 8, probed(0, 6.0, steps=1), *large)
    assert [verdict(head, uid).status for uid in range(4)] == ["SUCCESS"] * 4
    assert verdict(head, 0).factor < FACTOR_UNIT / 1000
    assert weights(head.record.body) == {}


def test_an_oversized_update_is_clipped_against_the_median():
    head = decide(START, [probed(0, norm=300), *PEERS])
    assert verdict(head, 0).reason == "clipped"
    assert verdict(head, 0).factor / FACTOR_UNIT == pytest.approx(1.5 / 300 / 4)


@pytest.mark.parametrize("figures", [{"curvature": 0.6}, {"gain": -0.003}])
def test_an_update_that_overshoots_or_does_not_help_counts_for_little(figures):
    head = decide(START, [probed(0, **figures), *PEERS])
    assert verdict(head, 0).factor < 0.1 * verdict(head, 1).factor
    assert verdict(head, 0).credit == ROUND_TOKENS


def test_three_harmful_updates_earn_a_ban():
    head = rounds(START, 3, probed(0, gain=-0.1), *PEERS)
    assert (verdict(head, 0).reason, total(head, 0)) == ("harmful", 0)
    assert head.standings[key(0).hotkey].banned_until == 23


def test_a_trusted_hotkey_is_paid_its_claim_and_still_checked_for_harm():
    start = Head(make_run(scoring={"trusted": [key(0).hotkey, key(1).hotkey]}))
    head = decide(start, [probed(0, None), probed(1, None, gain=-0.1)])
    assert (verdict(head, 0).credit, verdict(head, 1).reason) == (ROUND_TOKENS, "harmful")
    assert "The run trusts your hotkey." in words(head, 0)
    beside_strangers = decide(start, [probed(0, 0.0), probed(2), probed(3), probed(4, 0.0)])
    assert [total(beside_strangers, uid) for uid in (0, 2, 4)] == [ROUND_TOKENS, ROUND_TOKENS, 0]


@pytest.mark.parametrize(
    ("sequences", "fault"),
    [(29, "bad_block_list"), (30, None), (120, None), (121, "bad_block_list")],
)
def test_a_claims_batches_must_lie_within_the_runs_bounds(sequences, fault):
    run = make_run(training={"min_batch_size": 2, "max_batch_size": 8})
    claim = (Stretch(block=1, steps=15, sequences=sequences),)
    manifest = Manifest(
        run=run.id, round=1, signer=key(0).hotkey, parent=run.id, claim=claim, pieces=()
    )
    assert Rules.of(run, 1).manifest_fault(Head(run), arrival(0), manifest) == fault


def test_figures_may_differ_a_little_but_not_by_a_slant():
    check, ours = check_findings, [probed(uid, 1.0) for uid in range(8)]
    check([probed(uid, 1.0 + 0.05 * (-1) ** uid) for uid in range(8)], ours)
    for slant in ({"effect": 1.2}, {"gain": 0.0}, {"curvature": 0.03}, {"effect": None}):
        with pytest.raises(Malformed, match="UID 0"):
            check([probed(0, **{"effect": 1.0} | slant), *ours[1:]], ours)
    with pytest.raises(Malformed, match="lean one way"):
        check([probed(uid, 1.06) for uid in range(8)], ours)


@pytest.mark.parametrize("good_rounds", [0, 2, 30])
@pytest.mark.parametrize("batch", [16, 80, 4096])
@pytest.mark.parametrize("peers", [1, 3])
def test_a_huge_claim_without_work_sets_no_norm_and_takes_no_pay(good_rounds, batch, peers):
    honest, random = PEERS[:peers], Random(batch)
    head = rounds(START, good_rounds, probed(0), *honest)
    for _ in range(10):
        idle = probed(0, random.gauss(0, ERROR), batch=batch, gain=0, norm=1e-4)
        head = decide(head, [idle, *honest])
        assert (verdict(head, 1).reason, verdict(head, 1).credit) == ("accepted", ROUND_TOKENS)
        assert verdict(head, 1).factor > 0.85 * FACTOR_UNIT / peers
    assert total(head, 0) <= good_rounds * ROUND_TOKENS


def test_small_proven_claims_do_not_vouch_for_a_huge_one_before_them():
    head = decide(START, [probed(0, 0.0, batch=4096), *PEERS])
    assert total(rounds(head, 20, probed(0), *PEERS), 0) <= 20 * ROUND_TOKENS


@pytest.mark.parametrize("effect", [3.0, 1.0])
def test_a_miner_that_really_speeds_up_is_soon_weighed_and_paid_for_it(effect):
    peers = [probed(uid, effect) for uid in (1, 2, 3)]
    head = rounds(START, 10, probed(0, effect), *peers)
    head = rounds(head, 10, probed(0, effect / 4, batch=64), *peers)
    assert verdict(head, 0).factor / verdict(head, 1).factor == pytest.approx(16)
    assert total(head, 0) >= (10 + 8 * 16) * ROUND_TOKENS


def test_a_step_that_was_rolled_back_is_retried_shorter_until_the_updates_are_short_again():
    swollen = [probed(1), probed(2, norm=4), probed(3, norm=4)]
    head, norms = decide(START, swollen, outcome=Outcome.ROLLED_BACK), []
    for rise in (1, -1, -1):
        norms.append((head := decide(head, swollen, loss_rise=rise)).norm / NORM_UNIT)
    assert norms == pytest.approx([2, 1.4, 1.54], abs=1e-3)
    assert verdict(head, 2).reason == "clipped"
    assert decide(decide(head, PEERS), swollen).norm == 4 * NORM_UNIT
