"""A model's loss, without ever holding all the logits and without waiting for the device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import LinearCrossEntropyOptions
from torch.nn.functional import cross_entropy, linear, linear_cross_entropy
from torch.utils.checkpoint import checkpoint

from node.data.corpus import Batch
from node.training.attention import Inputs, choose_attention, upload
from node.training.routers import RouterLoss

CHUNK_LOGITS = 1 << 25
_CHUNKS_PER_SUM = 4
"""torch's fused loss adds up its chunks in the input's precision, so each call gets only a few."""
_MASKED = -1


def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return cross_entropy(
        logits.float(), targets.to(logits.device), reduction="none", ignore_index=_MASKED
    )


def _total(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor
) -> torch.Tensor:
    return _losses(linear(hidden, weight, bias), targets).sum()


def _fused_total(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor
) -> torch.Tensor:
    """Takes each chunk's gradients as it goes, so that no logit is kept or computed twice."""
    kind, rows = hidden.device.type, max(1, CHUNK_LOGITS // len(weight))
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    hidden, weight, bias = (
        hidden.to(dtype),
        weight.to(dtype),
        bias if bias is None else bias.to(dtype),
    )
    options, stretch = LinearCrossEntropyOptions(batch_chunk_size=rows), rows * _CHUNKS_PER_SUM
    with torch.autocast(kind, enabled=False):
        sums = [
            linear_cross_entropy(
                some_hidden,
                weight,
                some_targets,
                linear_bias=bias,
                reduction="sum",
                ignore_index=_MASKED,
                options=options,
            )
            for some_hidden, some_targets in zip(
                hidden.split(stretch), targets.split(stretch), strict=True
            )
        ]
    return torch.stack(sums).float().sum()


class Scorer(torch.nn.Module):
    """Wraps a model, so that a forward pass gives its loss in bounded memory."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._chunked = isinstance(model.get_output_embeddings(), torch.nn.Linear)
        self._compiled_total: Callable[..., torch.Tensor] | None = None
        self._routers = RouterLoss.of(model)
        choose_attention(model)

    def compile_loss(self) -> None:
        """The compiler's kernels pass over the logits less often, but keep a micro-batch's."""
        self._compiled_total = torch.compile(_total)

    def forward(self, batch: Batch, summed: bool = False) -> torch.Tensor:
        """Each token's loss, which is 0 if it is masked. Their sum is cheaper to train on, and
        includes the routers' loss."""
        config, device = self.model.config, self.model.get_input_embeddings().weight.device
        inputs = Inputs.of(batch, config)
        arguments = inputs.arguments(config, device) | {"use_cache": False}
        targets = upload(batch[:, 1:].ravel().clip(_MASKED), device)
        head = self.model.get_output_embeddings()
        large = self._chunked and inputs.ids.size * head.out_features > CHUNK_LOGITS
        if large and (found := self._hidden(arguments, head)):
            output, hidden = found
            losses = self._in_chunks(inputs.gathered(hidden), head, targets, summed)
        else:
            output = self.model(**arguments)
            losses = _losses(inputs.gathered(output.logits.flatten(0, 1)), targets)
        if not summed:
            return losses.view(len(batch), -1)
        if not self._routers:
            return losses.sum()
        logits = [inputs.gathered(each.to(losses.device)) for each in output.router_logits]
        return losses.sum() + self._routers.total(logits, batch)

    def _in_chunks(
        self, hidden: torch.Tensor, head: Any, targets: torch.Tensor, summed: bool
    ) -> torch.Tensor:
        if summed and (total := self._best_total(hidden.device)):
            return total(hidden, head.weight, head.bias, targets)
        rows = max(1, CHUNK_LOGITS // head.out_features)
        parts = [
            checkpoint(lambda h, t: _losses(head(h), t), *pair, use_reentrant=False)
            for pair in zip(hidden.split(rows), targets.split(rows), strict=True)
        ]
        return torch.cat(parts)

    def _best_total(self, device: torch.device) -> Callable[..., torch.Tensor] | None:
        """None for a CPU in bf16, where torch's fused loss would multiply in fp32."""
        if self._compiled_total and not self.model.is_activation_checkpointing:
            return self._compiled_total
        return None if device.type == "cpu" and torch.is_autocast_enabled("cpu") else _fused_total

    def _hidden(
        self, arguments: Mapping[str, Any], head: torch.nn.Module
    ) -> tuple[Any, torch.Tensor] | None:
        """The model's output without logits, and its last layer's input, a row for each token.

        None if the model changes that layer's output, as some cap or scale their logits.
        """
        seen: list[torch.Tensor] = []
        outputs: list[tuple[torch.Tensor, int]] = []

        def shorten(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:, :1],)

        def note(_: torch.nn.Module, arguments: object, output: torch.Tensor) -> None:
            outputs.append((output, output._version))  # A change in place raises the version.

        with head.register_forward_pre_hook(shorten), head.register_forward_hook(note):
            logits = (output := self.model(**arguments)).logits
        self._chunked = [(id(t), version) for t, version in outputs] == [
            (id(logits), logits._version)
        ]
        return (output, seen[0].flatten(0, 1)) if self._chunked else None
