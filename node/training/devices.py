"""Where, and in what precision, a model runs."""

import logging
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from node.protocol.errors import ConfigError, NeedsOperator, printable
from node.training import gpus
from node.training.needs import host_memory

_GIB = 2**30


def pick_device(name: str, index: int | None = None) -> torch.device:
    """The device, once it has been tried. With "auto", a GPU that cannot be used is an error.

    `index` is the GPU to take in place of the named one, as each rank takes its own.
    """
    device, count = named_device(name), torch.cuda.device_count()
    if device.type == "cuda":
        device = device if index is None else torch.device("cuda", index)
        if (device.index or 0) >= count and (count or not gpus.has_gpu()):
            raise ConfigError(f"the device is to be {device}, but torch sees {count} CUDA devices")
        gpus.require_working(device)
    return device


def named_device(name: str) -> torch.device:
    """The device that a name stands for. Nothing is put on it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or gpus.has_gpu() else "cpu"
    return torch.device(name)


def any_device() -> torch.device:
    """For a short job that has no setting for its device: the CPU will do, with a warning."""
    try:
        return pick_device("auto")
    except NeedsOperator as error:
        logging.getLogger(__name__).warning("%s; using the CPU", error.cause.rstrip(". "))
        return torch.device("cpu")


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU this thread's current one, which in every new thread is GPU 0.

    It is the current GPU that autocast and the compiler ask for bf16, and that pins memory.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


def described(device: torch.device) -> str:
    return f"{device} ({hardware_name(device)})"


def require_compiler(device: torch.device) -> None:
    """Compile a little, so that a missing tool is named at the start and not in the first step."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except (RuntimeError, ImportError, OSError) as error:
        raise NeedsOperator(
            f"training.compile does not work here: {printable(str(error).splitlines()[0])}",
            "Install g++ and Python's headers, point TORCHINDUCTOR_CACHE_DIR to a folder from "
            "which programs may run, or turn training.compile off.",
        ) from None


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware does bfloat16 itself. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        with selected(device):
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
    numbers = [
        int(name.removeprefix("cuda:")) for name in sorted(counts) if name.startswith("cuda:")
    ]
    placed = getattr(module, "hf_device_map", None) or {"": next(iter(counts))}
    return {
        **{
            f"cuda_{name}_gib_by_device": {str(gpu): gauge(gpu) / _GIB for gpu in numbers}
            for name, gauge in gauges.items()
        },
        "hf_device_map": {k: v if isinstance(v, int) else str(v) for k, v in placed.items()},
        "parameter_counts_by_device": dict(counts),
        "parameter_gib_by_device": {name: size / _GIB for name, size in sizes.items()},
    }
