"""Plays small runs with release 2's daemons, and stops them between two checkpoints.

The `node` imported here is release 2's, so its modules may no longer exist in this tree.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from node.devnet.reference import amended
from node.devnet.swarm import Seat, Swarm
from node.publishing.archive import download_checkpoint
from node.store.history import checkpoints
from support.stored_runs import MINER, MODEL, VALIDATOR

LAST_DECIDED, ROUNDS, CHECKPOINT_EVERY = 10, 12, 4
STDLIB = Path(sysconfig.get_path("stdlib"))
MIX = [
    {"path": "data/code.txt", "weight": 3, "held_out": 64},
    {"path": "data/notes.csv", "column": "body", "held_out": 32},
]


@dataclass(frozen=True)
class Scenario:
    """One stored run: how its spec differs from the usual one, and what happens in it."""

    spec: dict[str, Any]
    others: tuple[str, ...] = ()
    owned: bool = True
    amendments: dict[int, list[tuple[int, dict[str, Any]]]] = field(default_factory=dict)
    """By the round in which they are posted: the round that each asks for, and its changes."""
    void_round: int | None = None
    config: dict[str, Any] = field(default_factory=dict)


SCENARIOS = {
    # With five miners, the outer momentum is above the spec's. Round 4's step is ten times too
    # long, and is rolled back. The last amendment still lies ahead when the run is stopped.
    "2bit": Scenario(
        {"checkpoint_every": 3, "data": {"path": None, "sources": MIX}},
        others=(*["miner"] * 4, "malformed", "absent"),
        amendments={
            2: [
                (4, {"exchange": {"outer_learning_rate": 10}}),
                (5, {"exchange": {"outer_learning_rate": 0.9}}),
            ],
            6: [(8, {"data": {"sources": [MIX[0] | {"weight": 1}, MIX[1]]}})],
            8: [(13, {"training": {"learning_rate": 0.002}})],
        },
        void_round=7,
    ),
    "thin": Scenario({"exchange": {"codec": "thin"}}, others=("miner",), owned=False),
    # It adapts the model that the 2bit run trained. Its vectors go into files of their own, as
    # those of a large model do.
    "lora": Scenario(
        {
            "model": {"config": None, "pretrained": "../2bit/checkpoint", "tokenizer": "bytes"},
            "lora": {"rank": 8, "modules": ["q_proj", "v_proj", "up_proj", "down_proj"]},
            "data": {"path": "data/chats.jsonl", "sequence_length": 64, "held_out": 16},
            "training": {"optimizer": "adamw", "warmup_steps": 0},
            "exchange": {"piece_size": 1024},
        },
        config={"storage": {"vector_mb": 0}},
    ),
}


def write_data(folder: Path) -> None:
    """Code, a table and chats, all cut from Python's standard library."""
    folder.mkdir(parents=True)
    shutil.copy(STDLIB / "argparse.py", folder / "code.txt")
    lines = [line.strip() for line in (STDLIB / "calendar.py").read_text().splitlines()]
    phrases = [line.split() for line in lines if len(line.split()) > 2 and '"' not in line]
    rows = (f'{number},"{" ".join(words)}"\n' for number, words in enumerate(phrases))
    (folder / "notes.csv").write_text("id,body\n" + "".join(rows))
    chats = (
        [{"role": "user", "content": words[0]}, {"role": "assistant", "content": words[1]}]
        for words in phrases
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))


async def play(scenario: Scenario, folder: Path) -> None:
    """Leave in `folder` a run whose miner has an update that is committed, but not yet judged."""
    write_data(folder / "data")
    usual = {
        "name": folder.name,
        "checkpoint_every": CHECKPOINT_EVERY,
        "model": {"config": MODEL},
        # In a model this small, the proof shows work only after many steps on few tokens each.
        "data": {"path": "data/code.txt", "sequence_length": 16, "held_out": 128},
        "training": {"learning_rate": 0.005, "inner_steps": 60, "batch_size": 2},
        "exchange": {"piece_size": 4096},
    }
    fields = amended(usual, scenario.spec)
    data = fields["data"]["path"] or "data"
    config = {"data": f"../../{data}", **scenario.config}
    # The other nodes never come back, so they leave no repo on chain.
    seats = [Seat("validator", config), Seat("miner", config)]
    seats += [Seat(kind, config | {"hub": {"repo": ""}}) for kind in scenario.others]
    swarm = Swarm(folder, seats, seed=0, fork=True)
    fields |= {"owner": swarm.owner.hotkey} if scenario.owned else {}
    async with swarm.running(swarm.recipe(folder, ROUNDS, **fields)):
        await swarm.start_all()
        for number in range(1, LAST_DECIDED + 1):
            for first_round, changes in scenario.amendments.get(number, ()):
                await asyncio.to_thread(_amend, folder, first_round, changes)
            if number == scenario.void_round:
                await _play_without_the_validator(swarm, number)
            else:
                await swarm.play(number)
        await swarm.until(lambda: _has_committed_again(swarm))
        for uid, name in ((VALIDATOR, "checkpoint"), (MINER, "miner_checkpoint")):
            repo = swarm.repo(uid)
            newest = max(checkpoints(swarm.run.id, await swarm.hub.tags(repo)))
            await download_checkpoint(swarm.hub, repo, swarm.run, newest, folder / name)


def _amend(folder: Path, first_round: int, changes: dict[str, Any]) -> None:
    spec = folder / "run.toml"
    spec.write_text(tomli_w.dumps(amended(tomllib.loads(spec.read_text()), changes)))
    arguments = f"amend run.toml --config owner.toml --at {first_round} --yes".split()
    command = [sys.executable, "-P", "-m", "node", *arguments]
    subprocess.run(command, cwd=folder, check=True, env=os.environ)


async def _play_without_the_validator(swarm: Swarm, number: int) -> None:
    process = swarm.seats[VALIDATOR].process
    assert process
    process.terminate()
    await swarm.until(lambda: process.poll() is not None)
    await swarm.play(number)
    await swarm.start_all([VALIDATOR])


def _has_committed_again(swarm: Swarm) -> bool:
    return any(event["round"] > LAST_DECIDED for event in swarm.events(MINER, "committed"))
