"""Plays small runs with release 1's daemons, and stops them mid-round.

The `node` imported here is release 1's, so its modules may no longer exist in this tree.
"""

import shutil
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from node.devnet.reference import amended
from node.devnet.swarm import Seat, Swarm
from node.roles.archive import fetch_checkpoint
from node.store.history import checkpoints
from support.stored_runs import MINER, MODEL, VALIDATOR

LAST_DECIDED = 10
"""The runs are stopped in the next round, once the miners have committed their updates."""
ROUNDS = LAST_DECIDED + 2


@dataclass(frozen=True)
class Scenario:
    """One stored run: how its spec differs from the usual one, and who else takes part."""

    spec: dict[str, Any]
    text: str = "argparse.py"
    """The module of Python's standard library that it trains on."""
    others: tuple[str, ...] = ()
    void_round: int | None = None
    config: dict[str, Any] = field(default_factory=dict)


SCENARIOS = {
    "2bit": Scenario({}, others=("miner", "wrong-data", "malformed", "absent"), void_round=4),
    "thin": Scenario(
        {"exchange": {"codec": "thin"}, "scoring": {"grace_rounds": ROUNDS}}, others=("miner",)
    ),
    # It adapts the model that the 2bit run trained. Its vectors go into files of their own, as
    # those of a large model do.
    "lora": Scenario(
        {
            "model": {"config": None, "pretrained": "../2bit/checkpoint", "tokenizer": "bytes"},
            "lora": {"rank": 8, "modules": ["q_proj", "v_proj", "up_proj", "down_proj"]},
            "training": {"optimizer": "adamw", "warmup_steps": 0},
            "exchange": {"piece_size": 1024},
        },
        text="calendar.py",
        config={"storage": {"vector_mb": 0}},
    ),
    # Its newest checkpoint is two rounds older than its last decided state.
    "between": Scenario({"checkpoint_every": 4}, others=("miner", "malformed")),
}


async def play(scenario: Scenario, folder: Path) -> None:
    """Leave in `folder` a run whose miner has an update that is committed, but not yet judged."""
    folder.mkdir()
    shutil.copy(Path(sysconfig.get_path("stdlib"), scenario.text), folder / "data.txt")
    config = {"data": "../../data.txt", **scenario.config}
    # The other nodes never come back, so they leave no address on chain for anyone to dial.
    passing = config | {"hub": {"repo": ""}, "p2p": {"inbound": False}}
    seats = [Seat("validator", config), Seat("miner", config)]
    swarm = Swarm(folder, seats + [Seat(kind, passing) for kind in scenario.others], seed=0)
    usual = {
        "name": folder.name,
        "checkpoint_every": LAST_DECIDED,
        "model": {"config": MODEL},
        # In a model this small, the proof shows work only after many steps on few tokens each.
        "data": {"path": "data.txt", "sequence_length": 16, "held_out": 128},
        "training": {"learning_rate": 0.005, "inner_steps": 60, "batch_size": 2},
        "scoring": {"samples": 120, "grace_rounds": 2},
        "exchange": {"piece_size": 4096},
    }
    async with swarm.running(swarm.recipe(folder, ROUNDS, **amended(usual, scenario.spec))):
        await swarm.start_all()
        for number in range(1, LAST_DECIDED + 1):
            if number == scenario.void_round:
                await _play_without_the_validator(swarm, number)
            else:
                await swarm.play(number)
        await swarm.until(lambda: _is_ready_to_stop(swarm))
        for uid, name in ((VALIDATOR, "checkpoint"), (MINER, "miner_checkpoint")):
            repo = swarm.repo(uid)
            newest = max(checkpoints(swarm.run.id, await swarm.hub.tags(repo)))
            await fetch_checkpoint(swarm.hub, repo, swarm.run, newest, folder / name)


async def _play_without_the_validator(swarm: Swarm, number: int) -> None:
    process = swarm.seats[VALIDATOR].process
    assert process
    process.terminate()
    await swarm.until(lambda: process.poll() is not None)
    await swarm.play(number)
    await swarm.start_all([VALIDATOR])


def _is_ready_to_stop(swarm: Swarm) -> bool:
    committed = [event["round"] for event in swarm.events(MINER, "committed")]
    published = all(swarm.events(uid, "published") for uid in (VALIDATOR, MINER))
    return published and LAST_DECIDED + 1 in committed
