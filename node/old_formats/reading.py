"""Opens a run spec or a record, whichever release wrote it."""

from node.exchange.exchange import Exchange, exchange_for, exchange_stepping
from node.old_formats import format_1, format_2
from node.protocol import explanation
from node.protocol.errors import Malformed
from node.protocol.explanation import Explanation
from node.protocol.record import Entry, Record
from node.protocol.run import Run, require_id
from node.protocol.wire import Signed, Verify, Versioned, digest_of, format_of, parse, unseal

RELEASES = {1: "release 1 (commit 38b8d89)", 2: "release 2 (commit ae60ab5)"}
"""By protocol, the release that can check an earlier run's verdicts and judging."""


def read_run(raw: bytes, expected: str | None = None) -> Run:
    """A run of an earlier protocol keeps its id, and is not `is_current`."""
    require_id(raw, expected)
    if parse(Versioned, raw).format == 1:
        return Run(format_1.read_spec(raw), digest_of(raw), raw)
    return Run.read(raw)


def read_record(raw: bytes, verify: Verify | None) -> Signed[Record]:
    """It keeps its digest, its signed bytes and its `format`."""
    earlier = {1: format_1.read_record, 2: format_2.read_record}.get(format_of(raw) or 0)
    return earlier(raw, verify) if earlier else unseal(Record, raw, verify)


def require_format_of(run: Run, record: Record) -> None:
    if record.format != run.spec.protocol:
        raise Malformed("it is not in the format of the run's protocol")


def explain(record: Signed[Record], entry: Entry, after: Record | None) -> Explanation:
    """`after` is the next record, if there is one yet. Earlier protocols had no need of it."""
    if record.body.format == 1:
        return format_1.explain(record, entry)
    if record.body.format == 2:
        return format_2.explain(record.body, entry)
    return explanation.with_review(record.body, entry, after)


def exchange_of(run: Run, record: Record) -> Exchange:
    """The arithmetic of a record's outer step. Protocol 1's momentum did not follow the swarm."""
    if run.spec.protocol == 1:
        return exchange_for(run, record.round)
    return exchange_stepping(run, record.round, record.entries)
