"""The run behind `muster demo`: a whole swarm on this machine, from genesis to checkpoint.

The nodes are ordinary daemons. The demo learns of their progress as an operator would, from their
logs, their databases and the chain, so a user may kill any of them and start it again by hand.
"""

import asyncio
import json
import shutil
import sysconfig
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

from node.data.reading import characters_in
from node.devnet.settings import MAX_UIDS
from node.protocol.errors import ConfigError, MusterError
from node.protocol.outlook import changes_of
from node.protocol.reasons import Status
from node.protocol.record import Record
from node.protocol.run import tag
from node.protocol.units import MICRO
from node.publishing import archive
from node.rehearsal.summary import round_summaries
from node.rehearsal.swarm import ABSENT, IDLE, MINER, VALIDATOR, Seat, Swarm
from node.store import history
from node.store.files import write_bytes
from node.store.folder import Folder

MARKER = ".muster-demo"
CONTENTS = ("devnet", "nodes", "genesis", "checkpoint", "miner_checkpoint", "owner")
FILES = ("genesis.txt", "summary.json", "run.toml", "owner.toml")
PATIENCE_SECONDS = 180
MAX_IDLE_ROUNDS = 10
PAUSED_ROUND_SECONDS = 2
"""While the owner has paused the run, its empty rounds need not race by."""

Say = Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    """What the user asked the demo for."""

    folder: Path
    miners: int = 3
    validators: int = 1
    rounds: int = 8
    data: Path | None = None
    seed: int = 0
    adversaries: Sequence[str] = ()

    def seats(self) -> list[Seat]:
        """The nodes asked for, and a few more so that every status appears in each round."""
        kinds = [VALIDATOR] * self.validators + [MINER] * self.miners + [IDLE, "malformed"]
        kinds += [*self.adversaries, ABSENT, ABSENT]
        if len(kinds) > MAX_UIDS:
            raise ConfigError(f"that makes {len(kinds)} UIDs, and a subnet has {MAX_UIDS}")
        return [Seat(kind) for kind in kinds]


async def run_demo(plan: Plan, say: Say) -> dict[str, Any]:
    """Play the whole run, tell `say` of its progress, and return what summary.json holds."""
    swarm = Swarm(plan.folder, plan.seats(), plan.seed, fork=True)
    if plan.data:
        characters_in(plan.data)  # Data that cannot be read is refused before anything is removed.
    _prepare(swarm.folder)
    data = plan.data or write_standard_library(swarm.folder / "stdlib.txt")
    say(f"Starting a devnet in {swarm.folder}, and making the run")
    recipe = swarm.recipe(data, plan.rounds, owner=swarm.owner.hotkey)
    async with swarm.running(recipe):
        spec = swarm.run.spec
        say(f"Run {swarm.run.id[:12]} at {swarm.address}: {spec.genesis.parameters:,} parameters")
        say("UIDs: " + ", ".join(f"{uid} {seat.kind}" for uid, seat in enumerate(swarm.seats)))
        say(f"Starting {len(swarm.daemons)} daemons")
        await swarm.start_all(strict=False)
        if swarm.events(0, "started"):
            say(f"Status page: {swarm.page(0)}")
        files = (quote(str(swarm.folder / name)) for name in ("run.toml", "owner.toml"))
        say("To steer it, edit and run: muster amend {} --config {}".format(*files))
        watcher = Watcher(swarm, say)
        await watcher.follow()
        return await watcher.conclude()


