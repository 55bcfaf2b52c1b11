"""The owner's word on which run follows this one.

It is no amendment, since the next run is most often made when this one can decide nothing more.
"""

from pydantic import Field

from node.protocol.commitment import REPO_PATTERN
from node.protocol.errors import Malformed
from node.protocol.run import Run
from node.protocol.wire import Digest, Document, Verify, unseal


class Successor(Document):
    """`run` is the run that is succeeded. `repo` and `id` say where the next one is."""

    kind = "successor"
    max_bytes = 4 << 10
    repo: str = Field(pattern=REPO_PATTERN)
    id: Digest


def read_successor(raw: bytes, run: Run, verify: Verify) -> Successor:
    named = unseal(Successor, raw, verify).body
    if named.signer != run.spec.owner:
        raise Malformed(f"the successor is named by {named.signer}, who is not the run's owner")
    if named.run != run.id:
        raise Malformed(f"the successor is that of another run, {named.run[:12]}")
    return named
