"""What a validator receives in a round: heartbeats and updates."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from node.following.follower import Follower
from node.peers.fetcher import read_document
from node.peers.service import Answer, Handler
from node.protocol.accusations import convict
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Malformed, Refused
from node.protocol.messages import MAX_ACCUSATIONS, Heartbeat, Manifest, Presence, Receipt
from node.protocol.reasons import Reason
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signer, Verify, digest_of, seal, unseal
from node.reduce.exchange import exchange_for
from node.runtime.ports import Chain
from node.store.database import Database


@dataclass(frozen=True)
class Arrivals:
    """One validator's account of who was heard from in a round, by hotkey."""

    presences: Mapping[str, Presence]
    missing: Mapping[str, Reason]
    """Why an update that was committed is not here."""
    accusations: tuple[str, ...]
    held: frozenset[str] = frozenset()
    """Those whose update is here in full."""


@dataclass
class _Received:
    """What has come in so far in one round, by hotkey. The updates themselves are on disk."""

    round: int
    presences: dict[str, Presence] = field(default_factory=dict)
    accusations: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the digest of the record that they are about, as some may come before we have applied
    the newest. One about any record but the parent would make ours invalid."""
    faults: dict[str, Reason] = field(default_factory=dict)
    offered: dict[str, Manifest] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class Inbox:
    """Answers the calls by which miners report and deliver, and says afterwards what arrived."""

    run: Run
    chain: Chain
    follower: Follower
    database: Database
    signer: Signer
    verify: Verify

    def __post_init__(self) -> None:
        self._newest = _Received(0)
        self.handlers: dict[Method, Handler] = {
            Method.HEARTBEAT: self._heartbeat,
            Method.OFFER: self._offer,
            Method.PUT: self._put,
        }

    def expected(self, now: Round, subnet: Subnet) -> dict[str, str]:
        """Hotkey -> manifest digest, for the committed updates that this round judges."""
        committed, rules = subnet.submissions(now.number), self.run.rules(now.number)
        left_out = rules.exclusions(self.follower.head, subnet.hash, committed, set())
        return {hotkey: digest for hotkey, digest in committed.items() if hotkey not in left_out}

    def held(self, now: Round, hotkey: str, digest: str) -> Manifest | None:
        """The manifest of this hotkey's update, if all of the update is here."""
        manifest = self.database.document(Manifest, digest)
        if manifest and manifest.body.signer == hotkey:
            pieces = exchange_for(self.run, now.number).needed(manifest.body.pieces)
            return manifest.body if all(map(self.database.has_piece, pieces)) else None
        return None

    def arrivals(self, now: Round, expected: Mapping[str, str]) -> Arrivals:
        received = self._received(now)
        held = frozenset(key for key, digest in expected.items() if self.held(now, key, digest))
        missing = {
            key: received.faults.get(key, Reason.UNDELIVERED) for key in expected.keys() - held
        }
        accusations = tuple(
            sorted(received.accusations.get(self.follower.head.digest, {}).values())
        )
        return Arrivals(dict(received.presences), missing, accusations, held)

    def note_presence(self, now: Round, hotkey: str, presence: Presence) -> None:
        self._received(now).presences[hotkey] = presence

    def _received(self, now: Round) -> _Received:
        """Only the newest round's is kept. A late call for an older one gets a throwaway."""
        if now.number > self._newest.round:
            self._newest = _Received(now.number)
        return self._newest if now.number == self._newest.round else _Received(now.number)

    async def _round_and_block(self) -> tuple[Round, int]:
        block = await self.chain.head()
        if block < self.run.round_at(block).commit:  # The caller may have seen a newer block.
            block = await self.chain.head(fresh=True)
        return self.run.round_at(block), block

    async def _heartbeat(self, request: Request, payload: bytes) -> Answer:
        now, _ = await self._round_and_block()
        beat = unseal(Heartbeat, payload, self.verify).body
        if (beat.run, beat.round, beat.signer) != (self.run.id, now.number, request.sender):
            raise Refused(f"that is not your heartbeat for round {now.number}")
        self.note_presence(now, beat.signer, beat.presence)
        head = self.follower.head
        known = self._received(now).accusations.setdefault(head.digest, {})
        for accusation in beat.accusations:
            with suppress(Malformed):
                convicted = convict(head, accusation, self.verify)
                # Only a hotkey that is in the run counts, or throwaway keys could fill the list.
                if convicted in head.standings and len(known) < MAX_ACCUSATIONS:
                    known[convicted] = accusation
        return Reply(), b""

    async def _delivering_round(self) -> Round:
        now, block = await self._round_and_block()
        if not now.commit <= block < now.deliver:
            raise Refused(
                f"updates are taken from block {now.commit} until {now.deliver}; it is {block}"
            )
        return now

    async def _offer(self, request: Request, payload: bytes) -> Answer:
        now, sender = await self._delivering_round(), request.sender
        received = self._received(now)
        committed = self.expected(now, await self.chain.subnet(now.commit)).get(sender)
        if not committed:
            raise Refused(
                "no update of yours is judged this round: none committed, banned, or over the cap"
            )
        # Each fault is noted before its check, so that it stands if the check raises.
        received.faults[sender] = Reason.BAD_MANIFEST
        manifest = read_document(self.run, self.verify, Manifest, payload)
        if manifest.body.signer != sender:
            raise Refused("the manifest is not yours")
        received.faults[sender] = Reason.NOT_AS_COMMITTED
        if manifest.digest != committed:
            raise Refused("that is not the manifest that you committed")
        del received.faults[sender]
        received.offered[sender] = manifest.body
        self.database.add_document(manifest, now.number)
        needed = exchange_for(self.run, now.number).needed(manifest.body.pieces)
        if any(wanted := bytes(not self.database.has_piece(digest) for digest in needed)):
            return Reply(), wanted
        receipt = Receipt(
            run=self.run.id, round=now.number, signer=self.signer.hotkey, manifest=manifest.digest
        )
        return Reply(document=seal(receipt, self.signer).raw.decode()), b""

    async def _put(self, request: Request, payload: bytes) -> Answer:
        now = await self._delivering_round()
        received, exchange = self._received(now), exchange_for(self.run, now.number)
        manifest = received.offered.get(request.sender)
        if not manifest or request.index >= len(exchange.needed(manifest.pieces)):
            raise Refused("offer the manifest first")
        if len(payload) > max(exchange.sizes):
            raise Refused("the piece is larger than any piece of this run")
        if digest_of(payload) != manifest.pieces[request.index]:
            received.faults[request.sender] = Reason.NOT_AS_COMMITTED
            raise Refused(f"piece {request.index} is not the one that you committed")
        await asyncio.to_thread(self.database.add_pieces, [payload], now.number)
        return Reply(), b""
