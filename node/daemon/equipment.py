"""Loads the data and the models that a node needs for its role.

torch takes seconds to import, so all that can be wrong without it is checked first.
"""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from node.config.schema import NodeConfig, secret
from node.daemon.assembly import Equipment
from node.daemon.run_data import RunData
from node.data.opening import DataAccess
from node.exchange.exchange import Encoder
from node.exchange.state import State
from node.exchange.vectors import Allocator
from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.observe.events import Equipped
from node.proof.judge import Judge
from node.protocol.errors import ConfigError
from node.protocol.run import Run
from node.protocol.wire import Verify
from node.store import checkpoint
from node.store.files import write_bytes
from node.store.folder import Folder
from node.training.needs import host_memory

if TYPE_CHECKING:
    import torch

    from node.training.gradients import GradientMeter
    from node.training.team import Team
    from node.training.trainer import Trainer


def rank_count() -> int:
    """The processes that torchrun has started for this miner, on all of its machines."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def check_ranks(config: NodeConfig, validator: bool) -> None:
    if rank_count() > 1 and (validator or not config.trains(validator)):
        raise ConfigError("torchrun is for a miner that trains; validators use a device_map")
    if config.training.device_map and not validator:
        raise ConfigError("training.device_map is for validators; a miner uses torchrun")


def folder_of(config: NodeConfig) -> Folder:
    if (megabytes := config.storage.vector_mb) is None:
        return Folder(config.folder, memory=host_memory)
    return Folder(config.folder, round(megabytes * 1e6))


def data_hub(config: NodeConfig) -> HubClient:
    hub = config.hub
    endpoint = hub.data_endpoint or hub.endpoint
    token = secret(hub.token) if endpoint == hub.endpoint else None
    return HubClient(endpoint, token, hub.timeout)


def data_access(config: NodeConfig, token_cache: Path | None) -> DataAccess:
    source = partial(DataSet, data_hub(config))
    return DataAccess(config.data, source, token_cache, config.storage.data_cache_mb)


def equip(
    config: NodeConfig,
    validator: bool,
    run: Run,
    genesis: State,
    verify: Verify,
    make_trainer: Callable[[NodeConfig, Run], "Trainer"] | None = None,
) -> Equipment:
    folder, options = folder_of(config), config.training
    if not (validator or config.trains(validator)):
        return Equipment(genesis)
    data = RunData(config, data_access(config, folder.tokens), run, folder.genesis)
    opened, corpus = data.open_first()

    from node.training.devices import device_summary, hardware_name, uses_bf16

    device, modules = open_device(config), []
    trainer = judge = None
    if validator:
        meter = load_meter(config, run, device, folder.genesis, folder.allocator)
        judge = Judge(corpus, meter, verify)
        modules.append(meter.model.module)
    if config.trains(validator):
        trainer = (
            make_trainer(config, run)
            if make_trainer
            else load_trainer(config, run, device, folder.genesis, folder.allocator)
        )
        modules.append(trainer.model.module)
    write_bytes(folder.devices, json.dumps(device_summary(modules[0]), indent=2).encode() + b"\n")
    encoder = _encoder(config, run, device) if trainer else None
    report = Equipped(
        device=str(device),
        hardware=hardware_name(device),
        precision="bf16" if uses_bf16(options.precision, device) else "fp32",
        micro_batch=trainer.micro_batch if trainer else None,
        checkpointing=bool(trainer and trainer.checkpointing),
    )
    return Equipment(genesis, corpus, trainer, judge, encoder, data.open, opened, report)


def _encoder(config: NodeConfig, run: Run, device: "torch.device") -> Encoder | None:
    from node.training.encoder import DeviceEncoder
    from node.training.fastest import faster_encoder

    if (wanted := config.training.encode_on_device) is None and device.type == "cuda":
        return faster_encoder(device, run.spec.exchange)
    return DeviceEncoder(device) if wanted else None


def open_device(config: NodeConfig) -> "torch.device":
    import torch

    from node.training.devices import pick_device

    if config.training.threads:
        torch.set_num_threads(config.training.threads)
    index = int(os.environ["LOCAL_RANK"]) if rank_count() > 1 else None
    return pick_device(config.training.device, index)


def load_meter(
    config: NodeConfig, run: Run, device: "torch.device", genesis: Path, allocator: Allocator
) -> "GradientMeter":
    from node.training.devices import uses_bf16
    from node.training.gradients import GradientMeter
    from node.training.model import LanguageModel

    options, base = config.training, checkpoint.base_of(genesis, run.spec)
    model = LanguageModel.load(base, device, run.spec.lora, options.device_map)
    return GradientMeter(model, uses_bf16(options.precision, device), allocator)


def load_trainer(
    config: NodeConfig,
    run: Run,
    device: "torch.device",
    genesis: Path,
    allocator: Allocator,
    team: "Team | None" = None,
) -> "Trainer":
    from node.training.devices import require_compiler, uses_bf16
    from node.training.fastest import compile_if_faster, compile_now
    from node.training.model import LanguageModel
    from node.training.trainer import Trainer

    options, spec = config.training, run.spec
    base, length = checkpoint.base_of(genesis, spec), spec.data.sequence_length
    bf16 = uses_bf16(options.precision, device)
    settings = spec.training, options.micro_batch, bf16, options.checkpointing, allocator
    if not team:
        trainer = Trainer(LanguageModel.load(base, device, spec.lora), *settings)
    else:
        from node.training.ranks import ShardedTrainer, load_sharded

        trainer = ShardedTrainer(team, load_sharded(base, team, spec.lora, bf16), *settings)
    if not options.micro_batch:
        trainer.fit(length, trainer.room())
    if options.compile:
        require_compiler(device)
        compile_now(trainer, length)
    elif options.compile is None and device.type == "cuda":
        compile_if_faster(trainer, length)
    return trainer
