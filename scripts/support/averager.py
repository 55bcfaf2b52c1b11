"""One peer of hivemind's DecentralizedAverager in fp16, with DiLoCo's outer step.

Arguments: host, parameters, peers, and the first peer's address if this is not the first. It prints
its own address, takes a round for each two lines of input, and prints when that began and ended.
"""

import ctypes
import sys
import time

import hivemind
import torch
from hivemind.compression import Float16Compression

# Freed memory is kept, as muster keeps its own: new pages are slow in a virtual machine.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)

host, size, peers, *first = sys.argv[1:]
private = {"nat_port_map": False, "use_relay": False, "auto_nat": False}
dht = hivemind.DHT(first, start=True, host_maddrs=[f"/ip4/{host}/tcp/0"], **private)
averager = hivemind.DecentralizedAverager(
    [torch.zeros(int(size))],
    dht,
    start=True,
    prefix="bench",
    target_group_size=int(peers),
    min_group_size=int(peers),
    compression=Float16Compression(),
    allow_state_sharing=False,
)
print(dht.get_visible_maddrs()[0], flush=True)
state = torch.randn(int(size))
local, outer = state.clone(), torch.optim.SGD([state], 1.0, momentum=0.6, nesterov=True, fused=True)
while sys.stdin.readline():
    local += torch.randn_like(local) / 99
    # Finding the group is left out of the time, as the wait for blocks is for muster.
    step = averager.step(wait=False, require_trigger=True, timeout=600)
    while step.stage.name not in ("AWAITING_TRIGGER", "FINISHED"):
        time.sleep(0.01)
    print("ready", flush=True)
    sys.stdin.readline()
    began = time.monotonic()
    with averager.get_tensors() as (change,):
        torch.sub(state, local, out=change)
    step.allow_allreduce()
    assert len(step.result()) == int(peers)
    with averager.get_tensors() as (state.grad,):
        outer.step()
    local.copy_(state)
    print(began, time.monotonic(), flush=True)
averager.shutdown()
dht.shutdown()
