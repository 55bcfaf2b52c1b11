"""Estimates of the memory and disk that a run takes. They need no torch."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from node.exchange.exchange import Exchange
from node.protocol.spec import Recipe

HOST_OVERHEAD = 1_500_000_000
DEVICE_OVERHEAD = 1_200_000_000
"""The CUDA context, the libraries' workspaces, and the gaps between tensors."""
CHUNK_LOGITS = 1 << 25
"""The loss is taken over so many logits at a time."""
MANY_DECOY_VALUES = 1 << 29
"""Above this, the probe keeps the decoys' gradients at a byte a value."""
_MOST_DECOY_VALUES = 3 << 31
"""The band is drawn so that they are no more."""


class _Shape(NamedTuple):
    """The sizes of a usual transformer. Any that its config does not name is 0."""

    width: int
    layers: int
    inner: int
    keys: int
    head: int
    """The parameters of the output layer. The embeddings have as many."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "_Shape":
        def size(*names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

        width = size("hidden_size", "n_embd", "d_model")
        heads = size("num_attention_heads", "n_head") or 1
        return cls(
            width,
            size("num_hidden_layers", "n_layer"),
            size("intermediate_size", "n_inner", "ffn_dim") or 4 * width,
            width * (size("num_key_value_heads") or heads) // heads,
            width * size("vocab_size"),
        )


def activation_bytes(
    config: Mapping[str, Any], length: int, checkpointing: bool = False, bf16: bool = False
) -> int:
    """The memory that one sequence keeps for its backward pass, in a usual transformer.

    The norms' inputs and the residual stream stay in fp32 under autocast, and each projection
    keeps a bf16 copy of its input. So only the attention's and the MLP's insides are halved.
    """
    width, layers, inner, keys, _ = _Shape.of(config)
    layer = 30 * width + (2 if bf16 else 4) * (2 * keys + 4 * inner)
    return max(1, length * (4 * layers * width + layer if checkpointing else layers * layer))


def loss_bytes(config: Mapping[str, Any], bf16: bool) -> int:
    """What the loss of a training pass takes: the head's gradient and copy, and some logits."""
    return (4 + 2 * bf16) * _Shape.of(config).head + 12 * CHUNK_LOGITS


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
    def parameters(self) -> int:
        """The model's, without any adapters."""
        return self.frozen or self.trained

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

    @cached_property
    def _shape(self) -> _Shape:
        return _Shape.of(self.config)

    @property
    def _in_layers(self) -> int:
        """The trained parameters, without the embeddings and the head."""
        tied = self.config.get("tie_word_embeddings", self.config.get("model_type") == "gpt2")
        return self.trained if self.frozen else max(0, self.trained - (2 - tied) * self._shape.head)

    @property
    def optimizer(self) -> int:
        """Muon keeps one buffer, and AdamW two, also for the embeddings of a Muon run."""
        return 8 * self.trained - 4 * self._in_layers * (self.spec.training.optimizer == "muon")

    @property
    def _band(self) -> int:
        """About one layer's parameters, for each of which every decoy keeps two values."""
        one_layer = self._in_layers // max(1, self._shape.layers)
        return min(one_layer, _MOST_DECOY_VALUES // (4 * self.spec.scoring.samples))

    def device(
        self, trains: bool, validates: bool, gpus: int = 1, bf16: bool = True, lean: bool = False
    ) -> int:
        """The peak on each device, at one sequence a pass, and with activation checkpointing.

        A GPU that has less goes `lean`: what it needs only now and then waits in the host's memory.
        """
        # A validator that trains has a model for each job, and does one job at a time.
        resting = trains * (self._model + self.optimizer * (not lean)) + validates * self._model
        work = [self._training(bf16, lean)] * trains + [self._judging(bf16, lean)] * validates
        return max(((resting + spread) // gpus + whole for spread, whole in work), default=0)

    def gpu_gb(self, trains: bool, validates: bool, gpus: int = 1) -> float:
        """As plans show it, with what CUDA itself takes."""
        return round((self.device(trains, validates, gpus) + DEVICE_OVERHEAD) / 1e9, 1)

    def _training(self, bf16: bool, lean: bool) -> tuple[int, int]:
        """The bytes that several devices share, and those that each has in full."""
        kept = activation_bytes(self.config, self.spec.data.sequence_length, True, bf16)
        visiting = 8 * self._shape.head * lean
        return 4 * self.trained, max(kept + loss_bytes(self.config, bf16), visiting)

    def _judging(self, bf16: bool, lean: bool) -> tuple[int, int]:
        """The test of work and that of harm take turns, beside what the probe keeps for a round."""
        shape, length, size = self._shape, self.spec.data.sequence_length, 2 if bf16 else 4
        halfway = 4 * self.trained - 2 * bf16 * self._in_layers
        decoys = 4 * self.spec.scoring.samples * self._band
        decoys *= 1 if decoys > MANY_DECOY_VALUES else size
        # The weights take no gradient here, so the projections keep no inputs.
        kept = activation_bytes(self.config, length, False, bf16) * 2 // 3
        work = kept + 2 * bf16 * (self.frozen + shape.head) + 24 * self._band + 12 * CHUNK_LOGITS
        harm = 4 * self.trained + 12 * CHUNK_LOGITS
        whiteners = 4 * size * self._band
        if lean:
            return max(halfway + work, harm), whiteners
        return halfway + max(work, harm), decoys + whiteners

    def disk(self, trains: bool, validates: bool, updates: int, keep_rounds: int) -> int:
        """The peak use, when each file stands beside its successor and a checkpoint is written."""
        vector = 4 * self.trained
        state = self._model + 5 * vector
        work = 2 * (2 * vector + self.optimizer) + vector
        pieces = (keep_rounds + 1) * (
            self.aggregate + self.update * (updates if validates else trains)
        )
        return state + trains * work + pieces
