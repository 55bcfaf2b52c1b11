"""The estimate of a step's memory, and what happens when a device runs out all the same."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from node.config.files import load_recipe
from node.daemon.assembly import Participant
from node.failures.machine import OutOfMemory
from node.miner.local_model import LocalModel
from node.observe.events import Alert, Applied, Entered, Phase
from node.protocol.head import Head
from node.protocol.spec import ModelSpec, TrainingSpec
from node.rehearsal.reference import MODEL
from node.training import fresh, trainer
from node.training.encoder import DeviceEncoder
from node.training.gradients import GradientMeter
from node.training.model import LanguageModel
from node.training.needs import activation_bytes
from node.training.trainer import Trainer
from tests.sim import toy
from tests.support import ZEROS, key, succeeded, when

RUNS = Path(__file__).parents[2] / "configs/runs"
BATCH = np.random.default_rng(0).integers(0, 256, (4, 17))


def saved_for_backward(model, rows, length, bf16):
    """The bytes of the tensors that autograd keeps, each storage counted once."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast("cpu", torch.bfloat16, enabled=bf16),
    ):
        model.total_loss(np.zeros((rows, length + 1), np.int64))
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("run", "depth"), [("llama-1b", "num_hidden_layers"), ("gpt2-250m", "n_layer")]
)
def test_the_estimate_is_within_15_percent_of_what_autograd_keeps(run, depth, bf16):
    """At the run's width and length, on tensors that take no memory, and with four layers.

    One row has so few logits that they are all kept, so the third row's memory is taken.
    """
    recipe = load_recipe(RUNS / f"{run}.toml")
    config, length = recipe.model.config | {depth: 4}, recipe.data.sequence_length
    module = fresh.skeleton(config).train()
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = LanguageModel(type(module)(module.config))
        two, three = (saved_for_backward(model, rows, length, bf16) for rows in (2, 3))
    assert activation_bytes(config, length, bf16=bf16) == pytest.approx(three - two, rel=0.15)


@pytest.mark.parametrize(("gib", "checkpoints"), [(23.5, False), (16, True)])
def test_an_rtx_4090_trains_the_1b_model_without_checkpointing(monkeypatch, gib, checkpoints):
    recipe = load_recipe(RUNS / "llama-1b.toml")
    model = LanguageModel(fresh.skeleton(recipe.model.config))
    free = round(gib * 2**30) - 500_000_000 - 4 * model.layout.size  # Less CUDA's own context.
    monkeypatch.setattr(trainer, "free_memory", lambda *_: free)
    learner = Trainer(model, recipe.training, bf16=True)
    learner.fit(recipe.data.sequence_length, learner.room())
    assert learner.checkpointing is checkpoints


class Full(TorchDispatchMode):
    """A device on which an operation fails if `fails(name, arguments)` says so."""

    def __init__(self, fails):
        super().__init__()
        self.fails, self.failures = fails, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if self.fails(operation.overloadpacket.__name__, arguments):
            self.failures += 1
            raise torch.OutOfMemoryError
        return operation(*arguments, **(options or {}))


@pytest.fixture(scope="module")
def original():
    spec = ModelSpec(config=MODEL)
    return fresh.starting_model(spec, fresh.load_tokenizer(spec), 0)


def test_the_optimizer_takes_the_same_step_a_matrix_at_a_time(original):
    roomy, tight = (Trainer(deepcopy(original), TrainingSpec(batch_size=4)) for _ in range(2))
    roomy.step(BATCH, 1e-2)
    with Full(lambda name, values: name == "baddbmm" and len(values[0]) > 1) as device:
        tight.step(BATCH, 1e-2)
    assert device.failures
    np.testing.assert_allclose(tight.weights(), roomy.weights(), atol=1e-5)


@pytest.mark.parametrize("operation", ["zeros_like", "baddbmm", "linalg_vector_norm", "mm"])
def test_a_step_that_cannot_fit_can_be_taken_later(original, operation):
    learner = Trainer(deepcopy(original), TrainingSpec(batch_size=4))
    with Full(lambda name, _: name == operation), pytest.raises(OutOfMemory):
        learner.step(BATCH, 3e-3)
    assert all(parameter.grad is None for parameter in learner.model.parameters.values())
    losses = [learner.step(BATCH, 3e-3) for _ in range(4)]
    assert losses[-1] < losses[0] - 0.5


def test_losses_are_measured_in_smaller_passes(original):
    with Full(lambda name, values: name == "embedding" and len(values[1]) > 1) as device:
        found = original.losses(BATCH)
    assert device.failures
    np.testing.assert_allclose(found, original.losses(BATCH), atol=1e-5)


@pytest.mark.parametrize("stage", range(4))
def test_the_probe_turns_to_the_hosts_memory_and_finds_the_same(original, stage):
    weights = original.weights()
    step = np.random.default_rng(1).normal(0, 1e-3, len(weights)).astype(np.float32)
    band = [name for name in original.parameters if "q_proj" in name]

    def probe(full_at):
        meter = GradientMeter(deepcopy(original))
        stages = (
            lambda: meter.load(weights, weights - step / 2),
            lambda: meter.study(band, BATCH, BATCH[:2]),
            lambda: meter.scores(BATCH[2:], [step]),
            lambda: meter.losses_along(step, [1, 0.5], BATCH),
        )
        found = []
        for number, work in enumerate(stages):
            full = number == full_at
            with Full(
                lambda name, _, full=full: (
                    full and name in ("mm", "empty_like", "copy_") and not meter.uses_host
                )
            ):
                found.append(work())
        assert meter.uses_host is (full_at is not None)
        return found[2:]

    for tight, roomy in zip(probe(stage), probe(None), strict=True):
        np.testing.assert_allclose(tight, roomy, atol=1e-5)


@pytest.mark.parametrize("codec", ["2bit", "thin"])
def test_the_host_encodes_when_the_device_cannot(tmp_path, codec):
    run, state = toy.create(
        tmp_path, toy.corpus(), [key("v").hotkey], exchange={"codec": codec, "piece_size": 4096}
    )

    def pieces(encoder):
        model = LocalModel(key(0), toy.Bigram(), toy.corpus(), Head(run), state, encoder)
        model.step(1, 5, ZEROS)
        with Full(lambda *_: True) as device:
            return model.submit(1)[1], bool(device.failures)

    assert pieces(DeviceEncoder(torch.device("cpu"))) == (pieces(None)[0], True)


@pytest.mark.parametrize(("uid", "method"), [(0, "study"), (3, "step")])
def test_a_node_whose_device_is_full_for_a_round_alerts_and_goes_on(
    world, monkeypatch, uid, method
):
    w = world("validator", "validator", "validator", "miner", "miner", rounds=4)
    actor, devices, build = w.actors[uid], {}, Participant.__init__

    def noting(node, run, config, io, equipment, conduct):
        (owner,) = (each for each in w.actors if each.key is io.signer)
        devices[owner] = equipment.trainer or equipment.judge._meter
        build(node, run, config, io, equipment, conduct)

    monkeypatch.setattr(Participant, "__init__", noting)

    def full(*_):
        raise OutOfMemory("this")

    async def script():
        w.start()
        await when(w, actor, Applied, round=1)
        device = devices[actor]
        monkeypatch.setattr(device, method, full)
        await when(w, actor, Entered, round=3, phase=Phase.SYNCING)
        monkeypatch.undo()
        await w.finished(6)

    w.play(script())
    assert {alert.task for alert in actor.seen(Alert)} == {"device memory"}
    assert [event.round for event in actor.seen(Applied)] == [1, 2, 3, 4, 5]
    assert 4 in succeeded(w.actors[3])
