"""A checkpoint as a plain model, with its adapters merged and nothing of muster's beside it."""

import gc
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from node.data.chat_template import TEMPLATE_FILE
from node.exchange.layout import Layout
from node.exchange.state import flatten
from node.ports import Hub
from node.protocol.errors import ConfigError, Malformed
from node.protocol.head import Head
from node.protocol.run import Run, tag
from node.protocol.units import MICRO
from node.publishing import archive
from node.results.audit_checkpoint import audit_checkpoint
from node.results.node_folder import NodeFolder
from node.store import checkpoint
from node.store.files import write_bytes
from node.store.weights import ADAPTER, INDEX, read_weights

if TYPE_CHECKING:
    from node.training.model import LanguageModel

_NOT_CARRIED = (checkpoint.ADAPTER_CONFIG, INDEX)


async def download(hub: Hub, repo: str, run: Run, at: tuple[int, int], folder: Path) -> None:
    """The checkpoint at (round, step)."""
    if at == (0, 0):
        await archive.download_genesis(hub, repo, run.id, folder)
    else:
        await archive.download_checkpoint(hub, repo, run, at, folder)


async def base_for(hub: Hub, run: Run, folder: Path, scratch: Path) -> Path:
    """The folder with the model that a checkpoint's adapters, if it has any, were trained on."""
    holder = folder
    if not all((folder / checkpoint.BASE / name).is_file() for name in run.spec.genesis.base):
        await archive.download_genesis(hub, run.spec.genesis.repo, run.id, holder := scratch)
    checkpoint.check_base(holder, run)
    return checkpoint.base_of(holder, run.spec)


async def export(hub: Hub, folder: Path, scratch: Path, out: Path, dtype: str = "float32") -> Head:
    """Audit the checkpoint in `folder`, and write its model into the empty folder `out`."""
    head = audit_checkpoint(folder, lambda _: None)
    write_model(head.run, folder, await base_for(hub, head.run, folder, scratch), out, dtype)
    write_bytes(out / checkpoint.CARD, _card(head).encode())
    return head


def from_node(node: NodeFolder, scratch: Path, out: Path, dtype: str = "float32") -> Head:
    """Write the last state that a node has seen decided into the empty folder `out`."""
    head = node.write_checkpoint(scratch)
    from_checkpoint(head, scratch, node.folder.genesis, out, dtype)
    return head


def from_checkpoint(head: Head, folder: Path, genesis: Path, out: Path, dtype: str) -> None:
    """For a checkpoint that was written here, from a state that is known to be `head`'s."""
    spec = head.run.spec
    write_model(
        head.run, folder, checkpoint.base_of(genesis, spec) if spec.lora else folder, out, dtype
    )
    write_bytes(out / checkpoint.CARD, _card(head).encode())


def write_model(run: Run, folder: Path, base: Path, out: Path, dtype: str = "float32") -> None:
    """Raises unless stock transformers then finds in `out` the model that nodes have trained."""
    from node.results import description
    from node.training import fresh, plain

    trained = _as_nodes_run_it(run, folder, base)
    rows = plain.probe(trained.module)
    losses = trained.losses(rows)
    module = plain.merged(trained.module) if run.spec.lora else trained.module
    plain.save(module, out, dtype, run.spec.shard_mb)
    checkpoint.write_config(out, checkpoint.without_metadata(fresh.config_json(module, dtype)))
    del trained, module
    gc.collect()  # The check loads the model again, and a large one does not fit twice.
    for name in run.spec.genesis.files:
        if name not in _NOT_CARRIED:
            shutil.copyfile(folder / name, out / name)
    # A model that learned chats with no end token must not be shown one between their turns.
    description.rewrite(out, end_token=TEMPLATE_FILE not in run.spec.genesis.files)
    plain.require_written(out, rows, losses, dtype)


def _as_nodes_run_it(run: Run, folder: Path, base: Path) -> "LanguageModel":
    import torch

    from node.training.model import LanguageModel

    model = LanguageModel.load(base, torch.device("cpu"), run.spec.lora)
    if run.spec.lora:
        adapters = read_weights(folder, run.spec.genesis.weights)[0]
        if Layout.of(adapters) != model.layout:
            raise Malformed(f"{ADAPTER} does not hold the run's adapters")
        model.set_weights(flatten(model.layout, adapters))
    return model


def require_room(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ConfigError(f"{out} already exists: name a new or an empty folder with --out")


def _card(head: Head) -> str:
    name = tag(head.run.id, head.shown_round)
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [muster]
---

Trained with muster in run `{head.run.id}`, and exported after `{name}`.
The agreed state had a held-out loss of {head.loss / MICRO:.4f} then.
"""
