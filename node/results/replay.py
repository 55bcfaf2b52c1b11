"""Getting a decided state by taking the outer steps that lead to it."""

import shutil
from collections.abc import Callable, Iterable, Mapping

from node.exchange.state import State
from node.old_formats import reading
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head, NamedState
from node.protocol.record import Outcome, Record
from node.protocol.wire import digest_of
from node.publishing import archive
from node.results.published import Published
from node.store import history


def require_pieces(blobs: Mapping[str, bytes], digests: Iterable[str], what: str) -> None:
    for index, digest in enumerate(digests):
        if digest not in blobs or digest_of(blobs[digest]) != digest:
            raise Malformed(f"piece {index} of {what} is not the one on record")


def apply(parent: Head, state: State, record: Record, read: Callable[[str], bytes]) -> State:
    """The state that a record makes of its parent's. `read` gives a piece of its aggregate."""
    if record.rewind:
        raise Unavailable(f"round {record.round} rewinds the run: name a --repo with its state")
    state = reading.exchange_of(parent.run, record).apply(state, record, read)
    if state.digest != record.state:
        raise Malformed("the aggregate does not lead to the state on record")
    return state


async def apply_published(
    published: Published, parent: Head, state: State, record: Record
) -> State:
    if rewind := record.rewind:
        run, folder = published.run, published.scratch / "rewound"
        named = NamedState(run, rewind.round, record.state)
        try:
            repo = run.spec.genesis.repo
            return await archive.download_state(published.hub, repo, named, folder, state.allocator)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    blobs: Mapping[str, bytes] = {}
    if record.outcome is Outcome.APPLIED:
        blobs = await published.part(record.round, history.AGGREGATE, history.Bundle)
        require_pieces(blobs, record.aggregate, "the aggregate")
    return apply(parent, state, record, blobs.__getitem__)
