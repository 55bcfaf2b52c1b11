"""Reads the data that an owner's run spec names, with the run's own tokenizer."""

from pathlib import Path
from typing import Any

from node.data import pinning
from node.data.opening import DataAccess
from node.data.pinning import Pinned
from node.data.tokens import Tokenizer
from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.protocol.errors import ConfigError
from node.protocol.spec import BYTES, ModelSpec, Recipe


def save_tokenizer(spec: ModelSpec, folder: Path) -> tuple[Any, Tokenizer]:
    """Write the tokenizer's files. Returns it as transformers has it, and as nodes use it."""
    from node.results import description
    from node.training import fresh

    named = fresh.load_tokenizer(spec)
    named.init_kwargs["padding_side"] = named.padding_side  # It may be its class's own default.
    named.save_pretrained(folder)
    if not (folder / description.TOKENIZER).exists():
        raise ConfigError("the tokenizer has no tokenizer.json, the only form that muster reads")
    stock = description.rewrite_tokenizer(folder)
    return stock, Tokenizer(None if spec.tokenizer_name == BYTES else folder, stock.eos_token_id)


def require_end_token(data: Pinned, has_one: bool) -> None:
    if not has_one and any(each.tally.chats for each in data.sources):
        raise ConfigError(
            "the data has chats, but the tokenizer has no eos_token, so the model would never stop "
            "answering: start from a tokenizer whose tokenizer_config.json names one"
        )


def read_data(recipe: Recipe, tokenizer: Tokenizer, hub: HubClient | None) -> Pinned:
    def data_set(repo: str, revision: str) -> DataSet:
        if hub is None:
            raise ConfigError(f"no Hub was given to read {repo} from")
        return DataSet(hub, repo, revision)

    return pinning.pin(recipe.data, tokenizer, DataAccess(None, data_set))
