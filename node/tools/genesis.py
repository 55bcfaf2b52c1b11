"""Makes a run from a recipe: the starting checkpoint, and the run spec that pins it."""

import json
from dataclasses import dataclass
from pathlib import Path

from node.data.corpus import Corpus, Stream
from node.data.local import LocalCorpus
from node.data.opening import CACHE_MB, hub_corpus_type
from node.data.tokens import Tokenizer
from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.proof.losses import held_out_loss
from node.protocol.errors import ConfigError
from node.protocol.record import Head
from node.protocol.run import Run
from node.protocol.spec import DataSpec, Genesis, Recipe, RunSpec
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
    corpus: Corpus


def create(recipe: Recipe, repo: str, folder: Path, hub: HubClient | None = None) -> Created:
    """Write the starting checkpoint, which is to be pushed to `repo`, into an empty folder.

    `hub` is where a `data.repo` is read from.
    """
    tokenizer = fresh.load_tokenizer(recipe.model)
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        raise ConfigError("the tokenizer has no tokenizer.json, the only form that muster reads")
    as_bytes, separator = fresh.tokenizer_name(recipe.model) == fresh.BYTES, tokenizer.eos_token_id
    data, corpus = _open_data(
        recipe.data, Tokenizer.of(None if as_bytes else folder, separator), hub, recipe.protocol
    )
    recipe = recipe.model_copy(update={"data": data})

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

    genesis = Genesis(
        repo=repo,
        state=state.digest,
        loss=held_out_loss(model, corpus, state.weights),
        parameters=state.layout.size,
        frozen=frozen,
        weights=weights,
        base=_digests(base, ()) if recipe.lora else {},
        buffers=tuple(sorted(buffers)),
        buffers_digest=digest_tensors(buffers),
        config=checkpoint.config_digest(config),
        files=_digests(folder, (checkpoint.CONFIG, *weights)),
        byte_tokens=as_bytes,
        separator=separator,
        data=corpus.digest,
    )
    head = Head(Run.seal(RunSpec(**_without_paths(recipe).model_dump(), genesis=genesis)))
    checkpoint.write_config(folder, config | head.metadata())
    checkpoint.describe(folder, head)
    return Created(head.run, state, model, corpus)


def _open_data(
    spec: DataSpec, tokenizer: Tokenizer, hub: HubClient | None, protocol: int
) -> tuple[DataSpec, Corpus]:
    """Open the data. The spec that is returned pins all that the given one left open."""
    if spec.repo and hub:
        commit = DataSet(hub, spec.repo, spec.revision or "main").commit()
        corpus = hub_corpus_type(protocol)(
            DataSet(hub, spec.repo, commit), spec, tokenizer, CACHE_MB * 10**6
        )
        corpus.assigned(Stream("", "", ""), range(1))
        pinned = {"revision": commit, "group_sequences": corpus.group_sequences}
        return spec.model_copy(update=pinned), corpus
    if spec.path is None:
        raise ConfigError("the run spec needs data.path, for local files, or data.repo")
    return spec, LocalCorpus.read(Path(spec.path), spec, tokenizer)


def _digests(folder: Path, without: tuple[str, ...]) -> dict[str, str]:
    files = (path for path in folder.iterdir() if path.is_file() and path.name not in without)
    return {path.name: digest_file(path) for path in files}


def _without_paths(recipe: Recipe) -> Recipe:
    """The recipe as it may be published, without the paths of its owner's machine."""
    fields = recipe.model_dump()
    fields["data"]["path"] = None
    for key, value in fields["model"].items():
        if isinstance(value, str) and Path(value).is_absolute():
            fields["model"][key] = Path(value).name
    return Recipe.model_validate(fields)
