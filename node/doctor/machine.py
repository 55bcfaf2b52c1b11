"""The checks of this machine."""

import os
import platform
import shutil
from functools import partial
from importlib import metadata

from packaging.requirements import Requirement

from node.config.schema import NodeConfig
from node.daemon import startup
from node.doctor.report import Diagnosis, Result, enough, passed
from node.protocol.errors import MusterError
from node.store.folder import Folder
from node.training.needs import DEVICE_OVERHEAD, HOST_OVERHEAD, Needs, host_memory

_BUSY_STREAMS = 2048
"""What a validator has open while 256 miners deliver to it."""


def versions() -> Diagnosis:
    wrong = []
    for wanted in map(Requirement, metadata.requires("muster-node") or ()):
        if wanted.marker:
            continue
        try:
            if not wanted.specifier.contains(found := metadata.version(wanted.name), True):
                wrong.append(f"{wanted.name} is {found}, not {wanted.specifier}")
        except metadata.PackageNotFoundError:
            wrong.append(f"{wanted.name} is missing")
    if wrong:
        remedy = "Run scripts/install, or `pip install -r requirements.lock`."
        return Diagnosis(Result.FAIL, "; ".join(wrong), remedy)
    names = ("muster-node", "torch", "bittensor", "hivemind")
    listed = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    return passed(f"Python {platform.python_version()}, {listed}")


def memory(config: NodeConfig, validator: bool, needs: Needs) -> Diagnosis:
    import torch

    from node.training.devices import named_device, uses_bf16

    found, trains = named_device(config.training.device), config.trains(validator)
    if found.type == "cuda" and not (
        torch.cuda.is_available() and (found.index or 0) < torch.cuda.device_count()
    ):
        raise MusterError(f"torch cannot use {found}")
    peak = partial(
        needs.device, trains, validator, bf16=uses_bf16(config.training.precision, found)
    )
    host, remedy = host_memory()[0], "Use a machine with more memory."
    if found.type == "cpu":
        return enough("RAM", host, peak() + HOST_OVERHEAD, remedy)
    if (ram := enough("RAM", host, 2 * HOST_OVERHEAD, remedy)).result is not Result.PASS:
        return ram
    have, gpus = torch.cuda.get_device_properties(found).total_memory, torch.cuda.device_count()
    used = gpus if config.training.device_map else 1
    need, least = (peak(used, lean=lean) + DEVICE_OVERHEAD for lean in (False, True))
    if not validator and peak(gpus) + DEVICE_OVERHEAD < have < need:
        return Diagnosis(Result.WARN, f"the run fits {gpus} GPUs, but not one", "Use torchrun.")
    if least < have < need and host > 2 * HOST_OVERHEAD + need - least:
        detail = (
            f"the GPU has {have / 1e9:.1f} GB of the {need / 1e9:.1f} that full speed takes, so up "
            f"to {(need - least) / 1e9:.1f} GB will wait in RAM"
        )
        return Diagnosis(Result.WARN, detail, "A larger GPU would be faster.")
    if have >= max(
        need, 1.1 * least
    ):  # If the estimate is a little low, going lean makes up for it.
        return passed(f"GPU: {have / 1e9:.1f} GB, and the run needs about {need / 1e9:.1f} GB")
    return enough("GPU", have, need, "Use a larger GPU, or several.")


def disk(config: NodeConfig, validator: bool, needs: Needs, uids: int) -> Diagnosis:
    place = next(path for path in (config.folder, *config.folder.parents) if path.exists())
    if not (place.is_dir() and os.access(place, os.W_OK)):
        return Diagnosis(Result.FAIL, f"cannot write in {place}", "Change folder, or its owner.")
    updates = min(uids, needs.spec.scoring.max_updates)
    keeping = partial(needs.disk, config.trains(validator), validator, updates)
    budget = max(keeping(1), int(config.storage.max_gb * 1e9))
    need = min(keeping(config.storage.keep_rounds), budget)
    room = shutil.disk_usage(place).free + Folder(config.folder).size_without_database()
    return enough(str(place), room, need, "Free space, move folder, or lower storage.keep_rounds.")


def descriptors() -> Diagnosis:
    detail = f"{(limit := startup.raise_descriptor_limit())} open files are allowed"
    if limit >= _BUSY_STREAMS:
        return passed(detail)
    remedy = f"Raise the hard limit to {startup.DESCRIPTORS}: `ulimit -Hn`, or LimitNOFILE=."
    return Diagnosis(Result.WARN if limit >= 256 else Result.FAIL, detail, remedy)
