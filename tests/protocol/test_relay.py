"""An exhaustive model of how validators come to one set of findings, on the real rules."""

from functools import cache
from itertools import product

import pytest

from node.protocol.errors import Malformed
from node.protocol.figures import LIMIT, Probe, Trial, WorkTest
from node.protocol.messages import Endorsement
from node.protocol.relay import PAGE_BYTES, Relayed, step_ends
from node.protocol.reports import Report, Reports, Sighting, TrialReport, combined_trial
from node.protocol.units import MICRO
from node.protocol.wire import digest_of, seal
from tests.support import ZEROS

UID = 7


class Pen:
    """Signs with a hash, as the model would spend most of its time on sr25519."""

    def __init__(self, letter):
        self.hotkey = letter * 48

    def sign(self, message):
        return digest_of(self.hotkey.encode(), message).encode()


def verify(hotkey, message, signature):
    return Pen(hotkey[0]).sign(message) == signature


def probe(figure, error=MICRO):
    work = WorkTest(deviations=figure, effect=figure, effect_error=error)
    return Probe(work=work, gain=figure, gain_error=error, curvature=figure, curvature_error=error)


A, B, X, Y, STRANGER = map(Pen, "ABXYZ")
ONE_LIAR = {A.hotkey: 1, B.hotkey: 1, X.hotkey: 1}
TWO_LIARS = {A.hotkey: 30, B.hotkey: 25, X.hotkey: 23, Y.hotkey: 22}
HOLDS = Sighting(uid=UID, holds=True, probe=probe(LIMIT))
LACKS = Sighting(uid=UID, probe=probe(-LIMIT))


def report(pen, *sightings, number=1, **fields):
    stamp = {"run": ZEROS, "round": number, "signer": pen.hotkey, "parent": ZEROS}
    return Report(**stamp, sightings=sightings, **fields)


def validator(pen, stakes, own=None):
    node = Relayed(Report, ZEROS, 1, stakes, pen, verify)
    node.add_own(own or report(pen))
    return node


@cache
def line(author, sighting, *endorsers, number=1, of=None):
    signed = seal(report(author, sighting, number=number), author)
    stamp = {"run": ZEROS, "round": number, "statement": of or signed.digest}
    words = [seal(Endorsement(**stamp, signer=pen.hotkey), pen).raw for pen in endorsers]
    return b"\t".join([signed.raw, *words])


def hear(node, message, step):
    for found in node.check(message, step):
        node.accept(found)


def outcomes(stakes, steps, holdings):
    """What A and B find of the update, after each thing that X and Y could do.

    X may show each of two opposite reports to each of them, in any step or never.
    """
    endorsers = [Y] if Y.hotkey in stakes else []
    for plan in product(range(steps + 1), repeat=4):
        nodes = [
            validator(pen, stakes, report(pen, Sighting(uid=UID, holds=holds, probe=probe(figure))))
            for pen, holds, figure in zip((A, B), holdings, (1000, 3000), strict=True)
        ]
        for step in range(1, steps + 1):
            for node, other in zip(nodes, [n.message(step)[0] for n in nodes[::-1]], strict=True):
                hear(node, other, step)
            for (node, said), when in zip(product(nodes, (HOLDS, LACKS)), plan, strict=True):
                if when == step:
                    try:
                        hear(node, line(X, said, *endorsers), step)
                    except Malformed:
                        assert step > 1 + len(endorsers)
        found = [Reports(stakes, node.statements) for node in nodes]
        yield [(each.reporters, each.obstacle(UID), each.probe(UID)) for each in found]


def steps_for(stakes, blocks=30):
    return len(step_ends(range(blocks), stakes))


@pytest.mark.parametrize("stakes", [ONE_LIAR, TWO_LIARS])
@pytest.mark.parametrize(
    ("holdings", "possible"),
    [
        ((True, True), {None}),
        ((False, False), {"undelivered"}),
        ((False, True), {None, "undelivered"}),
    ],
)
def test_honest_validators_agree_and_liars_cannot_overrule_them(stakes, holdings, possible):
    obstacles = set()
    for ours, theirs in outcomes(stakes, steps_for(stakes.values()), holdings):
        assert ours == theirs and 1000 <= ours[2].gain <= 3000
        obstacles.add(ours[1])
    assert obstacles == possible


