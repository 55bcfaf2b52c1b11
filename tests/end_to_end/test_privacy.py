"""Real daemons in a private run, on a devnet that listens beyond loopback."""

import shutil
import tomllib

import tomli_w

from node.rehearsal.swarm import GENESIS_REPO, Seat, Swarm
from tests.support import STDLIB

SMALL = {
    "data": {"held_out": 8, "sequence_length": 32},
    "training": {"inner_steps": 2, "warmup_steps": 0},
    "scoring": {"samples": 8},
}


async def test_every_repo_is_private_and_a_blocked_miner_is_put_out(tmp_path):
    data = shutil.copy(STDLIB / "bisect.py", tmp_path / "data.txt")
    swarm = Swarm(tmp_path, [Seat("validator"), Seat("miner"), Seat("miner")], 0, fork=True)
    recipe = swarm.recipe(data, 3, owner=swarm.owner.hotkey, **SMALL)
    async with swarm.running(recipe, "--on-demand", "--host", "0.0.0.0"):
        await swarm.start_all()
        await swarm.play(1)

        spec, said = tmp_path / "run.toml", tmp_path / "said.txt"
        blocked = {"blocked": [swarm.keys[2].hotkey]}
        spec.write_text(tomli_w.dumps(tomllib.loads(spec.read_text()) | blocked))
        amend = swarm.children.fork(
            ["amend", spec, "--config", tmp_path / "owner.toml", "-y"], said
        )
        await swarm.until(lambda: amend.poll() is not None)
        assert amend.returncode == 0, said.read_text()
        await swarm.until(lambda: not swarm.alive(2))
        await swarm.finish()

        assert [seat.process.returncode for seat in swarm.seats] == [0, 0, 78]
        assert "host has withdrawn" in (swarm.home(2) / "output.txt").read_text()
        assert [record.round for record in swarm.records()] == [1, 2, 3, 4]
        repos = GENESIS_REPO, swarm.repo(0), swarm.repo(1)
        assert [await swarm.hub.is_private(repo) for repo in repos] == [True] * 3
