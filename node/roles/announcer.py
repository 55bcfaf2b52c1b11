"""Keeps this node's commitment on chain."""

from dataclasses import replace
from typing import Any

from node.protocol.commitment import Commitment, Pointer
from node.roles.context import Node


class Announcer:
    identity: Commitment
    """Who and where this node is. It is set once the transport listens."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._written: Commitment | None = None
        self._decided: Pointer | None = None

    @property
    def vote(self) -> Pointer | None:
        return self._written.vote if self._written else None

    async def announce(self, decided: Pointer) -> None:
        """Publish where this node is, unless the chain says so already.

        A vote stops counting for `named_by_majority` once it is written again, so the newest
        decided record has to be known first.
        """
        self._decided = decided if self.identity.validator and decided.round else None
        if self._written is None:
            self._written = self._node.me(await self._node.subnet()).commitment
        if self._written != self._with(decided=self._written.decided if self._written else None):
            await self._write(self._with())

    async def submit(self, manifest: Pointer) -> None:
        if not self._written or self._written.submission != manifest:
            await self._write(self._with(submission=manifest))

    async def cast(self, vote: Pointer) -> None:
        await self._write(self._with(vote=vote))

    def _with(self, **changes: Any) -> Commitment:
        old = self._written or self.identity
        kept: dict[str, Any] = {
            "submission": old.submission,
            "vote": old.vote,
            "decided": self._decided,
        }
        return replace(self.identity, **kept | changes)

    async def _write(self, commitment: Commitment) -> None:
        await self._node.chain.commit(commitment.encode())
        self._written = commitment
