"""How validators come to hold the same updates before they average them.

From the commit block on, each asks the others what they hold, and fetches what it lacks. Miners
can add nothing after `Round.deliver`. Half of the sharing phase later, at `Round.offered`, an
update that reached one honest validator has reached all. They then pass on their reports
(`relay.py`), and meanwhile fetch any update that they still lack.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from node.concurrency import cancel_all, run_beside
from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.peers.service import Answer
from node.ports import Chain
from node.protocol.calls import Method, Reply, Request
from node.protocol.draws import shuffled
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.messages import Holdings
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import canonical, parse
from node.validator.fetching import fetch_update
from node.validator.held_updates import HeldUpdates
from node.validator.inbox import Inbox

T = TypeVar("T")
PATIENCE = 1 / 6
"""The share of the sharing phase after which a slow update is asked of other holders too."""


@dataclass(eq=False, kw_only=True)
class UpdateSharing:
    """A validator's side of sharing: `share` gets what it lacks, and `serve` says what it has."""

    chain: Chain
    background_chain: Chain
    peers: Peers
    inbox: Inbox
    new_fetcher: Callable[[], Fetcher]

    async def share(
        self, now: Round, subnet: Subnet, agree: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        """Fetch updates until `Round.offered`, and go on with that while `agree` then runs."""
        updates, expected = await self.inbox.updates(now), self.inbox.expected(now, subnet)
        lanes = _Lanes(self, now, subnet, updates, expected)
        try:
            await lanes.fetch_until(now.offered, self.chain)
            await self.chain.wait(now.offered)
            return await run_beside(lanes.fetch_until(now.shared, self.background_chain), agree())
        finally:
            await lanes.close()

    async def serve(self, request: Request, payload: bytes) -> Answer:
        now, block = await self.inbox.round_and_block()
        if request.index != now.number or block < now.commit:
            raise Refused(f"round {request.index} is not being shared here")
        subnet, updates = await self.chain.subnet(now.commit), await self.inbox.updates(now)
        return Reply(), canonical(Holdings(uids=_uids(updates, subnet)))


def _uids(updates: HeldUpdates, subnet: Subnet) -> tuple[int, ...]:
    return tuple(sorted(subnet.by_hotkey[hotkey].uid for hotkey in updates.held))


class _Lanes:
    """One task for each other validator, which fetches one update at a time from that one.

    All holders are thus kept equally busy, and a slow one holds up a single update. Each lane takes
    the rarest update first, so that validators pass on to each other what only one of them got.
    """

    def __init__(
        self,
        sharing: UpdateSharing,
        now: Round,
        subnet: Subnet,
        updates: HeldUpdates,
        expected: frozenset[str],
    ) -> None:
        self._sharing, self._now, self._updates, self._expected = sharing, now, updates, expected
        self._holders = sharing.peers.other_validators(subnet)
        self._by_uid = {subnet.by_hotkey[hotkey].uid: hotkey for hotkey in expected}
        self._order = shuffled(expected, "share", subnet.hash, sharing.peers.hotkey)
        self._patience = max(1, int(PATIENCE * (now.shared - now.deliver)))
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._offers: dict[str, set[str]] = {}
        self._copies: Counter[str] = Counter()
        self._fetching: Counter[str] = Counter()
        self._first_tried: dict[str, int] = {}
        self._silent: set[str] = set()

    async def fetch_until(self, ends: int, chain: Chain) -> None:
        """Returns at that block, or once every update is here."""
        while not self._expected <= self._updates.held and (block := await chain.head()) < ends:
            await self._work_during(block)
            await chain.wait(block + 1)

    async def _work_during(self, block: int) -> None:
        """Start the idle lanes. Returns at the next block, or sooner if they have nothing to do."""
        for holder in self._holders:
            if not (task := self._tasks.get(holder)) or task.done():
                if task:
                    task.result()
                self._tasks[holder] = asyncio.ensure_future(self._drain(holder))
        # A holder that did not answer is asked again, but an on-demand chain need not wait for it.
        if awaited := [task for key, task in self._tasks.items() if key not in self._silent]:
            with suppress(Unavailable):
                await self._sharing.chain.before(block + 1, asyncio.wait(awaited))

    async def close(self) -> None:
        await cancel_all(list(self._tasks.values()))

    async def _drain(self, holder: str) -> None:
        fetcher, asked_at = self._sharing.new_fetcher(), None
        tried: set[str] = set()
        with suppress(Unavailable, Malformed):
            while holder not in fetcher.failed:
                if (block := await self._sharing.chain.head()) != asked_at:
                    await self._ask(holder)
                    asked_at = block
                if not (hotkey := self._next(holder, block, tried)):
                    self._silent.discard(holder)
                    return
                tried.add(hotkey)
                self._first_tried.setdefault(hotkey, block)
                self._fetching[hotkey] += 1
                try:
                    joins = self._fetching[hotkey] > 1
                    await fetch_update(self._updates, fetcher, hotkey, [holder], backwards=joins)
                finally:
                    self._fetching[hotkey] -= 1
        self._silent.add(holder)

    async def _ask(self, holder: str) -> None:
        _, raw = await self._sharing.peers.call(holder, Method.HOLDINGS, index=self._now.number)
        if len(raw) > Holdings.max_bytes:
            raise Malformed("its list of updates is over the size limit")
        holdings = parse(Holdings, raw)
        self._copies.subtract(self._offers.get(holder, ()))
        self._offers[holder] = {self._by_uid[uid] for uid in holdings.uids if uid in self._by_uid}
        self._copies.update(self._offers[holder])

    def _next(self, holder: str, block: int, tried: set[str]) -> str | None:
        """The rarest update that no lane is fetching, or else one that is taking too long."""
        wanted = self._offers[holder] - self._updates.held - tried

        def is_open(hotkey: str) -> bool:
            return not self._fetching[hotkey] or block >= self._first_tried[hotkey] + self._patience

        def place(hotkey: str) -> tuple[int, int]:
            # Once the reports are signed, an update that few hold is likely not to count.
            copies = self._copies[hotkey]
            return self._fetching[hotkey], copies if block < self._now.offered else -copies

        choices = (hotkey for hotkey in self._order if hotkey in wanted and is_open(hotkey))
        return min(choices, key=place, default=None)
