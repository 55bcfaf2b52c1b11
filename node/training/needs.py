"""Estimates of the memory and disk that a run takes. They need no torch."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from node.exchange.exchange import Exchange
from node.protocol.spec import Recipe

HOST_OVERHEAD = 1_500_000_000
DEVICE_OVERHEAD = 1_500_000_000
"""The CUDA context, workspaces, and one chunk of logits."""


def activation_bytes(
    config: Mapping[str, Any], length: int, checkpointing: bool = False, bf16: bool = False
) -> int:
    """The memory that one sequence keeps for its backward pass, in a usual transformer.

    The norms' inputs and the residual stream stay in fp32 under autocast, and each projection
    keeps a bf16 copy of its input. So only the attention's and the MLP's insides are halved.
    """

    def size(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    width, layers = size("hidden_size", "n_embd", "d_model"), size("num_hidden_layers", "n_layer")
    inner = size("intermediate_size", "n_inner", "ffn_dim") or 4 * width
    heads = size("num_attention_heads", "n_head") or 1
    keys = width * (size("num_key_value_heads") or heads) // heads
    layer = 30 * width + (2 if bf16 else 4) * (2 * keys + 4 * inner)
    return max(1, length * (4 * layers * width + layer if checkpointing else layers * layer))


def host_memory() -> tuple[int, int]:
    """Total and available bytes, within a container's limit if there is one."""
    memory = psutil.virtual_memory()
    limit, own = min([memory.total, *memory_limits()]), psutil.Process().memory_info()
    return limit, min(memory.available, limit - own.rss + own.shared)


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """The limits of this process's control groups and their parents, in cgroup v1 and v2."""
    lines: list[str] = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    groups = {Path(), *(Path(line.split(":", 2)[-1].lstrip("/")) for line in lines)}
    for group in groups.union(*(group.parents for group in groups)):
        for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                yield int((root / "sys/fs/cgroup" / file).read_text())


@dataclass(frozen=True)
class Needs:
    """What a run asks of one node, in bytes, for `muster doctor` and `muster plan`."""

    spec: Recipe
    config: Mapping[str, Any]
    trained: int
    """Parameters that are trained and exchanged. `frozen` counts those of a LoRA run's base."""
    frozen: int = 0

    @property
    def update(self) -> int:
        return sum(Exchange(self.spec.exchange, self.trained).sizes)

    @property
    def aggregate(self) -> int:
        exchange = Exchange(self.spec.exchange, self.trained)
        return exchange.aggregate_bytes(self.spec.scoring.max_updates)

    @property
    def _model(self) -> int:
        return 4 * (self.trained + self.frozen)

    @property
    def _optimizer(self) -> int:
        """Muon keeps one buffer, and AdamW two, also for the embeddings of a Muon run."""
        return self.trained * (5 if self.spec.training.optimizer == "muon" else 8)

    def device(self, trains: bool, validates: bool, gpus: int = 1) -> int:
        """The memory on each device, at a micro-batch of one with activation checkpointing."""
        activations = activation_bytes(self.config, self.spec.data.sequence_length, True)
        # Half as much again for the weights, of which autocast keeps bf16 copies.
        training = self._model * 3 // 2 + 4 * self.trained + self._optimizer
        # The probe holds the starting weights and an update's beside the model's own.
        judging = self._model + 8 * self.trained
        return (trains * training + validates * judging) // gpus + activations

    def disk(self, trains: bool, validates: bool, updates: int, keep_rounds: int) -> int:
        """The peak use, when each file stands beside its successor and a checkpoint is written."""
        vector = 4 * self.trained
        state = self._model + 5 * vector
        work = 2 * (2 * vector + self._optimizer) + vector
        pieces = (keep_rounds + 1) * (
            self.aggregate + self.update * (updates if validates else trains)
        )
        return state + trains * work + pieces
