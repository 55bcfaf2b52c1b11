"""A launched run's folder, and what it remembers of the command that made it."""

import os
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from node.config.files import read_toml
from node.data.listing import names_in
from node.protocol.errors import ConfigError
from node.protocol.wire import canonical, digest_of
from node.store.files import write_bytes
from node.store.folder import Folder

WALLET = "owner"
RUN_REPO, NODE_REPO = "owner/run", "owner/model"


@dataclass(frozen=True)
class Order:
    """What the owner has asked for."""

    folder: Path
    model: str | None = None
    data: tuple[Path, ...] = ()
    rounds: int | None = None
    partners: int | None = None
    host: IPv4Address | IPv6Address | None = None
    spec: Path | None = None
    wait: float = 120
    """Seconds for which the run waits for partners at its start, and for one who drops out."""


class Notes(BaseModel):
    """What a launch must know to resume. It holds the invites' secrets."""

    asked: dict[str, Any] = {}
    """The options that decide what is learned."""
    data_stamp: str = ""
    host: str = "127.0.0.1"
    secrets: list[str] = []


class Home:
    """Names the folder's files. The run is published once `config` exists."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        self.spec, self.config = path / "run.toml", path / "validator.toml"
        self.devnet, self.wallets = path / "devnet", path / "wallets"
        self.node, self.model = Folder(path / "validator-state"), path / "model"
        self.outputs = path / "outputs"
        self._notes = path / "launch.json"

    def invite(self, number: int) -> Path:
        return self.path / f"invite-{number}.txt"

    def claim(self) -> Notes:
        """Make the folder, which only its user may read. Files that no launch wrote stay safe."""
        if self._notes.exists():
            try:
                return Notes.model_validate_json(self._notes.read_bytes())
            except ValidationError:
                raise ConfigError(f"{self._notes} is damaged: choose another --dir") from None
        own = self.spec, self.config, self.devnet, self.wallets, self.node.path, self.model
        for taken in filter(Path.exists, (*own, self.outputs, self.invite(1))):
            raise ConfigError(f"launch would overwrite {taken}: choose another --dir")
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.keep(notes := Notes())
        except OSError as error:
            raise ConfigError(f"cannot use the folder {self.path}: {error.strerror}") from None
        return notes

    def keep(self, notes: Notes) -> None:
        write_bytes(self._notes, notes.model_dump_json(indent=2).encode(), mode=0o600)


def asked_in(order: Order) -> dict[str, Any]:
    """By option, in a form that does not depend on the working directory."""
    local = order.model and os.path.exists(order.model)
    spec = order.spec and repr(read_toml(order.spec, "run spec"))
    given = {
        "--model": os.path.realpath(order.model or "") if local else order.model,
        "--data": sorted(str(each.resolve()) for each in order.data),
        "--rounds": order.rounds,
        "--spec": spec and digest_of(spec.encode()),
    }
    return {option: value for option, value in given.items() if value}


def data_stamp(order: Order) -> str:
    """It changes when one of the data's files does."""
    files, own = list[Path](), order.folder.resolve()
    for path in sorted(each.resolve() for each in order.data):
        files += [path / name for name in names_in(path)] if path.is_dir() else [path]
    stats = (file.stat() for file in files if file.is_file() and not file.is_relative_to(own))
    return digest_of(canonical([f"{each.st_size} {each.st_mtime_ns}" for each in stats]))
