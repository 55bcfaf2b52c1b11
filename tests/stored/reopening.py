"""Opens the runs that earlier releases stored, and starts their devnet and daemons again.

Each archive in `fixtures/release_N/` holds a run of twelve rounds, which that release played. It
was stopped in round 11, after the miners had committed their updates:

    devnet/             the chain, and the Hub with all that was published
    nodes/0, nodes/1    the folders of the validator and of one miner
    owner.toml, owner/  the owner's config and key, if the run has an owner
    checkpoint/         the newest agreed checkpoint
    miner_checkpoint/   that miner's own checkpoint
    run.toml, data*     the run spec as its owner last wrote it, and the training data

Release 2's runs, and release 1's `between`, were stopped between two checkpoints. Release 2's
`2bit` has a mix, a ban, a rollback, a void round and four amendments, of which one lies ahead.

The fixtures are never made again. `git log -- scripts/make-fixtures` leads to what made them.
"""

import asyncio
import io
import json
import lzma
import os
import shutil
import tomllib
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

import tomli_w

from node.chain.connection import Connection
from node.cli.main import run
from node.protocol.run import Run
from node.rehearsal.swarm import Seat, Swarm

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(f"{f.parent.name}/{f.name.partition('.')[0]}" for f in FIXTURES.glob("*/*.tar.xz"))
VALIDATOR, MINER = 0, 1
PUBLISHED_REPO = "uid-0/model"
LAST_ROUND = 12


def muster(*arguments):
    """What a command prints. It runs in this process, which then imports torch only once."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = run(list(map(str, arguments)))
    assert status == ("the plan has" in errors.getvalue()), errors.getvalue()
    return output.getvalue()


def failure(*arguments):
    """The exit code and the message of a command that is meant to fail."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        return run(list(map(str, arguments))), errors.getvalue()


def data_of(folder):
    """An unpacked run's local data, as its validator's config names it."""
    config = folder / "nodes/0/config.toml"
    return (config.parent / tomllib.loads(config.read_text())["data"]).resolve()


def muster_json(*arguments):
    return json.loads(muster(*arguments, "--json"))


@cache
def said_by_release_2(name):
    """What `answers.py` got from release 2's commands."""
    return json.loads(lzma.decompress((FIXTURES / "answers.json.xz").read_bytes()))[name]


def unpack(name, folder):
    shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", folder)
    return folder


class StoredRun:
    """An unpacked run whose devnet is up. The chain stands still unless a method advances it.

    The methods block, because commands start event loops of their own and so cannot be called
    from a coroutine.
    """

    def __init__(self, swarm, runner):
        self.swarm, self.wait_for = swarm, runner.run
        self._chain = Connection([swarm.address])
        self._earlier_events = {}

    def config(self, uid):
        return self.swarm.home(uid) / "config.toml"

    @property
    def network(self):
        return "--network", self.swarm.address

    @property
    def published(self):
        return "--repo", PUBLISHED_REPO, *self.network

    def start_daemons(self, event="started", **environment):
        """The stored configs name the port that the devnet had then, so the address is replaced."""
        for uid, seat in enumerate(self.swarm.seats):
            seat.environment = {"MUSTER_NETWORK": self.swarm.address, **environment}
            self._earlier_events[uid] = len(self._log(uid))
        self.wait_for(self._chain.head())  # A connected client holds an on-demand chain.
        for uid in self.swarm.daemons:
            self.swarm.start(uid)
        self.await_daemons(event)

    def await_daemons(self, event):
        def all_have_logged():
            assert all(map(self.swarm.alive, self.swarm.daemons)), "a daemon has exited"
            return all(self.new_events(uid, event) for uid in self.swarm.daemons)

        self.wait_for(self.swarm.until(all_have_logged))

    def _log(self, uid):
        self.swarm.events(uid, "started")  # This reads the new lines of the file.
        return self.swarm.seats[uid].events

    def new_events(self, uid, name=None):
        """What a node has logged since it was started again."""
        events = self._log(uid)[self._earlier_events[uid] :]
        return [event for event in events if name in (None, event["event"])]

    def migrate(self, uid=VALIDATOR):
        """As the owner, if the run has one. Its stored config names no data."""
        owner = self.swarm.folder / "owner.toml"
        config = owner if owner.exists() else self.config(uid)
        with patch.dict(os.environ, MUSTER_DATA=str(data_of(self.swarm.folder))):
            return muster_json("migrate", "--config", config, *self.network, "--yes")

    def name_run(self, uid, made):
        values = tomllib.loads(self.config(uid).read_text())
        named = {"run": {"repo": made["repo"], "id": made["run"]}}
        self.config(uid).write_text(tomli_w.dumps(values | named))

    def decide_the_first_round(self):
        """Stops in the second, once the miner has committed an update for it."""
        spec = self.swarm.home(VALIDATOR) / "genesis/muster/run.json"
        self.wait_for(self._chain.wait(Run.read(spec.read_bytes()).round(1).tally))

        def caught_up():
            assert all(map(self.swarm.alive, (VALIDATOR, MINER))), "a daemon has exited"
            committed = [event["round"] for event in self.new_events(MINER, "committed")]
            return 2 in committed and self.new_events(VALIDATOR, "judged")

        self.wait_for(self.swarm.until(caught_up))

    def finish(self):
        """Let the chain go, and return the daemons' exit codes at the end of the run."""
        self.release_chain()
        return [seat.process.wait() for seat in self.swarm.seats]

    def release_chain(self):
        self.wait_for(self._chain.close())


@contextmanager
def reopened(name, folder):
    swarm = Swarm(unpack(name, folder), [Seat("validator"), Seat("miner")], seed=0)
    with asyncio.Runner() as runner:
        try:
            runner.run(swarm.start_devnet("--port", 0, "--on-demand"))
            stored = StoredRun(swarm, runner)
            try:
                yield stored
            finally:
                stored.release_chain()
        finally:
            runner.run(swarm.children.stop())
