"""How fast GPUs of a known make train, for plans that have no measurement."""

import re

from node.protocol.errors import ConfigError

PEAK_TFLOPS = {
    "H100-PCIe": 756,
    "H100-NVL": 835,
    "H100": 989,
    "H200-NVL": 835,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX-4090": 165,
}
"""NVIDIA's figures for dense bf16. A name comes before any other that is a part of it."""
USUAL_SHARE_OF_PEAK = 0.4


def tokens_per_second(machine: str, forward_flops: float) -> float:
    """`machine` is a name such as "A100", "rtx 4090" or "8xH100"."""
    count, name = 1, machine
    if several := re.fullmatch(r"\s*([1-9]\d{0,3})\s*[x*](.+)", machine, re.IGNORECASE):
        count, name = int(several[1]), several[2]
    peaks = {_plain(known): peak for known, peak in PEAK_TFLOPS.items()}
    if not (peak := peaks.get(_plain(name))):
        raise ConfigError(
            f"{machine!r} is none of {', '.join(sorted(PEAK_TFLOPS))}: "
            "give its speed with --tokens-per-second"
        )
    return count * peak * 1e12 * USUAL_SHARE_OF_PEAK / (3 * forward_flops)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())
