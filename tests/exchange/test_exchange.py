import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from node.exchange import threads
from node.exchange.codecs import TwoBit
from node.exchange.exchange import Exchange, Part
from node.exchange.layout import Layout
from node.exchange.state import Index, State
from node.protocol.errors import ConfigError, Malformed
from node.protocol.reasons import Reason
from node.protocol.spec import ExchangeSpec
from node.protocol.units import FACTOR_UNIT, NORM_UNIT
from node.protocol.wire import digest_of, parse

SIZE = 2500


def exchange(codec="2bit"):
    return Exchange(ExchangeSpec(codec=codec, piece_size=1024), SIZE)


def noise(seed, size=SIZE):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def encode(engine, values):
    return engine.encode(values, np.zeros_like(values))[0]


def inspect(engine, pieces):
    return engine.inspect([digest_of(p) for p in pieces], {digest_of(p): p for p in pieces}.get)


def plain_two_bit(values):
    """The codec as its description reads, in float64."""
    out = []
    for start in range(0, len(values), 256):
        group = values[start : start + 256].astype(np.float64)
        size = abs(group)
        high = size > 1.2 * size.mean()
        out += list(np.sign(group) * np.where(high, size[high].mean(), size[~high].mean()))
    return np.array(out)


def test_two_bit_decodes_to_the_mean_of_each_class():
    values = noise(0) * np.float32(1e-3)
    data = TwoBit().encode(values)
    assert len(data) == 10 * 68
    np.testing.assert_allclose(TwoBit().decode(data, SIZE), plain_two_bit(values), rtol=2**-8)


