"""How fast GPUs of a known make train and what they can hold, for plans without a measurement."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from node.protocol.errors import ConfigError
from node.training.needs import DEVICE_OVERHEAD, Needs


class Gpu(NamedTuple):
    """NVIDIA's figures for dense bf16, and for the memory of the make's largest version."""

    peak_tflops: int
    gib: int


GPUS = {
    "H100-PCIe": Gpu(756, 80),
    "H100-NVL": Gpu(835, 94),
    "H100": Gpu(989, 80),
    "H200-NVL": Gpu(835, 141),
    "H200": Gpu(989, 141),
    "B200": Gpu(2250, 180),
    "A100": Gpu(312, 80),
    "L40S": Gpu(362, 45),
    "RTX-4090": Gpu(165, 24),
}
"""A name comes before any other that is a part of it."""
USUAL_SHARE_OF_PEAK = 0.4


def tokens_per_second(machine: str, forward_flops: float) -> float:
    count, gpu = _parse(machine)
    return count * gpu.peak_tflops * 1e12 * USUAL_SHARE_OF_PEAK / (3 * forward_flops)


def too_small(machines: Iterable[str], needs: Needs) -> Iterator[str]:
    """A problem for each machine that cannot mine the run, even with its optimizer in RAM."""
    for machine in machines:
        count, gpu = _parse(machine)
        # Under torchrun, the optimizer's state stays on the GPUs.
        least = min(needs.device(True, False, lean=True), needs.device(True, False, count))
        if (need := least + DEVICE_OVERHEAD) > (have := gpu.gib * 2**30):
            yield (
                f"{machine} cannot hold the run, which needs {need / 1e9:.1f} GB on a GPU of "
                f"{have / 1e9:.1f}. Give each miner more GPUs or larger ones, or train with [lora]."
            )


def _parse(machine: str) -> tuple[int, Gpu]:
    """`machine` is a name such as "A100", "rtx 4090" or "8xH100"."""
    count, name = 1, machine
    if several := re.fullmatch(r"\s*([1-9]\d{0,3})\s*[x*](.+)", machine, re.IGNORECASE):
        count, name = int(several[1]), several[2]
    if not (gpu := {_plain(known): gpu for known, gpu in GPUS.items()}.get(_plain(name))):
        raise ConfigError(
            f"{machine!r} is none of {', '.join(sorted(GPUS))}: "
            "give its speed with --tokens-per-second"
        )
    return count, gpu


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())
