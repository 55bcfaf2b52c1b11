"""The version of everything that muster stores or sends.

A node refuses a newer version by saying that it must upgrade. `node.old_formats` reads older ones.
"""

from dataclasses import dataclass

from node.protocol.errors import Malformed, Outdated


@dataclass(frozen=True)
class Format:
    """One kind of stored or exchanged bytes."""

    newest: int

    def require(self, found: object, what: str) -> None:
        """Raises unless this node can read version `found`. `what` names the bytes."""
        if type(found) is not int or found < 1:
            raise Malformed(f"{what} names no format version")
        if found > self.newest:
            raise Outdated(
                f"{what} has format {found}: "
                f"the node that reads only format {self.newest} must upgrade"
            )


# Exchanged between nodes.
COMMITMENT = Format(1)
CALL = Format(1)
RUN_SPEC = Format(3)
RECORD = Format(3)
DOCUMENT = Format(1)
"""Every signed document but the record."""
BUNDLE = Format(1)
"""A round's pieces and manifests in one file on the Hub."""

# Kept in a node's or a devnet's own folder.
DATABASE = Format(1)
SNAPSHOT = Format(1)
DEVNET_CHAIN = Format(2)
DEVNET_HUB = Format(2)