@pytest.mark.parametrize("count", [1, 7, 31, 32, 33, 255, 256, 257, 1000])
def test_any_bytes_are_read_as_the_format_says_and_padding_counts_for_nothing(count):
    groups, codec = -(-count // 256), TwoBit()
    means = noise(0, 2 * groups).view(np.uint32) & 0xFFFF0000
    flags = np.random.default_rng(count).integers(0, 2, (2, groups * 256), np.uint8)
    data = (means >> 16).astype("<u2").tobytes() + np.packbits(flags).tobytes()
    sizes = means.view(np.float32)[np.arange(groups * 256) // 256 * 2 + flags[1]]
    values = np.where(flags[0], -sizes, sizes)[:count]
    assert codec.decode(data, count).tobytes() == values.tobytes()
    square = pytest.approx(np.square(values, dtype=np.float64).sum(), 1e-12)
    assert codec.extent(data, count) == (abs(values).max(), square)
    total, factor = noise(1, count + 1), np.float32(0.3)
    expected = np.append(total[:-1] + values * factor, total[-1])
    codec.add(data, factor, total[:-1])
    assert total.tobytes() == expected.tobytes()


@pytest.mark.parametrize("value", [0, 1e-42, -3.0, 60000.0])
def test_two_bit_keeps_a_constant(value):
    decoded = TwoBit().decode(TwoBit().encode(np.full(300, value, np.float32)), 300)
    np.testing.assert_allclose(decoded, value, rtol=2**-8, atol=1e-30)


@pytest.mark.parametrize("codec", ["fp32", "2bit"])
def test_the_aggregate_is_the_plain_weighted_mean(codec):
    engine, shares = exchange(codec), [0.5, 0.3, 0.2]
    updates = [encode(engine, noise(seed)) for seed in range(3)]
    factors = [round(share * FACTOR_UNIT) for share in shares]
    aggregate = [
        engine.reduce(i, map(Part, factors, factors, parts))
        for i, parts in enumerate(zip(*updates, strict=True))
    ]
    sent = [
        noise(seed) if codec == "fp32" else engine.decode_all(updates[seed]) for seed in range(3)
    ]
    mean = np.average(np.array(sent, np.float64), axis=0, weights=shares)
    expected, tolerance = (mean, 1e-6) if codec == "fp32" else (plain_two_bit(mean), 2**-8)
    np.testing.assert_allclose(engine.decode_all(aggregate), expected, rtol=tolerance, atol=1e-6)


def test_error_feedback_makes_up_for_what_the_codec_drops():
    engine, change, residual, sent = exchange(), noise(0), np.zeros(SIZE, np.float32), 0
    for _ in range(20):
        pieces, residual = engine.encode(change, residual)
        sent += engine.decode_all(pieces) / 20
    once = engine.decode_all(encode(engine, change))
    assert np.linalg.norm(sent - change) < 0.6 * np.linalg.norm(once - change)


def test_the_outer_step_is_nesterov_and_leaves_the_old_state_alone():
    engine, state = exchange("fp32"), State.at_rest(Layout((("w", (SIZE,)),)), noise(9))
    first, parameter = state, torch.tensor(state.weights)
    optimizer = torch.optim.SGD([parameter], lr=1.0, momentum=0.6, nesterov=True)
    for seed in range(3):
        state, parameter.grad = (
            engine.step(state, encode(engine, noise(seed))),
            torch.tensor(noise(seed)),
        )
        optimizer.step()
    np.testing.assert_allclose(state.weights, parameter, atol=1e-5)
    assert np.array_equal(first.weights, noise(9))


def test_the_bits_do_not_depend_on_the_processors_vector_instructions():
    from numpy._core._multiarray_umath import __cpu_dispatch__

    program = """
import numpy as np
from node.protocol.spec import ExchangeSpec
from node.exchange.exchange import Exchange, Part
from node.exchange.layout import Layout
from node.exchange.state import State
random, engine = np.random.default_rng(0), Exchange(ExchangeSpec(outer_learning_rate=0.7), 99_999)
draw = lambda: random.integers(-9999, 9999, 99_999).astype(np.float32) / np.float32(7777)
state = State.at_rest(Layout((("w", (99_999,)),)), draw())
for _ in range(3):
    parts = [Part(2**40 // 3, 2**40 // 3, engine.encode(draw(), draw())[0][0]) for _ in range(3)]
    state = engine.step(state, [engine.reduce(0, parts)])
print(state.digest, engine.inspect([""], lambda _: parts[0].data))
"""
    plain = {"NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__), "NUMBA_CPU_NAME": "generic"}
    settings = [{}, plain]
    outputs = [
        subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
        for env in settings
    ]
    # Every release must give these very bits, or it could not follow an older one's run.
    pinned = "09ec8e95ca0e406145e642af0357d40250af432259d7f2a039b82e541ad45402 4573078849\n"
    assert outputs == [pinned] * 2


def test_a_process_that_flushes_subnormals_is_refused_and_not_left_to_diverge():
    engine = exchange("fp32")
    state = State.at_rest(Layout((("w", (SIZE,)),)), noise(9))
    aggregate = encode(engine, noise(0) * np.float32(1e-40))
    assert engine.step(state, aggregate).momentum.any()
    assert torch.set_flush_denormal(True)
    try:
        with pytest.raises(ConfigError, match="smallest floats to zero"):
            engine.step(state, aggregate)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("codec", ["fp32", "2bit"])
def test_inspecting_gives_the_norm_or_the_fault(codec):
    engine = exchange(codec)
    pieces = encode(engine, noise(0))
    assert inspect(engine, pieces) / NORM_UNIT == pytest.approx(
        np.linalg.norm(engine.decode_all(pieces)), 1e-4
    )
    for wrong in (pieces[:-1], [*pieces[:-1], pieces[-1] + b"x"], encode(engine, noise(0) * 0)):
        assert inspect(engine, wrong) is Reason.MALFORMED
    for wrong in (
        [b"\xff" * len(pieces[0]), *pieces[1:]],
        encode(engine, noise(0) * np.float32(1e30)),
    ):
        assert inspect(engine, wrong) is Reason.NON_FINITE


@pytest.mark.parametrize("codec", ["fp32", "2bit"])
@given(st.binary(min_size=1, max_size=24), st.integers(0, 4000))
def test_any_piece_that_passes_inspection_aggregates_to_finite_values(codec, splice, at):
    engine = exchange(codec)
    pieces = encode(engine, noise(0))
    at %= len(pieces[0]) - 24
    pieces[0] = pieces[0][:at] + splice + pieces[0][at + len(splice) :]
    if isinstance(inspect(engine, pieces), Reason):
        assert not (abs(engine.decode(0, pieces[0])) <= 2**16).all()
    else:
        assert np.isfinite(
            engine.decode(0, engine.reduce(0, [Part(FACTOR_UNIT, FACTOR_UNIT, pieces[0])]))
        ).all()


@pytest.mark.parametrize("codec", ["2bit", "thin"])
def test_a_step_taken_as_pieces_arrive_on_threads_equals_one_taken_alone(codec, monkeypatch):
    size = 1_500_001
    engine = Exchange(ExchangeSpec(codec=codec, piece_size=300_032), size)
    state = State(Layout((("w", (size,)),)), noise(0, size), noise(1, size))
    monkeypatch.setattr(threads, "THREADS", 1)
    pieces = encode(engine, noise(2, size))
    alone = engine.step(state, pieces)
    monkeypatch.setattr(threads, "THREADS", 2)
    assert encode(engine, noise(2, size)) == pieces
    step, arrived, done = engine.begin_step(state), {}, []
    for index in (1, 0, 4, 2, 3):
        arrived[index] = pieces[index]
        step.advance(range(5), arrived.get)
        done.append(step.done)
    assert done == [0, 2, 2, 3, 5]
    fresh = State(state.layout, alone.weights, alone.momentum)
    assert step.finish(range(5), arrived.get).digest == alone.digest == fresh.digest


def test_the_weights_behind_an_update_follow_from_it_and_its_residuals():
    engine, change, residual = exchange(), noise(0), noise(1)
    pieces, left = engine.encode(change, residual)
    found = engine.change_behind(engine.decoded(pieces.__getitem__), residual, left)
    np.testing.assert_allclose(found[0:SIZE], change, atol=1e-6)


def test_vectors_of_another_length_never_reach_the_compiled_loops():
    with pytest.raises(Malformed):
        exchange().encode(noise(0), noise(0, SIZE - 1))
    with pytest.raises(Malformed):
        exchange().begin_step(State.at_rest(Layout((("w", (SIZE - 1,)),)), noise(0, SIZE - 1)))
    with pytest.raises(Malformed):
        exchange().reduce(0, [Part(1, 1, b"short")])


def test_a_state_is_rebuilt_from_its_chunks():
    state = State(Layout((("a", (3, 100_000)), ("b", ()))), noise(0, 300_001), noise(1, 300_001))
    index = parse(Index, state.part(state.digest))
    rebuilt = State.unfilled(Layout(index.shapes))
    for number, name in enumerate(index.chunks):
        rebuilt.fill(number, state.part(name))
    assert len(index.chunks) == 2 and rebuilt.digest == state.digest
    assert State.at_rest(state.layout, state.weights).digest != state.digest
