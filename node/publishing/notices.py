"""What the owner posts in the run's own repo: amendments, and which run comes next.

The Hub is only a letter box. Everything in it is signed, and an amendment counts for nothing
until a decided record carries it.
"""

from collections.abc import AsyncIterator
from pathlib import Path

from node.ports import Hub
from node.protocol.adoption import adopt
from node.protocol.amendments import Amendment
from node.protocol.errors import NeedsOperator, Refused
from node.protocol.run import Run
from node.protocol.successor import Successor, read_successor
from node.protocol.wire import Verify
from node.store.files import write_bytes

SUCCESSOR = "successor"
MIGRATION = "migration"
"""Names the run that carries this one on under a later protocol, as a successor is named."""


def path_of(run: Run, name: object) -> str:
    return f"owner/{run.id[:12]}/{name}.json"


async def post(hub: Hub, run: Run, name: object, signed: bytes, scratch: Path) -> None:
    """`run` comes with its amendments, which tell whether its repo may be public."""
    write_bytes(file := scratch / "notice", signed)
    repo, path = run.spec.genesis.repo, path_of(run, name)
    await hub.push(repo, {path: file}, f"Post {path}", private=run.is_private)


async def read(hub: Hub, run: Run, name: object, scratch: Path) -> bytes | None:
    repo, path = run.spec.genesis.repo, path_of(run, name)
    try:
        await hub.download(repo, "main", [path], scratch, Amendment.max_bytes)
    except NeedsOperator:
        raise
    except Refused:
        return None
    return (scratch / path).read_bytes()


async def posted_amendments(
    hub: Hub, run: Run, round_number: int, verify: Verify, scratch: Path
) -> AsyncIterator[Run]:
    """The run as it would be after each further amendment, if a record of this round adopted them.

    Raises Malformed at one that cannot be adopted.
    """
    while run.spec.owner and (raw := await read(hub, run, len(run.amendments) + 1, scratch)):
        yield (run := adopt(run, round_number, [raw.decode(errors="replace")], verify))


async def posted_successor(
    hub: Hub, run: Run, verify: Verify, scratch: Path, name: str = SUCCESSOR
) -> Successor | None:
    raw = await read(hub, run, name, scratch) if run.spec.owner else None
    return read_successor(raw, run, verify) if raw else None
