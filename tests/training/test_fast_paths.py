"""What makes a GPU fast changes no gradient, and is kept only where it is faster."""

from copy import deepcopy
from time import sleep
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention

from node.data.corpus import as_batch
from node.data.masks import as_document, masked
from node.protocol.spec import ExchangeSpec, LoraSpec, TrainingSpec
from node.rehearsal.reference import MODEL
from node.training import attention, compiling, fastest, fresh
from node.training.encoder import DeviceEncoder
from node.training.model import LanguageModel, with_adapters
from node.training.trainer import Trainer
from tests.training.test_trainer import BATCH, CUDA, gradient

CPU = torch.device("cpu")
_TOKENS = np.random.default_rng(0).integers(255, size=5 * 17, dtype=np.uint32)
PACKED = as_batch(np.concatenate([*map(as_document, np.split(_TOKENS, [7, 8, 20, 31, 60]))]))
PACKED = PACKED.reshape(5, 17)


def learner(device="cpu", lora=False, kind="llama", **options):
    torch.manual_seed(0)
    config = MODEL | {"model_type": kind, "vocab_size": 256, "num_key_value_heads": 2}
    config |= {"num_attention_heads": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    module = fresh.skeleton(config | {"sliding_window": None}, "cpu")
    module = with_adapters(module, LoraSpec(rank=2)) if lora else module
    return Trainer(LanguageModel(module.to(device)), TrainingSpec(batch_size=5), **options)


@pytest.fixture
def quick_compiler(monkeypatch):
    """The graphs are traced as ever, but no kernels are built, which for a CPU takes minutes."""
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield
    torch.compiler.reset()


def assert_compiles_once(trainer, tolerance):
    expected = [gradient(trainer, batch) for batch in (PACKED, BATCH)]
    before = counters["stats"]["unique_graphs"]
    fastest.compile_now(trainer, 16)
    assert (graphs := counters["stats"]["unique_graphs"]) > before
    for batch, (loss, slopes) in zip((PACKED, BATCH), expected, strict=True):
        found_loss, found = gradient(trainer, batch)
        assert found_loss == pytest.approx(loss, rel=tolerance)
        assert (found - slopes).norm() < tolerance * slopes.norm()
        for rows in range(1, len(batch)):
            trainer.step(batch[:rows], 0)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("options", [{}, {"lora": True}, {"checkpointing": True}], ids=str)
def test_no_batch_size_is_compiled_for_in_a_step(quick_compiler, options):
    assert_compiles_once(learner(micro_batch=4, **options), 1e-4)


@pytest.mark.cuda
def test_no_batch_size_is_compiled_for_on_a_gpu():
    torch.compiler.reset()
    assert_compiles_once(learner("cuda", micro_batch=4, bf16=True), 0.03)


@pytest.mark.parametrize("slower", ["compiled", "eager"])
def test_the_faster_of_compiled_and_eager_is_kept(quick_compiler, monkeypatch, slower):
    trainer = learner()
    scorer = trainer.model.scorer

    def delay(*_):
        sleep(0.3 * (bool(scorer.compiled_slopes) == (slower == "compiled")))

    scorer.register_forward_hook(delay)
    weights = trainer.weights()
    assert fastest.compile_if_faster(trainer, 16) == bool(scorer.compiled_slopes)
    assert bool(scorer.compiled_slopes) == (slower == "eager")
    assert np.array_equal(trainer.weights(), weights)


def test_a_model_that_cannot_be_compiled_is_trained_as_it_is(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no compiler is installed")

    trainer, compile_ = learner(), torch.compile
    monkeypatch.setattr(compiling.torch, "compile", lambda f, **_: compile_(f, backend=broken))
    assert not fastest.compile_if_faster(trainer, 16) and "without compiling" in caplog.text
    assert trainer.step(BATCH, 0) == learner().step(BATCH, 0)


@pytest.mark.parametrize(
    ("device_delay", "host_delay", "wrong", "kept"),
    [(0, 0.3, False, True), (0.3, 0, False, False), (0, 0.3, True, False)],
)
def test_the_device_encodes_if_it_is_faster_and_right(
    monkeypatch, device_delay, host_delay, wrong, kept
):
    encode, two_bit = fastest.Exchange.encode, DeviceEncoder.two_bit

    def slowly(exchange, change, residual, encoder):
        sleep(device_delay if encoder else host_delay)
        return encode(exchange, change, residual, encoder)

    monkeypatch.setattr(fastest.Exchange, "encode", slowly)
    monkeypatch.setattr(DeviceEncoder, "two_bit", lambda *values: two_bit(*values)[wrong:])
    assert bool(fastest.faster_encoder(CPU, ExchangeSpec(piece_size=256))) is kept


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_rounding_the_weights_once_gives_autocasts_gradient(monkeypatch, device, kind, lora):
    trainer = learner(device, lora, kind, micro_batch=2, bf16=True)
    (first, *_), seen = trainer.model.linear_layers(), []
    first.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    found = gradient(trainer, PACKED)
    monkeypatch.setattr(trainer.model, "linear_layers", list)
    torch.testing.assert_close(found, gradient(trainer, PACKED), atol=1e-6, rtol=1e-5)
    assert seen == [torch.bfloat16] * 3 + [torch.float32] * 3


def one_document_at_a_time(query, key, value, edges, _, longest, __, scale, **options):
    """What flash attention computes, for a CPU."""
    assert options == {"window_size": (-1, 0), "enable_gqa": True} and edges.dtype == torch.int32
    assert edges.diff().max() <= longest
    documents = (
        each.transpose(0, 1).split(edges.diff().tolist(), 1) for each in (query, key, value)
    )
    found = [
        scaled_dot_product_attention(*each, is_causal=True, scale=scale, enable_gqa=True)
        for each in zip(*documents, strict=True)
    ]
    return torch.cat(found, 1).transpose(0, 1).contiguous()


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", attention.PLAINLY_CAUSAL)
def test_flash_attention_keeps_documents_apart_as_a_mask_does(monkeypatch, kind, device):
    expected = gradient(learner(kind=kind), PACKED)[1]
    flash = Mock(wraps=attention.varlen_attn if device == "cuda" else one_document_at_a_time)
    monkeypatch.setattr(attention, "varlen_attn", flash)
    monkeypatch.setattr(attention, "has_flash", lambda _: True)
    found = gradient(learner(device, kind=kind, bf16=True), PACKED)[1]
    assert flash.called and (found.cpu() - expected).norm() < 0.03 * expected.norm()


def test_a_pass_without_any_target_gives_every_parameter_a_gradient(monkeypatch):
    """Ranks would otherwise exchange different sets of gradients."""
    monkeypatch.setattr("node.training.losses.CHUNK_LOGITS", 7 * 256)
    loss, slopes = gradient(learner(), masked(BATCH))
    assert loss == 0 and not slopes.any()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_optimizers_take_the_same_steps_from_the_hosts_memory(monkeypatch, device):
    roomy, tight = learner(device, micro_batch=1), learner(device, micro_batch=1)
    monkeypatch.setattr(tight, "_has_own_gpu", lambda: True)

    def full(*_):
        if not tight.state_on_host:
            raise torch.OutOfMemoryError

    for trainer in (roomy, tight):
        trainer.step(BATCH, 1e-2)
    tight.model.module.register_forward_pre_hook(full)
    for trainer in (roomy, tight):
        trainer.step(PACKED, 1e-2)
        trainer.set_optimizer_state(deepcopy(trainer.optimizer_state()))
        trainer.step(BATCH, 1e-2)
    assert tight.state_on_host and {each.device for each, _ in tight._buffers()} == {CPU}
    np.testing.assert_allclose(tight.weights(), roomy.weights(), atol=1e-4)
