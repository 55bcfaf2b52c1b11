"""Makes a run from a recipe: the starting checkpoint, and the run spec that pins it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from node.data import pinning
from node.data.chat_template import PLAIN_TEMPLATE, TEMPLATE_FILE
from node.data.corpus import Corpus
from node.data.opening import DataAccess
from node.data.pinning import Pinned
from node.data.tokens import Tokenizer
from node.data.v1 import pinning as pinning_v1
from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.proof.losses import held_out_losses
from node.protocol.errors import ConfigError
from node.protocol.record import Head
from node.protocol.run import Run
from node.protocol.spec import Genesis, Recipe, RunSpec
from node.reduce.state import State, digest_tensors
from node.store import checkpoint
from node.store.files import digest_file, write_bytes
from node.store.weights import ADAPTER, plan_shards, write_weights
from node.training import fresh
from node.training.devices import pick_device
from node.training.model import LanguageModel, with_adapters

MAX_PIECES = 16_384
"""The most pieces that a model may have, since their digests must fit into a record."""


@dataclass(frozen=True)
class Created:
    """A new run, with the model and the data that were loaded to make it."""

    run: Run
    state: State
    model: LanguageModel
    data: Pinned

    @property
    def corpus(self) -> Corpus:
        return self.data.corpus


def create(recipe: Recipe, repo: str, folder: Path, hub: HubClient | None = None) -> Created:
    """Write the starting checkpoint, which is to be pushed to `repo`, into an empty folder.

    `hub` is where a `data.repo` is read from.
    """
    tokenizer, _, data = read_data(recipe, folder, hub)
    recipe = recipe.model_copy(update={"data": data.spec})

    source = fresh.starting_model(recipe.model, tokenizer, recipe.seed)
    fresh.require_positions(source.module, recipe.data.sequence_length)
    state = State.at_rest(source.layout, source.weights())
    config, buffers = fresh.config_json(source), fresh.buffers(source)
    del source
    base, tensors = checkpoint.base_of(folder, recipe), state.layout.views(state.weights) | buffers
    weights = write_weights(base, tensors, plan_shards(tensors, recipe.shard_mb * 10**6))
    checkpoint.write_config(base, config)

    model, frozen = LanguageModel.load(base, pick_device("auto")), 0
    if State.at_rest(model.layout, model.weights()).digest != state.digest:
        raise ConfigError("transformers does not load this architecture's weights back unchanged")
    if recipe.lora:
        frozen, buffers = state.layout.size, {}
        model = LanguageModel(with_adapters(model.module, recipe.lora))
        state = State.at_rest(model.layout, model.weights())
        tensors = dict(state.layout.views(state.weights))
        weights = write_weights(folder, tensors, dict.fromkeys(tensors, ADAPTER))
        adapter = fresh.adapter_config(model.module, _without_paths(recipe).model)
        write_bytes(folder / checkpoint.ADAPTER_CONFIG, json.dumps(adapter, indent=2).encode())
    if state.layout.size > MAX_PIECES * recipe.exchange.piece_size:
        raise ConfigError(
            f"the model would have over {MAX_PIECES} pieces: raise exchange.piece_size"
        )

    loss, source_losses = held_out_losses(model, data.corpus, state.weights)
    genesis = Genesis(
        repo=repo,
        state=state.digest,
        loss=loss,
        source_losses=source_losses,
        parameters=state.layout.size,
        frozen=frozen,
        weights=weights,
        base=_digests(base, ()) if recipe.lora else {},
        buffers=tuple(sorted(buffers)),
        buffers_digest=digest_tensors(buffers),
        config=checkpoint.config_digest(config),
        files=_digests(folder, (checkpoint.CONFIG, *weights)),
        byte_tokens=fresh.tokenizer_name(recipe.model) == fresh.BYTES,
        separator=tokenizer.eos_token_id,
        data=data.corpus.digest,
    )
    head = Head(Run.seal(RunSpec(**_without_paths(recipe).model_dump(), genesis=genesis)))
    checkpoint.write_config(folder, config | head.metadata())
    checkpoint.describe(folder, head)
    return Created(head.run, state, model, data)


def read_data(recipe: Recipe, folder: Path, hub: HubClient | None) -> tuple[Any, Tokenizer, Pinned]:
    """Write the run's tokenizer into the folder, and read the data with it.

    The tokenizer is returned as transformers has it, and as nodes use it.
    """
    stock = fresh.load_tokenizer(recipe.model)
    stock.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        raise ConfigError("the tokenizer has no tokenizer.json, the only form that muster reads")
    as_bytes = fresh.tokenizer_name(recipe.model) == fresh.BYTES
    tokenizer = Tokenizer(None if as_bytes else folder, stock.eos_token_id)

    def data_set(repo: str, revision: str) -> DataSet:
        if hub is None:
            raise ConfigError(f"no Hub was given to read {repo} from")
        return DataSet(hub, repo, revision)

    pin = pinning_v1.pin if recipe.protocol == 1 else pinning.pin
    data = pin(recipe.data, tokenizer, DataAccess(None, data_set))
    if not stock.chat_template and any(source.tally.chats for source in data.sources):
        write_bytes(folder / TEMPLATE_FILE, PLAIN_TEMPLATE.encode())
    return stock, tokenizer, data


def _digests(folder: Path, without: tuple[str, ...]) -> dict[str, str]:
    files = (path for path in folder.iterdir() if path.is_file() and path.name not in without)
    return {path.name: digest_file(path) for path in files}


def _without_paths(recipe: Recipe) -> Recipe:
    """The recipe as it may be published, without the paths of its owner's machine."""
    fields = recipe.model_dump()
    for key, value in fields["model"].items():
        if isinstance(value, str) and Path(value).is_absolute():
            fields["model"][key] = Path(value).name
    return Recipe.model_validate(fields)
