"""Uploading a committed update to a validator."""

from collections.abc import Sequence
from dataclasses import dataclass

from node.observe.events import Delivered, Emit
from node.peers.calls import Peers
from node.protocol.calls import Method
from node.protocol.errors import Malformed, Unavailable
from node.protocol.messages import Manifest, Receipt
from node.protocol.wire import Signed, Verify, unseal
from node.runtime.tasks import each
from node.store.database import Database


@dataclass(eq=False, kw_only=True)
class Delivery:
    """One validator's signed receipt is enough: the others fetch the update from that one."""

    peers: Peers
    database: Database
    verify: Verify
    emit: Emit

    async def deliver(self, manifest: Signed[Manifest], validators: Sequence[str]) -> None:
        """To the first of these validators that takes it."""
        cause: object = "no validator is active"
        for hotkey in validators:
            try:
                receipt = await self._upload(manifest, hotkey)
            except (Unavailable, Malformed) as error:
                cause = error
            else:
                return self.emit(Delivered(manifest.body.round, hotkey, receipt.raw.decode()))
        raise Unavailable(str(cause))

    async def _upload(self, manifest: Signed[Manifest], hotkey: str) -> Signed[Receipt]:
        """Offer the manifest, send the pieces that are wanted, and offer it again for a receipt."""
        digests = manifest.body.pieces

        async def put(index: int) -> None:
            piece = self.piece(digests[index])
            await self.peers.call(hotkey, Method.PUT, manifest.digest, index, piece)

        reply, wanted = await self.peers.call(hotkey, Method.OFFER, payload=manifest.raw)
        if not reply.document:
            await each([i for i, flag in enumerate(wanted[: len(digests)]) if flag], put)
            reply, _ = await self.peers.call(hotkey, Method.OFFER, payload=manifest.raw)
        receipt = unseal(Receipt, (reply.document or "").encode(), self.verify)
        if (receipt.body.signer, receipt.body.manifest) != (hotkey, manifest.digest):
            raise Malformed("the receipt is for something else")
        return receipt

    def piece(self, digest: str) -> bytes:
        return self.database.piece(digest)
