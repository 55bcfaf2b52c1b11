"""Opens the data of a protocol 1 run with today's readers.

Protocol 1 read JSON Lines and Parquet by column, and every other file as plain text. Most data
gives the same tokens today, and so the same held-out sequences.
"""

from contextlib import suppress

from node.data import listing
from node.data.opening import DataAccess, differs
from node.data.pinning import Pinned, pin
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.protocol.spec import Origin, RunSpec

OTHER_TOKENS = (
    "Today's readers make other tokens of this run's data than its own release did. So other "
    "sequences are held out, and their loss cannot be compared with the earlier records'."
)


def repinned(spec: RunSpec, tokenizer: Tokenizer, access: DataAccess) -> tuple[Pinned, bool]:
    """The data as a new run would pin it, and whether its tokens are the ones that it had."""
    if spec.data.repo:
        return pin(spec.data, tokenizer, access), False
    data = spec.data.model_copy(
        update={"path": str(access.places(spec.data, spec.data.mix[0])[-1])}
    )
    for reading in (data, data.model_copy(update={"format": "text"})):
        with suppress(ConfigError):
            if (pinned := pin(reading, tokenizer, access)).spec.digest == spec.genesis.data:
                return pinned, True
    pinned = pin(data, tokenizer, access)
    if _is_read_as_before(pinned.sources[0].tally):
        raise differs(None, access.path)
    return pinned, False


def _is_read_as_before(tally: Tally) -> bool:
    """If so, other tokens can only come from other files."""
    passed_over = set(tally.skipped_files.values()) - {"hidden"}
    return not passed_over and all(
        name.lower().endswith((".jsonl", ".ndjson", ".parquet"))
        or listing.format_of(name, Origin()) == "text"
        for name in tally.files
    )
