from copy import deepcopy
from math import isnan
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.utils import get_total_norm

from node.protocol.errors import ConfigError, MusterError
from node.protocol.spec import ModelSpec, TrainingSpec
from node.rehearsal.reference import MODEL
from node.training import fresh, losses
from node.training.attention import PLAINLY_CAUSAL
from node.training.chunked_loss import chunked_total
from node.training.devices import pick_device
from node.training.model import LanguageModel
from node.training.needs import activation_bytes
from node.training.optimizers import Muon
from node.training.trainer import Trainer
from scripts.support.counting import Counting

BATCH = np.random.default_rng(0).integers(0, 256, (5, 17))
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(scope="module")
def original():
    spec = ModelSpec(config=MODEL)
    return fresh.starting_model(spec, fresh.load_tokenizer(spec), 0)


@pytest.fixture
def trainer(original):
    def make(optimizer="muon", device="cpu", **options):
        model = type(original)(deepcopy(original.module).to(device))
        return Trainer(model, TrainingSpec(batch_size=5, optimizer=optimizer), **options)

    return make


def gradient(trainer, batch=BATCH):
    """Of one step, before clipping."""
    found = []

    def norm(gradients):
        found.extend(each.flatten().clone() for each in gradients)
        return get_total_norm(gradients)

    with patch("node.training.trainer.get_total_norm", norm):
        loss = trainer.step(batch, 0)
    assert len(found) == len(trainer.model.parameters)
    return loss, torch.cat(found)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_steps_lower_the_loss(trainer, optimizer, bf16, device):
    learner = trainer(optimizer, device, bf16=bf16)
    seen = [learner.step(BATCH, 3e-3) for _ in range(6)]
    assert seen[-1] < seen[0] - 1
    assert learner.weights().dtype == np.float32


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_compiled_model_gives_the_same_gradient(trainer, monkeypatch, device):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 7 * 256)
    compiled = trainer(device=device)
    compiled.model.compile()
    torch.testing.assert_close(
        gradient(compiled), gradient(trainer(device=device)), atol=1e-5, rtol=1e-3
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("limit", [0.1, 1000])
def test_the_optimizer_sees_the_gradient_clipped(original, limit):
    spec = TrainingSpec(batch_size=5, optimizer="adamw", gradient_clip=limit)
    learner, seen = Trainer(deepcopy(original), spec), []
    parameters = learner.model.parameters.values()
    learner._optimizers[0].register_step_pre_hook(
        lambda *_: seen.append(torch.cat([p.grad.flatten() for p in parameters]).norm())
    )
    raw = float(gradient(learner)[1].norm())
    assert 0.1 < raw < 1000 and float(seen[0]) == pytest.approx(min(limit, raw), rel=1e-4)


def test_uneven_micro_batches_give_the_whole_batchs_gradient(trainer):
    whole, parts = gradient(trainer()), gradient(trainer(micro_batch=2))
    torch.testing.assert_close(parts, whole, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_fused_loss_and_checkpointing_give_the_same_gradient(
    trainer, monkeypatch, bf16, device
):
    loss, plain = gradient(trainer(device=device, bf16=bf16))
    learner, widths = trainer(device=device, bf16=bf16, checkpointing=True), []
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 7 * 256)
    learner.model.module.lm_head.register_forward_hook(lambda m, a, out: widths.append(out.numel()))
    fused_loss, fused = gradient(learner)
    assert fused_loss == pytest.approx(loss, rel=0.01 if bf16 else 1e-6)
    assert (fused - plain).norm() < (0.02 if bf16 else 1e-5) * plain.norm()
    assert max(widths) <= 7 * 256 and learner.model.module.is_activation_checkpointing


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_fused_loss_follows_autocast(device):
    torch.manual_seed(0)
    hidden, head = torch.randn(80, 8, device=device, requires_grad=True), torch.nn.Linear(8, 256)
    inputs, targets = [hidden, *head.to(device).parameters()], torch.randint(256, (80,)).to(device)
    with torch.autocast(device, torch.bfloat16):
        stock = torch.nn.functional.cross_entropy(head(hidden).float(), targets, reduction="sum")
        totals = chunked_total(hidden, head, targets, 7), stock
    fused, plain = ([total, *torch.autograd.grad(total / 3, inputs)] for total in totals)
    for ours, theirs in zip(fused, plain, strict=True):
        assert ours.dtype == torch.float32 and (ours - theirs).norm() < 0.02 * theirs.norm()


def test_each_tokens_loss_is_the_same_in_chunks(original, monkeypatch):
    plain, widths = original.losses(BATCH), []
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 7 * 256)
    head = original.module.lm_head
    with head.register_forward_hook(lambda m, a, out: widths.append(out.numel())):
        np.testing.assert_allclose(original.losses(BATCH), plain, 1e-5)
    assert max(widths) == 7 * 256


@pytest.mark.parametrize("chunk", [losses.CHUNK_LOGITS, 7 * 256])
def test_a_masked_token_is_read_and_has_no_loss(trainer, monkeypatch, chunk):
    learner, masked = trainer(micro_batch=2), BATCH.copy()
    masked[:, :9], masked[4] = ~BATCH[:, :9], ~BATCH[4]
    expected = learner.model.losses(BATCH)[:4, 8:].mean()
    monkeypatch.setattr(losses, "CHUNK_LOGITS", chunk)
    assert learner.step(masked, 0) == pytest.approx(expected, rel=1e-5)