def _prepare(folder: Path) -> None:
    """Remove an earlier demo's files. Refuse if it still runs, or if no demo wrote them."""
    ours = [folder / name for name in (*CONTENTS, *FILES, "stdlib.txt")]
    if not (folder / MARKER).exists() and (taken := [path for path in ours if path.exists()]):
        raise ConfigError(f"the demo would overwrite {taken[0]}: choose another --dir")
    if (folder / "devnet").exists():
        with Folder(folder / "devnet").locked():
            pass
    try:
        write_bytes(folder / MARKER, b"")
    except OSError as error:
        raise ConfigError(f"cannot use the folder {folder}: {error.strerror}") from None
    for name in CONTENTS:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def write_standard_library(path: Path) -> Path:
    """Write the default training text: the source of Python's top-level standard modules."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    write_bytes(path, "".join(file.read_text("utf-8", "replace") for file in sources).encode())
    return path


async def _patiently(work: Awaitable[None]) -> None:
    """Wait for the nodes, but go on after a while, so that a frozen one cannot hang the demo."""
    with suppress(TimeoutError):
        await asyncio.wait_for(work, PATIENCE_SECONDS)


class Watcher:
    """Lets the demo's chain advance round by round, reports each round and keeps summary.json."""

    def __init__(self, swarm: Swarm, say: Say) -> None:
        self._swarm, self._say = swarm, say
        self.records: list[Record] = []
        self._is_closed = False
        self._summary: dict[str, Any] = {
            "run": swarm.run.id,
            "network": swarm.address,
            "checkpoint": None,
            "miner_checkpoint": None,
            "nodes": {str(uid): seat.kind for uid, seat in enumerate(swarm.seats)},
            "initial_loss": swarm.run.spec.genesis.loss / MICRO,
        }

    async def follow(self) -> None:
        """Play until the run's last record is decided. A round that is not decided is void."""
        swarm, ended = self._swarm, False
        self._say(f"round 0  loss {self._summary['initial_loss']:.3f}")
        number = progress = progressed_in = 0
        while not ended:
            number, known = number + 1, len(swarm.run.amendments)
            await self.play(number)
            is_last = swarm.run.is_over(number, progress)
            if swarm.run.rests(number, progress) and not is_last:
                progressed_in = number
                await asyncio.sleep(PAUSED_ROUND_SECONDS)
            if self.records and (record := self.records[-1]).round == number:
                self._is_closed = ended = is_last and swarm.run.is_over(number, progress)
                self._say(self._closing_line(record) if ended else self._line(record))
                await self._write()
                if record.learned > progress:
                    progress, progressed_in = record.learned, number
                for change in changes_of(swarm.run)[known:]:
                    told = f"amendment {change.number}, from round {change.holds_from}"
                    self._say(f"{told}: {'; '.join(change.lines)}")
            else:
                self._say(f"round {number}  void")
            if number - progressed_in >= MAX_IDLE_ROUNDS:
                raise MusterError(
                    f"{MAX_IDLE_ROUNDS} rounds in a row were void or learned nothing: "
                    f"see {swarm.home(0)}"
                )

    async def play(self, number: int) -> None:
        """Let the chain run to the end of this round, and collect its record if it has one."""
        swarm = self._swarm
        for block in range(await swarm.chain.head(), swarm.run.round(number).tally):
            await self._hold_for_validators()
            await swarm.chain.wait(block + 1)
        await _patiently(swarm.play(number))
        self.records += swarm.records(self.records[-1].round if self.records else 0)

    async def _hold_for_validators(self) -> None:
        """Hold the chain while most validators are down, as every round would then be void."""
        swarm, uids = self._swarm, self._swarm.uids(VALIDATOR)

        def majority() -> bool:
            return 2 * sum(map(swarm.alive, uids)) > len(uids)

        if not majority():
            gone = next(uid for uid in uids if not swarm.alive(uid))
            self._say(
                "Waiting for a validator. Run: muster " + " ".join(map(str, swarm.command(gone)))
            )
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await swarm.until(majority)
                    await swarm.until(lambda: not majority() or all(map(self._has_started, uids)))
            except TimeoutError:
                raise MusterError(
                    f"too few validators are running: see {swarm.home(gone)}"
                ) from None

    def _has_started(self, uid: int) -> bool:
        """Whether the node has logged since it wrote its pid file. A dead one is not awaited."""
        folder = Folder(self._swarm.home(uid))
        return not self._swarm.alive(uid) or folder.log.stat().st_mtime > folder.pid.stat().st_mtime

    def _line(self, record: Record) -> str:
        """A round's line of progress: its loss, its statuses and the bytes that all nodes sent."""
        counts = Counter(entry.verdict.status for entry in record.entries)
        statuses = "  ".join(f"{counts[status]} {status}" for status in Status)
        sent = 0
        for uid in self._swarm.daemons:
            totals = [0, *(event["bytes_sent"] for event in self._swarm.events(uid, "applied"))]
            # A node logs a running total, which starts from zero again when it is restarted.
            sent += totals[-1] - (totals[-2] if len(totals) > 1 and totals[-2] <= totals[-1] else 0)
        loss = record.loss / MICRO
        return f"round {record.round}  loss {loss:.3f}  {statuses}  {sent / 1e3:,.0f} kB sent"

    def _closing_line(self, record: Record) -> str:
        paid = sum(entry.verdict.credit > 0 for entry in record.entries)
        return f"The last updates are judged, and {paid} of them paid."

    async def _write(self) -> None:
        """Bring summary.json up to date with the records, and with what the chain shows."""
        swarm = self._swarm
        states = swarm.states()
        subnet = await swarm.chain.subnet(await swarm.chain.head(fresh=True))
        setter = max(swarm.uids(VALIDATOR), key=lambda uid: subnet.neurons[uid].weights_block)
        self._summary["rounds"] = round_summaries(self.records, states, self._is_closed)
        self._summary["weights"] = {
            str(u): w for u, w in (await swarm.chain.weights(setter)).items()
        }
        self._summary["incentives"] = {
            str(n.uid): n.incentive for n in subnet.neurons if n.incentive
        }
        write_bytes(
            swarm.folder / "summary.json", json.dumps(self._summary, indent=2).encode() + b"\n"
        )

    async def _await_pay(self) -> None:
        """Let the chain reveal the last weights, and run the epoch that pays by them."""
        settings = await self._swarm.chain.settings()
        await self._swarm.chain.wait(settings.next_epoch + settings.reveal_epochs * settings.tempo)

    async def conclude(self) -> dict[str, Any]:
        """Let the nodes publish and exit, then download what they pushed."""
        swarm = self._swarm
        await _patiently(swarm.finish())
        for key, kind in (("checkpoint", VALIDATOR), ("miner_checkpoint", MINER)):
            found = [
                (at, -uid)
                for uid in swarm.uids(kind)
                for at in history.checkpoints(swarm.run.id, await swarm.hub.tags(swarm.repo(uid)))
            ]
            if found:
                at, repo = max(found)[0], swarm.repo(-max(found)[1])
                await archive.download_checkpoint(
                    swarm.hub, repo, swarm.run, at, swarm.folder / key
                )
                self._summary[key] = str(swarm.folder / key)
                self._summary[f"{key}_source"] = {"repo": repo, "tag": tag(swarm.run.id, *at)}
        await self._await_pay()
        await self._write()
        if not self._summary["checkpoint"]:
            raise MusterError(f"no validator pushed a checkpoint: see {swarm.home(0)}")
        return self._summary
