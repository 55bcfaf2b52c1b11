"""Who is paid what. A record reviews and pays the updates of the one before it."""

from math import sqrt
from random import Random

import pytest

from node.protocol.explanation import explain
from node.protocol.head import Head
from node.protocol.record import Outcome
from node.protocol.rewards import weights
from node.protocol.units import FACTOR_UNIT, MICRO
from tests.support import ERROR, ROUND_TOKENS, decide, key, make_run, probed, settled, verdict

START = Head(make_run())
PEERS = [probed(1), probed(2), probed(3)]


def rounds(head, count, *findings):
    for _ in range(count):
        head = decide(head, findings)
    return head


def total(head, uid):
    """The UID's credit, once the head's own updates are reviewed too."""
    standing = settled(head).standings.get(key(uid).hotkey)
    return standing.credit if standing else 0


def result(head, uid):
    return verdict(settled(head), uid).review.result


def lines(head, uid):
    record = head.record.body
    return explain(record, next(e for e in record.entries if e.finding.uid == uid)).lines()


def unprobed(finding):
    return finding.model_copy(update={"probe": None})


def test_clear_work_is_averaged_at_once_and_paid_a_round_later():
    head = decide(START, PEERS)
    assert (verdict(head, 1).credit, verdict(head, 1).factor) == (0, FACTOR_UNIT // 3)
    assert lines(head, 1)[0].startswith("round 1: SUCCESS (grace). No credit yet.")
    assert lines(head, 1)[2].startswith("Still to judge: the work behind this round's 7,680 tokens")
    assert lines(decide(head, PEERS), 1)[0] == (
        "round 2: SUCCESS (accepted). Credited with all 7,680 tokens claimed in round 1. "
        "Your recent rounds prove the work. Your share of the pay is 33.3%."
    )


def test_the_last_round_is_judged_and_paid_by_a_record_of_its_own():
    head = rounds(Head(make_run(rounds=2)), 2, *PEERS)
    assert head.is_trained and head.is_checkpoint and not head.final
    closed = settled(head)
    assert closed.final and not closed.is_checkpoint and total(head, 1) == 2 * ROUND_TOKENS


def test_weak_evidence_is_averaged_at_once_and_paid_in_arrears():
    weak = [probed(uid, 0.35) for uid in range(3)]
    head = rounds(START, 5, *weak)
    assert (verdict(head, 0).reason, verdict(head, 0).factor) == ("grace", FACTOR_UNIT // 3)
    assert "Your claims of 30,720 tokens are paid once the work is proven" in lines(head, 0)[0]
    head = rounds(head, 7, *weak)
    assert weights(head.record.body) == {} and "Your work is proven" in lines(head, 0)[0]
    assert verdict(decide(head, weak), 0).credit == 12 * ROUND_TOKENS


def test_an_update_without_work_keeps_its_miner_out_until_two_have_passed():
    head, reasons = decide(START, [probed(0, 0.0), *PEERS]), []
    for _ in range(3):
        reasons.append(verdict(head := decide(head, [probed(0), *PEERS]), 0).reason)
    assert reasons == ["unproven", "probation", "accepted"] and total(head, 0) == 3 * ROUND_TOKENS


def test_good_rounds_do_not_pay_for_an_idle_one():
    head = decide(rounds(START, 10, probed(0), *PEERS), [probed(0, 0.0), *PEERS])
    assert (result(head, 0), total(head, 0)) == ("unproven", 10 * ROUND_TOKENS)


@pytest.mark.parametrize("good", [1, 10])
@pytest.mark.parametrize(
    ("evidence", "found"), [(1.9, "unproven"), (2.0, "passed"), (2.9, "passed"), (3.3, "passed")]
)
def test_one_weak_round_undoes_a_proof_only_without_signs_of_work(good, evidence, found):
    head = rounds(START, good, probed(0), *PEERS)
    assert result(decide(head, [probed(0, evidence * ERROR), *PEERS]), 0) == found


@pytest.mark.parametrize(
    ("evidence", "reason"), [(1.9, "unproven"), (2.0, "grace"), (3.9, "grace")]
)
def test_a_weak_first_round_refutes_a_newcomer_only_without_signs_of_work(evidence, reason):
    head = rounds(START, 2, probed(0, evidence * ERROR), *PEERS)
    assert (verdict(head, 0).reason, verdict(head, 0).credit) == (reason, 0)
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


@pytest.mark.parametrize("seed", range(5))
def test_three_quarters_of_the_work_is_found_out_under_a_noisy_proof(seed):
    random, head = Random(seed), START
    for _ in range(30):
        effects = [2.5 * sqrt(0.75), *[2.5] * 4]
        head = decide(head, [probed(u, random.gauss(e, ERROR)) for u, e in enumerate(effects)])
    assert total(head, 0) <= 1.1 * 0.75 * total(head, 1) == 1.1 * 0.75 * 30 * ROUND_TOKENS


def test_getting_refuted_does_not_wipe_out_what_was_overpaid():
    weak_peers, head = [probed(uid, 1.2) for uid in (1, 2, 3)], START
    for _ in range(8):
        head = rounds(head, 3, probed(0, 1.2 * sqrt(0.4)), *weak_peers)
        head = decide(head, [probed(0, -0.2), *weak_peers])
    assert total(head, 0) <= 1.1 * 0.3 * total(head, 1)


def test_a_miner_is_told_why_it_is_paid_less():
    head = settled(decide(START, [probed(0, 2.2), *PEERS]))
    assert "fit their assigned data 80% as well as your peers' do" in lines(head, 0)[0]


def test_a_crowd_of_imitators_does_not_lower_the_standard():
    head = rounds(START, 10, *PEERS, *(probed(uid, 1.5) for uid in range(4, 10)))
    assert total(head, 1) == 10 * ROUND_TOKENS and total(head, 4) < 0.05 * total(head, 1)


def test_one_miner_of_four_does_not_raise_the_standard():
    assert total(rounds(START, 10, probed(0, 9.0), *PEERS), 1) == 10 * ROUND_TOKENS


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


@pytest.mark.parametrize(("batch", "least", "most"), [(4, 1, 1), (12, 0, 0.6)])
def test_a_slow_miner_is_paid_for_the_steps_that_its_momentum_delays(batch, least, most):
    """Five steps of the reference model show 0.81 of the strength of fifteen."""
    strong_peers = [probed(uid, 6.0) for uid in (1, 2, 3)]
    effect = 0.81 * 6.0 * sqrt(60 / (5 * batch))
    head = rounds(START, 40, probed(0, effect, steps=5, batch=batch), *strong_peers)
    assert least <= total(head, 0) / total(head, 1) * 60 / (5 * batch) <= most


@pytest.mark.parametrize("is_honest", [False, True])
def test_lucky_evidence_does_not_prove_a_claim_of_twenty_times_the_work(is_honest):
    """Three lucky rounds add up to proof of some work. Full work would show an effect of 0.6."""
    head, peers = rounds(START, 2, probed(0), *PEERS), [probed(uid) for uid in (1, 2, 3)]
    for effect in [0.1, 0.5, 0.5, 0.5, *[0.62 if is_honest else 0.1] * 16]:
        head = decide(head, [probed(0, effect, batch=80), *peers])
        assert is_honest or verdict(head, 0).share <= 0.4 * FACTOR_UNIT  # Twice a peer's.
    # The first of the large claims showed nothing, and rested on the small ones.
    assert total(head, 0) == (2 + 19 * 20 * is_honest) * ROUND_TOKENS


@pytest.mark.parametrize("miners", [2, 4])
@pytest.mark.parametrize("effect", [0.25, 0.5, 1.0, 3.0])
@pytest.mark.parametrize("seed", range(4))
def test_noise_does_not_reach_equal_miners_pay(miners, effect, seed):
    random, head = Random(seed), START
    for number in range(1, 31):
        head = decide(head, [probed(uid, random.gauss(effect, ERROR)) for uid in range(miners)])
        assert len(head.record.body.accepted) == miners
        if number in (10, 30):
            assert len({total(head, uid) for uid in range(miners)}) == 1
    assert total(head, 0) == 30 * ROUND_TOKENS


def test_a_few_proven_tokens_never_shut_out_the_rest():
    large = [probed(uid, 0.1, batch=1228) for uid in (1, 2, 3)]
    head = rounds(Head(make_run(training={"batch_size": 1228})), 8, probed(0, 6.0, steps=1), *large)
    assert [verdict(head, uid).status for uid in range(4)] == ["SUCCESS"] * 4
    assert verdict(head, 0).factor < FACTOR_UNIT / 1000
    assert weights(head.record.body) == {}


def test_a_claim_that_nobody_had_time_to_probe_is_paid_with_the_next_that_passes():
    head = rounds(rounds(START, 2, probed(0), *PEERS), 3, unprobed(probed(0)), *PEERS)
    assert (verdict(head, 0).reason, total(head, 0)) == ("accepted", 2 * ROUND_TOKENS)
    assert "which the validators had no time to probe" in lines(head, 0)[0]
    assert total(decide(head, [probed(0), *PEERS]), 0) == 6 * ROUND_TOKENS
    assert total(decide(head, [probed(0, 0.0), *PEERS]), 0) == 2 * ROUND_TOKENS


def test_the_last_record_pays_proven_miners_what_was_never_probed():
    head = decide(decide(Head(make_run(rounds=2)), PEERS), [*map(unprobed, PEERS)])
    assert total(head, 1) == 2 * ROUND_TOKENS


@pytest.mark.parametrize("figures", [{"curvature": 0.6}, {"gain": -0.003}])
def test_a_miner_whose_update_overshot_or_did_not_help_counts_for_little(figures):
    head = rounds(START, 2, probed(0, **figures), *PEERS)
    assert verdict(head, 0).factor < 0.1 * verdict(head, 1).factor
    assert verdict(head, 0).credit == ROUND_TOKENS


def test_three_harmful_updates_earn_a_ban():
    head = rounds(START, 4, probed(0, gain=-0.1), *PEERS)
    assert (verdict(head, 0).reason, total(head, 0)) == ("harmful", 0)
    assert head.standings[key(0).hotkey].banned_until == 24


def test_updates_that_had_a_round_rolled_back_are_not_paid_for_it():
    swollen = [probed(uid, gain=0.0, curvature=1.0) for uid in (2, 3)]
    head = decide(rounds(START, 2, *PEERS), [probed(1), *swollen], outcome=Outcome.ROLLED_BACK)
    assert [result(head, uid) for uid in (1, 2, 3)] == ["passed", "overshot", "overshot"]
    assert [total(head, uid) // ROUND_TOKENS for uid in (1, 2, 3)] == [3, 2, 2]


def unsure(uid, gain, gain_error, curvature, curvature_error, effect=3.0):
    finding = probed(uid, effect, gain=gain, curvature=curvature)
    errors = {"gain_error": gain_error, "curvature_error": curvature_error}
    errors = {name: round(error * MICRO) for name, error in errors.items()}
    return finding.model_copy(update={"probe": finding.probe.model_copy(update=errors)})


@pytest.mark.parametrize("effect", [3.0, None])
def test_nobody_is_blamed_for_a_rollback_when_the_updates_differ_by_chance(effect):
    """The probes are those of two honest partners, on data that had no more to teach."""
    start = Head(make_run(scoring={"test_work": bool(effect)}))
    pair = [
        unsure(0, -0.018865, 0.018282, 0.109425, 0.045788, effect),
        unsure(1, 0.007470, 0.011783, 0.102964, 0.031248, effect),
    ]
    before = rounds(start, 2, probed(0, effect), probed(1, effect))
    head = decide(before, pair, outcome=Outcome.ROLLED_BACK, loss_rise=103_371)
    assert total(head, 0) == total(head, 1) == 3 * ROUND_TOKENS
    assert decide(head, pair).norm == head.norm // 2


@pytest.mark.parametrize("curvature", [0.05, 0.1, 0.2, 0.4, 1.0])
def test_trusted_partners_lose_no_pay_to_a_rate_that_is_too_high(curvature):
    start, random = Head(make_run(scoring={"test_work": False})), Random(0)
    for _ in range(50):
        pair = [
            unsure(uid, random.gauss(0.01, 0.01), 0.01, random.gauss(curvature, 0.03), 0.03, None)
            for uid in (0, 1)
        ]
        head = decide(start, pair, outcome=Outcome.ROLLED_BACK)
        assert total(head, 0) == total(head, 1) == ROUND_TOKENS


def test_damage_that_only_some_texts_show_is_no_excuse_for_a_rollback():
    """Such damage has large errors of its own."""
    before = rounds(START, 2, probed(0), *PEERS)
    one = decide(before, [unsure(0, 0, 1, 5, 5), *PEERS], outcome=Outcome.ROLLED_BACK)
    assert result(one, 0) == "harmful"
    most = [unsure(uid, 0, 1, 5, 5) for uid in (0, 2, 3)]
    assert result(decide(before, [probed(1), *most], outcome=Outcome.ROLLED_BACK), 0) == "overshot"


def test_a_trusted_hotkey_is_paid_its_claim_and_still_checked_for_harm():
    start = Head(make_run(scoring={"trusted": [key(0).hotkey, key(1).hotkey]}))
    head = rounds(start, 2, probed(0, None), probed(1, None, gain=-0.1))
    assert (verdict(head, 0).credit, verdict(head, 1).reason) == (ROUND_TOKENS, "harmful")
    assert "The run trusts your hotkey." in lines(head, 0)[0]
    beside_strangers = decide(start, [probed(0, 0.0), probed(2), probed(3), probed(4, 0.0)])
    assert [total(beside_strangers, uid) for uid in (0, 2, 4)] == [ROUND_TOKENS, ROUND_TOKENS, 0]


def test_a_run_that_tests_no_work_pays_every_claim():
    head = rounds(Head(make_run(scoring={"test_work": False})), 3, probed(0, None), probed(1, None))
    assert total(head, 0) == total(head, 1) == 3 * ROUND_TOKENS
