import pytest
from pydantic import ValidationError

from node.protocol.commitment import NIL, Commitment, Pointer
from node.protocol.run import Run
from node.protocol.schedule import Schedule
from node.protocol.spec import RAO_PER_TAO, ValidatorSpec
from node.protocol.subnet import Neuron, Subnet, commitment_for
from node.protocol.tally import (
    named_by_majority,
    offering,
    tally,
)
from tests.support import ZEROS, key, make_run

A, B = "a" * 64, "b" * 64
RUN = make_run(validators=(0, 1, 2))


def voter(uid, stake, vote=None, decided=None, permit=True, written=0):
    slot = Commitment(
        "0" * 16, ZEROS, True, vote=vote and Pointer(*vote), decided=decided and Pointer(*decided)
    )
    return Neuron(uid, key(uid).hotkey, "", 0, stake * RAO_PER_TAO, permit, 0, slot, written)


def at_tally(number, *neurons, block_hash=ZEROS):
    return Subnet(RUN.round(number).tally, block_hash, neurons)


def with_rules(**rules):
    validators = ValidatorSpec(first=[key(0).hotkey], **rules)
    return Run.seal(RUN.spec.model_copy(update={"validators": validators}))


def test_more_than_half_of_the_stake_decides():
    subnet = at_tally(9, voter(0, 51, (9, A)), voter(1, 25, (9, B)), voter(2, 24, (9, B)))
    assert tally(RUN, subnet, 9) == Pointer(9, A)


def test_exactly_half_does_not():
    assert tally(RUN, at_tally(9, voter(0, 5, (9, A)), voter(1, 5, (9, B))), 9) is None


@pytest.mark.parametrize(
    ("vote", "counts"), [((9, NIL), True), ((5, B), True), ((4, B), False), ((99, B), False)]
)
def test_above_a_floor_only_a_recent_vote_keeps_stake_in_the_count(vote, counts):
    subnet = at_tally(9, voter(0, 1, (9, A)), voter(1, 9, vote))
    assert (tally(with_rules(min_deciding_stake=1), subnet, 9) is None) == counts


@pytest.mark.parametrize(
    ("last_votes", "decides"),
    [((5, 5), False), ((5, 6), False), ((5, 50), False), ((5, 99), True), ((98, 99), True)],
)
def test_by_default_a_minority_never_comes_to_decide_alone(last_votes, decides):
    others = (voter(uid, 1, (number, A)) for uid, number in enumerate(last_votes, 1))
    assert bool(tally(RUN, at_tally(99, voter(0, 1, (99, A)), *others), 99)) == decides


def test_validators_that_left_one_by_one_while_the_rest_went_on_do_not_count():
    gone = (voter(uid, 1, (10 * uid, B)) for uid in range(2, 9))
    staying = [voter(uid, 1, (99, A)) for uid in range(2)]
    assert tally(RUN, at_tally(99, *staying, *gone), 99)


def test_nil_votes_decide_nothing():
    assert tally(RUN, at_tally(9, voter(0, 1, (9, NIL))), 9) is None


def test_the_first_validators_count_before_they_have_voted():
    assert tally(RUN, at_tally(1, voter(7, 1, (1, A)), voter(0, 9)), 1) is None
    assert tally(RUN, at_tally(5, voter(7, 1, (5, A)), voter(0, 9)), 5) is None
    assert tally(with_rules(min_deciding_stake=1), at_tally(5, voter(7, 1, (5, A)), voter(0, 9)), 5)


@pytest.mark.parametrize(
    ("run", "permit"),
    [
        (RUN, False),
        (with_rules(min_stake=10), True),
        (with_rules(min_deciding_stake=10), True),
        (with_rules(allowed=[key(0).hotkey]), True),
    ],
)
def test_permit_stake_floors_and_the_allowed_list_each_bind(run, permit):
    assert tally(RUN, at_tally(9, voter(1, 9, (9, A))), 9)
    assert tally(run, at_tally(9, voter(1, 9, (9, A), permit=permit)), 9) is None


def test_the_validators_order_changes_with_the_block_and_puts_the_active_first():
    neurons = voter(0, 1, (8, A)), voter(1, 1, (8, A)), voter(2, 1, (1, A))
    orders = {
        tuple(n.uid for n in offering(RUN, at_tally(9, *neurons, block_hash=str(h)), 9))
        for h in range(20)
    }
    assert orders == {(0, 1, 2), (1, 0, 2)}


def test_after_pruning_a_standing_vote_and_a_named_record_add_up():
    in_time = RUN.round(9).tally
    neurons = (
        voter(0, 1, (9, A), (8, B), written=in_time),
        voter(1, 1, (10, NIL), (9, A)),
        voter(2, 1, (8, B)),
    )
    assert named_by_majority(RUN, at_tally(30, *neurons)) == Pointer(9, A)


def test_after_pruning_late_votes_and_a_minoritys_word_do_not_count():
    late = RUN.round(9).tally + 1
    honest = [voter(uid, 1, (9, A), (8, B), written=late) for uid in (0, 1)]
    assert named_by_majority(RUN, at_tally(10, *honest, voter(2, 1, (10, A), (10, A)))) == Pointer(
        8, B
    )


def test_another_runs_commitment_is_ignored():
    raw = Commitment("ab" * 8, ZEROS).encode()
    assert commitment_for("ab" * 32, raw) and not commitment_for(ZEROS, raw)


def test_every_block_belongs_to_the_round_whose_tally_comes_next():
    schedule = Schedule(start_block=50)
    assert [schedule.round_at(block).number for block in (0, 50, 135, 136)] == [1, 1, 1, 2]
    assert schedule.round(2).opens == schedule.round(1).tally == 136


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"train_blocks": 18}, "at least 60"), ({"deliver_blocks": 154}, "forgets")],
)
def test_a_schedule_that_the_chain_cannot_carry_is_refused(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        Schedule(**fields)
