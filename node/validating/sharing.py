"""How validators come to hold the same updates before any of them judges.

From the commit block on, each asks the others what they hold, and fetches what it lacks. Miners
can add nothing after `Round.deliver`. Half of the sharing phase later, at `Round.offered`, an
update that reached one honest validator has reached all, and they insist on it. Whatever an honest
validator holds by then, from whatever source, the others have by `Round.shared`, when they start
to judge. So no honest record lacks an update that an honest validator insists on.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from node.peers.calls import Peers
from node.peers.fetcher import Fetcher
from node.peers.service import Answer
from node.protocol.calls import Method, Reply, Request
from node.protocol.draws import shuffled
from node.protocol.errors import Malformed, Refused, Unavailable
from node.protocol.messages import Holdings
from node.protocol.schedule import Round
from node.protocol.subnet import Subnet
from node.protocol.wire import canonical, parse
from node.runtime.ports import Chain
from node.runtime.tasks import end
from node.validating.gathering import fetch_update
from node.validating.inbox import Inbox
from node.validating.stock import Stock

PATIENCE = 1 / 6
"""The share of the sharing phase after which a slow update is asked of other holders too."""


@dataclass(eq=False, kw_only=True)
class Sharing:
    """A validator's side of sharing: `share` gets what it lacks, and `serve` says what it has."""

    chain: Chain
    peers: Peers
    inbox: Inbox
    new_fetcher: Callable[[], Fetcher]

    async def share(self, now: Round, subnet: Subnet) -> frozenset[str]:
        """Returns the hotkeys whose updates this validator held, and so offered, in time."""
        stock, expected = await self.inbox.stock(now), self.inbox.expected(now, subnet)
        lanes = _Lanes(self, now, subnet, stock, expected)
        in_time: frozenset[str] = frozenset()
        try:
            while (block := await self.chain.head()) < now.shared:
                if block <= now.offered:
                    in_time = frozenset(stock.held)
                # With every update here, one last look is left, for the others' accusations.
                if block >= now.offered or not expected <= stock.held:
                    await lanes.work_during(block)
                if not expected <= stock.held:
                    await self.chain.wait(block + 1)
                elif block < now.offered:
                    await self.chain.wait(now.offered)
                    in_time = frozenset(stock.held)
                else:
                    break
        finally:
            await lanes.close()
        return in_time

    async def serve(self, request: Request, payload: bytes) -> Answer:
        now, block = await self.inbox.round_and_block()
        if request.index != now.number or block < now.commit:
            raise Refused(f"round {request.index} is not being shared here")
        subnet, stock = await self.chain.subnet(now.commit), await self.inbox.stock(now)
        uids = tuple(sorted(subnet.by_hotkey[hotkey].uid for hotkey in stock.held))
        return Reply(), canonical(Holdings(uids=uids, accusations=self.inbox.accusations(now)))


class _Lanes:
    """One task for each other validator, which fetches one update at a time from that one.

    All holders are thus kept equally busy, and a slow one holds up a single update. Each lane takes
    the rarest update first, so that validators pass on to each other what only one of them got.
    """

    def __init__(
        self, sharing: Sharing, now: Round, subnet: Subnet, stock: Stock, expected: frozenset[str]
    ) -> None:
        self._sharing, self._now, self._stock = sharing, now, stock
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

    async def work_during(self, block: int) -> None:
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
        await end(list(self._tasks.values()))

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
                    await fetch_update(self._stock, fetcher, hotkey, [holder], backwards=joins)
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
        self._sharing.inbox.note_accusations(self._now, holdings.accusations)

    def _next(self, holder: str, block: int, tried: set[str]) -> str | None:
        """The rarest update that no lane is fetching, or else one that is taking too long."""
        wanted = self._offers[holder] - self._stock.held - tried

        def is_open(hotkey: str) -> bool:
            return not self._fetching[hotkey] or block >= self._first_tried[hotkey] + self._patience

        choices = (hotkey for hotkey in self._order if hotkey in wanted and is_open(hotkey))
        return min(choices, key=lambda key: (self._fetching[key], self._copies[key]), default=None)
