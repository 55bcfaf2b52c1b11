"""How the processes that torchrun has started find each other, and choose the node among them."""

import os
import secrets
import socket
import time

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from node.protocol.errors import ConfigError
from node.training.team import IDLE, Team

_LOOK_SECONDS = 0.1


def join(cuda: bool, has_hotkey: bool) -> tuple[Team, Store]:
    """Returns once all ranks have joined, with a store that holds nothing of an earlier attempt.

    Ranks are numbered anew, from the first machine that has the hotkey.
    """
    rank, size, per_machine = (
        int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    )
    shared, _, _ = next(rendezvous("env://", timeout=IDLE))
    store = _fresh_store(shared, rank, size, f"{int(has_hotkey)} {per_machine}")
    said = [store.get(f"joined/{each}").decode().split() for each in range(size)]
    if {int(count) for _, count in said} != {per_machine}:
        raise ConfigError("every machine of a miner needs the same --nproc-per-node")
    holders = (each for each in range(0, size, per_machine) if int(said[each][0]))
    first = next(holders, 0)  # If there is none, the node will say which file it lacks.

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if size == per_machine else _interface())
    os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=(rank - first) % size, world_size=size)
    # Orders go over gloo even between GPUs: waiting in NCCL keeps a device busy.
    return Team(device, per_machine, dist.new_group(timeout=IDLE, backend="gloo")), store


def _fresh_store(shared: Store, rank: int, size: int, words: str) -> Store:
    """torchrun keeps its store over restarts, and its agents may count those differently.

    So each rank asks under a name that it has just made up, and the first answers with its own.
    """
    shared.set(f"muster/asks/{rank}", name := secrets.token_hex(8))
    asks = [f"muster/asks/{each}" for each in range(size)]
    while rank == 0 and not shared.check([f"{name}/joined/{each}" for each in range(1, size)]):
        for asker in shared.multi_get(asks):
            shared.set(f"muster/answers/{asker.decode()}", name)
        time.sleep(_LOOK_SECONDS)
    agreed = name if rank == 0 else shared.get(f"muster/answers/{name}").decode()
    store = PrefixStore(agreed, shared)
    store.set(f"joined/{rank}", words)
    return store


def _interface() -> str:
    """The one that leads to the first machine. gloo would often take loopback."""
    where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with socket.create_connection(where) as connection:
        own = connection.getsockname()[0]
    addresses = psutil.net_if_addrs().items()
    return next((name for name, found in addresses if own in {a.address for a in found}), "lo")
