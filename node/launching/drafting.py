"""Writes a launched run's spec, and shows what it will train on."""

import re
from collections.abc import Callable, Iterator, Mapping
from glob import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from node.config.files import beside, read_toml, validate
from node.config.limits import check_limits
from node.data import recognizing, report
from node.data.pinning import Pinned
from node.data.tokens import Tokenizer
from node.launching import lengths
from node.launching.home import Home, Order
from node.protocol.errors import ConfigError
from node.protocol.spec import Origin, Recipe, SourceSpec
from node.runs import defaults, starting_model, surveying
from node.runs.defaults import Values
from node.runs.owner_data import read_data, save_tokenizer
from node.runs.surveying import ModelFacts
from node.store import checkpoint
from node.store.files import write_bytes

_HEADING = """\
# `muster launch` has written this run spec. To steer the run, edit it and run:
#   muster amend run.toml --config validator.toml

"""
_WEIGHT_FILES = ("*.safetensors*", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack")


def write_spec(order: Order, hotkey: str, device: str, say: Callable[[str], None]) -> None:
    """Every mistake in the model's description, the data or the owner's spec is found here."""
    where = str(order.spec or "the options")
    chosen = _chosen(order, hotkey, where)
    machine = lengths.this_machine(device)
    with TemporaryDirectory() as scratch:
        draft = _draft(chosen, where)
        model = starting_model.fetch(draft.model, None, Path(scratch), weights=False).spec
        facts = surveying.model_facts(model)
        tokenizer = save_tokenizer(model, Path(scratch) / "saved")[1]
        cut = lengths.cut(facts, machine, *surveying.lengths(draft.data, tokenizer))
        draft = _draft(chosen := overlaid({"data": cut}, chosen), where)
        data = read_data(draft, tokenizer, None)
        sequences, miners = _weigh(chosen["data"]["sources"], data), 1 + (order.partners or 0)
        values = overlaid(lengths.lengths(chosen, draft, facts, machine, sequences, miners), chosen)
        if not draft.lora and (lora := lengths.lora_if_needed(draft, facts, machine)):
            values["lora"] = lora.model_dump(mode="json")
        values = _with_step_sizes(values, facts, miners, where)
        check_limits(recipe := validate(Recipe, values, where), where)
        for line in _shown(recipe, data, tokenizer, miners):
            say(line)
    how = "with LoRA" if recipe.lora else "in full"
    if recipe.lora and not draft.lora:
        how += ", as all of it would not fit the memory"
    training = recipe.training
    say(
        f"Training {facts.parameters:,} parameters "
        f"{how if recipe.model.pretrained else 'from scratch'}, on the "
        f"{'GPU' if machine.is_gpu else 'CPU'}: {recipe.rounds} rounds of {training.inner_steps} "
        f"steps of {training.batch_size} sequences of {recipe.data.sequence_length} tokens, with "
        f"{training.optimizer} at {training.learning_rate:g}."
    )
    in_order = {key: values[key] for key in Recipe.model_fields if key in values}
    write_bytes(Home(order.folder).spec, (_HEADING + tomli_w.dumps(in_order)).encode())


def overlaid(derived: Mapping[str, Any], chosen: Mapping[str, Any]) -> Values:
    """The chosen keys, and for each table the derived values of those that are missing."""
    tables = {
        key: value | chosen[key]
        for key, value in derived.items()
        if isinstance(value, dict) and isinstance(chosen.get(key), dict)
    }
    return {**derived, **chosen, **tables}


def _with_step_sizes(values: Values, model: ModelFacts, miners: int, where: str) -> Values:
    recipe, size = validate(Recipe, values, where), model.parameters
    trained = lengths.adapter_parameters(recipe.lora, model) if recipe.lora else size
    sized = defaults.with_step_sizes(recipe, size, trained, miners)
    still_open = defaults.open_keys(sized)
    derived = [key for key in defaults.open_keys(recipe) if key not in still_open]
    return overlaid(defaults.values_of(sized, derived), values)


def _chosen(order: Order, hotkey: str, where: str) -> Values:
    """The options, over the owner's spec, over what suits a devnet that makes blocks on demand."""
    own = read_toml(order.spec, "run spec") if order.spec else {}
    for table in ("model", "data", "training", "scoring", "validators"):
        if not isinstance(own.get(table, {}), dict):
            raise ConfigError(f"{where}: {table} must be a table")
    if own.get("owner", hotkey) != hotkey or own.get("validators", {}).get("first", [hotkey]) != [
        hotkey
    ]:
        raise ConfigError(
            f"{where}: launch makes the hotkey that owns and validates the run, so leave out "
            "owner and validators.first"
        )
    sources = _sources(order, own.get("data", {}), where)
    cut = {
        key: value for key, value in own.get("data", {}).items() if key not in Origin.model_fields
    }
    own |= {"model": _model(order, own.get("model", {})), "data": cut | {"sources": sources}}
    own |= {"rounds": order.rounds} if order.rounds else {}
    is_tested = own.get("scoring", {}).keys() & {"trusted", "test_work"}
    trusting = {} if own.get("scoring", {}).get("test_work") else {"samples": 8}
    launched = {
        "name": sources[0]["name"],
        "netuid": 1,
        "owner": hotkey,
        "training": {"overlap_steps": 0},
        "scoring": trusting | {"test_work": False} if not is_tested else {},
        "validators": {"first": [hotkey]},
    }
    return overlaid(launched, own)


def _draft(chosen: Values, where: str) -> Recipe:
    """With stand-ins for the lengths that are still to be derived, which no other key rules out."""
    batch = chosen["training"].get("min_batch_size", 1)
    open_keys = {"rounds": 1, "training": {"inner_steps": 100_000, "batch_size": batch}}
    check_limits(draft := validate(Recipe, overlaid(open_keys, chosen), where), where)
    return draft


def _model(order: Order, own: Values) -> Values:
    """A config without weights is trained from scratch, with the tokenizer beside it if any."""
    for key, name in own.items():
        if order.spec and isinstance(name, str) and key != "revision":
            own[key] = str(place) if (place := beside(order.spec, Path(name))).exists() else name
    if not order.model:
        if not own:
            raise ConfigError("name the model to start from, with --model")
        return own
    rest = {key: value for key, value in own.items() if key not in ("config", "pretrained")}
    if not (place := Path(order.model).resolve()).exists():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", order.model):
            raise ConfigError(f"the model {order.model} is neither a folder nor a repo's name")
        return {"pretrained": order.model} | rest
    if place.is_file() and place.suffix != ".json":
        raise ConfigError(f"--model takes a model's folder or a config.json, and not {place.name}")
    has_weights = any(any(place.glob(pattern)) for pattern in _WEIGHT_FILES)
    if has_weights or not (place.is_file() or (place / checkpoint.CONFIG).exists()):
        return {"pretrained": str(place)} | rest
    has_tokenizer = (place / "tokenizer.json").exists()
    return {"config": str(place)} | ({"tokenizer": str(place)} if has_tokenizer else {}) | rest


def _sources(order: Order, data: Values, where: str) -> list[Values]:
    """The spec's own sources, and each `--data` path. Keys under `[data]` hold for all of them."""
    shared = {key: value for key, value in data.items() if key in Origin.model_fields}
    own, listed = shared.pop("path", None), data.get("sources", [])
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise ConfigError(f"{where}: write each source as a [[data.sources]] table")
    sources = [shared | each for each in listed or [{"path": own}] * bool(own and not order.data)]
    if "repo" in shared or any("path" not in each for each in sources):
        raise ConfigError(f"{where}: launch reads local files, so give each source a path")
    for each in sources:
        each["path"] = str(beside(order.spec or Path(), Path(str(each["path"]))))
    named = {each["path"] for each in sources}
    paths = dict.fromkeys(str(each.resolve()) for each in order.data)
    sources += [shared | {"path": path} for path in paths if path not in named]
    if not sources:
        raise ConfigError("name the files to train on, with --data")
    found: list[Values] = []
    for each in sources:
        each |= _without_own_files(order, spec := validate(SourceSpec, each, where))
        spec = validate(SourceSpec, each, where)
        for reading in recognizing.readings_of(Path(each["path"]), spec):
            found.append(each | reading | {"name": _unused(spec.name, found)})
    return found


def _without_own_files(order: Order, source: SourceSpec) -> Values:
    """A folder of data may also hold the run, its spec or the starting model."""
    root, places = Path(source.path or ""), (order.folder, order.spec, order.model)
    inside = [
        escape(place.relative_to(root).as_posix())
        for place in (Path(each).resolve() for each in places if each)
        if place.exists() and place.is_relative_to(root)
    ]
    if "." in inside:
        raise ConfigError(f"{root} cannot be both the data and the run's or the model's folder")
    return {"exclude": [*source.exclude, *inside]} if inside else {}


def _unused(name: str, sources: list[Values]) -> str:
    taken = {each["name"].casefold() for each in sources}
    choices = (name, *(f"{name[:36]}-{number}" for number in range(2, len(taken) + 2)))
    return next(each for each in choices if each.casefold() not in taken)


def _weigh(sources: list[Values], data: Pinned) -> int:
    """Give each source its share by size, unless the owner has weighed any. Returns their sum."""
    sizes = [each.tally.sequences - len(each.corpus.held_out) for each in data.sources]
    if len(sources) > 1 and not any("weight" in each for each in sources):
        for source, size in zip(sources, sizes, strict=True):
            source["weight"] = size
    return sum(size for source, size in zip(sources, sizes, strict=True) if source.get("weight", 1))


def _shown(recipe: Recipe, data: Pinned, tokenizer: Tokenizer, miners: int) -> Iterator[str]:
    pairs = list(zip(data.sources, recipe.data.sources, strict=True))
    for _, source in pairs:
        if source.prompt:
            yield (
                f"{source.name} is a table of questions and answers, in the columns "
                f"{source.prompt!r} and {source.column!r}. The answers are learned."
            )
    weighed = Pinned(data.spec, data.corpus, [each._replace(spec=spec) for each, spec in pairs])
    found = report.report(weighed, recipe, miners)
    report.add_samples(found, weighed, tokenizer, 1)
    yield from report.lines(found, 8)
