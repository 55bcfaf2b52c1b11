from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node.protocol.explanation import explain
from node.protocol.messages import Presence
from node.protocol.reasons import MEANINGS, Reason, Status
from node.protocol.record import Head
from node.protocol.rewards import weights
from node.protocol.units import FACTOR_UNIT
from node.protocol.v1.admission import exclusions
from node.protocol.v1.calibration import estimate_work, expected_rank
from node.protocol.v1.figures import Standing
from tests.support import ROUND_TOKENS, ZEROS, arrival, decide, key, make_run, probed, verdict

START = Head(make_run(scoring={"grace_rounds": 0}))
PEERS = [probed(1), probed(2)]
ranks = st.floats(-1, 1)


def rounds(head, count, *findings):
    for _ in range(count):
        head = decide(head, findings)
    return head


def total(head, uid):
    return head.standing(key(uid).hotkey, 0, Standing).credit


def test_every_uid_gets_the_first_status_that_fits():
    failed = arrival(1, manifest=ZEROS, obstacle=Reason.UNDELIVERED)
    head = decide(START, [probed(0), failed, arrival(2, presence=Presence.PAUSED), arrival(3)])
    assert head.metadata()["all_reduce_scores"] == {
        "0": "SUCCESS",
        "1": "FAIL",
        "2": "NON_PARTICIPATING",
        "3": "NOT_ALIVE",
    }


def test_an_oversized_update_is_clipped_against_the_median():
    head = decide(START, [probed(0, norm=300), *PEERS])
    assert verdict(head, 0).reason == "clipped"
    assert verdict(head, 0).factor / FACTOR_UNIT == pytest.approx(1.5 / 300 / 3)
    assert verdict(head, 1).factor == FACTOR_UNIT // 3


def test_weak_evidence_means_probation_and_then_credit_in_arrears():
    weak = [probed(uid, 0.15) for uid in range(3)]
    head = rounds(START, 4, *weak)
    assert (verdict(head, 0).reason, verdict(head, 0).factor, weights(head.record.body)) == (
        "probation",
        0,
        {},
    )
    head = decide(head, weak)
    assert (verdict(head, 0).status, verdict(head, 0).credit) == (Status.SUCCESS, 5 * ROUND_TOKENS)


def test_grace_averages_unproven_updates_equally_and_pays_nothing_yet():
    head = decide(
        Head(make_run()), [probed(0, 0.1), probed(1, 0.0, steps=5), probed(2, 0.1, gain=-0.5)]
    )
    assert [verdict(head, uid).reason for uid in range(3)] == ["grace", "grace", "harmful"]
    assert verdict(head, 0).factor == verdict(head, 1).factor == FACTOR_UNIT // 2
    assert weights(head.record.body) == {}


def test_grace_goes_on_until_somebody_is_proven():
    raw = [probed(uid, 0.03) for uid in range(3)]
    head = rounds(Head(make_run()), 12, *raw)
    assert verdict(head, 0).reason == "grace" and weights(head.record.body) == {}
    head = decide(head, [raw[0], probed(3, 0.9)])
    assert [entry.verdict.reason for entry in head.record.body.entries] == ["probation", "accepted"]
    assert verdict(decide(head, [raw[0], arrival(3)]), 0).reason == "probation"


def test_noise_is_not_paid_even_with_no_honest_peer_to_compare_with():
    random, head = Random(0), START
    for _ in range(200):
        head = decide(head, [probed(uid, random.gauss(0, 0.08)) for uid in range(5)])
    assert weights(head.record.body) == {}


def test_a_good_record_does_not_cover_for_a_miner_that_stops_working():
    head = decide(rounds(START, 10, probed(0), *PEERS), [probed(0, 0.0, error=0.05), *PEERS])
    assert (verdict(head, 0).reason, verdict(head, 0).credit) == ("unproven", 0)


def test_one_outlier_cannot_make_proven_honest_miners_fail():
    head = rounds(START, 20, probed(0, 1.0), *(probed(uid, 0.2) for uid in (1, 2, 3)))
    assert [verdict(head, uid).status for uid in (1, 2, 3)] == [Status.SUCCESS] * 3


def test_training_half_of_each_sequence_earns_under_half_though_the_mean_is_as_high():
    head = rounds(START, 10, probed(0, [0.7, 0.7, 0.1, 0.1]), probed(1, 0.4), probed(2, 0.4))
    assert total(head, 0) < total(head, 1) / 2


def test_mild_harm_counts_only_when_it_repeats():
    mild = probed(0, gain=-0.014)
    assert verdict(rounds(START, 2, mild), 0).status == Status.SUCCESS
    assert verdict(rounds(START, 4, mild), 0).reason == "harmful"


def test_three_strikes_ban_and_the_ban_expires():
    hotkey, head = key(0).hotkey, rounds(START, 5, probed(0))
    assert not exclusions(rounds(head, 2, probed(0, gain=-1)), 8, ZEROS, [hotkey], set())
    head = rounds(head, 3, probed(0, gain=-1))
    assert exclusions(head, 28, ZEROS, [hotkey], set()) == {hotkey: Reason.BANNED}
    assert not exclusions(head, 29, ZEROS, [hotkey], set())
    assert weights(head.record.body) == {}


