"""Makes a run from a recipe: the starting checkpoint, and the run spec that pins it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from node.data.corpus import Corpus
from node.data.pinning import Pinned
from node.exchange.state import State, digest_tensors
from node.hub.client import HubClient
from node.old_formats.data import drop_plain_template
from node.proof.losses import held_out_losses
from node.protocol.errors import ConfigError
from node.protocol.head import Head
from node.protocol.run import Run, tag
from node.protocol.spec import BYTES, Genesis, Recipe, RunSpec
from node.protocol.wire import canonical, digest_of
from node.publishing.leftovers import leftovers
from node.results import description
from node.results.finding_runs import BASE_TAG
from node.runs import defaults, starting_model, surveying
from node.runs.defaults import Expected
from node.runs.owner_data import read_data, require_end_token, save_tokenizer
from node.runs.provable import obstacle_to_proof, settled
from node.store import checkpoint
from node.store.files import digest_file, write_bytes
from node.store.weights import ADAPTER, plan_shards, stored_as, write_weights
from node.training import fresh, plain, portable
from node.training.devices import any_device
from node.training.model import LanguageModel, with_adapters
from node.training.stock_loss import require_stock_loss

MAX_PIECES = 16_384
"""The most pieces that a model may have, since their digests must fit into a record."""


@dataclass(frozen=True)
class Created:
    """A new run, with the model and the data that were loaded to make it."""

    run: Run
    state: State
    model: LanguageModel
    data: Pinned
    base_tag: str | None = None
    """Where in the run's repo stock peft is to find a base that is published nowhere else."""

    @property
    def corpus(self) -> Corpus:
        return self.data.corpus


def create(
    recipe: Recipe,
    repo: str,
    folder: Path,
    hub: HubClient | None = None,
    model_hub: HubClient | None = None,
    expected: Expected | None = None,
) -> Created:
    """Write the starting checkpoint, which is to be pushed to `repo`, into an empty folder.

    `hub` is where a `data.repo` is read from, and also the model unless `model_hub` is given.
    """
    with TemporaryDirectory() as scratch:
        start = starting_model.fetch(recipe.model, model_hub or hub, Path(scratch))
        stock, tokenizer = save_tokenizer(start.spec, folder)
        facts = surveying.model_facts(start.spec)
        expected = expected or defaults.expected_by(recipe)
        recipe = surveying.with_sequences(recipe, facts, tokenizer)
        data = read_data(recipe, tokenizer, hub)
        recipe = defaults.with_lengths(recipe, facts.parameters, data.sequences, expected)
        require_end_token(data, stock.eos_token_id is not None)
        obstacle = obstacle_to_proof(recipe, data.sources)
        scoring = settled(recipe.scoring, obstacle, recipe.is_private)
        source = fresh.starting_model(start.spec, stock, recipe.seed)
        state = State.at_rest(source.layout, source.weights())
    named = recipe.model.model_copy(update={"revision": start.revision})
    pinned = {"data": data.spec, "model": named, "scoring": scoring}
    recipe = recipe.model_copy(update=pinned)
    fresh.require_positions(source.module, recipe.data.sequence_length)

    plain.require_causal(source.module)
    rows = plain.probe(source.module)
    as_named = plain.losses(source.module, rows)

    base = checkpoint.base_of(folder, recipe)
    config = _describe(source, folder, base)
    tensors = dict(state.layout.views(state.weights))
    buffers = fresh.buffers(source)
    buffers |= stored_as(portable.stock_parts(source.module), tensors | buffers)
    del source
    tensors |= buffers
    weights = write_weights(base, tensors, plan_shards(tensors, recipe.shard_mb * 10**6))
    base_files, base_tag = _digests(base, ()) if recipe.lora else {}, None

    model, frozen = LanguageModel.load(base, any_device()), 0
    if State.at_rest(model.layout, model.weights()).digest != state.digest:
        raise ConfigError("transformers does not load this architecture's weights back unchanged")
    what = "transformers does not load this architecture's config back unchanged"
    plain.require_same(plain.losses(model.module, rows), as_named, what)
    require_stock_loss(model)
    if recipe.lora:
        frozen, buffers = state.layout.size, {}
        model = LanguageModel(with_adapters(model.module, recipe.lora))
        state = State.at_rest(model.layout, model.weights())
        tensors = dict(state.layout.views(state.weights))
        weights = write_weights(folder, tensors, dict.fromkeys(tensors, ADAPTER))
        home = recipe.model.pretrained, recipe.model.revision
        if not start.base_is_public:
            base_tag = (
                BASE_TAG
                + digest_of(
                    canonical(base_files | _digests(folder, (checkpoint.CONFIG, *weights)))
                )[:12]
            )
            home = repo, base_tag
        adapter = fresh.adapter_config(model.module, *home)
        write_bytes(folder / checkpoint.ADAPTER_CONFIG, json.dumps(adapter, indent=2).encode())
    recipe = defaults.with_step_sizes(recipe, facts.parameters, state.layout.size, expected.miners)
    recipe = _without_paths(recipe)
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
        base=base_files,
        buffers=tuple(sorted(buffers)),
        buffers_digest=digest_tensors(buffers),
        config=checkpoint.config_digest(config),
        files=_digests(folder, (checkpoint.CONFIG, *weights)),
        byte_tokens=start.spec.tokenizer_name == BYTES,
        separator=stock.eos_token_id,
        data=data.corpus.digest,
    )
    head = Head(Run.seal(RunSpec(**recipe.model_dump(), genesis=genesis)))
    checkpoint.write_config(folder, config | head.metadata())
    checkpoint.describe(folder, head)
    return Created(head.run, state, model, data, base_tag)


