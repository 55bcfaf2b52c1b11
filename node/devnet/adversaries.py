"""Dishonest miners, for rehearsals. Each is the real daemon with one part replaced."""

from contextlib import suppress

from node.devnet.cheats import CHEATS, Copier
from node.protocol.errors import ConfigError, Unavailable
from node.protocol.messages import Manifest
from node.protocol.record import Record
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signed
from node.roles.allreduce import AllReduce
from node.roles.contributor import Contributor
from node.roles.fetcher import Fetcher
from node.roles.member import Conduct
from node.roles.service import Answer


def _garbled(data: bytes) -> bytes:
    return data[:-1] + bytes([data[-1] ^ 1])


class Thief(Contributor):
    """Feeds a copier the newest update that a stranger can get: one of the last round's."""

    async def contribute(self, now: Round) -> None:
        record = self.follower.head.record
        findings = [entry.finding for entry in record.body.accepted] if record else []
        victim = next((f for f in findings if f.hotkey != self.node.hotkey), None)
        if victim and victim.manifest and isinstance(self.worker, Copier):
            fetcher, holders = Fetcher(self.node, self.peers), self.peers.other_validators()
            with suppress(Unavailable):
                manifest = await fetcher.document(Manifest, victim.manifest, holders)
                pieces = [await fetcher.piece(name, holders) for name in manifest.body.pieces]
                self.worker.loot = self.node.exchange.decode_all(pieces)
        await super().contribute(now)


class Switcher(Contributor):
    """Delivers other bytes than it committed, and lets nobody fetch the real ones."""

    def release(self, now: Round, subnet: Subnet) -> Signed[Manifest] | None:
        self.node.database.prune(now.number + 1, 1, now.number, 0)
        return self.submitted(now)

    def piece(self, name: str) -> bytes:
        return _garbled(name.encode())


class BadReducer(AllReduce):
    """Trains honestly, but serves wrong pieces of the aggregate."""

    def attest(self, record: Signed[Record], index: int, data: bytes) -> Answer:
        return super().attest(record, index, _garbled(data))


ADVERSARIES: dict[str, Conduct] = {
    **{kind: Conduct(worker=cheat) for kind, cheat in CHEATS.items()},
    "copier": Conduct(worker=Copier, contributor=Thief),
    "switcher": Conduct(contributor=Switcher),
    "bad-reducer": Conduct(allreduce=BadReducer),
}


def conduct_of(kind: str, network: str) -> Conduct:
    if not network.startswith("http"):
        raise ConfigError("adversaries run only on a devnet")
    return ADVERSARIES[kind]