@pytest.mark.parametrize("stakes", [ONE_LIAR, TWO_LIARS])
def test_with_one_step_less_the_liars_could_set_them_apart(stakes):
    found = outcomes(stakes, steps_for(stakes.values()) - 1, (False, True))
    assert any(ours[1] != theirs[1] for ours, theirs in found)


@pytest.mark.parametrize("stakes", [ONE_LIAR, TWO_LIARS])
def test_liars_move_no_figure_far_whoever_has_had_time_to_probe(stakes):
    lies = [
        None,
        *(probe(f, e) for f in (-LIMIT, -MICRO, 0, MICRO, LIMIT) for e in (1, MICRO, LIMIT)),
    ]
    liars = [pen for pen in (X, Y) if pen.hotkey in stakes]
    for honest in product([None, probe(0), probe(1000)], repeat=2):
        for said in product(lies, repeat=len(liars)):
            words = zip((A, B, *liars), (*honest, *said), strict=True)
            reports = [report(pen, Sighting(uid=UID, probe=each)) for pen, each in words]
            found = Reports(stakes, reports).probe(UID)
            assert found or not all(honest)
            assert not found or (any(honest) and abs(found.work.deviations) <= MICRO / 2 + 1000)
            assert not found or MICRO / 2 <= found.gain_error <= 2 * MICRO


def test_measurements_that_differ_wildly_give_a_finding_all_the_same():
    said = [report(p, Sighting(uid=UID, probe=probe(f))) for p, f in ((A, -LIMIT), (B, LIMIT))]
    assert Reports({A.hotkey: 1, B.hotkey: 1}, said).probe(UID) is None
    assert Reports(ONE_LIAR, [*said, report(X, Sighting(uid=UID, probe=probe(5)))]).probe(UID)


@pytest.mark.parametrize("lie", [-LIMIT, LIMIT])
def test_a_trial_is_the_median_of_those_who_tried_the_same_state(lie):
    def tried(pen, figure, state=ZEROS, **sources):
        stamp = {"run": ZEROS, "round": 1, "signer": pen.hotkey, "state": state}
        return TrialReport(**stamp, loss=abs(figure), rise=figure, source_losses=sources)

    honest = [tried(A, 10, books=5), tried(B, 10, books=5)]
    said = [*honest, tried(X, lie, books=0, made_up=1)]
    assert combined_trial(ONE_LIAR, said, ZEROS) == Trial(10, 10, {"books": 5})
    assert combined_trial(ONE_LIAR, [honest[0], tried(B, 10, "1" * 64)], ZEROS) is None


@pytest.mark.parametrize(
    ("stakes", "blocks", "steps"),
    [
        ([], 4, 1),
        ([5], 4, 1),
        ([5, 5], 4, 1),
        ([1] * 12, 30, 6),
        ([1] * 12, 4, 2),
        ([4, 4, 1, 1], 30, 3),
        ([9, 1, 1], 30, 1),
    ],
)
def test_there_is_a_step_more_than_liars_as_far_as_they_fit(stakes, blocks, steps):
    assert steps_for(stakes, blocks) == steps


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
    node = validator(A, TWO_LIARS)
    assert node.check(line(X, LACKS, Y), 2)
    with pytest.raises(Malformed):
        node.check(message, 2)


def test_a_restarted_validator_does_not_sign_a_report_twice():
    restarted, other = (validator(pen, TWO_LIARS) for pen in (A, B))
    hear(restarted, line(X, LACKS, A), 2)
    assert [each.statement.signer for each in other.check(restarted.message(2)[0], 2)] == [X.hotkey]


def test_padded_reports_are_passed_on_in_pages_that_a_call_can_carry():
    ours, theirs = (validator(pen, TWO_LIARS) for pen in (A, B))
    for pen, letter in product((X, Y), "ab"):
        padded = report(pen, amendments=(letter * (Report.max_bytes - 1000),))
        hear(ours, seal(padded, pen).raw, 1)
    first, has_more = ours.message(2)
    hear(theirs, first, 2)
    second, has_still_more = ours.message(2, theirs.digests)
    hear(theirs, second, 2)
    assert has_more and not has_still_more and len(first) < PAGE_BYTES + 2 * Report.max_bytes
    assert len(theirs.digests) == 5 and [each.signer for each in theirs.statements] == [B.hotkey]
