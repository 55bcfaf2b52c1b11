"""Measures this machine's training throughput, with the trainer that a miner uses."""

import errno
import gc
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import numpy as np
import psutil
import torch

from node.failures.machine import OutOfMemory
from node.protocol.spec import TrainingSpec
from node.training.model import LanguageModel
from node.training.needs import host_memory
from node.training.trainer import Trainer

_OUT_OF_MEMORY = ("allocate memory", "bad_alloc", "could not create", "can't start new thread")


@contextmanager
def bounded_memory(gigabytes: float | None, device: torch.device) -> Iterator[None]:
    """Limit memory, so that an allocation fails where the kernel would kill the process."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, (gigabytes or total) * 1e9 / total), device.index
        )
        yield
        return
    torch.ones(256, 256).mm(torch.ones(256, 256))  # Start torch's threads before the limit holds.
    before = resource.getrlimit(resource.RLIMIT_DATA)
    room = round(gigabytes * 1e9) if gigabytes else host_memory()[1] * 9 // 10
    limit = psutil.Process().memory_info().data + room
    limit = min([limit, *(bound for bound in before if bound != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextmanager
def surviving_out_of_memory(model: LanguageModel) -> Iterator[None]:
    """Running out of memory ends the block, and nothing else. Its memory is freed either way."""
    try:
        yield
    except (OutOfMemory, MemoryError, torch.OutOfMemoryError):
        pass
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
    finally:
        model.module.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()


class _OnePass(Trainer):
    """A trainer that never lowers its micro-batch, which would measure another batch size."""

    def _make_room(self) -> bool:
        return False


def time_steps(
    model: LanguageModel,
    spec: TrainingSpec,
    length: int,
    steps: int,
    bf16: bool,
    checkpointing: bool,
) -> float | None:
    """The seconds for `steps` steps on random tokens, after a warm-up. None if memory runs out."""
    vocabulary = model.module.get_input_embeddings().num_embeddings
    with surviving_out_of_memory(model):
        trainer = _OnePass(model, spec, None, bf16, checkpointing)
        batch = np.random.default_rng(0).integers(vocabulary, size=(spec.batch_size, length + 1))
        trainer.step(batch, 0.0)
        began = perf_counter()
        for _ in range(steps):
            trainer.step(batch, 0.0)
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        return perf_counter() - began
    return None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device).replace(" ", "-")
    return f"CPU-{torch.get_num_threads()}-threads"
