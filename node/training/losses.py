"""The loss at every position, without ever holding all the logits."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 1 << 25
_MASKED = -1


def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return cross_entropy(
        logits.float(), targets.to(logits.device), reduction="none", ignore_index=_MASKED
    )


class Scorer(torch.nn.Module):
    """Wraps a model, so that a forward pass gives each token's loss in bounded memory."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._chunked = isinstance(model.get_output_embeddings(), torch.nn.Linear)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """A masked token is given as its bitwise complement. It is read, and its loss is 0."""
        inputs = torch.maximum(tokens, ~tokens)[:, :-1]
        targets = tokens[:, 1:].flatten().clamp(min=_MASKED)
        head = self.model.get_output_embeddings()
        large = self._chunked and len(targets) * head.out_features > CHUNK_LOGITS
        if not large or (hidden := self._hidden(inputs, head)) is None:
            logits = self.model(input_ids=inputs, use_cache=False).logits
            return _losses(logits.flatten(0, 1), targets).view(len(tokens), -1)
        rows = max(1, CHUNK_LOGITS // head.out_features)
        parts = [
            checkpoint(lambda h, t: _losses(head(h), t), *pair, use_reentrant=False)
            for pair in zip(hidden.flatten(0, 1).split(rows), targets.split(rows), strict=True)
        ]
        return torch.cat(parts).view(len(tokens), -1)

    def _hidden(self, inputs: torch.Tensor, head: torch.nn.Module) -> torch.Tensor | None:
        """The output layer's input. None if the model goes on to cap or scale the logits."""
        seen: list[torch.Tensor] = []

        def shorten(_: torch.nn.Module, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:, :1],)

        with head.register_forward_pre_hook(shorten):
            logits = self.model(input_ids=inputs, use_cache=False).logits
        plain = head(seen[0][:, :1]).to(logits) if len(seen) == 1 else None
        self._chunked = plain is not None and torch.allclose(logits, plain, 0, 0, equal_nan=True)
        return seen[0] if self._chunked else None
