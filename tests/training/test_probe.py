"""The device's half of the probe."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from node.exchange.exchange import Exchange
from node.protocol.spec import ExchangeSpec, ModelSpec
from node.rehearsal.reference import MODEL
from node.training import fresh, gradients, shards, transfer
from node.training.gradients import GradientMeter
from tests.training.test_trainer import CUDA

BATCH = np.random.default_rng(0).integers(0, 256, (8, 17))
EIGH = torch.linalg.eigh


@pytest.fixture(scope="module")
def original():
    spec = ModelSpec(config=MODEL)
    return fresh.starting_model(spec, fresh.load_tokenizer(spec), 0)


def scores_of(original, device="cpu", bf16=False, scale=1.0):
    model = type(original)(deepcopy(original.module).to(device))
    weights, meter = model.weights(), GradientMeter(model, bf16)
    weights[model.layout.ranges["model.norm.weight"]] *= scale
    steps = np.random.default_rng(1).normal(0, 1e-3, (2, len(weights))).astype(np.float32)
    meter.load(weights, weights - steps[0] / 2)
    meter.study([name for name in model.parameters if "1.self_attn" in name], BATCH, BATCH[:4])
    return meter.scores(BATCH[4:], list(steps))


def not_converging(matrix):
    raise torch.linalg.LinAlgError("linalg.eigh: The algorithm failed to converge")


def failing_inside(matrix):
    raise RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR")


def giving_nan(matrix):
    return [each * torch.nan for each in EIGH(matrix)]


FAILURES = [not_converging, failing_inside, giving_nan]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_solver_that_fails_in_fp32_changes_no_score(original, monkeypatch, failure, device):
    expected = scores_of(original)
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda m: (failure if m.dtype == torch.float32 else EIGH)(m)
    )
    np.testing.assert_allclose(scores_of(original, device), expected, atol=1e-5)


@pytest.mark.parametrize("failure", FAILURES)
def test_the_probe_goes_on_without_any_solver(original, monkeypatch, failure):
    monkeypatch.setattr(torch.linalg, "eigh", failure)
    found = scores_of(original)
    assert np.isfinite(found).all() and found.all()


@pytest.mark.parametrize("scale", [0, 1e-30, 1e25, 1e38, np.nan])
def test_gradients_of_any_size_give_finite_scores(original, scale):
    assert np.isfinite(scores_of(original, scale=scale)).all()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_gradients_that_are_kept_as_bytes_give_nearly_the_same_scores(
    original, monkeypatch, device
):
    exact = scores_of(original, device)
    monkeypatch.setattr(gradients, "MANY_DECOY_VALUES", 0)
    assert 0 < (scores_of(original, device) - exact).std() < 0.04 * exact.std()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_weights_that_are_kept_in_bf16_give_autocasts_scores(original, monkeypatch, device):
    found = scores_of(original, device, bf16=True)
    monkeypatch.setattr(type(original), "linear_layers", lambda _: [])
    assert np.array_equal(scores_of(original, device, bf16=True), found)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("start", "count"), [(0, 3000), (1000, 1), (700, 2000), (2990, 10)])
def test_a_device_decodes_an_update_as_the_host_does(device, start, count):
    exchange = Exchange(ExchangeSpec(piece_size=1024), 3000)
    change = np.random.default_rng(0).standard_normal(3000, np.float32)
    update = exchange.decoded(exchange.encode(change, change)[0].__getitem__)
    transfer.decode(found := torch.empty(count, device=device), update.two_bit, start, 3000)
    assert found.cpu().numpy().tobytes() == update[start : start + count].tobytes()


@pytest.mark.cuda
def test_long_vectors_reach_a_gpu_and_come_back():
    values = np.random.default_rng(0).standard_normal(20_000_000, np.float32)
    exchange, where = Exchange(ExchangeSpec(), len(values)), slice(1000, len(values) - 7)
    update = exchange.decoded(exchange.encode(values, values)[0].__getitem__)
    for vector in (values, update):
        shards.load(tensor := torch.empty(where.stop - where.start, device="cuda"), vector, where)
        shards.store(tensor, back := np.zeros_like(values), where)
        assert np.array_equal(back[where], vector[where])