def test_a_model_that_caps_its_logits_is_not_chunked_wrongly(monkeypatch):
    config = MODEL | {"model_type": "gemma2", "head_dim": 24, "final_logit_softcapping": 0.1}
    model = fresh.starting_model(spec := ModelSpec(config=config), fresh.load_tokenizer(spec), 0)
    expected = model.measure(model.weights(), BATCH)
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 256)
    assert np.array_equal(model.measure(model.weights(), BATCH), expected)


@pytest.mark.parametrize(
    ("kind", "window"), [*((kind, None) for kind in PLAINLY_CAUSAL), ("mistral", 4)]
)
def test_attention_without_a_mask_gives_the_stock_models_losses(kind, window):
    config = MODEL | {"model_type": kind, "vocab_size": 256, "sliding_window": window}
    module, tokens = fresh.skeleton(config, "cpu").eval(), torch.from_numpy(BATCH)
    logits = module(input_ids=tokens[:, :-1], use_cache=False).logits
    stock = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
    np.testing.assert_allclose(LanguageModel(module).losses(BATCH), stock.detach(), 1e-5)
    assert (module.config._attn_implementation == "sdpa") == bool(window)


@pytest.mark.parametrize("chunk", [losses.CHUNK_LOGITS, 7 * 256])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_reads_one_value_from_the_device(trainer, monkeypatch, optimizer, chunk):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", chunk)
    learner = trainer(optimizer, micro_batch=2)
    with Counting() as counting:
        learner.step(BATCH, 1e-3)
    assert counting.counts["host_syncs"] == 1


@pytest.mark.cuda
@pytest.mark.parametrize("bf16", [False, True])
def test_no_kernel_of_a_step_makes_the_host_wait_for_a_gpu(trainer, monkeypatch, bf16):
    """The one wait at the end is for an event, which this mode of torch's lets pass."""
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 7 * 256)
    learner = trainer(device="cuda", micro_batch=2, bf16=bf16)
    first = learner.step(BATCH, 3e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert learner.step(BATCH, 3e-3) < first
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_micro_batch_is_fitted_to_the_room(trainer):
    learner = trainer()
    one = 2 * activation_bytes(MODEL, 16)
    learner.fit(16, 3 * one)
    assert (learner.micro_batch, learner.checkpointing) == (3, False)
    learner.fit(16, one - 1)
    assert (learner.micro_batch, learner.checkpointing) == (1, True)


def test_muon_agrees_with_torchs_own():
    torch.manual_seed(0)
    ours, theirs = torch.zeros(48, 24), torch.zeros(48, 24)
    mine = Muon([ours], 0.1, torch.float32)
    mine.param_groups[0]["lr"] = 0.01
    reference = torch.optim.Muon([theirs], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(48, 24)
        theirs.grad = ours.grad.clone()
        mine.step()
        reference.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # Theirs rounds to bf16.


def test_a_restored_optimizer_takes_the_same_next_step(trainer):
    first, second = trainer(), trainer()
    first.step(BATCH, 1e-2)
    second.set_weights(first.weights())
    second.set_optimizer_state(first.optimizer_state())
    first.step(BATCH[::-1].copy(), 1e-2)
    second.step(BATCH[::-1].copy(), 1e-2)
    assert np.array_equal(first.weights(), second.weights())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("factor", [torch.inf, torch.nan, 1e30])
def test_a_gradient_that_is_not_finite_changes_nothing(trainer, factor, device):
    learner = trainer(device=device)
    learner.step(BATCH, 1e-2)
    weights, buffers = learner.weights(), learner.optimizer_state()["buffers"]
    next(iter(learner.model.parameters.values())).register_hook(lambda grad: grad * factor)
    assert isnan(learner.step(BATCH, 1e-2))
    assert np.array_equal(learner.weights(), weights)
    assert np.array_equal(learner.optimizer_state()["buffers"], buffers)


def test_running_out_of_memory_lowers_the_micro_batch(trainer):
    def fits(rows):
        def hook(module, args, kwargs):
            if len(kwargs["input_ids"]) > rows:
                raise torch.OutOfMemoryError

        return hook

    learner = trainer()
    learner.model.module.register_forward_pre_hook(fits(2), with_kwargs=True)
    assert learner.step(BATCH, 0) == pytest.approx(trainer().step(BATCH, 0), abs=1e-5)
    assert learner.micro_batch == 2
    learner.model.module.register_forward_pre_hook(fits(0), with_kwargs=True)
    with pytest.raises(MusterError, match="too little memory"):
        learner.step(BATCH, 0)


def test_the_rate_warms_up_and_then_falls_to_a_tenth():
    rates = [TrainingSpec(learning_rate=1).rate(step, rounds=8) for step in (0, 19, 70, 120, 999)]
    assert rates == pytest.approx([0.05, 1, 0.55, 0.1, 0.1])


def test_a_missing_gpu_is_a_config_error():
    with pytest.raises(ConfigError, match="cuda:99"):
        pick_device("cuda:99")
