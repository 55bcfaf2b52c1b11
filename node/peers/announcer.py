"""Keeps this node's commitment on chain, and stops the node if another one writes there too."""

from collections import deque
from dataclasses import replace

from node.chain.registration import newest_subnet, registered
from node.ports import Chain
from node.protocol.commitment import Commitment, Pointer
from node.protocol.errors import ConfigError
from node.protocol.run import Run
from node.protocol.subnet import Subnet

REMEMBERED_WRITES = 64


class Announcer:
    """The only writer of the commitment. A write replaces all of it, so this remembers the rest."""

    def __init__(self, run: Run, chain: Chain, hotkey: str) -> None:
        self._run, self._chain, self._hotkey = run, chain, hotkey
        self._written: Commitment | None = None
        self._decided: Pointer | None = None
        self._own: deque[Commitment | None] = deque(maxlen=REMEMBERED_WRITES)
        """What this node found at its start or has tried to write. A failed write may land."""
        self._written_at = 0
        self.is_reachable = True
        """If not, the address is left out, so that no peer waits for this node to answer a dial."""
        self._overwritten_at: int | None = None

    @property
    def vote(self) -> Pointer | None:
        return self._written.vote if self._written else None

    async def announce(self, identity: Commitment, decided: Pointer) -> None:
        """Publish who and where this node is, unless the chain says so already.

        This comes before any other write, and needs the newest decided record. An old vote stops
        vouching for its record once it is written again, so `decided` must vouch in its place.
        """
        self._decided = decided if identity.validator and decided.round else None
        subnet = await newest_subnet(self._chain)
        if self._written is None:
            # What it finds counts as its own last write, so nothing older is taken for another's.
            me = registered(subnet, self._hotkey, self._run.spec.netuid)
            self._written, self._written_at = me.commitment, me.commitment_block
            self._own.append(self._written)
        old = self._written or identity
        identity = identity if self.is_reachable else replace(identity, address=None)
        wanted = replace(identity, submission=old.submission, vote=old.vote, decided=old.decided)
        self.require_sole_writer(subnet)
        if wanted != self._written:
            await self._write(wanted)

    async def introduce(self, identity: Commitment) -> None:
        """Announce a peer key that the chain lacks, so that peers take this node's calls.

        It is for a node that must fetch records before it can tell which one is decided.
        """
        me = registered(await newest_subnet(self._chain), self._hotkey, self._run.spec.netuid)
        if not (old := self._written or me.commitment) or old.peer != identity.peer:
            await self.announce(identity, (old and old.decided) or Pointer(0, self._run.id))

    async def submit(self, manifest: Pointer) -> None:
        assert self._written, "the node has not announced itself"
        if self._written.submission != manifest:
            await self._write(replace(self._written, submission=manifest))

    async def cast(self, vote: Pointer) -> None:
        assert self._written, "the node has not announced itself"
        self.require_sole_writer(await newest_subnet(self._chain))
        await self._write(replace(self._written, vote=vote))

    def require_sole_writer(self, subnet: Subnet) -> None:
        """Raises ConfigError if another node has written this hotkey's commitment after this one.

        Of two such nodes, the one that wrote last goes on. So nothing is concluded until this
        node's own last write has had time to become final, or both might stop.
        """
        me, mine = subnet.by_hotkey.get(self._hotkey), self._written
        if not (me and mine and (found := me.commitment)) or found in self._own:
            return
        spec = self._run.spec_in(self._run.round_at(subnet.block).number)
        settled = subnet.block >= self._written_at + spec.schedule.lead_blocks
        if not settled or me.commitment_block <= self._written_at:
            return
        if (found.peer, found.address) == (mine.peer, mine.address):
            # Either a copy of this folder, or a write that was on its way when this node was
            # restarted. Only a copy does it twice.
            self._overwritten_at = self._overwritten_at or me.commitment_block
            if self._overwritten_at == me.commitment_block:
                return
        where = f" at {found.address.ip} port {found.address.port}" if found.address else ""
        raise ConfigError(
            f"hotkey {self._hotkey} also runs elsewhere: a node{where} wrote its commitment in "
            f"block {me.commitment_block}. That one goes on. Run one node for each hotkey."
        )

    async def _write(self, commitment: Commitment) -> None:
        commitment = replace(commitment, decided=self._decided)
        self._own.append(commitment)
        self._written_at = await self._chain.head()
        await self._chain.commit(commitment.encode())
        self._written = commitment
