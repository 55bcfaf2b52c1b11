"""`muster audit`."""

from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, path, run_async
from node.cli.source import CHAIN_TIMEOUT, add_source, open_run
from node.protocol.errors import ConfigError, Malformed, Unavailable

if TYPE_CHECKING:
    from node.protocol.record import Head
    from node.roles.ports import Chain


def add_commands(commands: Commands) -> None:
    parser = add(commands, "audit", audit, "check a published run, or one downloaded checkpoint")
    parser.add_argument("folder", nargs="?", type=path, metavar="FOLDER", help="a checkpoint")
    add_source(parser)
    parser.add_argument("--data", type=path, help="the run's data, to redo the judging")


def audit(options: Options) -> None:
    try:
        run_async(_checkpoint(options) if options.folder else _run(options))
    except Malformed as error:
        raise Malformed(f"the audit fails: {error}") from None
    print("All that was checked holds.")


def _say(line: str) -> None:
    print(f"- {line}", flush=True)


async def _checkpoint(options: Options) -> None:
    from node.chain.connection import Connection
    from node.chain.subtensor import SubtensorChain
    from node.tools.audit_checkpoint import audit_checkpoint

    if not options.folder.is_dir():
        raise ConfigError(f"{options.folder} is not a folder; for a Hub repo, use --repo")
    head = audit_checkpoint(options.folder, _say, options.run)
    async with Connection([options.network or ""], CHAIN_TIMEOUT) as connection:
        chain = SubtensorChain(connection, head.run.spec.netuid, head.run.id)
        await _votes(chain if options.network else None, head)


async def _run(options: Options) -> None:
    from node.config import load_config
    from node.tools.audit_run import Audit

    data = options.data or (options.config and load_config(options.config).data)
    async with open_run(options) as (published, chain):
        review = Audit(published, _say)
        await review.replay(data)
        await review.checkpoints()
        review.report_weights()
        if await _votes(chain, review.head) and chain:
            await review.compare_weights(chain)


async def _votes(chain: "Chain | None", head: "Head") -> bool:
    from node.tools.audit_run import compare_votes

    if not head.record:
        return False
    try:
        if chain:
            await compare_votes(chain, head, _say)
            return True
        cause = "give --network"
    except Unavailable as error:
        cause = str(error)
    _say(f"not checked: the chain's votes for the record; {cause}")
    return False
