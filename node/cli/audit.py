"""`muster audit`, which checks a checkpoint or a whole published run."""

from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, add_json, path, print_json, progress, run_async
from node.cli.source import add_data, add_source, connection_for, data_of, hub_for, open_run
from node.protocol.errors import ConfigError, Malformed, Unavailable, printable

if TYPE_CHECKING:
    from node.ports import Chain, Hub
    from node.protocol.head import Head
    from node.results.audit_checkpoint import Say


def add_commands(commands: Commands) -> None:
    parser = add(commands, "audit", audit, "check a published run, or one downloaded checkpoint")
    parser.add_argument("folder", nargs="?", type=path, metavar="FOLDER", help="a checkpoint")
    add_source(parser)
    add_json(parser)
    add_data(parser, "to redo the judging")


def audit(options: Options) -> None:
    lines: list[str] = []

    def say(line: str) -> None:
        lines.append(line := printable(line, 10_000))
        progress(line) if options.json else print(f"- {line}", flush=True)

    try:
        run_async((_checkpoint if options.folder else _run)(options, say))
    except Malformed as error:
        if options.json:
            print_json({"holds": False, "checked": lines, "failure": str(error)})
        raise Malformed(f"the audit fails: {error}") from None
    if options.json:
        print_json({"holds": True, "checked": lines, "failure": None})
    else:
        print("All that was checked holds.")


async def _checkpoint(options: Options, say: "Say") -> None:
    from node.chain.subtensor import SubtensorChain
    from node.results.audit_checkpoint import audit_checkpoint

    if not options.folder.is_dir():
        raise ConfigError(f"{options.folder} is not a folder; for a Hub repo, use --repo")
    head = audit_checkpoint(options.folder, say, options.run)
    async with connection_for(options) as connection:
        chain = SubtensorChain(connection, head.run.spec.netuid, head.run.id)
        await _votes(chain if options.network else None, hub_for(options), head, say)


async def _run(options: Options, say: "Say") -> None:
    from node.results.audit_run import Audit

    async with open_run(options) as (published, chain):
        review = Audit(published, say)
        await review.replay(data_of(options))
        await review.checkpoints()
        review.report_weights()
        if await _votes(chain, published.hub, review.head, say) and chain:
            await review.compare_weights(chain)


async def _votes(chain: "Chain | None", hub: "Hub", head: "Head", say: "Say") -> bool:
    from node.results.audit_run import compare_votes

    if not head.record:
        return False
    try:
        if chain:
            await compare_votes(chain, hub, head, say)
            return True
        cause = "give --network"
    except Unavailable as error:
        cause = str(error)
    say(f"not checked: the chain's votes for the record; {cause}")
    return False
