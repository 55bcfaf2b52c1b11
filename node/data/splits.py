"""The parts of a data set that its publisher has held out, by the names that the Hub gives them."""

import re
from collections.abc import Collection

from node.data import listing
from node.protocol.spec import Origin

SPLIT = "split"
"""The column in which a table may name each row's split."""
RESERVED = "held out by its publisher"
_HELD_OUT = r"testing|tests?|eval|evaluation|validation|valid|val|dev|holdout|held[-_]?out"
_NAMED = re.compile(rf"(?<![a-z])({_HELD_OUT})(set)?(?![a-z])")
_ONLY_NAMED = re.compile(rf"(.*/)?({_HELD_OUT})([-_]?(set|data))?([-_]?\d+(-of-\d+)?)?[./].*")
_TRAIN = "train"
_ANY_SPLIT = re.compile(rf"(?<![a-z])({_TRAIN}|{_HELD_OUT})(?:ing|set)?(?![a-z])")


def names_a_held_out_split(cell: object) -> bool:
    return isinstance(cell, str) and bool(_NAMED.search(cell.lower()))


def reserved_files(names: Collection[str], origin: Origin) -> set[str]:
    """Of a source's data files, those that are not to be trained on.

    Beside a training split, any name with a word such as "test" counts. Without one, the word must
    be a table's or its folder's whole name, since "blood-test.csv" is no split. Files that
    `include` asks for by their word are trained on, and so is a source that has no others.
    """
    tables = {name for name in names if listing.format_of(name, origin) != "text"}
    texts = {name for name in names if listing.suffix_of(name) in (".txt", ".raw", ".tokens")}
    splits = {name: _split_of(name) for name in tables | texts}
    if any(name.lower().startswith("train/") for name in names):
        splits |= {name: _split_of(name.partition("/")[0]) for name in names if "/" in name}
    if _TRAIN not in splits.values():
        splits = {name: splits[name] for name in tables if _ONLY_NAMED.fullmatch(name.lower())}
    asked_for = {None, _TRAIN, *map(_split_of, origin.include)}
    found = {name for name, split in splits.items() if split not in asked_for}
    return found if len(found) < len(names) else set()


def _split_of(path: str) -> str | None:
    """The last word in it that names one."""
    words = _ANY_SPLIT.findall(path.lower())
    return str(words[-1]) if words else None
