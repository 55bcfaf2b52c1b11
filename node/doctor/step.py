"""The device check: the run's own model does on the chosen device what the daemon will do."""

from math import isfinite
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from node.config.schema import NodeConfig
from node.daemon import equipment
from node.data.corpus import Batch
from node.doctor.report import Diagnosis, Result, passed
from node.exchange.layout import layer_of
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator
from node.failures.machine import OutOfMemory
from node.protocol.errors import MusterError, printable
from node.protocol.run import Run
from node.training.devices import described, has_bf16, pick_device
from node.training.model import LanguageModel

_LARGE = 50_000_000
"""Parameters above which a CPU cannot be expected to keep up."""


def without_a_step(config: NodeConfig, why: str) -> Diagnosis:
    return passed(f"{_name(pick_device(config.training.device))}; no step was taken, as {why}")


def with_a_step(
    config: NodeConfig, validator: bool, run: Run, genesis: Path, allocator: Allocator
) -> Diagnosis:
    device = equipment.open_device(config)
    done = [_name(device)]
    try:
        if validator:
            done.append(_judge(config, run, device, genesis))
        if config.trains(validator):
            done.append(_train(config, run, device, genesis, allocator))
    except (OutOfMemory, torch.OutOfMemoryError):
        if torch.cuda.device_count() > 1 and not validator:
            return Diagnosis(Result.WARN, f"{done[0]}: a step does not fit", "Use torchrun.")
        remedy = "End other processes on the GPU, or use a larger one."
        return Diagnosis(Result.FAIL, f"{done[0]}: a step does not fit", remedy)
    except RuntimeError as error:
        raise MusterError(f"{done[0]}: the step failed: {printable(error)}") from None
    pinned = run.spec.genesis
    if device.type == "cpu" and pinned.parameters + pinned.frozen > _LARGE:
        remedy = "A CPU will hardly keep up with this model. Use a GPU."
        return Diagnosis(Result.WARN, "; ".join(done), remedy)
    return passed("; ".join(done))


def _name(device: torch.device) -> str:
    return f"{described(device)}, {'with' if has_bf16(device) else 'without'} bf16"


def _random_tokens(model: LanguageModel, run: Run, rows: int) -> Batch:
    vocabulary = model.module.get_input_embeddings().num_embeddings
    return np.random.default_rng(0).integers(
        vocabulary, size=(rows, run.spec.data.sequence_length + 1)
    )


def _train(
    config: NodeConfig, run: Run, device: torch.device, genesis: Path, allocator: Allocator
) -> str:
    """A GPU takes a whole micro-batch, which tries its memory. A CPU would take too long."""
    trainer = equipment.load_trainer(config, run, device, genesis, allocator)
    batch = _random_tokens(trainer.model, run, trainer.micro_batch if device.type == "cuda" else 1)
    began = perf_counter()
    if not isfinite(trainer.step(batch, run.spec.training.learning_rate)):
        raise RuntimeError("its gradient is not finite; try training.precision = 'fp32'")
    return f"a training step on {batch[:, 1:].size:,} tokens took {perf_counter() - began:.1f} s"


def _judge(config: NodeConfig, run: Run, device: torch.device, genesis: Path) -> str:
    meter = equipment.load_meter(config, run, device, genesis, DEFAULT_ALLOCATOR)
    batch, began = _random_tokens(meter.model, run, 1), perf_counter()
    if not np.isfinite(meter.model.losses(batch)).all():
        raise RuntimeError("its loss is not finite")
    parameters = meter.model.parameters
    matrices = [n for n, p in parameters.items() if p.ndim > 1 and layer_of(n) is not None]
    if matrices:
        meter.study(matrices[-1:], batch, batch)
    return f"judging {batch[:, 1:].size:,} tokens took {perf_counter() - began:.1f} s"
