"""The checks of this machine."""

import os
import platform
import shutil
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

    from node.training.devices import named_device

    found, trains = named_device(config.training.device), config.trains(validator)
    host, remedy = host_memory()[0], "Use a machine with more memory."
    if found.type == "cpu":
        return enough("RAM", host, needs.device(trains, validator) + HOST_OVERHEAD, remedy)
    if not torch.cuda.is_available() or (found.index or 0) >= torch.cuda.device_count():
        raise MusterError(f"torch cannot use {found}")
    if (ram := enough("RAM", host, 2 * HOST_OVERHEAD, remedy)).result is not Result.PASS:
        return ram
    have, gpus = torch.cuda.get_device_properties(found).total_memory, torch.cuda.device_count()
    spread = needs.device(trains, validator, gpus) + DEVICE_OVERHEAD
    need = (
        spread if config.training.device_map else needs.device(trains, validator) + DEVICE_OVERHEAD
    )
    if not validator and spread < have < need:
        return Diagnosis(Result.WARN, f"the run fits {gpus} GPUs, but not one", "Use torchrun.")
    return enough("GPU", have, need, "Use a larger GPU, or several.")


def disk(config: NodeConfig, validator: bool, needs: Needs, uids: int) -> Diagnosis:
    place = next(path for path in (config.folder, *config.folder.parents) if path.exists())
    if not (place.is_dir() and os.access(place, os.W_OK)):
        return Diagnosis(Result.FAIL, f"cannot write in {place}", "Change folder, or its owner.")
    updates = min(uids, needs.spec.scoring.max_updates)
    need = needs.disk(config.trains(validator), validator, updates, config.storage.keep_rounds)
    room = shutil.disk_usage(place).free + Folder(config.folder).size_without_database()
    return enough(str(place), room, need, "Free space, move folder, or lower storage.keep_rounds.")


def descriptors() -> Diagnosis:
    detail = f"{(limit := startup.raise_descriptor_limit())} open files are allowed"
    if limit >= _BUSY_STREAMS:
        return passed(detail)
    remedy = f"Raise the hard limit to {startup.DESCRIPTORS}: `ulimit -Hn`, or LimitNOFILE=."
    return Diagnosis(Result.WARN if limit >= 256 else Result.FAIL, detail, remedy)
