"""A node's moves from a run to its successor or its migration, which it keeps in its folder.

The config file still names the first run. Whatever reads it follows these moves.
"""

from contextlib import suppress
from pathlib import Path

from pydantic import Field

from node.protocol.commitment import REPO_PATTERN
from node.protocol.errors import ConfigError, Malformed
from node.protocol.wire import Digest, Model, canonical, parse
from node.store.files import write_bytes

NAME = "moves.json"


class Move(Model):
    """From the run `left` to the run `id` in `repo`."""

    left: Digest
    repo: str = Field(pattern=REPO_PATTERN)
    id: Digest


class _File(Model):
    moves: tuple[Move, ...]


def read_moves(folder: Path) -> tuple[Move, ...]:
    """Oldest first. Someone who may not read the node's folder finds none."""
    try:
        with suppress(OSError):
            return parse(_File, (folder / NAME).read_bytes()).moves
    except Malformed as error:
        raise ConfigError(
            f"{folder / NAME} is damaged ({error}): delete it, and put the present run into [run]"
        ) from None
    return ()


def add_move(folder: Path, move: Move) -> None:
    write_bytes(folder / NAME, canonical(_File(moves=(*read_moves(folder), move))))
