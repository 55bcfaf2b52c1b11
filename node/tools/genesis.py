"""Makes a run from a recipe: the starting checkpoint, and the run spec that pins it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from node.data.corpus import Corpus
from node.data.tokens import byte_tokens, file_tokenizer
from node.proof.prober import held_out_loss
from node.protocol.errors import ConfigError
from node.protocol.record import Head
from node.protocol.spec import Genesis, Recipe, Run, RunSpec
from node.reduce.state import State, digest_tensors
from node.store import checkpoint
from node.store.files import digest_file
from node.training import fresh
from node.training.model import LanguageModel

MAX_PIECES = 16_384
"""Their digests must fit into a record."""


@dataclass(frozen=True)
class Created:
    run: Run
    state: State
    model: LanguageModel
    corpus: Corpus


def create(recipe: Recipe, repo: str, folder: Path) -> Created:
    """Write the starting checkpoint, which is to be pushed to `repo`, into an empty folder."""
    if recipe.data.path is None:
        raise ConfigError("the run spec needs data.path: a text file, or a folder of them")
    tokenizer = fresh.load_tokenizer(recipe.model)
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        raise ConfigError("the tokenizer has no tokenizer.json, the only form that muster reads")
    as_bytes = fresh.tokenizer_name(recipe.model) == fresh.BYTES
    tokenize = byte_tokens if as_bytes else file_tokenizer(folder)
    corpus = Corpus.read(Path(recipe.data.path), recipe.data, tokenize)
    files = {path.name: digest_file(path) for path in folder.iterdir() if path.is_file()}

    source = fresh.starting_model(recipe.model, tokenizer, recipe.seed)
    positions = getattr(source.module.config, "max_position_embeddings", None)
    if positions and 0 < positions < recipe.data.sequence_length:
        raise ConfigError(f"data.sequence_length is more than the model's {positions} positions")
    state = State.at_rest(source.layout, source.weights())
    if state.layout.size > MAX_PIECES * recipe.exchange.piece_size:
        raise ConfigError(
            f"the model would have over {MAX_PIECES} pieces: raise exchange.piece_size"
        )
    config, buffers = fresh.config_json(source), fresh.buffers(source)
    checkpoint.write_model(folder, config, state.layout.views(state.weights) | buffers)
    del source

    model = LanguageModel.load(folder, torch.device("cpu"))
    if State.at_rest(model.layout, model.weights()).digest != state.digest:
        raise ConfigError("transformers does not load this architecture's weights back unchanged")
    genesis = Genesis(
        repo=repo,
        state=state.digest,
        loss=held_out_loss(model, corpus, state.weights),
        parameters=state.layout.size,
        buffers=tuple(sorted(buffers)),
        buffers_digest=digest_tensors(buffers),
        config=checkpoint.config_digest(config),
        files=files,
        byte_tokens=as_bytes,
        data=corpus.digest,
    )
    head = Head(Run.seal(RunSpec(**_without_paths(recipe), genesis=genesis)))
    checkpoint.write_config(folder, config | head.metadata())
    checkpoint.describe(folder, head)
    return Created(head.run, state, model, corpus)


def _without_paths(recipe: Recipe) -> dict[str, Any]:
    """The spec is published, and the owner's folders are nobody else's business."""
    fields = recipe.model_dump()
    fields["data"]["path"] = None
    for key, value in fields["model"].items():
        if isinstance(value, str) and Path(value).is_absolute():
            fields["model"][key] = Path(value).name
    return fields
