"""The chain and the Hub in memory, as seen over one node's faulty link."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from node.chain.subtensor import commitment_call, plain_bytes
from node.devnet.ledger import WEIGHTS_RATE_LIMIT, Ledger
from node.devnet.sim.network import TIMEOUT, Link
from node.protocol.commitment import unreadable_format
from node.protocol.errors import Pruned, Refused, Unavailable
from node.protocol.schedule import KEPT_BLOCKS
from node.protocol.subnet import Neuron, Subnet, WeightRules, commitment_for
from node.runtime.tasks import before_block

T = TypeVar("T")


class SharedChain:
    """The devnet's ledger, with finality that lags behind."""

    def __init__(self, seed: int, lag: int) -> None:
        self.ledger = Ledger(":memory:", 1, str(seed), lambda *_: True)
        self.lag, self.run_id = lag, ""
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
            graph = self.ledger.query("SubnetInfoRuntimeApi.get_metagraph", [1], digest)
            written = dict(self.ledger.query("Commitments.CommitmentOf", [1], digest))
            columns = (
                "hotkeys",
                "coldkeys",
                "block_at_registration",
                "total_stake",
                "validator_permit",
                "last_update",
            )
            neurons = []
            for uid, row in enumerate(zip(*map(graph.get, columns), strict=True)):
                slot = written.get(row[0], {"block": 0, "info": {"fields": []}})
                raw = plain_bytes(slot["info"]["fields"])
                fields: list[Any] = [uid, *row, commitment_for(self.run_id, raw), slot["block"]]
                fields.append(unreadable_format(self.run_id, raw))
                neurons.append(Neuron(*fields))
            self._subnets[block] = Subnet(block, digest[2:], tuple(neurons))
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
        await self._write(list(commitment_call(1, raw)))

    async def set_weights(self, weights: Mapping[int, float]) -> dict[int, float]:
        values = [round(share / max(weights.values()) * 65535) for share in weights.values()]
        params = {"netuid": 1, "dests": list(weights), "weights": values}
        await self._write(["SubtensorModule", "set_mechanism_weights", params])
        return dict(weights)

    async def weights(self, uid: int) -> dict[int, float]:
        await self._reach()
        row = dict(dict(self._ledger.query("SubtensorModule.Weights", [1], None)).get(uid, []))
        return {target: value / sum(row.values()) for target, value in row.items()}

    async def weight_rules(self) -> WeightRules:
        await self._reach()
        return WeightRules(WEIGHTS_RATE_LIMIT, commit_reveal=False)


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
        self, repo: str, files: Mapping[str, Path], message: str, tag: str | None = None
    ) -> None:
        await self._reach()
        refs = self._repos.setdefault(repo, {"main": {}})
        refs["main"] = refs["main"] | {name: path.read_bytes() for name, path in files.items()}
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
