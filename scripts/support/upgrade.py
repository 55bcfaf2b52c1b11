"""A run of release 1 in which two nodes are upgraded, and the checks on how it went.

The `node` imported here is release 1's, so the run is of protocol 1 whatever this tree gives to
new runs. The upgraded nodes are observed only through their logs and the old nodes' records.
"""

import asyncio
import os
import sysconfig
from contextlib import closing
from pathlib import Path

from node.devnet.swarm import Seat, Swarm
from node.protocol.errors import MusterError
from node.protocol.record import Record
from node.store.database import Database
from node.store.folder import Folder
from support.releases import ROOT

KINDS = ("validator",) * 3 + ("miner",) * 3
OLD_VALIDATOR, NEW_VALIDATOR, NEW_MINER = 0, 2, 5
UPGRADED = NEW_VALIDATOR, NEW_MINER
TIMEOUT_SECONDS = 1800

_ORIGIN = "node is imported from "
_REPORT_ORIGIN = f"""import importlib.util
print({_ORIGIN!r} + importlib.util.find_spec("node").origin, flush=True)
"""
"""Python runs this as each daemon starts. Both releases may give the same version number, so only
the path tells which code a daemon runs."""


def require(holds: object, cause: str) -> None:
    if not holds:
        raise MusterError(cause)


class Upgrade:
    """Plays the run. `check` raises MusterError with the first thing that does not hold."""

    def __init__(self, folder: Path, release: Path, before: int, after: int, seed: int) -> None:
        self._swarm = Swarm(folder, [Seat(kind) for kind in KINDS], seed)
        self._release, self._before, self._rounds = release, before, before + after
        self._hook = self._swarm.folder / "hook"

    async def check(self) -> None:
        self._hook.mkdir(parents=True)
        (self._hook / "sitecustomize.py").write_text(_REPORT_ORIGIN)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._play()
        except TimeoutError:
            raise MusterError(f"the run did not end within {TIMEOUT_SECONDS} s") from None
        path = Folder(self._swarm.home(OLD_VALIDATOR)).database
        with closing(Database(path, read_only=True)) as database:
            decided = database.decided(0, self._rounds)
        since_upgrade = {r.digest: r.body for r in decided if r.body.round > self._before}
        self._check_code()
        self._check_states([record.body for record in decided])
        self._check_credit(list(since_upgrade.values()))
        self._check_votes(since_upgrade)

    async def _play(self) -> None:
        swarm, text = self._swarm, Path(sysconfig.get_path("stdlib"), "_pydecimal.py")
        recipe = swarm.recipe(text, self._rounds, data={"held_out": 32, "sequence_length": 64})
        async with swarm.running(recipe):
            await self._start(swarm.daemons, self._release)
            for number in range(1, self._rounds + 1):
                if number == self._before + 1:
                    await self._upgrade(number)
                await swarm.play(number)
                for uid in swarm.daemons:
                    require(swarm.alive(uid), f"UID {uid} exited in round {number}")
                    require(not swarm.events(uid, "void"), f"round {number} is void")
                print(f"Round {number} is decided.", flush=True)
            await swarm.finish()
            for uid in swarm.daemons:
                await self._require_clean_exit(uid)

    async def _start(self, uids: list[int], code: Path) -> None:
        for uid in uids:
            self._swarm.seats[uid].environment = {"PYTHONPATH": f"{code}{os.pathsep}{self._hook}"}
        await self._swarm.start_all(uids)

    async def _upgrade(self, number: int) -> None:
        """The miner is stopped with an update committed, which the new code has to deliver."""
        swarm = self._swarm
        await swarm.until(
            lambda: any(event["round"] == number for event in swarm.events(NEW_MINER, "committed"))
        )
        for uid in UPGRADED:
            if process := swarm.seats[uid].process:
                process.terminate()
            await self._require_clean_exit(uid)
        await self._start(list(UPGRADED), ROOT)
        print(f"Validator {NEW_VALIDATOR} and miner {NEW_MINER} are upgraded.", flush=True)

    async def _require_clean_exit(self, uid: int) -> None:
        process = self._swarm.seats[uid].process
        assert process
        status = await asyncio.to_thread(process.wait)
        require(status == 0, f"UID {uid} exited with {status}")

    def _check_code(self) -> None:
        for uid in self._swarm.daemons:
            lines = (self._swarm.home(uid) / "output.txt").read_text().splitlines()
            ran = [line.removeprefix(_ORIGIN) for line in lines if line.startswith(_ORIGIN)]
            trees = [self._release, ROOT] if uid in UPGRADED else [self._release]
            wanted = [str(tree / "node/__init__.py") for tree in trees]
            require(ran == wanted, f"UID {uid} ran {ran}, and not {wanted}")
        print("Each node ran the code that it was meant to.")

    def _check_states(self, records: list[Record]) -> None:
        swarm, states = self._swarm, self._swarm.states()
        require(len(records) == self._rounds, f"only {len(records)} rounds are on record")
        for record in records:
            for uid in swarm.daemons:
                held = states[record.round].get(uid)
                require(held == record.state, f"UID {uid} lacks the state of round {record.round}")
        for uid in UPGRADED:
            require(not swarm.events(uid, "restored"), f"UID {uid} had to download a state")
        print(f"All {len(swarm.daemons)} nodes held one state in all {len(records)} rounds.")

    def _check_credit(self, records: list[Record]) -> None:
        verdicts = {record.round: record.entries[NEW_MINER].verdict for record in records}
        for number, verdict in verdicts.items():
            cause = f"the upgraded miner's verdict in round {number} is {verdict.reason}"
            require(verdict.status == "SUCCESS", cause)
        first = records[0]
        committed = self._swarm.events(NEW_MINER, "committed")
        stored = next(event["manifest"] for event in committed if event["round"] == first.round)
        require(
            first.entries[NEW_MINER].finding.manifest == stored,
            "the upgraded miner did not deliver the update that release 1 had committed",
        )
        credit = sum(verdict.credit for verdict in verdicts.values())
        require(credit, "the upgraded miner earned nothing")
        print(f"The upgraded miner earned {credit:,} tokens of credit.")

    def _check_votes(self, records: dict[str, Record]) -> None:
        """A validator that first votes otherwise and then gives in does not count as agreeing."""
        swarm = self._swarm
        for digest, record in records.items():
            for uid in swarm.uids("validator"):
                votes = [
                    e["record"] for e in swarm.events(uid, "voted") if e["round"] == record.round
                ]
                cause = f"validator {uid} voted for {votes} in round {record.round}, not {digest}"
                require(votes == [digest], cause)
        hotkey = swarm.keys[NEW_VALIDATOR].hotkey
        proposed = [record.round for record in records.values() if record.signer == hotkey]
        checked = [record.round for record in records.values() if record.signer != hotkey]
        summary = f"proposed the records of rounds {proposed}, and checked those of {checked}"
        require(
            proposed and checked,
            f"the upgraded validator {summary}. It must do both: raise --after, or change --seed",
        )
        print(f"The upgraded validator {summary}. All votes agree.")
