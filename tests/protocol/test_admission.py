from collections import Counter

import pytest

from node.chain.keys import verify
from node.protocol.accusations import convict
from node.protocol.errors import Malformed
from node.protocol.messages import Attestation, Manifest, Stretch
from node.protocol.record import Head
from node.protocol.v1.admission import exclusions, manifest_fault
from node.protocol.v1.agreement import check_findings
from node.protocol.wire import seal
from tests.support import ZEROS, arrival, decide, key, make_run, probed

START = Head(make_run(scoring={"max_updates": 2}))
CLAIMED = probed(0).model_copy(update={"claim": (Stretch(block=120, steps=15),)})
PARENT = decide(decide(START, []), [CLAIMED], aggregate=("a" * 64,))  # Round 2: blocks 101 to 201.


def fault(claim, uid=0, number=3, **changes):
    fields = {
        "run": START.run.id,
        "round": number,
        "signer": key(uid).hotkey,
        "parent": PARENT.digest,
    }
    stretches = tuple(Stretch(block=block, steps=steps) for block, steps in claim)
    return manifest_fault(
        PARENT, number, arrival(uid), Manifest(**fields | changes, claim=stretches, pieces=())
    )


def test_fresh_ascending_blocks_within_the_allowance_pass():
    assert fault([(121, 5), (261, 10)]) is None
    assert fault([(101, 1)], uid=1) is None


@pytest.mark.parametrize(
    "claim",
    [[], [(120, 1)], [(130, 1), (130, 1)], [(131, 1), (130, 1)], [(262, 1)], [(130, 8), (131, 8)]],
    ids=[
        "empty",
        "claimed before",
        "repeated",
        "descending",
        "after the deadline",
        "too many steps",
    ],
)
def test_a_bad_block_list_fails(claim):
    assert fault(claim) == "bad_block_list"


def test_blocks_from_before_the_parents_round_are_too_old():
    assert fault([(100, 1)], uid=1) == "bad_block_list"


def test_void_rounds_add_to_the_allowance_up_to_a_bound():
    assert fault([(130, 30)], number=4) is None
    assert fault([(130, 46)], number=9) == "bad_block_list"


@pytest.mark.parametrize("change", [{"parent": ZEROS}, {"run": ZEROS}, {"round": 2}])
def test_an_update_for_something_else_is_stale(change):
    assert fault([(130, 1)], **change) == "stale_parent"


def test_committing_a_peers_manifest_fails():
    assert fault([(130, 1)], signer=key(1).hotkey) == "bad_manifest"


def test_the_cap_picks_every_hotkey_equally_often():
    passed_over = Counter(
        k for seed in range(2000) for k in exclusions(START, 1, str(seed), "abcde", set())
    )
    assert passed_over.total() == 6000
    assert all(1120 < passed_over[hotkey] < 1280 for hotkey in "abcde")


def test_only_a_signed_wrong_piece_of_the_parent_convicts():
    def accusation(signer=1, **changes):
        fields = {"record": PARENT.digest, "index": 0, "piece": ZEROS} | changes
        return seal(
            Attestation(run=ZEROS, round=2, signer=key(1).hotkey, **fields), key(signer)
        ).raw.decode()

    assert convict(PARENT, accusation(), verify) == key(1).hotkey
    for framed in (
        accusation(piece="a" * 64),
        accusation(record=ZEROS),
        accusation(index=1),
        accusation(signer=2),
    ):
        with pytest.raises(Malformed):
            convict(PARENT, framed, verify)


def test_a_checker_bounds_both_the_error_and_the_bias_of_a_proposer():
    ours = [probed(uid, 0.5) for uid in range(8)]
    check_findings([probed(uid, 0.5 + 0.03 * (-1) ** uid) for uid in range(8)], ours)
    with pytest.raises(Malformed, match="UID 0 are off"):
        check_findings([probed(0, 0.56), *ours[1:]], ours)
    with pytest.raises(Malformed, match="UID 0 are off"):
        check_findings([probed(0, [0.3, 0.7, 0.5, 0.5]), *ours[1:]], ours)
    with pytest.raises(Malformed, match="lean one way"):
        check_findings([probed(uid, 0.53) for uid in range(8)], ours)
    with pytest.raises(Malformed, match="wrong norm for UID 0"):
        check_findings([probed(0, 0.5, norm=2), *ours[1:]], ours)


def test_a_conviction_does_not_pull_in_a_miner_that_was_told_not_to_upload():
    before = exclusions(START, 1, ZEROS, "abcde", set())
    convicted = next(hotkey for hotkey in "abcde" if hotkey not in before)
    assert exclusions(START, 1, ZEROS, "abcde", {convicted}) == before | {convicted: "banned"}
