"""Which of a round's committed updates a validator has on its disk."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping

from node.exchange.exchange import Exchange
from node.protocol.messages import Manifest
from node.protocol.wire import Signed, digest_of
from node.store.database import Database


class HeldUpdates:
    """Stores one round's manifests and pieces, and keeps their list in memory.

    So no question about what is held goes to the disk. Only pieces of this round and of an
    update's size count. One that is left over from another round may be here and nowhere else.
    """

    def __init__(
        self,
        round_number: int,
        committed: Mapping[str, str],
        exchange: Exchange,
        database: Database,
    ) -> None:
        """`committed` gives each hotkey's manifest digest, as the commit block shows it."""
        self.round, self.committed, self.largest_piece = (
            round_number,
            committed,
            max(exchange.sizes),
        )
        self._exchange, self._database = exchange, database
        self._pieces: set[str] = set()
        self._found: Counter[str] = Counter()
        """How many of each update's first pieces are known to be here, to look at each once."""
        self.manifests: dict[str, Manifest] = {}
        self.held: set[str] = set()
        """The hotkeys whose update is here in full."""

    def load(self) -> None:
        """Read what was stored before a restart. This blocks, so it belongs on a thread."""
        self._pieces = self._database.pieces_of(self.round, self.largest_piece)
        for hotkey, digest in self.committed.items():
            manifest = self._database.document(Manifest, digest)
            if manifest and manifest.body.signer == hotkey:
                self.manifests[hotkey] = manifest.body
                self.complete(hotkey)

    async def add_manifest(self, manifest: Signed[Manifest]) -> None:
        """It is kept only if its own signer has committed it."""
        signer = manifest.body.signer
        if signer not in self.manifests and self.committed.get(signer) == manifest.digest:
            await asyncio.to_thread(self._database.add_document, manifest, self.round)
            self.manifests[signer] = manifest.body

    async def add_piece(self, digest: str, data: bytes) -> None:
        """The caller has checked the piece's digest and size."""
        if digest not in self._pieces:
            await asyncio.to_thread(self._database.add_piece, digest, data, self.round)
            self._pieces.add(digest)

    async def add_unchecked_piece(self, digest: str, data: bytes) -> bool:
        """Returns False, and keeps nothing, if the data has another digest."""

        def check_and_store() -> bool:
            if (genuine := digest_of(data) == digest) and digest not in self._pieces:
                self._database.add_piece(digest, data, self.round)
            return genuine

        if genuine := await asyncio.to_thread(check_and_store):
            self._pieces.add(digest)
        return genuine

    def needed(self, hotkey: str) -> tuple[str, ...]:
        return self._exchange.needed(self.manifests[hotkey].pieces)

    def wanted(self, hotkey: str) -> bytes:
        """A byte for each of an update's pieces: 1 if it is not here."""
        return bytes(digest not in self._pieces for digest in self.needed(hotkey))

    def lacking(self, hotkey: str, backwards: bool = False) -> Iterator[str]:
        """Each piece is looked up when its turn comes, since others may be bringing some too."""
        digests = self.needed(hotkey)[:: -1 if backwards else 1]
        return (digest for digest in digests if digest not in self._pieces)

    def complete(self, hotkey: str) -> bool:
        """Count an update as held, if all of it is here by now."""
        if hotkey in self.manifests:
            digests, found = self.needed(hotkey), self._found[hotkey]
            while found < len(digests) and digests[found] in self._pieces:
                found += 1
            self._found[hotkey] = found
            if found == len(digests):
                self.held.add(hotkey)
        return hotkey in self.held
