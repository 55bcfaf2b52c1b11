"""A checkpoint as a folder: what stock transformers loads, and beside it what a node needs."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from node.exchange.layout import Layout
from node.exchange.state import State, digest_tensors, flatten
from node.exchange.vectors import DEFAULT_ALLOCATOR, TENSOR, Allocator
from node.old_formats import reading
from node.protocol.errors import Malformed
from node.protocol.head import Head, NamedState
from node.protocol.messages import Claim
from node.protocol.run import Run
from node.protocol.spec import Recipe
from node.protocol.wire import Digest, Document, Signer, canonical, digest_of, seal
from node.store.card import model_card
from node.store.files import digest_file, read_tensors, write_bytes, write_vector
from node.store.weights import read_weights, write_weights

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
BASE = "base"
CARD = "README.md"
RUN = "muster/run.json"
RECORD = "muster/record.json"
MOMENTUM = "muster/momentum.safetensors"
CONTENTS = "muster/contents.json"
METADATA_KEYS = ("all_reduce_scores", "last_allreduce_block", "inner_step", "block_list")


class Contents(Document):
    """The digest of every file of a checkpoint, signed by its publisher."""

    kind = "contents"
    claim: Claim | None
    """For a miner's checkpoint, its steps on top of the round's state."""
    files: dict[Annotated[str, Field(pattern=r"^(muster/)?\w[\w.-]{0,99}$")], Digest]


def without_metadata(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in METADATA_KEYS}


def config_digest(config: dict[str, Any]) -> str:
    return digest_of(canonical(without_metadata(config)))


def write_config(folder: Path, config: dict[str, Any]) -> None:
    write_bytes(folder / CONFIG, json.dumps(config, indent=2, sort_keys=True).encode() + b"\n")


def base_of(genesis: Path, spec: Recipe) -> Path:
    """The folder that transformers loads a run's model from."""
    return genesis / BASE if spec.lora else genesis


def describe(folder: Path, head: Head, claim: Claim | None = None) -> None:
    """Add the run spec, the record and the model card."""
    write_bytes(folder / RUN, head.run.raw)
    if head.record:
        write_bytes(folder / RECORD, head.record.raw)
    write_bytes(folder / CARD, model_card(head, claim).encode())


def write_state(
    folder: Path, genesis: Path, head: Head, state: State, claim: Claim | None = None
) -> None:
    """The agreed state or, with a `claim`, a miner's own weights."""
    pinned = head.run.spec.genesis
    original, shards = read_weights(genesis, pinned.weights, state.allocator)
    write_weights(folder, original | state.layout.views(state.weights), shards)
    write_config(folder, read_config(genesis) | head.metadata(claim))
    if claim is None:
        write_vector(folder / MOMENTUM, state.momentum)
    for name in pinned.files:
        shutil.copyfile(genesis / name, folder / name)
    describe(folder, head, claim)


def write_checkpoint(
    folder: Path, genesis: Path, head: Head, state: State, signer: Signer, claim: Claim | None
) -> None:
    """As `write_state`, with the publisher's signature on every file."""
    write_state(folder, genesis, head, state, claim)
    files = {name: digest_file(path) for name, path in files_in(folder).items()}
    contents = Contents(
        run=head.run.id, round=head.round, signer=signer.hotkey, claim=claim, files=files
    )
    write_bytes(folder / CONTENTS, seal(contents, signer).raw)


def files_in(folder: Path) -> dict[str, Path]:
    return {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()}


def read_part(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise Malformed(f"cannot read {folder / name}: {error.strerror}") from None


def read_run(folder: Path, expected: str | None = None) -> Run:
    return reading.read_run(read_part(folder, RUN), expected)


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_part(folder, CONFIG))
        canonical(config)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise Malformed(f"{folder / CONFIG} is not a JSON object")
    return config


def check_pinned(folder: Path, run: Run) -> None:
    """The architecture and the tokenizer must be the run's."""
    if config_digest(read_config(folder)) != run.spec.genesis.config:
        raise Malformed(f"{CONFIG} describes another model than the run's")
    for name, expected in run.spec.genesis.files.items():
        if digest_of(read_part(folder, name)) != expected:
            raise Malformed(f"{name} differs from the run's")


def check_base(genesis: Path, run: Run) -> None:
    for name, expected in run.spec.genesis.base.items():
        if not (file := genesis / BASE / name).is_file() or digest_file(file) != expected:
            raise Malformed(f"{BASE}/{name} differs from the run's")


def read_state(
    folder: Path, head: Head | NamedState, allocator: Allocator = DEFAULT_ALLOCATOR
) -> State:
    """The state in a checkpoint, which must be the one that `head` names."""
    pinned = head.run.spec.genesis
    tensors, _ = read_weights(folder, pinned.weights, allocator)
    buffers = {name: tensors.pop(name) for name in pinned.buffers if name in tensors}
    layout = Layout.of(tensors)
    whole = layout.size == pinned.parameters and digest_tensors(buffers) == pinned.buffers_digest
    if not whole or any(tensor.dtype != np.float32 for tensor in tensors.values()):
        raise Malformed(f"{pinned.weights[0]} does not hold the run's tensors")
    state = State.at_rest(layout, flatten(layout, tensors, allocator), allocator)
    if head.round or pinned.carried:
        momentum = read_tensors(folder / MOMENTUM, allocator)[0].get(TENSOR)
        if momentum is None or momentum.dtype != np.float32 or momentum.shape != (layout.size,):
            raise Malformed(f"{MOMENTUM} does not hold the run's momentum")
        state = State(layout, state.weights, momentum, allocator)
    if state.digest != head.state:
        raise Malformed(f"the weights and momentum are not the state of round {head.round}")
    return state
