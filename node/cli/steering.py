"""`muster amend`, `invite` and `successor`, with which an owner steers a published run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from node.cli.common import (
    Commands,
    Options,
    add,
    add_config,
    add_overrides,
    at_least,
    config_of,
    confirm,
    network,
    path,
    progress,
    run_async,
)
from node.protocol.errors import ConfigError, printable

if TYPE_CHECKING:
    from node.runs.amend import Draft
    from node.runs.opened_run import OpenedRun

SECONDS_A_DAY = 86_400


def add_commands(commands: Commands) -> None:
    amending = add(commands, "amend", amend, "change a running run to match an edited run spec")
    option = amending.add_argument
    option("spec", type=path, metavar="SPEC", help="the run spec, as it is to be")
    option(
        "--at",
        type=at_least(1, int),
        metavar="ROUND",
        help="the first round with the changes (default: as soon as possible)",
    )
    option(
        "--rewind",
        type=round_or_best,
        metavar="ROUND",
        help="also go back to the model of this round, or of the `best` one",
    )
    option("--yes", "-y", action="store_true", help="publish without asking")
    option("--same-data", action="store_true", help="keep the run's [data], and read no files")

    inviting = add(commands, "invite", invite, "make an invite, for `muster join`")
    option = inviting.add_argument
    option("--out", type=path, metavar="FILE", help="write it there, and do not print it")
    option("--role", choices=("miner", "validator"), default="miner", help="(default: miner)")
    option("--address", type=network, help="the network as the partner reaches it")
    option("--stake", type=at_least(0.0, float), default=0, help="on a devnet, for a validator")
    option(
        "--days",
        type=at_least(0.001, float),
        default=7,
        help="on a devnet, how long it can be used (default: 7)",
    )

    naming = add(commands, "successor", successor, "name the run that follows this one")
    naming.add_argument("--run-repo", required=True, metavar="REPO", help="the next run's repo")
    naming.add_argument("--run-id", required=True, metavar="ID", help="and its id")
    for parser in (inviting, naming):
        parser.add_argument("--no-data", action="store_true", help="give the devnet no data")
    for parser in (amending, inviting, naming):
        add_config(parser)
        add_overrides(parser)


def round_or_best(text: str) -> int | str:
    return text if text == "best" else int(at_least(0, int)(text))


def amend(options: Options) -> None:
    from node.config.files import load_recipe

    load_recipe(options.spec)  # A mistake in it is named before anything is fetched.
    config = config_of(options)

    from node.runs import amend as amending
    from node.runs.opened_run import OpenedRun
    from node.runs.rewinding import Earlier

    async def prepare(scratch: Path) -> "tuple[OpenedRun, Draft] | None":
        opened = await OpenedRun.open(config, scratch)
        key = opened.owners_key()
        recipe = load_recipe(options.spec, owner=key.hotkey)
        async with opened.connect() as connection:
            live = await opened.live(connection)
            earlier = None
            if options.rewind is not None:
                number = None if options.rewind == "best" else options.rewind
                rounds = await opened.decided_rounds(connection)
                earlier = await Earlier.find(rounds, live.head, number)
            ready = await amending.draft(
                opened, key, live, recipe, options.at, options.same_data, earlier
            )
            if not ready:
                print(f"{options.spec} is as the run is, or is set to become. Nothing to publish.")
                print("".join(f"{line}\n" for line in amending.so_far(live)), end="")
                return None
            _show(ready, live.round)
            if options.yes:  # An on-demand devnet holds the round for as long as we are connected.
                await amending.publish(opened, ready, progress)
        return opened, ready

    async def publish_if_current(opened: OpenedRun, ready: "Draft") -> None:
        async with opened.connect() as connection:
            amending.require_current(ready, await opened.live(connection))
            await amending.publish(opened, ready, progress)

    with TemporaryDirectory() as scratch:
        if not (prepared := run_async(prepare(Path(scratch)))):
            return
        if not options.yes:
            confirm(options, "Sign and publish it?")
            run_async(publish_if_current(*prepared))
    print("Published. It counts once a record adopts it: run this again to see whether one has.")


def _show(ready: "Draft", now: int) -> None:
    number = ready.amendment.body.number
    print(f"Amendment {number}, from round {ready.holds_from} at the earliest ({now} is open):\n")
    print("".join(f"  {line}\n" for line in ready.differences))
    for note in ready.notes:
        print(printable(note, 1000))


def invite(options: Options) -> None:
    from node.config.schema import secret

    config = config_of(options)
    if options.out and options.out.exists():
        raise ConfigError(f"{options.out} exists: name another file")
    if (options.role == "validator" and config.on_devnet) != bool(options.stake):
        raise ConfigError("--stake goes with --role validator, which needs it on a devnet only")

    from node.devnet.invites import Terms
    from node.protocol.spec import RAO_PER_TAO
    from node.runs import data_sharing, invite_client
    from node.runs.invite import Invite
    from node.runs.opened_run import OpenedRun
    from node.store.files import write_bytes

    made = Invite.to_run_of(config, options.address, options.role)

    async def prepare(scratch: Path) -> str | None:
        opened = await OpenedRun.open(config, scratch)
        async with opened.connect() as connection:
            live = await opened.live(connection)
        if live.head.final:
            raise ConfigError(f"run {opened.run.id[:12]} ended in round {live.head.round}")
        granted = None
        if config.on_devnet:
            stake, seconds = round(options.stake * RAO_PER_TAO), options.days * SECONDS_A_DAY
            terms = Terms(stake=stake, seconds=seconds)
            granted = await invite_client.make(config.network, secret(config.hub.token), terms)
        if config.on_devnet and not options.no_data:
            await data_sharing.share(opened, live.specs_ahead, progress)
        elif any(spec.data.is_local for spec in live.specs_ahead):
            progress("The run has local data. Send it too, for `muster join --data PATH`.")
        if options.role == "validator" and live.specs_ahead[-1].validators.allowed:
            progress("The partner can validate once you amend validators.allowed with its hotkey.")
        return granted

    with TemporaryDirectory() as scratch:
        made = made.model_copy(update={"secret": run_async(prepare(Path(scratch)))})
    if made.is_for_this_machine:
        progress(f"Only this machine reaches {made.network}. For another, give --address.")
    if made.secret:
        progress(f"It registers one hotkey, within {options.days:g} days. Send it privately.")
    if options.out:
        write_bytes(options.out, f"{made.encode()}\n".encode(), mode=0o600)
        print(f"Wrote {options.out}, for `muster join`.")
    else:
        print(made.encode())


def successor(options: Options) -> None:
    from node.config.files import validate
    from node.config.schema import NodeConfig

    config = config_of(options)
    named = {"network": "local", "run": {"repo": options.run_repo, "id": options.run_id}}
    following = validate(NodeConfig, named, "the options").run

    from node.runs.succession import name_successor

    with TemporaryDirectory() as scratch:
        run_async(name_successor(config, following, not options.no_data, Path(scratch), progress))
    print(
        f"Run {following.id[:12]} follows run {config.run.id[:12]}. Nodes that set "
        "run.follow_successor move to it once that one has ended."
    )
