"""`muster init`, `muster config check` and `muster config show`, for a node's config file."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    add_overrides,
    as_seen_from,
    overrides,
    path,
    print_json,
    token_in_environment,
)
from node.observe.secrecy import masked
from node.protocol.errors import ConfigError, printable


def add_commands(commands: Commands) -> None:
    parser = add(commands, "init", init, "write a commented node config")
    option = parser.add_argument
    option("file", nargs="?", type=path, metavar="FILE", help="(default: ROLE.toml)")
    option("--role", choices=("miner", "validator"), default="miner", help="(default: miner)")
    option("--run-repo", metavar="REPO", help="the run's repo, as `muster genesis` printed it")
    option("--run-id", metavar="ID", help="and its id")
    option("--data", type=path, metavar="PATH", help="the run's data, unless it is on the Hub")
    option("--folder", type=path, metavar="PATH", help="for its state (default: beside FILE)")
    option("--hub-repo", metavar="REPO", help="where this node pushes checkpoints")
    option("--announce", metavar="IP", help="this machine's public address, to take connections on")
    add_overrides(parser)

    group = commands.add_parser("config", help="check or show a node config")
    inner = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command, summary in (
        ("check", check, "check a node config, without any connection"),
        ("show", show, "show each value and its source, with secrets hidden"),
    ):
        parser = add(inner, name, command, summary)
        parser.add_argument("file", type=path, metavar="FILE")
        add_overrides(parser)
        add_json(parser)


def init(options: Options) -> None:
    from node.config.template import render

    file = options.file or path(f"{options.role}.toml")
    given = {
        "run.repo": options.run_repo,
        "run.id": options.run_id,
        "data": options.data and as_seen_from(file, options.data),
        "folder": options.folder.resolve() if options.folder else f"{file.stem}-state",
        "hub.repo": options.hub_repo,
        "p2p.announce": options.announce,
    }
    values = {key: str(value) for key, value in (given | overrides(options)).items() if value}
    token = _devnets_token(options.network, file)
    text = render(options.role, values | ({"hub.token": token} if token else {}))
    try:
        create = partial(os.open, mode=0o600 if token else 0o666)
        with open(file, "x", encoding="utf-8", opener=create) as out:
            out.write(text)
    except OSError as error:
        raise ConfigError(f"cannot create {file}: {error.strerror}") from None
    missing = [key for key in ("network", "run.repo", "run.id") if key not in values]
    first = f"Fill in {', '.join(missing)}, and then run" if missing else "Next"
    print(f"Wrote {file}. {first}: muster doctor --role {options.role} --config {file}")
    if token:
        print("It holds a token of the devnet's, so give it to nobody else.")


def _devnets_token(network: str | None, file: Path) -> str | None:
    """This terminal's, or that of a devnet beside the config. The next terminal will need it."""
    if not (network and network.startswith("http")):
        return None
    from node.devnet.server import folder_in

    if not (token := token_in_environment(network, None)) and (
        folder := folder_in(file.parent, network)
    ):
        with suppress(OSError):
            return (folder / "token").read_text().strip()
    return token


def check(options: Options) -> None:
    from node.config.sources import load_config

    try:
        load_config(options.file, overrides(options))
    except ConfigError as error:
        if options.json:
            print_json({"valid": False, "error": masked(str(error))})
        raise
    print_json({"valid": True}) if options.json else print(f"{options.file} is valid.")


def show(options: Options) -> None:
    from node.config.sources import flatten, trace_config

    config, sources = trace_config(options.file, overrides(options))
    # pydantic masks the secrets. An endpoint's address may hold a key as well.
    shown = flatten(config.model_dump(mode="json"))
    shown["chain.fallbacks"] = list(map(masked, config.chain.fallbacks))
    shown |= {key: masked(value) for key, value in shown.items() if isinstance(value, str)}
    rows = {key: {"value": v, "source": sources.get(key, "default")} for key, v in shown.items()}
    if options.json:
        return print_json(rows)
    for key, row in rows.items():
        value = (
            "(not set)" if row["value"] is None else json.dumps(row["value"], ensure_ascii=False)
        )
        print(f"{key:<24}{row['source']:<13}{printable(value, 1000)}")
