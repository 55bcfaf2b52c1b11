"""The chain and the Hub in memory, as seen over one node's faulty link."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from node.chain import calls, storage
from node.chain.devnet import open_timelock
from node.concurrency import before_block
from node.devnet.chain_state import ChainState
from node.protocol.errors import Pruned, Refused, Unavailable
from node.protocol.schedule import KEPT_BLOCKS
from node.protocol.subnet import Subnet, SubnetSettings
from tests.sim.network import TIMEOUT, Link

T = TypeVar("T")


class SharedChain:
    """The devnet's ledger, with a lag of its own. `ledger.change` turns on commit-reveal."""

    def __init__(self, seed: int, lag: int) -> None:
        self.ledger = ChainState(
            ":memory:", 1, str(seed), lambda *_: True, finality_lag=0, commit_reveal=False
        )
        self.lag, self.run_id, self.block_seconds = lag, "", 1.0
        self._timers: dict[int, asyncio.Event] = {}
        self._subnets: dict[int, Subnet] = {}

    @property
    def final(self) -> int:
        return max(0, int(self.ledger.head) - self.lag)

    def seal(self) -> None:
        self.ledger.seal()
        self._subnets.pop(self.final - KEPT_BLOCKS, None)
        if timer := self._timers.pop(self.final, None):
            timer.set()

    async def reached(self, block: int) -> None:
        if block > self.final:
            await self._timers.setdefault(block, asyncio.Event()).wait()

    def subnet(self, block: int) -> Subnet:
        if block <= self.ledger.head - KEPT_BLOCKS:
            raise Pruned(f"block {block} is pruned")
        if block not in self._subnets:
            digest = self.ledger.block_hash(block)
            graph = self.ledger.metagraph(1, digest) or {}
            slots = self.ledger.storage(storage.commitment_items(1, graph), digest)
            neurons = storage.neurons_from(self.run_id, graph, slots)
            self._subnets[block] = Subnet(block, digest[2:], neurons)
        return self._subnets[block]


class SimChain:
    """The `Chain` port for one node: the shared chain, as its link lets it through."""

    def __init__(self, shared: SharedChain, link: Link, hotkey: str) -> None:
        self._shared, self._ledger, self._link, self._hotkey = shared, shared.ledger, link, hotkey

    async def _reach(self) -> None:
        await self._link.thawed.wait()
        if not self._link.chain_up:
            await asyncio.sleep(TIMEOUT)
            raise Unavailable("the chain does not answer")

    async def head(self, fresh: bool = False) -> int:
        await self._reach()
        return self._shared.final

    async def wait(self, block: int) -> None:
        await self._shared.reached(block)
        await self._reach()

    async def reached(self, block: int) -> None:
        await self._shared.reached(block)
        await self._link.thawed.wait()

    async def before(self, block: int, work: Coroutine[Any, Any, T]) -> T:
        return await before_block(block, self.reached, work)

    def in_background(self) -> "SimChain":
        """As with the real adapter, a wait in the background lasts through an outage."""
        view = copy(self)
        view.wait = self.reached  # type: ignore[method-assign]
        return view

    async def block_seconds(self) -> float | None:
        return self._shared.block_seconds

    async def block_hash(self, block: int) -> str:
        await self._reach()
        return self._ledger.block_hash(block)[2:]

    async def subnet(self, block: int) -> Subnet:
        await self._reach()
        return self._shared.subnet(block)

    async def _write(self, call: list[object]) -> None:
        await self._reach()
        self._ledger.submit(self._hotkey, call, self._ledger.nonce(self._hotkey), "")
        await asyncio.sleep(1)
        await self._reach()  # The answer can be lost after the write has landed.

    async def commit(self, raw: bytes) -> None:
        await self._write(list(calls.commitment_call(1, raw)))

    def _stored_settings(self) -> dict[str, Any]:
        items = storage.settings_items(1)
        return storage.by_name(items, self._ledger.storage(items))

    async def set_weights(self, weights: Mapping[int, float]) -> dict[int, float]:
        row = calls.weights_row(weights, stored := self._stored_settings())
        await self._write(list(calls.weights_call(1, row, stored, b"", open_timelock)))
        return dict(weights)

    async def weights(self, uid: int) -> dict[int, float]:
        await self._reach()
        return storage.shares_from(*self._ledger.storage([storage.weights_item(1, uid)]))

    async def settings(self) -> SubnetSettings:
        await self._reach()
        return storage.settings_from(self._stored_settings(), self._shared.final)


Repos = dict[str, dict[str, dict[str, bytes]]]
"""Repo -> `main` or a tag -> path -> contents."""


class SimHub:
    """The `Hub` port for one node, over repos in memory that all nodes share."""

    def __init__(self, repos: Repos, link: Link) -> None:
        self._repos, self._link = repos, link

    async def _reach(self) -> None:
        await self._link.thawed.wait()
        await asyncio.sleep(0.5)
        if not self._link.hub_up:
            raise Unavailable("the Hub answers 503")

    async def push(
        self,
        repo: str,
        files: Mapping[str, Path],
        message: str,
        tag: str | None = None,
        remove: Iterable[str] = (),
        private: bool = True,
    ) -> None:
        await self._reach()
        refs = self._repos.setdefault(repo, {"main": {}})
        refs["main"] = refs["main"] | {name: path.read_bytes() for name, path in files.items()}
        for name in remove:
            del refs["main"][name]
        await self._reach()
        if tag:
            refs[tag] = refs["main"]

    async def tags(self, repo: str) -> list[str]:
        await self._reach()
        return [name for name in self._repos.get(repo, {}) if name != "main"]

    async def files(self, repo: str) -> list[str]:
        await self._reach()
        return list(self._repos.get(repo, {}).get("main", {}))

    async def download(
        self, repo: str, revision: str, names: Iterable[str], folder: Path, max_bytes: int
    ) -> None:
        await self._reach()
        for name in names:
            if (data := self._repos.get(repo, {}).get(revision, {}).get(name)) is None:
                raise Refused(f"{name} is not in {repo} at {revision}")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)

    async def forget(self, repo: str, tags: Iterable[str], files: Iterable[str]) -> None:
        await self._reach()
        refs, gone = self._repos[repo], set(files)
        for name in tags:
            del refs[name]
        refs["main"] = {name: data for name, data in refs["main"].items() if name not in gone}
