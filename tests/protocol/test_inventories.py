"""An exhaustive model of how validators agree on what arrived, on the real rules."""

from functools import cache
from itertools import product

import pytest

from node.protocol.errors import Malformed
from node.protocol.inventories import Inventories, step_ends
from node.protocol.messages import Endorsement, Inventory
from node.protocol.schedule import Schedule
from node.protocol.wire import digest_of, seal
from tests.support import ZEROS

HOLDS, LACKS = (7,), ()


class Pen:
    """Signs with a hash, as the model would spend most of its time on sr25519."""

    def __init__(self, letter):
        self.hotkey = letter * 48

    def sign(self, message):
        return digest_of(self.hotkey.encode(), message).encode()


def verify(hotkey, message, signature):
    return Pen(hotkey[0]).sign(message) == signature


A, B, X, Y, STRANGER = map(Pen, "ABXYZ")
ONE_LIAR = {A.hotkey: 1, B.hotkey: 1, X.hotkey: 1}
TWO_LIARS = {A.hotkey: 30, B.hotkey: 25, X.hotkey: 23, Y.hotkey: 22}


def inventory(pen, uids, number=1):
    return Inventory(run=ZEROS, round=number, signer=pen.hotkey, uids=uids)


@cache
def line(author, uids, *endorsers, number=1, of=None):
    signed = seal(inventory(author, uids, number), author)
    stamp = {"run": ZEROS, "round": number, "inventory": of or signed.digest}
    words = [seal(Endorsement(**stamp, signer=pen.hotkey), pen).raw for pen in endorsers]
    return b"\t".join([signed.raw, *words])


def hear(node, message, step):
    for found in node.check(message, step):
        node.accept(*found)


def outcomes(stakes, steps, holdings):
    """Whether A and B take the update for absent, after each thing that X and Y could do.

    X may show each of its two possible inventories to each of them, in any step or never.
    """
    endorsers = [Y] if Y.hotkey in stakes else []
    for plan in product(range(steps + 1), repeat=4):
        nodes = [
            Inventories(inventory(pen, uids), stakes, pen, verify)
            for pen, uids in zip((A, B), holdings, strict=True)
        ]
        for step in range(1, steps + 1):
            for node, message in zip(nodes, [n.message(step) for n in nodes[::-1]], strict=True):
                hear(node, message, step)
            for (node, uids), when in zip(product(nodes, (HOLDS, LACKS)), plan, strict=True):
                if when == step:
                    try:
                        hear(node, line(X, uids, *endorsers), step)
                    except Malformed:
                        assert step > 1 + len(endorsers)
        yield tuple(bool(node.absent(HOLDS)) for node in nodes)


def steps_for(stakes, share_blocks=60):
    return len(step_ends(Schedule(share_blocks=share_blocks).round(1), stakes))


@pytest.mark.parametrize("stakes", [ONE_LIAR, TWO_LIARS])
@pytest.mark.parametrize(
    ("holdings", "possible"),
    [
        ((HOLDS, HOLDS), {(False, False)}),
        ((LACKS, LACKS), {(True, True)}),
        ((LACKS, HOLDS), {(False, False), (True, True)}),
    ],
)
def test_honest_validators_agree_and_liars_cannot_overrule_them(stakes, holdings, possible):
    assert set(outcomes(stakes, steps_for(stakes.values()), holdings)) == possible


@pytest.mark.parametrize("stakes", [ONE_LIAR, TWO_LIARS])
def test_with_one_step_less_the_liars_could_set_them_apart(stakes):
    assert (True, False) in outcomes(stakes, steps_for(stakes.values()) - 1, (LACKS, HOLDS))


@pytest.mark.parametrize(
    ("stakes", "share_blocks", "steps"),
    [
        ([], 8, 1),
        ([5], 8, 1),
        ([5, 5], 8, 1),
        ([1] * 12, 60, 6),
        ([1] * 12, 8, 2),
        ([9, 1, 1], 60, 3),
    ],
)
def test_there_is_a_step_more_than_liars_as_far_as_they_fit(stakes, share_blocks, steps):
    assert steps_for(stakes, share_blocks) == steps


@pytest.mark.parametrize(
    "message",
    [
        line(X, LACKS),
        line(X, LACKS, X),
        line(X, LACKS, Y, Y),
        line(X, LACKS, STRANGER),
        line(STRANGER, LACKS, X, Y),
        line(X, LACKS, Y, number=2),
        line(X, LACKS, Y, of=ZEROS),
        line(X, LACKS, Y).replace(Y.hotkey.encode(), B.hotkey.encode()),
        b"\n".join([line(X, LACKS, Y)] * 9),
        b"\n",
        b"\xff",
    ],
    ids=range(11),
)
def test_the_second_step_takes_only_what_two_validators_have_signed(message):
    node = Inventories(inventory(A, HOLDS), TWO_LIARS, A, verify)
    assert node.check(line(X, LACKS, Y), 2)
    with pytest.raises(Malformed):
        node.check(message, 2)


def test_a_restarted_validator_does_not_sign_an_inventory_twice():
    restarted, other = (Inventories(inventory(p, HOLDS), TWO_LIARS, p, verify) for p in (A, B))
    hear(restarted, line(X, LACKS, A), 2)
    assert [found.body.signer for found, _ in other.check(restarted.message(2), 2)] == [X.hotkey]
