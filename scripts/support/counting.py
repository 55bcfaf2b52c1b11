"""Counts what one training step asks of a device, on real tensors or on fake ones."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

_READS = {"_local_scalar_dense", "allclose", "equal", "is_nonzero", "nonzero"}
_COLLECTIVES = ("all_gather", "allgather", "all_reduce", "allreduce", "scatter")


class Counting(TorchDispatchMode):
    """`counts` has the reads of a tensor's value, for each of which a host would wait for its GPU,
    and the collectives with their bytes. A fake tensor has no value, and reads as 1."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on this rank's plain tensors.
        name = func.overloadpacket.__name__
        if name in _READS:
            self.counts["host_syncs"] += 1
            if is_fake(args[0]):
                return 1.0 if args[0].is_floating_point() and len(args) == 1 else True
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace and any(kind in name for kind in _COLLECTIVES):
            tensors = torch.utils._pytree.tree_leaves([args, result])
            self.counts["collectives"] += 1
            self.counts["collective_bytes"] += max(t.nbytes for t in tensors if torch.is_tensor(t))
        return result


class Peak(Counting):
    """`peak` is the most bytes that the tensors made in this mode have held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self._held: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.bytes = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.hold(torch.utils._pytree.tree_leaves(result))
        return result

    def hold(self, values: Iterable[object]) -> None:
        for storage in (each.untyped_storage() for each in values if torch.is_tensor(each)):
            if storage not in self._held:
                self._held[storage] = weakref.finalize(storage, self._free, storage.nbytes())
                self.bytes += storage.nbytes()
        self.peak = max(self.peak, self.bytes)

    def _free(self, size: int) -> None:
        self.bytes -= size