def _describe(source: LanguageModel, folder: Path, base: Path) -> dict[str, Any]:
    """Add the configs to the tokenizer's files. Returns the model's config."""
    settings = json.dumps(fresh.generation_config(source.module))
    write_bytes(folder / fresh.GENERATION_CONFIG, settings.encode())
    checkpoint.write_config(folder, checkpoint.without_metadata(fresh.config_json(source.module)))
    description.require_own_tokens(folder, description.rewrite(folder))
    if base != folder:
        base.mkdir()
        for name in (checkpoint.CONFIG, fresh.GENERATION_CONFIG):
            shutil.copyfile(folder / name, base / name)
    return checkpoint.read_config(folder)


def describe_anew(folder: Path, pinned: Genesis) -> Genesis:
    """Rewrite the description in a copy of an earlier release's starting checkpoint, and pin it."""
    drop_plain_template(folder)
    separator = description.rewrite(folder).eos_token_id
    files = _digests(folder, (checkpoint.CONFIG, checkpoint.CARD, *pinned.weights))
    config = checkpoint.config_digest(checkpoint.read_config(folder))
    return pinned.model_copy(update={"files": files, "config": config, "separator": separator})


async def publish(made: Created, folder: Path, hub: HubClient) -> None:
    """Push what `create` wrote into the folder. What is there already is not pushed again."""
    run, repo = made.run, made.run.spec.genesis.repo
    commits = {tag(run.id, 0): (f"Start run {run.id}", checkpoint.files_in(folder))}
    if made.base_tag:
        shared = (name for name in run.spec.genesis.files if name != checkpoint.ADAPTER_CONFIG)
        files = {name: folder / name for name in shared}
        files |= checkpoint.files_in(folder / checkpoint.BASE)
        commits = {made.base_tag: ("Add the adapters' base model", files)} | commits
    tags = await hub.tags(repo)
    for name, (message, files) in commits.items():
        if name not in tags:
            old = await leftovers(hub, repo, files, always=bool(made.base_tag))
            await hub.push(repo, files, message, name, old, run.is_private)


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
