"""Moving values between vectors and tensors, which may be sharded over ranks.

For a sharded tensor these are collective: every rank calls them, and only rank 0 has the vector.
"""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from node.exchange.layout import Vector
from node.exchange.vectors import Ranged, parts
from node.training.transfer import to_device, to_host


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharers(tensor: torch.Tensor) -> tuple[int, int]:
    """This rank's place among those that hold shards of the tensor, and their number."""
    return (dist.get_rank(), dist.get_world_size()) if isinstance(tensor, DTensor) else (0, 1)


def like(values: torch.Tensor, model: torch.Tensor, source: int) -> torch.Tensor:
    """The values that the `source` rank gives, sharded as `model` is."""
    if not isinstance(model, DTensor):
        return values
    mesh, placements = model.device_mesh, model.placements
    if mesh.size() == dist.get_world_size():
        return distribute_tensor(values, mesh, placements, src_data_rank=source)
    dist.broadcast(values := values.contiguous(), source)  # Other machines need them too.
    return distribute_tensor(values, mesh, placements, src_data_rank=None)


@torch.no_grad()
def load(tensor: torch.Tensor, values: Ranged | None, where: slice, adding: bool = False) -> None:
    """Puts this range of the values in the tensor's place, or adds it."""
    direct = tensor.is_contiguous() and not isinstance(tensor, DTensor) and not adding
    target = tensor if direct else torch.empty(tensor.shape, device=tensor.device)
    if values is not None and target.is_cuda:
        to_device(target.detach().view(-1), values, where)
    elif values is not None:
        for place, part in parts(values, where):
            target.view(-1)[place] = torch.from_numpy(part)
    if not direct:
        (tensor.add_ if adding else tensor.copy_)(like(target, tensor, source=0))


@torch.no_grad()
def store(tensor: torch.Tensor, values: Vector | None, where: slice) -> None:
    tensor = whole(tensor)
    if values is not None and tensor.is_cuda:
        to_host(values[where], tensor.detach().flatten())
    elif values is not None:
        torch.from_numpy(values[where]).view(tensor.shape).copy_(tensor)
