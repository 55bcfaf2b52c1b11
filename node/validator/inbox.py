"""What a validator receives in a round: heartbeats and updates."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from node.exchange.exchange import exchange_for
from node.following.follower import Follower
from node.peers.fetcher import read_document
from node.peers.service import Answer, Handler
from node.ports import Chain
from node.protocol.accusations import sift
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Refused
from node.protocol.figures import Probe
from node.protocol.messages import Heartbeat, Manifest, Presence, Receipt
from node.protocol.reasons import Reason
from node.protocol.reports import MOST_AMENDMENTS, Report, Sighting
from node.protocol.rules import Rules
from node.protocol.run import Run
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import Signer, Verify, seal, unseal
from node.store.database import Database
from node.validator.held_updates import HeldUpdates

_MANIFEST_THREAD = ThreadPoolExecutor(1, "manifests")
"""In the shared pool, each manifest in turn would wait for all the pieces queued for the disk."""


@dataclass
class _Received:
    """What has come in so far in one round, by hotkey."""

    round: Round
    presences: dict[str, Presence] = field(default_factory=dict)
    accusations: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the digest of the record that they are about, as some may come before we have applied
    the newest. One about any record but the parent would make ours invalid."""
    faults: dict[str, Reason] = field(default_factory=dict)
    updates: HeldUpdates | None = None
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)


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
        self._newest = _Received(self.run.round(0))
        self._expected: tuple[object, frozenset[str]] = None, frozenset()
        self._reading = asyncio.Lock()
        """The event loop hands over one manifest at a time, or their thread would hog the GIL."""
        self.handlers: dict[Method, Handler] = {
            Method.HEARTBEAT: self._heartbeat,
            Method.OFFER: self._offer,
            Method.PUT: self._put,
        }

    async def updates(self, now: Round) -> HeldUpdates:
        """The round's updates. The commit block must be final."""
        received = self._received(now)
        async with received.opening:
            if not received.updates:
                committed = (await self.chain.subnet(now.commit)).submissions(now.number)
                updates = HeldUpdates(
                    now.number, committed, exchange_for(self.run, now.number), self.database
                )
                await asyncio.to_thread(updates.load)
                received.updates = updates
            return received.updates

    def expected(self, now: Round, subnet: Subnet) -> frozenset[str]:
        """The hotkeys whose committed updates this round takes in."""
        head = self.follower.head
        if self._expected[0] != (key := (subnet.hash, head.digest)):
            committed, rules = subnet.submissions(now.number), Rules.of(self.run, now.number)
            parent = head.after_swaps(subnet.neurons)
            left_out = rules.exclusions(parent, committed)
            self._expected = key, frozenset(committed.keys() - left_out)
        return self._expected[1]

    async def report(
        self, now: Round, subnet: Subnet, probes: Mapping[int, Probe], amendments: Sequence[str]
    ) -> Report:
        """What has arrived so far, with this validator's probes and the owner's new amendments."""
        received, held = self._received(now), (await self.updates(now)).held
        sightings = (
            Sighting(
                uid=neuron.uid,
                holds=neuron.hotkey in held,
                fault=None if neuron.hotkey in held else received.faults.get(neuron.hotkey),
                presence=received.presences.get(neuron.hotkey),
                probe=probes.get(neuron.uid),
            )
            for neuron in subnet.neurons
        )
        parent = self.follower.head.digest
        return Report(
            run=self.run.id,
            round=now.number,
            signer=self.signer.hotkey,
            parent=parent,
            sightings=tuple(each for each in sightings if each != Sighting(uid=each.uid)),
            accusations=tuple(sorted(received.accusations.get(parent, {}).values())),
            amendments=tuple(amendments[:MOST_AMENDMENTS]),
        )

    def _note_accusations(self, now: Round, accusations: Iterable[str]) -> None:
        head, known = self.follower.head, self._received(now).accusations
        known[head.digest] = sift(head, known.get(head.digest, {}), accusations, self.verify)

    def note_presence(self, now: Round, hotkey: str, presence: Presence) -> None:
        self._received(now).presences[hotkey] = presence

    def _received(self, now: Round) -> _Received:
        """Only the newest round's is kept. A late call for an older one gets a throwaway.

        Calls may come before this node has learned of an amendment to the schedule. What it has
        kept under the wrong blocks is dropped.
        """
        if now != (kept := self._newest.round):
            newer = now.number > kept.number or kept != self.run.round(kept.number)
            if not (newer and now == self.run.round(now.number)):
                return _Received(now)
            self._newest = _Received(now)
        return self._newest

    async def round_and_block(self) -> tuple[Round, int]:
        block = await self.chain.head()
        if block < self.run.round_at(block).commit:  # The caller may have seen a newer block.
            block = await self.chain.head(fresh=True)
        return self.run.round_at(block), block

    async def _heartbeat(self, request: Request, payload: bytes) -> Answer:
        now, _ = await self.round_and_block()
        beat = (await asyncio.to_thread(unseal, Heartbeat, payload, self.verify)).body
        if (beat.run, beat.round, beat.signer) != (self.run.id, now.number, request.sender):
            raise Refused(f"that is not your heartbeat for round {now.number}")
        self.note_presence(now, beat.signer, beat.presence)
        self._note_accusations(now, beat.accusations)
        return Reply(), b""

    async def _delivering_round(self) -> Round:
        now, block = await self.round_and_block()
        if not now.commit <= block < now.deliver:
            raise Refused(
                f"updates are taken from block {now.commit} until {now.deliver}; it is {block}"
            )
        return now

    async def _offer(self, request: Request, payload: bytes) -> Answer:
        now, sender = await self._delivering_round(), request.sender
        if sender not in self.expected(now, await self.chain.subnet(now.commit)):
            raise Refused(
                "no update of yours is taken this round: "
                "none committed, banned, backed off, or over the cap"
            )
        updates, faults = await self.updates(now), self._received(now).faults
        if sender not in updates.manifests:
            # Each fault is noted before its check, so that it stands if the check raises.
            faults[sender] = Reason.BAD_MANIFEST
            read = partial(read_document, self.run, self.verify, Manifest, payload)
            async with self._reading:
                manifest = await asyncio.get_running_loop().run_in_executor(_MANIFEST_THREAD, read)
            if manifest.body.signer != sender:
                raise Refused("the manifest is not yours")
            faults[sender] = Reason.NOT_AS_COMMITTED
            if manifest.digest != updates.committed[sender]:
                raise Refused("that is not the manifest that you committed")
            faults.pop(sender, None)
            await updates.add_manifest(manifest)
        if not updates.complete(sender):
            return Reply(), updates.wanted(sender)
        receipt = Receipt(
            run=self.run.id,
            round=now.number,
            signer=self.signer.hotkey,
            manifest=updates.committed[sender],
        )
        signed = await asyncio.to_thread(seal, receipt, self.signer)
        return Reply(document=signed.raw.decode()), b""

    async def _put(self, request: Request, payload: bytes) -> Answer:
        now, sender = await self._delivering_round(), request.sender
        updates = await self.updates(now)
        if sender not in updates.manifests or request.index >= len(
            digests := updates.needed(sender)
        ):
            raise Refused("offer the manifest first")
        if len(payload) > updates.largest_piece:
            raise Refused("the piece is larger than any piece of this run")
        if not await updates.add_unchecked_piece(digests[request.index], payload):
            self._received(now).faults[sender] = Reason.NOT_AS_COMMITTED
            raise Refused(f"piece {request.index} is not the one that you committed")
        updates.complete(sender)
        return Reply(), b""
