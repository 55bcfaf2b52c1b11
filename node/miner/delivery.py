"""Uploading a committed update to the validators."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from node.concurrency import PARALLEL, for_each, run_all
from node.failures.retries import before_deadline
from node.observe.events import Delivered, Emit
from node.peers.calls import Peers
from node.ports import Chain
from node.protocol.calls import Method
from node.protocol.draws import shuffled
from node.protocol.errors import Malformed, Unavailable
from node.protocol.messages import Manifest, Receipt
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import stakes_of
from node.protocol.wire import Signed, Verify, unseal
from node.store.database import Database

STREAMS_PER_VALIDATOR = 256
"""A round's miners share so many among them. More would only queue, and burden the validator."""


@dataclass
class _Errand:
    """One update on its way. Validators are named by their hotkeys."""

    manifest: Signed[Manifest]
    validators: list[str]
    """In the order in which to try them."""
    stakes: dict[str, int]
    """Of the active ones."""
    streams: int
    """How many pieces are sent to a validator at once."""
    receipts: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    cause: object = "no validator is active"

    def is_half(self, validators: set[str]) -> bool:
        """Whether these hold half of the stake, so that one is honest if most of the stake is."""
        held = sum(self.stakes.get(hotkey, 0) for hotkey in validators)
        return 2 * held >= sum(self.stakes.values())


def streams_for(miners: int, validators: int) -> int:
    return max(1, min(PARALLEL, STREAMS_PER_VALIDATOR * validators // max(1, miners)))


@dataclass(eq=False, kw_only=True)
class Delivery:
    """Uploads an update to one validator, from which the others get it.

    That one might keep it to itself. So the miner later asks for the receipts of
    half of the stake, and sends the update again to any of those validators that still lack it.
    """

    run: Run
    chain: Chain
    peers: Peers
    database: Database
    verify: Verify
    emit: Emit

    async def deliver(self, now: Round, subnet: Subnet, manifest: Signed[Manifest]) -> None:
        stakes = stakes_of(self.run, subnet, now.number)
        streams = streams_for(len(subnet.submissions(now.number)), len(stakes))
        errand = _Errand(manifest, self.peers.other_validators(subnet), stakes, streams)
        upload = {"delivering": partial(self._to_one, errand)}
        errand.validators = self._own_order(now, subnet, errand)
        await before_deadline(self.chain, self.emit, now.confirm, upload)
        if not (errand.receipts and errand.is_half(errand.receipts)):
            await self.chain.wait(now.confirm)
            confirm = {"delivering": partial(self._to_half_of_the_stake, errand)}
            await before_deadline(self.chain, self.emit, now.deliver, confirm)

    def _own_order(self, now: Round, subnet: Subnet, errand: _Errand) -> list[str]:
        """The round's miners are dealt out to the active validators in turn."""
        voting = [hotkey for hotkey in errand.validators if hotkey in errand.stakes]
        miners = shuffled(subnet.submissions(now.number), "deliver", subnet.hash)
        first = miners.index(self.peers.hotkey) % max(1, len(voting))
        return list(dict.fromkeys([*voting[first:], *voting[:first], *errand.validators]))

    async def _to_one(self, errand: _Errand) -> None:
        for hotkey in errand.validators:
            if await self._try(errand, hotkey):
                return
        raise Unavailable(str(errand.cause))

    async def _to_half_of_the_stake(self, errand: _Errand) -> None:
        """To several at once, so that one that stalls cannot use up the others' time."""
        untried = sorted(errand.validators, key=errand.failed.__contains__)
        while not (errand.receipts and errand.is_half(errand.receipts)):
            chosen = set(errand.receipts)
            while untried and not (chosen and errand.is_half(chosen)):
                chosen.add(untried.pop(0))
            if chosen == errand.receipts:
                raise Unavailable(f"less than half of the stake has the update: {errand.cause}")
            await run_all(*(self._try(errand, key) for key in sorted(chosen - errand.receipts)))

    async def _try(self, errand: _Errand, hotkey: str) -> bool:
        try:
            receipt = await self.upload(errand.manifest, hotkey, errand.streams)
        except (Unavailable, Malformed) as error:
            errand.failed.add(hotkey)
            errand.cause = error
            return False
        if not errand.receipts:
            self.emit(Delivered(errand.manifest.body.round, hotkey, receipt.raw.decode()))
        errand.receipts.add(hotkey)
        return True

    async def upload(
        self, manifest: Signed[Manifest], hotkey: str, streams: int = PARALLEL
    ) -> Signed[Receipt]:
        """Offer the manifest, send the pieces that are wanted, and offer it again for a receipt."""
        digests = manifest.body.pieces

        async def put(index: int) -> None:
            piece = await asyncio.to_thread(self.piece, digests[index])
            await self.peers.call(hotkey, Method.PUT, manifest.digest, index, piece)

        reply, wanted = await self.peers.call(hotkey, Method.OFFER, payload=manifest.raw)
        if not reply.document:
            await for_each(
                [i for i, flag in enumerate(wanted[: len(digests)]) if flag], put, streams
            )
            reply, _ = await self.peers.call(hotkey, Method.OFFER, payload=manifest.raw)
        receipt = unseal(Receipt, (reply.document or "").encode(), self.verify)
        if (receipt.body.signer, receipt.body.manifest) != (hotkey, manifest.digest):
            raise Malformed("the receipt is for something else")
        return receipt

    def piece(self, digest: str) -> bytes:
        return self.database.piece(digest)
