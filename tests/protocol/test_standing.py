"""Statuses, bans and standing, from one round to the next."""

from hypothesis import given
from hypothesis import strategies as st

from node.protocol.explanation import explain
from node.protocol.messages import Presence
from node.protocol.reasons import MEANINGS, Reason, Status
from node.protocol.rewards import weights
from node.protocol.verdicts.admission import exclusions
from tests.protocol.test_verdicts import START, rounds
from tests.support import ZEROS, arrival, decide, key, probed, verdict

PEERS = [probed(1), probed(2)]


def test_every_uid_gets_the_first_status_that_fits():
    failed = arrival(1, manifest=ZEROS, obstacle=Reason.UNDELIVERED)
    head = decide(START, [probed(0), failed, arrival(2, presence=Presence.PAUSED), arrival(3)])
    assert head.metadata()["all_reduce_scores"] == {
        "0": "SUCCESS",
        "1": "FAIL",
        "2": "NON_PARTICIPATING",
        "3": "NOT_ALIVE",
    }


def test_mild_harm_counts_only_when_it_repeats():
    mild = probed(0, gain=-0.012)
    assert verdict(rounds(START, 3, mild), 0).status == Status.SUCCESS
    assert verdict(rounds(START, 5, mild), 0).reason == "harmful"


def test_three_strikes_ban_and_the_ban_expires():
    hotkey, head = key(0).hotkey, rounds(START, 5, probed(0))
    assert not exclusions(rounds(head, 3, probed(0, gain=-1)), 9, [hotkey])
    head = rounds(head, 4, probed(0, gain=-1))
    assert exclusions(head, 29, [hotkey]) == {hotkey: Reason.BANNED}
    assert not exclusions(head, 30, [hotkey])
    assert weights(head.record.body) == {}


def test_registering_again_does_not_end_a_ban():
    head = decide(
        decide(decide(START, [arrival(0)], convicts=[key(0).hotkey]), []),
        [arrival(0, registered=99)],
    )
    assert exclusions(head, 4, [key(0).hotkey])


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
    effect=st.floats(-1, 4),
    gain=st.floats(-0.05, 0.05),
    obstacle=st.none() | st.sampled_from([r for r in Reason if MEANINGS[r].status is Status.FAIL]),
)
def test_whoever_is_not_paid_is_told_why_and_what_to_do(effect, gain, obstacle):
    finding = (
        arrival(0, manifest=ZEROS, obstacle=obstacle) if obstacle else probed(0, effect, gain=gain)
    )
    record = rounds(START, 2, finding, *PEERS).record.body
    told = explain(record, record.entries[0])
    text = "\n".join(told.lines())
    assert f"{told.status} ({told.reason})" in text
    assert told.credit > 0 or "To do: " in text
    assert ("outscored decoys" in text) == (obstacle is None)
