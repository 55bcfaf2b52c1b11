"""Where, and in what precision, a model runs."""

from collections import Counter
from typing import Any

import torch

from node.protocol.errors import ConfigError
from node.training.needs import host_memory

_GIB = 2**30


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"training.device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware does bfloat16 itself. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def uses_bf16(precision: str, device: torch.device) -> bool:
    return has_bf16(device) if precision == "auto" else precision == "bf16"


def free_memory(device: torch.device, ranks: int = 1) -> int:
    """The bytes that one rank can use. Ranks have a GPU each, but share the host's memory."""
    return (
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory()[1] // ranks
    )


def device_summary(module: Any) -> dict[str, Any]:
    """Where a model's parameters are. For a sharded model, only this rank's share is counted."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for parameter in module.parameters():
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        counts[str(local.device)] += local.numel()
        sizes[str(local.device)] += local.nbytes
    gauges = {
        "memory_allocated": torch.cuda.memory_allocated,
        "memory_reserved": torch.cuda.memory_reserved,
        "peak_memory_allocated": torch.cuda.max_memory_allocated,
        "peak_memory_reserved": torch.cuda.max_memory_reserved,
    }
    gpus = [int(name.removeprefix("cuda:")) for name in sorted(counts) if name.startswith("cuda:")]
    placed = getattr(module, "hf_device_map", None) or {"": next(iter(counts))}
    return {
        **{
            f"cuda_{name}_gib_by_device": {str(gpu): gauge(gpu) / _GIB for gpu in gpus}
            for name, gauge in gauges.items()
        },
        "hf_device_map": {k: v if isinstance(v, int) else str(v) for k, v in placed.items()},
        "parameter_counts_by_device": dict(counts),
        "parameter_gib_by_device": {name: size / _GIB for name, size in sizes.items()},
    }
