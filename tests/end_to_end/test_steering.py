"""Real daemons under an owner: a partner joins, the data changes, and all move to the next run."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import tomllib

import tomli_w

from node.config.sources import load_config
from node.rehearsal import reference
from node.rehearsal.processes import ONE_THREAD
from node.rehearsal.swarm import Seat, Swarm
from node.store.folder import Folder
from tests.support import STDLIB, torchrun
from tests.support import muster as command_line

SMALL = {
    "data": {"held_out": 8, "sequence_length": 32},
    "training": {"inner_steps": 2, "warmup_steps": 0},
    "scoring": {"samples": 8},
}


async def test_a_partner_under_torchrun_follows_new_data_and_then_the_successor(tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(STDLIB / "bisect.py", data / "old.txt")
    follows = {"run": {"follow_successor": True}}  # Both have only the old data of their own.
    seats = [Seat("validator", follows), Seat("miner", follows)]
    swarm = Swarm(tmp_path, seats, 0, fork=True)
    owner, spec = ("--config", tmp_path / "owner.toml"), tmp_path / "run.toml"
    partner = tmp_path / "miner.toml"

    async def muster(*arguments, code=0, **environment):
        (output := tmp_path / "said.txt").unlink(missing_ok=True)
        child = swarm.children.fork(arguments, output, environment)
        await swarm.until(lambda: child.poll() is not None)
        assert child.returncode == code, output.read_text()
        return output.read_text()

    def edit(**changes):
        spec.write_text(tomli_w.dumps(reference.amended(tomllib.loads(spec.read_text()), changes)))

    def partners(name):
        log = Folder(tmp_path / "miner-state").log
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]

    recipe = swarm.recipe(data / "old.txt", 3, owner=swarm.owner.hotkey, **SMALL)
    async with swarm.running(recipe):
        await muster("invite", *owner, "--out", tmp_path / "invite")
        wallet = "--wallet-path", tmp_path / "wallets"
        joining = asyncio.ensure_future(
            muster("join", tmp_path / "invite", "--config", partner, "--follow-successor", *wallet)
        )
        await swarm.until(lambda: partner.exists() or joining.done())
        await swarm.connection.wait_for_writes()  # The chain makes no block unless we ask for it.
        await joining
        shutil.copy(STDLIB / "colorsys.py", data / "new.txt")
        edit(rounds=4, data={"path": str(data / "new.txt")})
        assert "from round 3" in await muster("amend", spec, *owner, "--yes")

        await swarm.start_all()
        command, ranks = ["miner", "--config", partner], [*torchrun(2), "--no-python"]
        daemon = swarm.children.start(command, tmp_path / "partner.txt", ONE_THREAD, ranks)
        await swarm.until(lambda: partners("started"))
        for number in (1, 2, 3):
            await swarm.play(number)
        late = swarm.seats[1].process  # This miner is down when the run ends.
        late.terminate()
        await swarm.until(lambda: late.poll() is not None)
        await swarm.play(4)
        await swarm.connection.close()
        await swarm.until(lambda: partners("lingering") and swarm.events(0, "lingering"))
        *verdicts, closing = partners("judged")
        assert [event["status"] for event in verdicts] == ["SUCCESS"] * 4
        assert closing["closing"] and closing["credit"] > 0
        copies = load_config(partner).data
        said = await muster("audit", *owner, "--repo", swarm.repo(0), "--data", copies)
        assert "4 of 4 rounds judge the same again" in said
        assert "1 amendments are the owner's" in said
        # An A100 would idle in this run, which is a problem.
        said = await muster("plan", *owner, "--repo", swarm.repo(0), "--gpu", "A100", code=1)
        assert "4 rounds and 8 steps" in said

        edit(name="next", rounds=50)
        host = load_config(owner[1]).hub.token.get_secret_value()
        where = "--repo", "owner/next", "--network", swarm.address, "--json"
        made = await muster("genesis", spec, *where, MUSTER_HUB__TOKEN=host)
        following = json.loads(made.splitlines()[-1])["run"]
        settings = tomllib.loads(owner[1].read_text()) | {"data": str(data / "new.txt")}
        owner[1].write_text(tomli_w.dumps(settings))
        await muster("successor", *owner, "--run-repo", "owner/next", "--run-id", following)
        await swarm.until(lambda: len(partners("judged")) > 5)
        swarm.start(1)
        await swarm.until(lambda: swarm.events(1, "started")[-1]["run"] == following)

        assert partners("started")[-1]["run"] == following and daemon.poll() is None
        assert load_config(partner).run.id == following
        first = "--repo", "owner/genesis", "--network", swarm.address
        assert "which is complete: up to round 4" in await muster("ledger", *first)
        earlier = tmp_path / "miner-state" / "earlier-runs" / swarm.run.id[:12]
        assert {"genesis", "state.safetensors", "store.sqlite"} <= {
            p.name for p in earlier.iterdir()
        }
        await swarm.until(lambda: partners("judged")[-1]["status"] == "SUCCESS")


async def test_an_owner_rewinds_to_a_round_that_has_no_checkpoint(tmp_path):
    swarm = Swarm(tmp_path, [Seat("validator"), Seat("miner")], 0, fork=True)
    owner = "--config", tmp_path / "owner.toml"

    async def muster(*arguments):
        child = swarm.children.fork(arguments, output := tmp_path / f"{arguments[0]}.txt")
        await swarm.until(lambda: child.poll() is not None)
        assert child.returncode == 0, output.read_text()
        return output.read_text()

    changes = SMALL | {"owner": swarm.owner.hotkey, "checkpoint_every": 2}
    async with swarm.running(swarm.recipe(STDLIB / "bisect.py", 3, **changes)):
        await swarm.start_all()
        for number in (1, 2):
            await swarm.play(number)
        await swarm.until(lambda: swarm.events(0, "published"))
        said = await muster("amend", tmp_path / "run.toml", *owner, "--rewind", 1, "--yes")
        assert "from round 5" in said and "rewind to round 1" in said
        for number in range(3, 8):
            await swarm.play(number)
        await swarm.finish()
        said = await muster("audit", *owner, "--repo", swarm.repo(0))
    assert "round 5 rewinds the run to the model of round 1" in said
    records, states = swarm.records(), swarm.states()
    assert [record.learned for record in records] == [1, 2, 3, 3, 1, 2, 3, 3]
    assert states[5] == states[1] and set(states[8].values()) == {records[-1].state}


def test_the_demo_follows_its_owners_amendments(tmp_path):
    spec, owner = tmp_path / "run.toml", ("--config", tmp_path / "owner.toml", "--yes")
    options = [
        "--dir",
        tmp_path,
        "--miners",
        "1",
        "--rounds",
        "2",
        "--data",
        STDLIB / "argparse.py",
    ]
    command = [sys.executable, "-m", "node", "demo", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            assert any(line.startswith("Starting") and "daemons" in line for line in demo.stdout)
            demo.send_signal(signal.SIGSTOP)  # The chain waits for it, so round 1 stays open.
            written = tomllib.loads(spec.read_text())
            spec.write_text(tomli_w.dumps(written | {"paused": True, "rounds": 3}))
            assert "rounds: 2 -> 3" in command_line("amend", spec, *owner).stdout
            changes = {"rounds": 3, "schedule": {"train_blocks": 70}}
            spec.write_text(tomli_w.dumps(reference.amended(written, changes)))
            assert "paused: true -> false" in command_line("amend", spec, *owner, "--at", 4).stdout
            demo.send_signal(signal.SIGCONT)
            said = demo.stdout.read()
            assert demo.wait() == 0
        finally:
            demo.kill()
    assert "amendment 2, from round 4: paused: true -> false; schedule.train_blocks" in said
    summary = json.loads((tmp_path / "summary.json").read_text())
    paused = [played["reasons"]["1"] == "run_rests" for played in summary["rounds"]]
    assert paused == [False, False, True, False]
    assert "after round 4 of 4" in (tmp_path / "checkpoint" / "README.md").read_text()
    assert summary["checkpoint_source"]["tag"].endswith(".4.0")
