"""The ranks of one miner, on one machine or several. Rank 0 is the node, and gives the orders."""

from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

IDLE = timedelta(days=365)
"""How long a rank waits for the others to join, or for an order. It outlasts any outage."""
_VALUES = 3


class Order(IntEnum):
    """Most are calls to a trainer."""

    STEP = 0
    WEIGHTS = 1
    SET_WEIGHTS = 2
    SHIFT_WEIGHTS = 3
    OPTIMIZER_STATE = 4
    SET_OPTIMIZER_STATE = 5
    LIMIT_WAITS = 6
    LOAD_RUN = 7
    LEAVE = 8


@dataclass(eq=False)
class Team:
    """A model is sharded over the ranks of a machine, and each machine holds a replica."""

    device: torch.device
    per_machine: int
    orders: Any = None
    """A process group of their own, as only the wait for the next order may take any time."""

    def __post_init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.leads, self.machine = self.rank == 0, self.rank // self.per_machine
        shape = self.size // self.per_machine, self.per_machine
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replicas", "shards"))
        self.shards, self.replicas = mesh["shards"], mesh["replicas"].get_group()

    def order(self, order: Order, *values: float) -> None:
        """On the other ranks, which are carrying that order out, this sends nothing."""
        if self.device.type == "cuda":  # Calls come from several threads.
            torch.cuda.set_device(self.device)
        if self.leads:
            padded = [order, *values, *[0] * (_VALUES - len(values))]
            dist.broadcast(torch.tensor(padded, dtype=torch.float64), 0, self.orders)

    def next_order(self) -> tuple[Order, list[float]]:
        dist.broadcast(message := torch.zeros(1 + _VALUES, dtype=torch.float64), 0, self.orders)
        order, *values = message.tolist()
        return Order(int(order)), values

    def limit_waits(self, seconds: float) -> None:
        """From now on, any rank that hangs for so long makes the others fail."""
        self.order(Order.LIMIT_WAITS, seconds)
        self.wait_at_most(seconds)

    def wait_at_most(self, seconds: float) -> None:
        groups: list[Any] = [dist.group.WORLD, self.shards.get_group(), self.replicas]
        for group in [*groups, self.orders] if self.leads else groups:
            group.set_timeout(timedelta(seconds=seconds))

    def least(self, value: int) -> int:
        """Of all ranks' values."""
        dist.all_reduce(found := torch.tensor(value), dist.ReduceOp.MIN)
        return int(found)

    def shared(self, data: bytes = b"") -> bytes:
        """Rank 0's bytes."""
        dist.broadcast(size := torch.tensor(len(data)), 0)
        values = np.frombuffer(bytearray(data if self.leads else int(size)), np.uint8)
        dist.broadcast(torch.from_numpy(values), 0)
        return values.tobytes()
