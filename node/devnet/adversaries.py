"""Dishonest miners, for rehearsals. Each is the real daemon with one part replaced."""

from contextlib import suppress

from node.allreduce.all_reduce import AllReduce
from node.devnet.cheats import CHEATS, Copier, Rider
from node.following.sources import Sources
from node.mining.delivery import Delivery
from node.mining.round import Miner
from node.mining.submitting import Submitter
from node.participant.assembly import Conduct
from node.peers.fetcher import Fetcher
from node.peers.service import Answer
from node.protocol.errors import ConfigError, Unavailable
from node.protocol.messages import Manifest
from node.protocol.record import Record
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed
from node.reduce.exchange import exchange_for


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

    def release(self, now: Round, subnet: Subnet) -> Signed[Manifest] | None:
        self.database.prune(now.number + 1, 1, now.number, 0)
        return self.manifest_of(now)


class Switcher(Delivery):
    """Delivers other bytes than it committed."""

    def piece(self, digest: str) -> bytes:
        return _garbled(digest.encode())


class BadReducer(AllReduce):
    """Trains honestly, but serves wrong pieces of the aggregate."""

    def attest(self, record: Signed[Record], index: int, piece: bytes) -> Answer:
        return super().attest(record, index, _garbled(piece))


ADVERSARIES: dict[str, Conduct] = {
    **{kind: Conduct(model=cheat) for kind, cheat in CHEATS.items()},
    "copier": Conduct(model=Copier, miner=Thief),
    "rider": Conduct(model=Rider, miner=Thief),
    "switcher": Conduct(submitter=Concealer, delivery=Switcher),
    "bad-reducer": Conduct(all_reduce=BadReducer),
}


def conduct_of(kind: str, network: str) -> Conduct:
    if not network.startswith("http"):
        raise ConfigError("adversaries run only on a devnet")
    return ADVERSARIES[kind]
