"""The device's half of the probe."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from node.protocol.spec import ModelSpec
from node.rehearsal.reference import MODEL
from node.training import fresh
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