def test_registering_again_does_not_end_a_ban():
    head = decide(
        decide(decide(START, [arrival(0)], convicts=[key(0).hotkey]), []),
        [arrival(0, registered=99)],
    )
    assert exclusions(head, 4, ZEROS, [key(0).hotkey], set())


@given(st.floats(0.01, 1), st.floats(0.01, 1), st.floats(0.05, 5))
def test_the_estimate_recovers_the_work_whatever_was_claimed(claimed, share, signal):
    rank = share * expected_rank(share * claimed, signal)
    assert estimate_work(rank, claimed, signal) == pytest.approx(share * claimed)


@given(st.integers(2, 5), st.floats(0.4, 3))
def test_splitting_a_machine_over_uids_gains_nothing(parts, signal):
    steps, whole = 15 // parts, expected_rank(1, signal)
    split = [
        probed(2 + i, min(1, 1.3 * expected_rank(steps / 15, signal)), steps=steps)
        for i in range(parts)
    ]
    head = rounds(START, 6, probed(0, whole), probed(1, whole), *split)
    assert sum(total(head, 2 + i) for i in range(parts)) <= 6 * ROUND_TOKENS


@given(
    history=st.lists(st.floats(-0.2, 1), max_size=5),
    now=st.lists(ranks, min_size=4, max_size=4),
    gain=st.floats(-0.03, 0.03),
    worse=st.lists(st.floats(0, 1), min_size=5, max_size=5),
    peer=st.floats(0, 1),
)
@settings(max_examples=400)
def test_doing_worse_on_any_measure_never_pays_more(history, now, gain, worse, peer):
    head, peers = START, [probed(1, peer), probed(2, peer)]
    for rank in history:
        head = decide(head, [probed(0, rank), *peers])
    lower = [max(-1, rank - drop) for rank, drop in zip(now, worse, strict=False)]
    better = decide(head, [probed(0, now, gain=gain), *peers])
    poorer = decide(head, [probed(0, lower, gain=gain - worse[4] / 50), *peers])
    assert verdict(poorer, 0).credit <= verdict(better, 0).credit


@given(st.integers(0, 2**32))
@settings(max_examples=4)
def test_a_miner_earns_the_same_however_often_it_is_sampled(seed):
    """Alone it is judged in every round. In a crowd over the cap, in one of two."""
    start, count = Head(make_run(scoring={"grace_rounds": 0, "max_updates": 2})), 300
    head, hotkeys = start, [key(uid).hotkey for uid in range(4)]
    for number in range(count):
        left_out = exclusions(head, number + 1, f"{seed} {number}", hotkeys, set())
        head = decide(
            head,
            [
                arrival(u, manifest=ZEROS, obstacle=left_out[k]) if k in left_out else probed(u)
                for u, k in enumerate(hotkeys)
            ],
        )
    always = total(rounds(start, count, probed(0)), 0)
    assert sum(total(head, uid) for uid in range(4)) == 4 * always
    assert all(total(head, uid) == pytest.approx(always, rel=0.2) for uid in range(4))


@given(
    st.lists(
        st.sampled_from(["stays", "new hotkey", "same hotkey again", "gone"]),
        min_size=3,
        max_size=3,
    )
)
def test_a_uid_that_changes_hands_inherits_nothing(fates):
    head = rounds(START, 3, probed(0), *PEERS)
    holders = [
        (
            uid,
            key(f"new {uid}" if fate == "new hotkey" else uid).hotkey,
            0 if fate == "stays" else 500,
        )
        for uid, fate in enumerate(fates)
        if fate != "gone"
    ]
    stayed = {uid for uid, fate in enumerate(fates) if fate == "stays"}
    assert set(weights(head.record.body, [arrival(*each) for each in holders])) == stayed
    after = decide(head, [arrival(*holder) for holder in holders])
    assert set(weights(after.record.body)) == stayed


@given(
    rank=ranks,
    gain=st.floats(-0.05, 0.05),
    obstacle=st.none() | st.sampled_from([r for r in Reason if MEANINGS[r].status is Status.FAIL]),
)
def test_whoever_is_not_paid_is_told_why_and_what_to_do(rank, gain, obstacle):
    finding = (
        arrival(0, manifest=ZEROS, obstacle=obstacle) if obstacle else probed(0, rank, gain=gain)
    )
    record = decide(START, [finding, *PEERS]).record.body
    told = explain(record, record.entries[0])
    text = "\n".join(told.lines())
    assert f"{told.status} ({told.reason})" in text
    assert told.credit > 0 or "To do: " in text
    assert ("rank statistic" in text) == (obstacle is None)


def test_an_update_that_does_not_help_hardly_waters_the_aggregate_down():
    gains = [0.2, 0.2, 0.19, 0.0]
    head = decide(Head(make_run()), [probed(uid, 0.0, gain=g) for uid, g in enumerate(gains)])
    verdicts = [verdict(head, uid) for uid in range(4)]
    assert {each.reason for each in verdicts} == {Reason.GRACE}
    assert [round(each.factor / verdicts[3].factor) for each in verdicts] == [16, 16, 16, 1]
