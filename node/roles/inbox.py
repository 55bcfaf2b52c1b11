"""What a validator receives in a round: heartbeats and updates."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from node.protocol.accusations import convict
from node.protocol.calls import Method, Reply, Request
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.messages import MAX_ACCUSATIONS, Heartbeat, Manifest, Presence, Receipt
from node.protocol.reasons import Reason
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.v1.admission import exclusions
from node.protocol.wire import digest_of, seal, unseal
from node.roles.context import Node
from node.roles.fetcher import Fetcher, read_document
from node.roles.follower import Follower
from node.roles.peers import Peers
from node.roles.service import Answer, Handler
from node.roles.tasks import end, together


@dataclass
class Tray:
    """One round's arrivals, by hotkey. The updates themselves are on disk."""

    round: int
    presences: dict[str, Presence] = field(default_factory=dict)
    accusations: dict[str, str] = field(default_factory=dict)
    faults: dict[str, Reason] = field(default_factory=dict)
    offered: dict[str, Manifest] = field(default_factory=dict)


class Inbox:
    def __init__(self, node: Node, peers: Peers, follower: Follower) -> None:
        self._node, self._peers, self._follower = node, peers, follower
        self._tray = Tray(0)
        self.handlers: dict[Method, Handler] = {
            Method.HEARTBEAT: self._heartbeat,
            Method.OFFER: self._offer,
            Method.PUT: self._put,
        }

    def tray(self, round_number: int) -> Tray:
        if round_number > self._tray.round:
            self._tray = Tray(round_number)
        return self._tray if round_number == self._tray.round else Tray(round_number)

    def held(self, hotkey: str, name: str) -> Manifest | None:
        """The manifest of an update that is here in full."""
        database = self._node.database
        manifest = database.document(Manifest, name)
        if manifest and manifest.body.signer == hotkey:
            pieces = self._node.exchange.needed(manifest.body.pieces)
            return manifest.body if all(map(database.has_piece, pieces)) else None
        return None

    def judged(self, now: Round, subnet: Subnet) -> dict[str, str]:
        """The submissions that this round judges: hotkey -> manifest digest."""
        submissions = subnet.submissions(now.number)
        left_out = exclusions(self._follower.head, now.number, subnet.hash, submissions, set())
        return {hotkey: name for hotkey, name in submissions.items() if hotkey not in left_out}

    async def gather(
        self, now: Round, wanted: dict[str, str], holders: Sequence[str], deadline: int
    ) -> None:
        """Fetch the updates that are lacking, from other validators or else from their miners."""
        node = self._node
        shared, halfway = Fetcher(node, self._peers), (await node.chain.head() + deadline) // 2

        async def fetch(hotkey: str, sources: list[str], fetcher: Fetcher, order: int) -> None:
            with suppress(Unavailable):
                manifest = await fetcher.document(Manifest, wanted[hotkey], sources)
                node.database.add_document(manifest, now.number)
                await fetcher.spool(
                    node.exchange.needed(manifest.body.pieces)[::order], sources, now.number
                )

        async def pull(hotkey: str) -> None:
            first = asyncio.ensure_future(fetch(hotkey, [*holders, hotkey], shared, 1))
            try:
                with suppress(Unavailable):
                    await node.before(halfway, asyncio.wait([first]))
                # The miner gets a try of its own, from the other end. A holder may be dawdling on
                # purpose, and one transport error must not count against anyone.
                if not self.held(hotkey, wanted[hotkey]):
                    await fetch(hotkey, [hotkey], Fetcher(node, self._peers), -1)
                if first.done() or not self.held(hotkey, wanted[hotkey]):
                    await first
            finally:
                await end([first])

        lacking = [hotkey for hotkey, name in wanted.items() if not self.held(hotkey, name)]
        # All at once, so that miners that stall cannot use up the time of those behind them.
        with suppress(Unavailable):
            await node.before(deadline, together(*map(pull, lacking)))

    async def _now(self) -> tuple[Round, int]:
        chain, schedule = self._node.chain, self._node.spec.schedule
        block = await chain.head()
        if block < schedule.round_at(block).commit:  # The caller may have seen a newer block.
            block = await chain.head(fresh=True)
        return schedule.round_at(block), block

    async def _heartbeat(self, request: Request, payload: bytes) -> Answer:
        node, (now, _) = self._node, await self._now()
        beat = unseal(Heartbeat, payload, node.verify).body
        if (beat.run, beat.round, beat.signer) != (node.run.id, now.number, request.sender):
            raise Refused(f"that is not your heartbeat for round {now.number}")
        tray = self.tray(now.number)
        tray.presences[beat.signer] = beat.presence
        for accusation in beat.accusations:
            with suppress(Malformed):
                # Only a convict that is in the run counts, or throwaway keys could fill the list.
                convicted = convict(self._follower.head, accusation, node.verify)
                if (
                    convicted in self._follower.head.standings
                    and len(tray.accusations) < MAX_ACCUSATIONS
                ):
                    tray.accusations[convicted] = accusation
        return Reply(), b""

    async def _window(self) -> Round:
        now, block = await self._now()
        if not now.commit <= block < now.deliver:
            raise Refused(
                f"updates are taken from block {now.commit} until {now.deliver}; it is {block}"
            )
        return now

    async def _offer(self, request: Request, payload: bytes) -> Answer:
        node, now, sender = self._node, await self._window(), request.sender
        tray = self.tray(now.number)
        committed = self.judged(now, await node.chain.subnet(now.commit)).get(sender)
        if not committed:
            raise Refused(
                "no update of yours is judged this round: none committed, banned, or over the cap"
            )
        tray.faults[sender] = Reason.BAD_MANIFEST
        manifest = read_document(node, Manifest, payload)
        if manifest.body.signer != sender:
            raise Refused("the manifest is not yours")
        tray.faults[sender] = Reason.NOT_AS_COMMITTED
        if manifest.digest != committed:
            raise Refused("that is not the manifest that you committed")
        del tray.faults[sender]
        tray.offered[sender] = manifest.body
        node.database.add_document(manifest, now.number)
        wanted = bytes(
            not node.database.has_piece(n) for n in node.exchange.needed(manifest.body.pieces)
        )
        if any(wanted):
            return Reply(), wanted
        receipt = Receipt(**node.stamp(now.number), manifest=manifest.digest)
        return Reply(document=seal(receipt, node.signer).raw.decode()), b""

    async def _put(self, request: Request, payload: bytes) -> Answer:
        node, now = self._node, await self._window()
        tray = self.tray(now.number)
        manifest = tray.offered.get(request.sender)
        if not manifest or request.index >= len(node.exchange.needed(manifest.pieces)):
            raise Refused("offer the manifest first")
        if len(payload) > max(node.exchange.sizes):
            raise Refused("the piece is larger than any piece of this run")
        if digest_of(payload) != manifest.pieces[request.index]:
            tray.faults[request.sender] = Reason.NOT_AS_COMMITTED
            raise Refused(f"piece {request.index} is not the one that you committed")
        await asyncio.to_thread(node.database.add_pieces, [payload], now.number)
        return Reply(), b""
