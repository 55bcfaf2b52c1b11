"""Getting a decided state by taking the outer steps that lead to it."""

from collections.abc import Callable, Iterable, Mapping

from node.exchange.state import State
from node.old_formats import reading
from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.protocol.record import Outcome, Record
from node.protocol.wire import digest_of
from node.results.published import Published
from node.store import history


def require_pieces(blobs: Mapping[str, bytes], digests: Iterable[str], what: str) -> None:
    for index, digest in enumerate(digests):
        if digest not in blobs or digest_of(blobs[digest]) != digest:
            raise Malformed(f"piece {index} of {what} is not the one on record")


def apply(parent: Head, state: State, record: Record, read: Callable[[str], bytes]) -> State:
    """The state that a record makes of its parent's. `read` gives a piece of its aggregate."""
    state = reading.exchange_of(parent.run, record).apply(state, record, read)
    if state.digest != record.state:
        raise Malformed("the aggregate does not lead to the state on record")
    return state


async def apply_published(
    published: Published, parent: Head, state: State, record: Record
) -> State:
    blobs: Mapping[str, bytes] = {}
    if record.outcome is Outcome.APPLIED:
        blobs = await published.part(record.round, history.AGGREGATE, history.Bundle)
        require_pieces(blobs, record.aggregate, "the aggregate")
    return apply(parent, state, record, blobs.__getitem__)
