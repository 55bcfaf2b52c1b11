"""`muster migrate`, which carries a run of an earlier protocol on under the present one."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import (
    Commands,
    Options,
    add,
    add_config,
    add_json,
    add_overrides,
    config_of,
    confirm,
    print_json,
    progress,
    run_async,
)
from node.protocol.errors import ConfigError

if TYPE_CHECKING:
    from node.config.schema import NodeConfig
    from node.protocol.run import Run


def add_commands(commands: Commands) -> None:
    parser = add(commands, "migrate", migrate, "carry on a run that an earlier release began")
    parser.add_argument("--yes", "-y", action="store_true", help="publish without asking")
    parser.add_argument(
        "--repo", help="where to publish (default: the run's repo for its owner, or else hub.repo)"
    )
    parser.add_argument(
        "--public", action="store_true", help="let anyone read a run that has local data"
    )
    add_config(parser)
    add_overrides(parser)
    add_json(parser)


def migrate(options: Options) -> None:
    from node.protocol.commitment import REPO_PATTERN
    from node.store.folder import Folder

    config = config_of(options)
    if options.repo and not re.fullmatch(REPO_PATTERN, options.repo):
        raise ConfigError(f"--repo must be NAMESPACE/NAME, not {options.repo}")
    if not (folder := Folder(config.folder)).is_ours():
        raise ConfigError(f"{folder.path} belongs to another user: run this as the node's user")
    with TemporaryDirectory() as scratch:
        run, migrated = _migrate(options, config, Path(scratch))
    _report(run, migrated, options.json)


def _migrate(options: Options, config: "NodeConfig", scratch: Path) -> "tuple[Run, bool]":
    """The run that the node is in afterwards, and whether it was made just now."""
    from node.runs import migration
    from node.runs.opened_run import OpenedRun
    from node.store.folder import Folder

    opened = run_async(OpenedRun.of_any_protocol(config, scratch))
    if opened.run.is_current:
        return opened.run, False
    if not opened.run.spec.owner and Folder(config.folder).in_use():
        raise ConfigError(f"the node in {config.folder} is running: stop the run's nodes first")
    if earlier := run_async(migration.already_made(opened)):
        return earlier, False
    key = opened.owners_key() if opened.run.spec.owner else None
    repo = options.repo or (None if key else config.hub.repo) or config.run.repo
    made = run_async(migration.prepare(opened, repo, key, options.public))
    for line in made.lines():
        progress(line, 1000)
    confirm(options, "Publish the new run?")
    run_async(migration.publish(opened, made, key, progress))
    return made.run, True


def _report(run: "Run", migrated: bool, as_json: bool) -> None:
    from node.protocol.run import tag

    spec, carried = run.spec, run.spec.genesis.carried
    if as_json:
        named = {"run": run.id, "repo": spec.genesis.repo, "tag": tag(run.id, 0)}
        start = {"state": spec.genesis.state, "start_block": spec.schedule.start_block}
        earlier = carried and carried.model_dump(include={"run", "round", "record", "progress"})
        return print_json({"migrated": migrated, **named, **start, "earlier": earlier})
    if migrated:
        print(f"Published {tag(run.id, 0)}. Round 1 opens at block {spec.schedule.start_block}.")
    else:
        print(f"Run {run.id[:12]} uses protocol {spec.protocol} already. Nothing to publish.")
    if carried and spec.owner:
        print("The run's nodes follow once they are upgraded, with their configs unchanged.")
    elif carried:
        print("This node follows with its config unchanged. Put this in each other node's:\n")
        print(f'[run]\nrepo = "{spec.genesis.repo}"\nid = "{run.id}"')
