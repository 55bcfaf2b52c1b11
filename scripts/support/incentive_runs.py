"""The runs behind scripts/bench-incentives: real training and the real judge, in one process."""

import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from node.chain.keys import Key
from node.daemon.startup import keep_freed_memory
from node.protocol.head import Head
from node.protocol.record import Record
from node.rehearsal import reference
from node.rehearsal.in_process import Rehearsal
from node.rehearsal.kinds import CHEATS
from node.training.devices import any_device, has_bf16

Json = dict[str, Any]
STEPS = 15
FINAL_SEQUENCES = 512
FULL = ["honest-0", "honest-1", "honest-2", "honest-3"]
THIRDS = ["slow", "split-0", "split-1", "split-2"]
SPEEDS = [1 / 4, 1 / 4, 1, 1, 4]
NO_WORK = ["noise", "copier", "replay", "wrong-data", "head-only", "flipped", "null", "intruder"]
NO_WORK += ["overclaimer", "bluffer"]
SOME_WORK = ["lazy", "truncated", "cropped", "strided", "thinned", "rider", "coaster", "overfit"]
SOME_WORK += ["scaled", "shaper", "boaster", "saboteur", "swollen", "shrunk", "faint", "repeater"]
SHORT_CHEAT = "thinned, at a third of the speed"
LARGEST_BATCH = 20
"""As a multiple of the usual one, as in llama-1b.toml."""
WIDER = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
MODELS: dict[str, Json] = {
    "reference": {},
    "wider": {"model": {"config": reference.MODEL | WIDER}, "training": {"learning_rate": 3e-3}},
    "smollm2": {
        "model": {"config": None, "pretrained": "HuggingFaceTB/SmolLM2-135M"},
        "training": {"optimizer": "adamw", "learning_rate": 5e-5, "warmup_steps": 0},
        "exchange": {"piece_size": 1 << 20},
    },
}


@dataclass(frozen=True)
class Case:
    """What one run of the benchmark is made of."""

    data: Path
    seed: int
    codec: str
    sequences: int
    steps: int
    length: int
    samples: int | None
    rounds: int
    miners: int
    model: str
    warm_up: int
    cheat: str | None
    cheats: int
    held_out: int
    only: list[str]

    def rehearsal(self, sequences: int, steps: int, **training: int) -> Rehearsal:
        torch.set_num_threads(1)
        keep_freed_memory()
        data = {"include": ["*.txt"], "held_out": self.held_out, "sequence_length": self.length}
        sizes = {"batch_size": sequences // steps, "inner_steps": steps}
        sizes["max_batch_size"] = LARGEST_BATCH * sizes["batch_size"]
        changes = {
            "data": data,
            "training": sizes | training,
            "exchange": {"codec": self.codec},
            "scoring": {"samples": self.samples} if self.samples else {},
        }
        validators = [Key.from_phrase("validator").hotkey]
        changes = reference.amended(changes, MODELS[self.model])
        rounds = max(30, self.warm_up + self.rounds)
        recipe = reference.recipe(self.data, validators, rounds, self.seed, **changes)
        with tempfile.TemporaryDirectory() as folder:
            game = Rehearsal(recipe, Path(folder), bf16=has_bf16(any_device()), seed=self.seed)
        # At these lengths, it is the quicker on a CPU.
        game.model.module.set_attn_implementation("eager")
        return game


def honest(count: int) -> list[str]:
    return [f"honest-{index}" for index in range(count)]


def play(game: Rehearsal) -> Json:
    if game.model.device.type == "cpu":
        for player in game.players.values():
            player.model.trainer.micro_batch = 16
    return noted(game, game.play())


def noted(game: Rehearsal, record: Record) -> Json:
    print(f"round {record.round}: loss {record.loss / 1e6:.4f}", file=sys.stderr, flush=True)
    entries = zip(game.players, record.entries, strict=True)
    miners = {name: entry.model_dump(mode="json") for name, entry in entries}
    return {"loss": record.loss / 1e6, "outcome": record.outcome, "miners": miners}


def play_out(game: Rehearsal, rounds: int) -> list[Json]:
    """These rounds, and the record that judges the last of them."""
    game.last_round = game.head.round + rounds
    return [*(play(game) for _ in range(rounds)), noted(game, game.close())]


def pay(case: Case) -> Json:
    """The honest four start alone. After the warm-up, everyone else joins under a new hotkey."""
    game = case.rehearsal(case.sequences, case.steps)
    for name in FULL:
        game.join(name)
    warm_up = [play(game) for _ in range(case.warm_up)]
    for name in THIRDS:
        game.join(name, speed=1 / 3)
    for name in case.only or NO_WORK + SOME_WORK:
        game.join(name, CHEATS[name])
    game.join(SHORT_CHEAT, CHEATS["thinned"], speed=1 / 3)
    return {"before": warm_up, "played": play_out(game, case.rounds)}


def loss(case: Case) -> Json:
    """Honest miners, alone or with several cheats of one kind."""
    game = case.rehearsal(case.sequences, case.steps)
    for name in honest(case.miners):
        game.join(name)
    for index in range(case.cheats if case.cheat else 0):
        game.join(f"cheat-{index}", CHEATS[case.cheat or ""])
    played = play_out(game, case.rounds)
    # The run's own held-out set is small by default, to save time in every round.
    unseen = game.corpus.draw(FINAL_SEQUENCES, "final loss", "").batch
    return {"played": played, "loss": float(game.model.measure(game.state.weights, unseen).mean())}


def sizes(case: Case) -> Json:
    """Honest miners of unequal speeds, which size their batches to match."""
    game = case.rehearsal(case.sequences, case.steps, min_batch_size=1, max_batch_size=100_000)
    for index, speed in enumerate(SPEEDS):
        game.join(f"{index}: speed {speed:g}", speed=speed)
    return {"played": play_out(game, case.rounds)}


def power(case: Case) -> Json:
    """Honest miners go from small rounds to large ones, keeping optimizers and error feedback."""
    game = case.rehearsal(4 * STEPS, STEPS, overlap_steps=0)
    for name in honest(case.miners):
        game.join(name)
    for _ in range(case.warm_up):
        play(game)

    # The learning rate stays where the warm-up has left it.
    old = game.run.spec.training
    rate = old.rate(case.warm_up * STEPS, game.run.spec.rounds)
    changes = {"batch_size": case.sequences // case.steps, "inner_steps": case.steps}
    changes |= {"learning_rate": rate, "warmup_steps": 0, "final_fraction": 1}
    changes |= {"overlap_steps": case.steps // 5, "max_batch_size": None}
    spec = game.run.spec.model_copy(update={"training": old.model_copy(update=changes)})
    game.run = replace(game.run, spec=spec)
    game.head = Head(game.run, game.head.record)
    for player in game.players.values():
        player.model.head = game.head
    return {"played": play_out(game, case.rounds)}
