"""`muster status`, `pause`, `resume` and `doctor`, with which an operator tends one node."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from node.cli.common import (
    Commands,
    Options,
    add,
    add_config,
    add_json,
    add_overrides,
    config_of,
    print_json,
    run_async,
)
from node.protocol.errors import ConfigError, MusterError

if TYPE_CHECKING:
    from node.config.schema import NodeConfig


def add_commands(commands: Commands) -> None:
    parser = add(commands, "doctor", doctor, "check that a node will work, before it starts")
    parser.add_argument(
        "--role",
        choices=("miner", "validator"),
        help="(default: validator if the hotkey last ran as one, or the file is named so)",
    )
    parser.add_argument(
        "--announce", action="store_true", help="write the address on chain, for the dial-back"
    )
    add_overrides(parser)
    for each in (parser, add(commands, "status", status, "show what a running node is doing")):
        add_config(each)
        add_json(each)
    add_config(add(commands, "pause", pause, "stop training, and keep following the run"))
    add_config(add(commands, "resume", resume, "train again after a pause"))


def status(options: Options) -> None:
    from node.daemon.status import ask_daemon, describe
    from node.store.folder import Folder

    found = ask_daemon(Folder(config_of(options).folder))
    print_json(found) if options.json else print("\n".join(describe(found)))
    if not found["healthy"]:
        raise MusterError("the node's main loop has stalled")


def _flag(options: Options) -> Path:
    from node.store.folder import Folder

    if not (folder := Folder(config_of(options).folder)).pid.exists():
        raise ConfigError(f"no node has run in {folder.path}")
    return folder.paused


def pause(options: Options) -> None:
    _flag(options).touch()
    print("Paused, until `muster resume`. Steps already taken are still submitted.")


def resume(options: Options) -> None:
    _flag(options).unlink(missing_ok=True)
    print("Resumed.")


def doctor(options: Options) -> None:
    config = config_of(options)

    from node.store.folder import Folder

    last = Folder(config.folder).role
    guess = last.read_text() if last.exists() else options.config.name
    role = options.role or ("validator" if "validator" in guess else "miner")
    rows = examine(config, role, options.announce, aloud=not options.json)
    failed = [row["check"] for row in rows if row["result"] == "fail"]
    if options.json:
        print_json({"role": role, "ok": not failed, "checks": rows})
    if failed:
        raise MusterError(f"failed: {', '.join(failed)}")


def examine(config: "NodeConfig", role: str, announce: bool, aloud: bool) -> list[dict[str, Any]]:
    """Make the doctor's checks. With `aloud`, each result is printed as it comes."""
    from node.doctor.checks import Doctor

    async def check_all(scratch: Path) -> list[dict[str, Any]]:
        rows = []
        async for name, found in Doctor(config, role == "validator", announce, scratch).examine():
            rows.append({"check": name, **asdict(found)})
            if aloud:
                remedy = f"\n{'':<22}{found.remedy}" if found.remedy else ""
                print(f"{found.result:<9}{name:<13}{found.detail}{remedy}", flush=True)
        return rows

    with TemporaryDirectory() as scratch:
        rows = run_async(check_all(Path(scratch)))
    if aloud:
        counts = Counter(row["result"] for row in rows)
        print(f"\nAs a {role}: " + ", ".join(f"{n} {result}" for result, n in counts.items()) + ".")
    return rows
