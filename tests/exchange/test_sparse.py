import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from node.exchange.exchange import Exchange, Part
from node.exchange.layout import Layout
from node.exchange.sparse import BLOCK, KEPT, Sparse
from node.exchange.state import State
from node.protocol.errors import Malformed
from node.protocol.reasons import Reason
from node.protocol.spec import ExchangeSpec
from node.protocol.units import FACTOR_UNIT
from tests.exchange.test_exchange import encode, inspect, noise, plain_two_bit

SIZE = 2 * BLOCK + 99
THIN = Exchange(ExchangeSpec(codec="thin"), SIZE)


def test_an_update_holds_each_blocks_largest_values_and_is_over_100_times_smaller():
    values = noise(0, SIZE)
    sent = THIN.decode_all(encode(THIN, values))
    for block in (slice(0, BLOCK), slice(BLOCK, 2 * BLOCK)):
        held, sizes = sent[block] != 0, abs(values[block])
        assert held.sum() == KEPT and sizes[held].min() > 0.999 * sizes[~held].max()
    np.testing.assert_allclose(sent[sent != 0], plain_two_bit(values[sent != 0]), rtol=2**-8)
    large = Exchange(ExchangeSpec(codec="thin"), 10**7)
    assert sum(large.sizes) + 67 * len(large.sizes) < 4 * 10**7 / 110


@given(st.integers(1, 5000), st.floats(0, 1), st.integers(0, 99))
def test_any_places_come_back(count, density, seed):
    places = np.flatnonzero(np.random.default_rng(seed).random(count) < density)
    data = Sparse().pack(count, places, np.ones(len(places), np.float32))
    assert np.array_equal(Sparse().unpack(data, count)[0], places)
    assert len(data) <= Sparse().largest(count)


def test_a_value_is_the_mean_of_those_that_sent_it_and_clipping_is_not_undone():
    shares, kept = np.array([0.5, 0.4, 0.1]), np.array([1, 0.5, 1])
    updates = [encode(THIN, noise(seed, SIZE) + 2 * noise(9, SIZE)) for seed in range(3)]
    sent = np.array([THIN.decode_all(pieces) for pieces in updates], np.float64)
    mean = (shares * kept) @ sent / np.maximum(shares @ (sent != 0), 0.5)
    weights = (np.array([shares * kept, shares]) * FACTOR_UNIT).astype(int)
    found = THIN.decode(0, THIN.reduce(0, map(Part, *weights, [pieces[0] for pieces in updates])))
    assert np.array_equal(found != 0, sent.any(axis=0))
    np.testing.assert_allclose(found[found != 0], plain_two_bit(mean[found != 0]), rtol=2**-7)


def test_the_aggregate_of_many_updates_keeps_the_largest_sums_and_no_more():
    updates = [encode(THIN, noise(seed, SIZE)) for seed in range(20)]
    sums = abs(sum(map(THIN.decode_all, updates)))[:BLOCK]
    parts = [Part(FACTOR_UNIT // 20, FACTOR_UNIT // 20, pieces[0]) for pieces in updates]
    held = THIN.decode(0, THIN.reduce(0, parts))[:BLOCK] != 0
    assert held.sum() == 4 * KEPT and sums[held].min() > 0.999 * sums[~held].max()


@pytest.mark.parametrize("count", [1, 3, 8, 100])
def test_an_aggregates_size_is_foreseen(count):
    parts = [Part(1, 1, encode(THIN, noise(seed, SIZE))[0]) for seed in range(count)]
    assert THIN.aggregate_bytes(count) == pytest.approx(len(THIN.reduce(0, parts)), rel=0.05)


def test_a_miner_keeps_its_own_change_only_where_nobody_sent_any():
    before = State(Layout((("w", (SIZE,)),)), noise(0, SIZE), noise(1, SIZE))
    aggregate, own = encode(THIN, noise(2, SIZE)), noise(3, SIZE)
    after = THIN.step(before, aggregate)
    kept = THIN.resumed(before, after, before.weights + own)[0:SIZE] - after.weights
    np.testing.assert_allclose(kept, 0.5 * own * (THIN.decode_all(aggregate) == 0), atol=1e-5)


@given(st.binary(min_size=1, max_size=8), st.integers(0, 999))
def test_a_garbled_piece_is_refused_or_aggregates_to_finite_values(splice, at):
    (piece,) = encode(THIN, noise(0, SIZE))
    at %= len(piece) - 8
    piece = piece[:at] + splice + piece[at + len(splice) :]
    if not isinstance(inspect(THIN, [piece]), Reason):
        reduced = THIN.reduce(0, [Part(FACTOR_UNIT, FACTOR_UNIT, piece)])
        assert np.isfinite(THIN.decode(0, reduced)).all()


@pytest.mark.parametrize("places", [[5, 5], [7, 6], [0, 4097]])
def test_places_must_ascend_within_the_piece(places):
    data = Sparse().pack(4097, np.array(places), np.ones(2, np.float32))
    with pytest.raises(Malformed):
        Sparse().unpack(data, 4097)
