"""A transformers causal language model, seen as one vector of weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from node.data.corpus import Batch
from node.reduce.layout import Layout, Vector

_MEASURED_TOKENS = 2048
"""Tokens per forward pass when measuring, which bounds the memory for logits."""

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class LanguageModel:
    def __init__(self, module: Any, device: torch.device) -> None:
        self.module = module.to(device)
        self.device = device
        self.parameters: dict[str, torch.nn.Parameter] = dict(self.module.named_parameters())
        self.layout = Layout.of(self.parameters)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "LanguageModel":
        module = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        return cls(module, device)

    @torch.no_grad()
    def set_weights(self, weights: Vector) -> None:
        for name, values in self.layout.views(weights).items():
            self.parameters[name].copy_(torch.from_numpy(values))

    @torch.no_grad()
    def weights(self) -> Vector:
        weights = np.empty(self.layout.size, np.float32)
        for name, values in self.layout.views(weights).items():
            torch.from_numpy(values).copy_(self.parameters[name])
        return weights

    def token_losses(self, batch: Batch) -> torch.Tensor:
        tokens = torch.from_numpy(batch).to(self.device)
        logits = self.module(input_ids=tokens[:, :-1], use_cache=False).logits.float()
        losses = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(batch), -1)

    @torch.no_grad()
    def measure(self, weights: Vector, batch: Batch) -> Vector:
        """The loss at every position. Always in fp32, since validators compare their figures."""
        self.set_weights(weights)
        self.module.eval()
        rows = max(1, _MEASURED_TOKENS // (batch.shape[1] - 1))
        parts = [self.token_losses(batch[i : i + rows]) for i in range(0, len(batch), rows)]
        return torch.cat(parts).cpu().numpy()
