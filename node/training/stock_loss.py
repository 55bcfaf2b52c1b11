"""Checks that muster trains a model on the loss that transformers itself would."""

from math import isclose

import numpy as np
import torch

from node.data.corpus import as_batch
from node.data.masks import as_document
from node.protocol.errors import ConfigError
from node.training.model import LanguageModel

_LENGTHS = (5, 3, 1)
"""Two documents and a gap, which fit into the shortest sequence."""
_TOLERANCE = 1e-4


@torch.no_grad()
def require_stock_loss(model: LanguageModel) -> None:
    """Refuses a model with a loss term that muster lacks, or one that looks at later tokens."""
    module, draws = model.module.eval(), np.random.default_rng(0)
    vocabulary = module.get_input_embeddings().num_embeddings
    documents = [draws.integers(vocabulary, size=size, dtype=np.uint32) for size in _LENGTHS]
    ours = model.total_loss(
        as_batch(np.concatenate(list(map(as_document, documents))))[None]
    ).item()
    stock = 0.0
    for document in documents[:-1]:
        ids = torch.from_numpy(as_batch(document))[None].to(model.device)
        stock += module(input_ids=ids, labels=ids, use_cache=False).loss.item() * (
            len(document) - 1
        )
    if not isclose(ours, stock, rel_tol=_TOLERANCE):
        terms = [key for key, value in module.config.to_dict().items() if "loss" in key and value]
        cause = f"set {' or '.join(terms)} to 0 in its config" if terms else "choose another model"
        raise ConfigError(
            f"transformers gives this {module.config.model_type} model a loss of {stock:.4f} where "
            f"muster gives {ours:.4f}, so muster would not train it as its config asks: {cause}"
        )
