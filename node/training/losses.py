"""A model's loss, without ever holding all the logits and without waiting for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from node.data.corpus import Batch
from node.training.attention import Inputs, choose_attention, upload
from node.training.chunked_loss import Slopes, chunked_total, loss_and_slopes
from node.training.needs import CHUNK_LOGITS
from node.training.routers import RouterLoss

_MASKED = -1


def _losses(logits: torch.Tensor, targets: NDArray[np.int64]) -> torch.Tensor:
    return cross_entropy(
        logits.float(), upload(targets, logits.device), reduction="none", ignore_index=_MASKED
    )


class Scorer(torch.nn.Module):
    """Wraps a model, so that a forward pass gives its loss in bounded memory."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._chunked = isinstance(model.get_output_embeddings(), torch.nn.Linear)
        self.compiled_slopes: Slopes | None = None
        """Set while the model is compiled."""
        self._routers = RouterLoss.of(model)
        choose_attention(model)

    def forward(self, batch: Batch, summed: bool = False) -> torch.Tensor:
        """Each token's loss, which is 0 if it is masked. Their sum is cheaper to train on, and
        includes the routers' loss."""
        config, device = self.model.config, self.model.get_input_embeddings().weight.device
        compiled = self.compiled_slopes is not None
        inputs = Inputs.of(batch, config, alike=compiled)
        arguments = inputs.arguments(config, device) | {"use_cache": False}
        targets = batch[:, 1:].ravel().clip(_MASKED)
        head = self.model.get_output_embeddings()
        large = self._chunked and (compiled or inputs.ids.size * head.out_features > CHUNK_LOGITS)
        if large and (found := self._hidden(arguments, head)):
            output, hidden = found
            in_chunks = self._total if summed else self._each
            losses = in_chunks(inputs.gathered(hidden), head, targets)
        else:
            output = self.model(**arguments)
            losses = _losses(inputs.gathered(output.logits.flatten(0, 1)), targets)
        if not summed:
            return losses.view(len(batch), -1)
        if not self._routers:
            return losses.sum()
        logits = [inputs.gathered(each.to(losses.device)) for each in output.router_logits]
        return losses.sum() + self._routers.total(logits, batch)

    def _total(self, hidden: torch.Tensor, head: Any, targets: NDArray[np.int64]) -> torch.Tensor:
        """Masked tokens get no logits. Compiled, a chunk has no copy in fp32, and so is larger."""
        learned, device = np.flatnonzero(targets != _MASKED), hidden.device
        return chunked_total(
            hidden.index_select(0, upload(learned, device)),
            head,
            upload(targets[learned], device),
            max(1, CHUNK_LOGITS * (3 if self.compiled_slopes else 1) // head.out_features),
            self.compiled_slopes or loss_and_slopes,
        )

    def _each(self, hidden: torch.Tensor, head: Any, targets: NDArray[np.int64]) -> torch.Tensor:
        rows = max(1, CHUNK_LOGITS // head.out_features)
        pairs = zip(
            hidden.split(rows), np.split(targets, range(rows, len(targets), rows)), strict=True
        )
        return torch.cat(
            [
                checkpoint(lambda h, t: _losses(head(h), t), *pair, use_reentrant=False)
                for pair in pairs
            ]
        )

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
