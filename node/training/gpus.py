"""Why torch cannot use a GPU that is there. It would otherwise train on the CPU without a word."""

import os
from pathlib import Path

import torch

from node.protocol.errors import NeedsOperator, printable

DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_USE_THE_CPU = 'To do without the GPU, set training.device = "cpu", or pass --device cpu.'
_OLDER_BUILD = "install torch's build for CUDA 12.6"
_REMEDIES = {
    "not compiled with CUDA": "Install torch's CUDA build, which is pip's default.",
    "too old": f"Install NVIDIA's driver 580 or newer, or {_OLDER_BUILD}.",
    "no kernel image": f"This build of torch does not serve that GPU. For a V100, {_OLDER_BUILD}.",
    "no NVIDIA driver": "Install NVIDIA's driver 580 or newer, and give any container the GPU.",
    "busy or unavailable": "End the process that holds the GPU, which `nvidia-smi` shows.",
}
"""By words in torch's own error."""
_OTHERWISE = "Check `nvidia-smi`, load nvidia-uvm, and give this user /dev/nvidia*."


def has_gpu() -> bool:
    """Whether the machine has an NVIDIA GPU that the operator has not ruled out.

    One that has no driver yet counts only for a CUDA build. The CPU build is a deliberate choice.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    return bool(torch.version.cuda) and any(
        vendor.read_text().startswith(_NVIDIA)
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def require_working(device: torch.device) -> None:
    """Run a kernel, since torch also counts a GPU for which it has no code."""
    try:
        square = torch.ones(8, 8, device=device)
        (square @ square).sum().item()
    except (RuntimeError, AssertionError) as error:
        if "out of memory" in str(error):  # Another process may be about to let go of it.
            raise torch.OutOfMemoryError(f"{device} has no free memory") from None
        reason = printable(str(error).partition("\n")[0])
        remedy = next((text for sign, text in _REMEDIES.items() if sign in reason), _OTHERWISE)
        cause = f"torch {torch.__version__} cannot use the GPU {device}: {reason}"
        raise NeedsOperator(cause, f"{remedy} {_USE_THE_CPU}") from None
