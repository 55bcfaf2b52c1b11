"""A transformers causal language model, seen as one vector of the weights that are trained."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from node.data.corpus import Batch
from node.exchange.layout import Layout, Vector
from node.exchange.vectors import DEFAULT_ALLOCATOR, Allocator, Ranged
from node.protocol.errors import ConfigError, printable
from node.protocol.spec import LoraSpec
from node.training import loading, shards
from node.training.attention import PARTED_BY_POSITIONS
from node.training.backing_off import backing_off
from node.training.chunked_loss import loss_and_slopes
from node.training.compiling import for_any_rows
from node.training.devices import selected
from node.training.losses import Scorer

_MEASURED_TOKENS = 2048
"""Tokens per forward pass when measuring, which bounds the memory for activations."""
DeviceMap = str | dict[str, int | str]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def layers_of(module: Any) -> list[torch.nn.Module]:
    stacks = (list(part) for part in module.modules() if isinstance(part, torch.nn.ModuleList))
    return max(stacks, key=len, default=[])


def with_adapters(module: Any, lora: LoraSpec, strict: bool = True) -> Any:
    """A run that has begun is not `strict`, as earlier releases let names match nothing."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.modules) or None,
    )
    try:
        # It warns of adapters on tied layers, which an export unties.
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.get_peft_model(module, config)
    except ValueError as error:
        raise ConfigError(f"lora.modules: {printable(error)}") from None
    # peft is content if any one name matches. It turns those of experts into `target_parameters`.
    config, found = adapted.peft_config["default"], adapted.base_model.targeted_module_names
    names = set(lora.modules) & set(
        config.target_modules if config.target_parameters else lora.modules
    )
    unmatched = [name for name in names if not any(f".{n}".endswith(f".{name}") for n in found)]
    if unmatched and strict:
        raise ConfigError(
            f"lora.modules: the model has no layer named {printable(loading.listed(unmatched))}: "
            "correct or remove that"
        )
    return adapted


def load_module(folder: Path, lora: LoraSpec | None, device_map: DeviceMap | None = None) -> Any:
    """With `lora`, the folder holds the base, and the adapters are left to `set_weights`."""
    module = loading.pretrained(folder, device_map=device_map)
    return with_adapters(module, lora, strict=False) if lora else module


class LanguageModel:
    """The model that a `Trainer` trains and a judge measures, with its weights as one vector."""

    def __init__(self, module: Any, scorer: Scorer | None = None, leads: bool = True) -> None:
        """When ranks share a sharded model, only the one that `leads` handles whole vectors."""
        self.module, self.scorer, self.leads = module, scorer or Scorer(module), leads
        self.device = module.get_input_embeddings().weight.device
        # Adapters go by the names that peft saves them under.
        self.parameters: dict[str, torch.nn.Parameter] = {
            name.replace(".default", ""): parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        self.layout = Layout.of(self.parameters)

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device,
        lora: LoraSpec | None = None,
        device_map: DeviceMap | None = None,
    ) -> "LanguageModel":
        module = load_module(folder, lora, device_map)
        return cls(module if device_map else module.to(device))

    def compile(self) -> None:
        """Compile layer by layer, so that one layer's code is reused for all the others."""
        for layer in layers_of(self.module):
            layer.forward = for_any_rows(layer.forward)
        self.scorer.compiled_slopes = for_any_rows(loss_and_slopes)

    @property
    def is_compiled(self) -> bool:
        return self.scorer.compiled_slopes is not None

    def uncompile(self) -> None:
        for layer in layers_of(self.module):
            vars(layer).pop("forward", None)
        self.scorer.compiled_slopes = None

    def linear_layers(self) -> list[Any]:
        """Those below the head, if the architecture is known to use them only under autocast."""
        if self.module.config.model_type not in PARTED_BY_POSITIONS:
            return []
        linear = torch.nn.Linear | transformers.pytorch_utils.Conv1D
        parts = (part for layer in layers_of(self.module) for part in layer.modules())
        return [part for part in parts if isinstance(part, linear)]

    def set_weights(self, weights: Ranged | None, adding: bool = False) -> None:
        for name, where in self.layout.ranges.items():
            shards.load(self.parameters[name], weights, where, adding)

    def weights(self, allocator: Allocator = DEFAULT_ALLOCATOR) -> Vector:
        weights = allocator.blank(self.layout.size * self.leads)
        for name, where in self.layout.ranges.items():
            shards.store(self.parameters[name], weights if self.leads else None, where)
        return weights

    def token_losses(self, batch: Batch) -> torch.Tensor:
        losses: torch.Tensor = self.scorer(batch)
        return losses

    def total_loss(self, batch: Batch) -> torch.Tensor:
        total: torch.Tensor = self.scorer(batch, summed=True)
        return total

    def measure(self, weights: Ranged, batch: Batch) -> Vector:
        self.set_weights(weights)
        return self.losses(batch)

    @torch.no_grad()
    def losses(self, batch: Batch) -> Vector:
        """The loss at every position. Always in fp32, since validators compare their figures."""
        self.module.eval()
        rows = max(1, _MEASURED_TOKENS // (batch.shape[1] - 1))

        def measure() -> Vector:
            parts = [self.token_losses(batch[i : i + rows]) for i in range(0, len(batch), rows)]
            return torch.cat(parts).cpu().numpy()

        def halve() -> bool:
            nonlocal rows
            rows //= 2
            return rows > 0

        with selected(self.device):
            return backing_off("one sequence", measure, halve)
