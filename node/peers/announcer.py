"""Keeps this node's commitment on chain."""

from dataclasses import replace

from node.protocol.commitment import Commitment, Pointer
from node.runtime.ports import Chain
from node.runtime.registration import newest_subnet, registered


class Announcer:
    """The only writer of the commitment. A write replaces all of it, so this remembers the rest."""

    def __init__(self, chain: Chain, hotkey: str, netuid: int) -> None:
        self._chain, self._hotkey, self._netuid = chain, hotkey, netuid
        self._written: Commitment | None = None
        self._decided: Pointer | None = None

    @property
    def vote(self) -> Pointer | None:
        return self._written.vote if self._written else None

    async def announce(self, identity: Commitment, decided: Pointer) -> None:
        """Publish who and where this node is, unless the chain says so already.

        This comes before any other write, and needs the newest decided record. An old vote stops
        vouching for its record once it is written again, so `decided` must vouch in its place.
        """
        self._decided = decided if identity.validator and decided.round else None
        if self._written is None:
            subnet = await newest_subnet(self._chain)
            self._written = registered(subnet, self._hotkey, self._netuid).commitment
        old = self._written or identity
        wanted = replace(identity, submission=old.submission, vote=old.vote, decided=old.decided)
        if wanted != self._written:
            await self._write(wanted)

    async def submit(self, manifest: Pointer) -> None:
        assert self._written, "the node has not announced itself"
        if self._written.submission != manifest:
            await self._write(replace(self._written, submission=manifest))

    async def cast(self, vote: Pointer) -> None:
        assert self._written, "the node has not announced itself"
        await self._write(replace(self._written, vote=vote))

    async def _write(self, commitment: Commitment) -> None:
        commitment = replace(commitment, decided=self._decided)
        await self._chain.commit(commitment.encode())
        self._written = commitment
