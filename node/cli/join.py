"""`muster join`, which takes a partner from an invite to a node that is ready to start."""

import os
import sys
from pathlib import Path
from shlex import quote
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NoReturn

from node.cli import control
from node.cli.common import (
    Commands,
    Options,
    add,
    add_wallet,
    as_seen_from,
    overrides,
    path,
    progress,
    run_async,
)
from node.protocol.errors import ConfigError, MusterError

if TYPE_CHECKING:
    from node.runs.invite import Invite


def add_commands(commands: Commands) -> None:
    parser = add(commands, "join", join, "set this machine up for a run, from its owner's invite")
    option = parser.add_argument
    option("invite", nargs="+", metavar="INVITE", help="the invite, a file that holds it, or -")
    option("--config", type=path, metavar="FILE", help="the config to write (default: ROLE.toml)")
    option("--data", type=path, metavar="PATH", help="your copy of the data, if no devnet has it")
    option("--folder", type=path, metavar="PATH", help="for its state (default: beside FILE)")
    option("--announce", metavar="IP", help="this machine's address, to take connections on")
    option("--follow-successor", action="store_true", help="move on to the owner's next run")
    option("--start", action="store_true", help="and then run the node; repeat this to resume")
    add_wallet(parser)


def join(options: Options) -> None:
    invite = _read(options.invite)

    from node.runs.joining import Joining

    file = options.config or path(f"{invite.role}.toml")
    chosen = overrides(options) | {
        "data": options.data and as_seen_from(file, options.data),
        "folder": options.folder.resolve() if options.folder else f"{file.stem}-state",
        "p2p.announce": options.announce,
        "run.follow_successor": options.follow_successor,
    }
    given = {key: value is True or str(value) for key, value in chosen.items() if value}
    joining = Joining(invite, file, given, progress)
    if options.start and joining.has_run():
        if joining.has_finished():
            return print(f"The run is complete. See `muster ledger --config {quote(str(file))}`.")
        _start(invite.role, file)
    with TemporaryDirectory() as scratch:
        set_up = joining.set_up_patiently if options.start else joining.set_up
        joined = run_async(set_up(Path(scratch)))
    rows = control.examine(joined.config, invite.role, announce=False, aloud=True)
    failed = [row["check"] for row in rows if row["result"] == "fail"]
    if joined.awaits_permit and "permit" in failed:
        failed.remove("permit")
        print("\nThe invite gave the hotkey stake, and its permit comes at the next epoch.")
    if joined.how_to_register:
        failed = [name for name in failed if name != "registration"]
        print("\nRegister the hotkey. That costs TAO, so muster leaves it to you:\n")
        print("".join(f"  {command}\n" for command in joined.how_to_register), end="")
    where = f"--config {quote(str(file))}"
    if failed:
        raise MusterError(
            f"failed: {', '.join(failed)}. Mend that, and run `muster doctor {where}`"
        )
    if options.start and joined.how_to_register:
        raise ConfigError("the hotkey is not registered yet: run this again once it is")
    if options.start:
        _start(invite.role, file)
    print(f"\nStart the node with: muster {invite.role} {where}")


def _start(role: str, config: Path) -> NoReturn:
    """The node takes this process's place, without the doctor's model or the invite in `ps`."""
    from node.rehearsal.processes import command_line

    print(f"\nStarting muster {role} --config {quote(str(config))}", flush=True)
    os.execv(sys.executable, command_line([role, "--config", config]))


def _read(words: list[str]) -> "Invite":
    """An invite that a mail has wrapped comes as several words."""
    from node.config.files import read_at_most
    from node.runs.invite import MAX_INVITE_BYTES, Invite, holds_invite
    from node.text import decode_text

    if (typed := " ".join(words)) == "-":
        return Invite.decode(sys.stdin.read(MAX_INVITE_BYTES))
    if os.path.exists(file := path(typed)):
        return Invite.decode(
            decode_text(read_at_most(file, "saved invite", MAX_INVITE_BYTES), file)
        )
    if not holds_invite(typed):  # It is not repeated, as it may be a part of an invite.
        raise ConfigError("that is neither a file nor an invite, which begins with muster1")
    return Invite.decode(typed)
