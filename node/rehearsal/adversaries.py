"""Dishonest miners, for rehearsals. Each is the real daemon with one part replaced."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from node.daemon.assembly import Conduct
from node.exchange.exchange import exchange_for
from node.following.sources import Sources
from node.miner.all_reduce.all_reduce import AllReduce
from node.miner.delivery import Delivery
from node.miner.round import Miner
from node.miner.submitting import Submitter
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.peers.service import Answer, Service
from node.protocol.calls import Method, Reply, Request, pack, unpack
from node.protocol.errors import ConfigError, Malformed, Unavailable
from node.protocol.messages import Manifest
from node.protocol.record import Record
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed
from node.rehearsal.cheats import Copier, Rider
from node.rehearsal.kinds import CHEATS


def _garbled(data: bytes) -> bytes:
    return data[:-1] + bytes([data[-1] ^ 1])


class Thief(Miner):
    """Feeds a copier the newest update that a stranger can get: one of the last round's."""

    async def play(self, now: Round, sources: Sources) -> None:
        record, model = self.follower.head.record, self.training and self.training.model
        findings = [entry.finding for entry in record.body.accepted] if record else []
        victim = next((f for f in findings if f.hotkey != self.peers.hotkey), None)
        if victim and victim.manifest and isinstance(model, Copier):
            fetcher = Fetcher(self.run, self.peers, sources.database, sources.verify)
            holders = self.peers.other_validators()
            with suppress(Unavailable):
                manifest = await fetcher.document(Manifest, victim.manifest, holders)
                pieces = [await fetcher.piece(digest, holders) for digest in manifest.body.pieces]
                model.loot = exchange_for(self.run, now.number).decode_all(pieces)
        await super().play(now, sources)


class Concealer(Submitter):
    """Throws its committed pieces away, so that nobody can fetch them."""

    async def release(self, now: Round, subnet: Subnet) -> Signed[Manifest] | None:
        self.database.prune(now.number + 1, 1, now.number, 0)
        manifest, committed = self.manifest_of(now), subnet.submissions(now.number)
        return manifest if manifest and manifest.body.signer in committed else None


class Switcher(Delivery):
    """Delivers other bytes than it committed."""

    def piece(self, digest: str) -> bytes:
        return _garbled(digest.encode())


class Withholder(Delivery):
    """Commits to an update in every round, and never delivers it."""

    async def deliver(self, now: Round, subnet: Subnet, manifest: Signed[Manifest]) -> None:
        pass


class OldRecord(Submitter):
    """Commits the digest of the last record as its manifest's. Every validator holds that one."""

    async def commit(self, now: Round, manifest: Signed[Manifest]) -> None:
        await super().commit(now, replace(manifest, digest=self.follower.head.digest))

    async def release(self, now: Round, subnet: Subnet) -> Signed[Manifest] | None:
        return None


def _favourite(peers: Peers, subnet: Subnet) -> str | None:
    """One validator, chosen so that miners on neighbouring UIDs have different ones."""
    validators, me = sorted(peers.other_validators(subnet)), subnet.by_hotkey.get(peers.hotkey)
    return validators[me.uid % len(validators)] if me and validators else None


class LastMoment(Delivery):
    """Uploads to one validator in the last block."""

    async def deliver(self, now: Round, subnet: Subnet, manifest: Signed[Manifest]) -> None:
        if favourite := _favourite(self.peers, subnet):
            await self.chain.wait(now.deliver - 1)
            with suppress(Unavailable, Malformed):
                await self.upload(manifest, favourite)


class Crowding(Delivery):
    """Uploads to the first validator, and holds its last piece back until near the end.

    If all miners do so, that validator has every update to pass on, and the least time for it.
    """

    async def deliver(self, now: Round, subnet: Subnet, manifest: Signed[Manifest]) -> None:
        with suppress(Unavailable, Malformed):
            for target in self.peers.other_validators(subnet)[:1]:
                await self.peers.call(target, Method.OFFER, payload=manifest.raw)
                for index, digest in enumerate(manifest.body.pieces[:-1]):
                    piece = await asyncio.to_thread(self.piece, digest)
                    await self.peers.call(target, Method.PUT, manifest.digest, index, piece)
                await self.chain.wait(now.deliver - max(1, (now.deliver - now.commit) // 10))
                await self.upload(manifest, target)


class Partial(Service):
    """Serves its update to one validator only, and late, once the others have asked that one."""

    async def handle(self, peer: str, message: bytes) -> bytes:
        with suppress(Unavailable, Malformed):
            request, _ = unpack(Request, message)
            if request.method in (Method.DOCUMENT, Method.PIECE):
                if request.sender != _favourite(self._peers, await self._peers.refresh()):
                    return pack(Reply(error="not held here"))
                await asyncio.sleep(self._peers.config.timeout / 10)
        return await super().handle(peer, message)


class BadReducer(AllReduce):
    """Trains honestly, but serves wrong pieces of the aggregate."""

    def attest(self, record: Signed[Record], index: int, piece: bytes) -> Answer:
        return super().attest(record, index, _garbled(piece))


ADVERSARIES: dict[str, Conduct] = {
    **{kind: Conduct(model=cheat) for kind, cheat in CHEATS.items()},
    "copier": Conduct(model=Copier, miner=Thief),
    "rider": Conduct(model=Rider, miner=Thief),
    "switcher": Conduct(submitter=Concealer, delivery=Switcher),
    "selective": Conduct(delivery=LastMoment, service=Partial),
    "crowder": Conduct(delivery=Crowding),
    "withholder": Conduct(submitter=Concealer, delivery=Withholder),
    "old-record": Conduct(submitter=OldRecord),
    "bad-reducer": Conduct(all_reduce=BadReducer),
}


def conduct_of(kind: str, network: str) -> Conduct:
    if not network.startswith("http"):
        raise ConfigError("adversaries run only on a devnet")
    return ADVERSARIES[kind]
