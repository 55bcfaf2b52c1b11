"""The memory that the 1.1B run takes, on tensors that have no values, against its estimates."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from node.config.files import load_recipe
from node.config.schema import NodeConfig, TrainingConfig
from node.doctor import machine
from node.doctor.report import Result
from node.exchange.layout import layer_of
from node.proof.band import draw_band
from node.proof.prober import DECOYS_PER_SAMPLE
from node.training import fresh, shards
from node.training.gradients import GradientMeter
from node.training.model import LanguageModel
from node.training.needs import DEVICE_OVERHEAD, Needs
from node.training.trainer import Trainer
from scripts.support.counting import Peak

RECIPE = load_recipe(Path(__file__).parents[2] / "configs/runs/llama-1b.toml")
ROWS = np.zeros(
    (DECOYS_PER_SAMPLE * RECIPE.scoring.samples, RECIPE.data.sequence_length + 1), np.int64
)
GIB = 2**30


@pytest.fixture(params=[32_000, 128_000])
def config(request):
    return RECIPE.model.config | {"vocab_size": request.param}


@contextmanager
def watched(config):
    skeleton = fresh.skeleton(config)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = LanguageModel(type(skeleton)(skeleton.config))
        with Peak() as memory:
            memory.hold(model.module.parameters())
            yield model, Needs(RECIPE, config, model.layout.size), memory


def test_a_miner_takes_what_is_estimated_and_fits_16_gb(config):
    with watched(config) as (model, needs, memory):
        Trainer(model, RECIPE.training, 1, bf16=True, checkpointing=True).step(ROWS[:2], 1e-3)
    assert needs.device(True, False) == pytest.approx(memory.peak, rel=0.05)
    assert memory.peak + DEVICE_OVERHEAD < 23.5 * GIB
    lean = config["vocab_size"] > 32_000
    assert memory.peak - lean * needs.optimizer + DEVICE_OVERHEAD < 15.5 * GIB


def test_the_loss_keeps_one_gradient_of_the_head_however_many_tokens_it_has():
    config = RECIPE.model.config | {"vocab_size": 128_000, "num_hidden_layers": 0}
    with watched(config) as (model, _, memory):
        weights = memory.bytes
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.total_loss(ROWS[:8])
        assert loss.requires_grad and memory.bytes - weights < 1.4e9
    assert memory.peak - weights < 3e9


def test_a_validator_takes_what_is_estimated_and_fits_24_gb(config, monkeypatch):
    """With the band in the lowest layer. Only the first rows pass, as the rest add no memory."""
    monkeypatch.setattr(shards, "load", lambda *_: None)
    monkeypatch.setattr(FakeTensor, "numpy", lambda t: np.zeros(t.shape), raising=False)
    with watched(config) as (model, needs, memory):
        decoys = DECOYS_PER_SAMPLE * RECIPE.scoring.samples
        bands = (draw_band(model.layout, decoys, str(seed)) for seed in range(500))
        lowest = (band for band in bands if layer_of(band[0]) == 0)
        band = max(lowest, key=lambda band: sum(model.parameters[n].numel() for n in band))
        meter = GradientMeter(model, bf16=True)
        gradients = meter._gradients
        monkeypatch.setattr(meter, "_gradients", lambda band, rows: gradients(band, rows[:2]))
        meter.load(None, None)
        meter.study(band, ROWS[:1], ROWS[:decoys])
        meter.scores(ROWS[:1], [None] * 3)
        meter.losses_along(None, [1], ROWS[:2])
    assert needs.device(False, True) == pytest.approx(memory.peak, rel=0.05)
    assert memory.peak + DEVICE_OVERHEAD < 23.5 * GIB


@pytest.mark.parametrize(
    ("validator", "gib", "result", "words"),
    [
        (True, 23.5, Result.PASS, "about 19"),
        (True, 15.6, Result.WARN, "in RAM"),
        (True, 7.6, Result.FAIL, "about 19"),
        (False, 15.6, Result.PASS, "about 16"),
        (False, 11.6, Result.WARN, "in RAM"),
        (False, 7.6, Result.FAIL, "about 16"),
    ],
)
def test_doctor_says_what_a_gpu_can_do(monkeypatch, validator, gib, result, words):
    card = SimpleNamespace(total_memory=round(gib * GIB))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(machine, "host_memory", lambda: (32 * GIB, 32 * GIB))
    node = NodeConfig.model_construct(training=TrainingConfig(device="cuda", precision="bf16"))
    needs = Needs(RECIPE, RECIPE.model.config, fresh.skeleton(RECIPE.model.config).num_parameters())
    found = machine.memory(node, validator, needs)
    assert found.result is result and words in found.detail
