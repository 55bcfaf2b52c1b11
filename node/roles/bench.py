"""A validator's judging in one round: its own record, and its opinion of others'."""

import asyncio
from collections.abc import Mapping, Sequence

from node.observe.events import Trouble
from node.proof.examiner import Docket, Draft, Examiner
from node.protocol.errors import Malformed, Unavailable
from node.protocol.messages import Presence
from node.protocol.reasons import MISSING, Reason
from node.protocol.record import Finding, Record
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.tally import eligible
from node.protocol.v1.admission import manifest_fault
from node.protocol.wire import Signed, seal
from node.roles.context import Node
from node.roles.fetcher import Fetcher
from node.roles.follower import Follower
from node.roles.inbox import Inbox
from node.roles.peers import Peers


class Bench:
    def __init__(
        self,
        node: Node,
        peers: Peers,
        follower: Follower,
        inbox: Inbox,
        examiner: Examiner,
        now: Round,
        subnet: Subnet,
    ) -> None:
        """`subnet` is that of the round's commit block."""
        self._node, self._peers, self._follower = node, peers, follower
        self._inbox, self._examiner, self._now, self._subnet = inbox, examiner, now, subnet
        self._submissions = subnet.submissions(now.number)
        self._held_in_time: set[str] = set()
        self._arrived: tuple[dict[str, Presence], dict[str, Reason], tuple[str, ...]] | None = None
        self._draft: Draft | None = None
        self._opinions: dict[str, bool] = {}

    async def judge(self) -> None:
        """Gather the updates, and draft a record from them."""
        node, tray = self._node, self._inbox.tray(self._now.number)
        wanted = self._inbox.judged(self._now, self._subnet)
        await self._gather(wanted, self._peers.other_validators(self._subnet))
        self._held_in_time = {key for key, name in wanted.items() if self._inbox.held(key, name)}
        if wanted.keys() - {node.hotkey} and not {*self._held_in_time, *tray.presences} - {
            node.hotkey
        }:
            raise Unavailable("nothing arrived from anyone, which is more likely this node's fault")
        missing = {
            hotkey: tray.faults.get(hotkey, Reason.UNDELIVERED)
            for hotkey in wanted.keys() - self._held_in_time
        }
        self._arrived = dict(tray.presences), missing, tuple(sorted(tray.accusations.values()))
        await self._write_draft()

    async def _write_draft(self) -> None:
        if self._arrived and not self._draft:
            docket = await self._docket(*self._arrived)
            self._draft = await asyncio.to_thread(self._examiner.draft, docket, self._node.hotkey)

    async def propose(self) -> str | None:
        """Make this node's draft available to peers, and return its digest."""
        with self._node.tolerating("judging"):  # Again, if the data or the chain was out of reach.
            await self._write_draft()
        if not self._draft:
            return None
        record = seal(self._draft.record, self._node.signer)
        await self._keep(record, self._draft)
        return record.digest

    async def approves(self, name: str, voters: Sequence[str]) -> bool:
        """Whether a proposal holds in full. One that could not be fetched is tried again later."""
        if name not in self._opinions:
            try:
                await self._verify(name, voters)
            except Unavailable as error:
                self._node.emit(Trouble("checking record", f"{name[:12]}: {error}"))
            except Malformed as error:
                self._node.emit(Trouble("refusing record", f"{name[:12]}: {error}"))
                self._opinions[name] = False
        return self._opinions.get(name, False)

    async def _verify(self, name: str, voters: Sequence[str]) -> None:
        node = self._node
        fetching = Fetcher(node, self._peers).document(Record, name, list(voters))
        record = await node.before(await self._deadline(), fetching)
        body = record.body
        if (body.round, body.parent) != (self._now.number, self._follower.head.digest):
            raise Malformed("it is not for this round, on the last decided record")
        if not (
            (proposer := self._subnet.by_hotkey.get(body.signer))
            and eligible(node.run.rules(body.round), proposer)
        ):
            raise Malformed("it is not signed by a validator")
        findings = [entry.finding for entry in body.entries]
        missing = {f.hotkey: f.obstacle for f in findings if f.obstacle and f.obstacle in MISSING}
        if wronged := sorted(missing.keys() & self._held_in_time):
            raise Malformed(
                f"it calls the update of {wronged[0]} missing, which arrived here in time"
            )
        examined = {f.hotkey for f in findings if f.examined}
        needed = {key: name for key, name in self._submissions.items() if key in examined}
        await self._gather(needed, voters)
        if not all(self._inbox.held(hotkey, name) for hotkey, name in needed.items()):
            raise Unavailable("not all of the updates that it judges can be had")
        presences = {f.hotkey: f.presence for f in findings if f.presence}
        docket = await self._docket(presences, missing, body.accusations)
        await self._keep(record, await asyncio.to_thread(self._examiner.check, docket, body))

    async def _deadline(self) -> int:
        slot = self._node.spec.schedule.slot_blocks
        return await self._node.chain.head(fresh=True) + max(2, slot // 2)

    async def _gather(self, wanted: dict[str, str], holders: Sequence[str]) -> None:
        await self._inbox.gather(self._now, wanted, holders, await self._deadline())

    async def _keep(self, record: Signed[Record], draft: Draft) -> None:
        database, number = self._node.database, self._now.number
        await asyncio.to_thread(database.add_pieces, draft.pieces, number, True)
        database.add_document(record, number)
        self._opinions[record.digest] = True
        self._follower.expect(draft.state)

    async def _docket(
        self,
        presences: Mapping[str, Presence],
        missing: Mapping[str, Reason],
        accusations: tuple[str, ...],
    ) -> Docket:
        node, head, number = self._node, self._follower.head, self._now.number
        arrivals, manifests, blocks = [], {}, set()
        for neuron in self._subnet.neurons:
            name = self._submissions.get(neuron.hotkey)
            arrival = Finding(
                uid=neuron.uid,
                hotkey=neuron.hotkey,
                registered=neuron.registered,
                presence=presences.get(neuron.hotkey),
                manifest=name,
                obstacle=missing.get(neuron.hotkey) if name else None,
            )
            arrivals.append(arrival)
            if (
                name
                and not arrival.obstacle
                and (manifest := self._inbox.held(neuron.hotkey, name))
            ):
                manifests[name] = manifest
                if not manifest_fault(head, number, arrival, manifest):
                    blocks |= {stretch.block for stretch in manifest.claim}
        return Docket(
            parent=head,
            state=self._follower.state,
            round=number,
            block_hash=self._subnet.hash,
            arrivals=arrivals,
            manifests=manifests,
            read=node.database.piece,
            block_hashes={block: await node.chain.block_hash(block) for block in sorted(blocks)},
            accusations=accusations,
        )
