"""Finds the data of an earlier protocol's run, whose digests are of the tokens that it made."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from node.data import hub_files, listing
from node.data.chat_template import TEMPLATE_FILE
from node.data.corpus import Corpus
from node.data.opening import DataAccess, combined, differs
from node.data.pinning import Pinned, pin
from node.data.reading import read
from node.data.sources import SourceReader
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.old_formats.tokens import held_out_of, tokens_of
from node.protocol.errors import ConfigError
from node.protocol.spec import Origin, RunSpec, SourceSpec

OTHER_HELD_OUT = (
    "Other sequences are held out than under the earlier protocol, and the model may have been "
    "trained on them. So their loss cannot be compared with the earlier records'."
)

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def drop_plain_template(folder: Path) -> None:
    """Release 2 gave a tokenizer without a template one that cannot write tool calls."""
    if (file := folder / TEMPLATE_FILE).is_file() and file.read_text("utf-8") == _PLAIN_TEMPLATE:
        file.unlink()


class _Found(NamedTuple):
    source: SourceSpec
    """With its path on this machine."""
    held_out: Corpus | None
    """None if today's readers find other documents in it, so that its digest cannot be checked."""


def to_measure_on(spec: RunSpec, tokenizer: Tokenizer, access: DataAccess) -> tuple[Corpus, bool]:
    """A corpus with held-out sequences, and whether they are the ones that the run had."""
    found = [_find(spec, source, tokenizer, access) for source in spec.data.mix]
    if len(same := [each.held_out for each in found if each.held_out is not None]) == len(found):
        return combined(spec.data, same), True
    return _pin(spec, found, tokenizer, access).corpus, False


def repinned(spec: RunSpec, old: Tokenizer, new: Tokenizer, access: DataAccess) -> Pinned:
    """The data as a new run would pin it. A copy that is not the run's is refused."""
    return _pin(spec, [_find(spec, source, old, access) for source in spec.data.mix], new, access)


def _pin(spec: RunSpec, found: list[_Found], tokenizer: Tokenizer, access: DataAccess) -> Pinned:
    if not spec.data.sources:
        own = {key: getattr(found[0].source, key) for key in Origin.model_fields}
        return pin(spec.data.model_copy(update=own), tokenizer, access)
    here = spec.data.model_copy(update={"sources": tuple(each.source for each in found)})
    pinned = pin(here, tokenizer, access)
    pairs = zip(pinned.spec.sources, spec.data.sources, strict=True)
    named = tuple(new.model_copy(update={"path": old.path}) for new, old in pairs)
    return Pinned(pinned.spec.model_copy(update={"sources": named}), pinned.corpus, pinned.sources)


def _find(spec: RunSpec, source: SourceSpec, tokenizer: Tokenizer, access: DataAccess) -> _Found:
    if source.repo:
        hub = access.hub(source.repo, source.revision or "main")
        files, streamed = hub_files.choose(hub, source, Tally())
        if streamed:
            return _Found(source, None)
        with SourceReader(spec.data, source, tokenizer).downloaded(hub, files) as folder:
            return _Found(source, _held_out(spec, source, folder, tokenizer, Tally()))
    places, tally = access.places(spec.data, source), Tally()
    # Protocol 1 read every file as plain text that was not JSON Lines or Parquet.
    formats = [source.format, *["text"] * (spec.protocol == 1)]
    for place in places:
        for name in formats:
            here = source.model_copy(update={"path": str(place), "format": name})
            noted = tally if (place, name) == (places[0], source.format) else Tally()
            if (held_out := _held_out(spec, here, place, tokenizer, noted)) is not None:
                return _Found(here, held_out)
    if _is_read_as_before(spec, tally):
        raise differs(None, places[0])
    return _Found(source.model_copy(update={"path": str(places[0])}), None)


def _held_out(
    spec: RunSpec, source: SourceSpec, path: Path, tokenizer: Tokenizer, tally: Tally
) -> Corpus | None:
    """None unless these files give the tokens that the run pinned."""
    with suppress(ConfigError, ValueError):
        file = tokens_of(read(path, source, tally), spec, source, tokenizer)
        if file.digest == (source.digest or spec.genesis.data):
            return held_out_of(file, spec, source)
    return None


def _is_read_as_before(spec: RunSpec, tally: Tally) -> bool:
    """If so, other tokens can only come from other files."""
    if tally.chats or not tally.files:
        return False
    passed_over = set(tally.skipped_files.values()) - {"hidden"}
    return spec.protocol > 1 or not (passed_over or any(map(_was_plain_text, tally.files)))


def _was_plain_text(name: str) -> bool:
    by_column = name.lower().endswith((".jsonl", ".ndjson", ".parquet"))
    return not by_column and listing.format_of(name, Origin()) != "text"
