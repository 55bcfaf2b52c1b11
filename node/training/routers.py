"""The loss that keeps a mixture of experts from sending all tokens to a few of them."""

from collections.abc import Sequence
from inspect import getmodule
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from node.data.corpus import Batch
from node.training.attention import starts_of


class RouterLoss:
    """The architecture's own load-balancing loss, of each document alone.

    So it is the same however the documents are packed, batched and shared among devices.
    """

    def __init__(self, model: Any) -> None:
        self._balance = getattr(getmodule(model), "load_balancing_loss_func")  # noqa: B009
        self._sizes = model.num_experts, model.num_experts_per_tok
        self._weight = model.router_aux_loss_coef

    @classmethod
    def of(cls, module: Any) -> "RouterLoss | None":
        """None if the config asks for none, or for one that `require_stock_loss` will refuse."""
        model = module.get_base_model() if hasattr(module, "peft_config") else module
        try:
            return cls(model) if model.config.output_router_logits else None
        except AttributeError:
            return None

    def total(self, logits: Sequence[torch.Tensor], batch: Batch) -> torch.Tensor | int:
        """Each document's, times its number of targets. Each layer's logits have a row a token."""
        learned, edges = (batch[:, 1:] >= 0).ravel(), np.flatnonzero(starts_of(batch))
        return sum(
            self._weight
            * targets
            * self._balance(tuple(each[start:end] for each in logits), *self._sizes)
            for start, end in pairwise([*edges.tolist(), len(learned)])
            if (targets := int(learned[start:end].sum()))
        )
