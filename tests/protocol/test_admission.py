from collections import Counter

import pytest

from node.chain.keys import verify
from node.protocol.accusations import convict
from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.protocol.messages import Attestation, Manifest, Stretch
from node.protocol.rules import Rules
from node.protocol.verdicts.admission import passed_over, probing_order
from node.protocol.wire import seal
from tests.support import ZEROS, arrival, decide, key, make_run, probed

START = Head(make_run(scoring={"max_updates": 2}))
CLAIMED = probed(0).model_copy(update={"claim": (Stretch(block=120, steps=15),)})
PARENT = decide(decide(START, []), [CLAIMED], aggregate=("a" * 64,))  # Round 2: blocks 102 to 203.


def fault(claim, uid=0, number=3, after=PARENT, **changes):
    fields = {
        "run": START.run.id,
        "round": number,
        "signer": key(uid).hotkey,
        "parent": after.digest,
    }
    stretches = tuple(Stretch(block=block, steps=steps) for block, steps in claim)
    return Rules.of(START.run, number).manifest_fault(
        after, arrival(uid), Manifest(**fields | changes, claim=stretches, pieces=())
    )


def test_fresh_ascending_blocks_within_the_allowance_pass():
    assert fault([(121, 5), (263, 10)]) is None
    assert fault([(102, 1)], uid=1) is None


@pytest.mark.parametrize(
    "claim",
    [[], [(120, 1)], [(130, 1), (130, 1)], [(131, 1), (130, 1)], [(264, 1)], [(130, 8), (131, 8)]],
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
    early = probed(1).model_copy(update={"claim": (Stretch(block=50, steps=15),)})
    attended = decide(decide(START, []), [early], aggregate=("a" * 64,))
    assert fault([(101, 1)], uid=1, after=attended) == "bad_block_list"
    assert fault([(102, 1)], uid=1, after=attended) is None


def test_void_rounds_add_to_the_allowance_up_to_a_bound():
    assert fault([(130, 30)], number=4) is None
    assert fault([(130, 46)], number=9) == "bad_block_list"


@pytest.mark.parametrize("change", [{"parent": ZEROS}, {"run": ZEROS}, {"round": 2}])
def test_an_update_for_something_else_is_stale(change):
    assert fault([(130, 1)], **change) == "stale_parent"


def test_committing_a_peers_manifest_fails():
    assert fault([(130, 1)], signer=key(1).hotkey) == "bad_manifest"


def test_the_cap_picks_every_hotkey_equally_often():
    sound, spec = [probed(uid) for uid in range(5)], START.run.spec
    left_out = Counter(
        k for seed in range(2000) for k in passed_over(spec, START, str(seed), sound)
    )
    assert left_out.total() == 6000
    assert all(1120 < left_out[finding.hotkey] < 1280 for finding in sound)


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


def test_doubtful_hotkeys_are_probed_first_but_a_crowd_of_them_starves_nobody():
    proven = [probed(uid) for uid in range(3)]
    head = decide(decide(Head(make_run()), proven), [*proven, *map(probed, range(3, 20))])
    order = [entry.finding.uid for entry in probing_order(head.record.body)]
    assert sorted(order) == list(range(20)) and sorted(order[1:6:2]) == [0, 1, 2]
