"""Encoding an update on the training device. The bytes are those that the host's codecs give."""

import numpy as np
import torch

from node.exchange.kernels import GROUP, LEVELS, SMALLEST
from node.exchange.layout import Vector
from node.exchange.sparse import BLOCK, Places
from node.training.backing_off import backing_off


class DeviceEncoder:
    """The `Encoder` for `training.encode_on_device`, which spares a slow host that work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bit_values = torch.tensor([128 >> bit for bit in range(8)], device=device).byte()

    def _upload(self, values: Vector) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)

    def two_bit(self, change: Vector, residual: Vector, decay: float, left: Vector) -> bytes:
        return backing_off("encoding", lambda: self._two_bit(change, residual, decay, left))

    def largest(self, values: Vector, length: int, kept: int) -> Places:
        return backing_off("encoding", lambda: self._largest(values, length, kept))

    def _two_bit(self, change: Vector, residual: Vector, decay: float, left: Vector) -> bytes:
        count, wanted = len(change), self._upload(residual) * decay + self._upload(change)
        groups = torch.nn.functional.pad(wanted, (0, -count % GROUP)).view(-1, GROUP)
        members = torch.full((len(groups), 1), GROUP, device=self._device)
        members[-1] -= -count % GROUP

        unit = groups.abs().amax(1, keepdim=True).clamp(min=SMALLEST) / LEVELS
        levels = (groups.abs() / unit).int()
        total = levels.sum(1, keepdim=True)
        high, negative = levels > total * 6 // (5 * members), groups < 0
        high_total, high_count = (levels * high).sum(1, keepdim=True), high.sum(1, keepdim=True)
        sums = torch.cat([total - high_total, high_total], 1).double()
        counts = torch.cat([members - high_count, high_count], 1).clamp(min=1)
        means = (((sums / counts).float() * unit).view(torch.int32) + 0x8000) >> 16

        rounded = (means << 16).view(torch.float32)
        sizes = torch.where(high, rounded[:, 1:], rounded[:, :1])
        torch.from_numpy(left).copy_(
            (groups - torch.where(negative, -sizes, sizes)).ravel()[:count]
        )
        flags = torch.stack([negative, high]).view(-1, 8)
        planes = (flags * self._bit_values).sum(1, dtype=torch.uint8)
        return bytes(torch.cat([means.short().view(torch.uint8).ravel(), planes]).cpu().numpy())

    def _largest(self, values: Vector, length: int, kept: int) -> Places:
        keys = self._upload(values).view(torch.int32).view(-1, length) & (2**31 - BLOCK)
        keys |= torch.arange(length, dtype=torch.int32, device=self._device)
        places = keys.topk(kept, sorted=False).indices.sort().values
        places += length * torch.arange(len(keys), device=self._device)[:, None]
        return np.asarray(places.ravel().cpu().numpy(), np.intp)
