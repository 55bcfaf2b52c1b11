"""Chain weights, and what follows a hotkey that is swapped."""

import pytest

from node.protocol.accusations import convict
from node.protocol.head import Head
from node.protocol.messages import Attestation
from node.protocol.rewards import weights
from node.protocol.rules import Rules
from node.protocol.units import MICRO
from node.protocol.wire import seal
from tests.protocol.test_verdicts import PEERS, START, probed, rounds
from tests.support import ROUND_TOKENS, ZEROS, arrival, decide, key, make_run, settled


def shares(head, holders=None):
    return weights(head.record.body, holders)


def swapped(finding, name):
    return finding.model_copy(update={"hotkey": key(name).hotkey})


def later(head, *findings):
    return decide(head.after_swaps(findings), findings)


def test_a_newcomer_is_level_with_veterans_after_the_rounds_that_are_averaged():
    head = rounds(rounds(START, 30, *PEERS), 10, probed(0), *PEERS)
    assert shares(head)[0] < shares(head)[1]
    assert shares(rounds(head, 1, probed(0), *PEERS)) == dict.fromkeys(range(4), 0.25)


def test_one_round_of_work_is_paid_for_once_however_soon_its_miner_leaves():
    head, scores = decide(decide(START, [probed(0), *PEERS]), [arrival(0), *PEERS]), []
    while standing := head.standings[key(0).hotkey].score:
        scores.append(standing)
        head = decide(head, [arrival(0), *PEERS])
    assert sum(scores) == ROUND_TOKENS * MICRO


def test_weights_follow_a_swap_at_once_but_not_a_new_registration():
    head = rounds(START, 2, *PEERS)
    moved, taken = swapped(PEERS[0], "new"), arrival(2, key("other").hotkey, registered=9)
    assert shares(head, [moved, taken, PEERS[2]]) == {1: 0.5, 3: 0.5}


def test_two_uids_that_trade_hotkeys_each_keep_their_own_standing():
    head = settled(decide(decide(START, [probed(2)]), [probed(1), probed(2)]))
    traded = later(head, swapped(arrival(1), 2), swapped(arrival(2), 1))
    assert shares(traded) == shares(head) == pytest.approx({1: 1 / 3, 2: 2 / 3})


def test_an_update_is_reviewed_under_the_hotkey_that_its_uid_has_swapped_to():
    head = later(decide(START, PEERS), swapped(arrival(1), "new"), arrival(2, registered=9))
    assert [entry.verdict.credit for entry in head.record.body.entries] == [ROUND_TOKENS, 0]


def test_a_swap_does_not_escape_an_accusation():
    head = decide(START, PEERS, aggregate=(ZEROS,))
    about = {"run": head.run.id, "round": 1, "record": head.digest, "index": 0}
    wrong = seal(Attestation(signer=key(1).hotkey, piece="1" * 64, **about), key(1))
    after = head.after_swaps([swapped(PEERS[0], "new")])
    assert convict(after, wrong.raw.decode(), None) == key("new").hotkey


def test_no_number_of_swaps_takes_a_uid_off_the_owners_block_list():
    head = decide(Head(make_run(blocked=[key(1).hotkey])), [arrival(1)])
    for name in "abc":
        now = swapped(arrival(1), name)
        for parent in (head.after_swaps([now]), head := later(head, now)):
            left_out = Rules.of(head.run, 9).exclusions(parent, [now.hotkey])
            assert left_out == {now.hotkey: "blocked"}
