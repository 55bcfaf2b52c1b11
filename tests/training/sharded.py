"""Run under torchrun: takes the steps of `exercise` as one sharded miner, and saves the results."""

import os
import sys
from pathlib import Path

import numpy as np
import torch

from node.protocol.spec import LoraSpec, TrainingSpec
from node.training import losses
from node.training.model import layers_of
from scripts.support.counting import Counting

BATCHES = np.random.default_rng(0).integers(0, 256, (3, 5, 17))
CASES = {"muon": None, "adamw": None, "lora": LoraSpec(rank=3)}
"""With adamw, the ranks have no room to keep the whole model through a step."""


def settings(case):
    spec = TrainingSpec(batch_size=5, optimizer="muon" if case == "muon" else "adamw")
    return spec, 4, False, case == "adamw"


def exercise(trainer):
    size = trainer.model.layout.size
    trainer.set_weights(np.random.default_rng(1).normal(0, 0.05, size).astype(np.float32))
    seen = [trainer.step(batch, 1e-3) for batch in BATCHES[:2]]
    trainer.shift_weights(np.random.default_rng(2).normal(0, 0.01, size).astype(np.float32))
    saved = trainer.optimizer_state()
    trainer.set_optimizer_state({})
    trainer.set_optimizer_state(saved)
    seen.append(trainer.step(BATCHES[2], 1e-3))
    return {"losses": seen, "weights": trainer.weights(), **trainer.optimizer_state()}


def run_out_of_memory(trainer):
    """This rank's first pass fails in a later layer, and its next try in a backward pass."""
    failures = ["forward", "backward"]

    def fail(when):
        if failures[:1] == [when]:
            raise torch.OutOfMemoryError(failures.pop(0))

    def watch(module, arguments, output):
        fail("forward")
        if output.requires_grad and output.shape[1] > 2:
            output.register_hook(lambda _: fail("backward"))

    layers_of(trainer.model.module)[1].mlp.register_forward_hook(watch)


def count_collectives(trainer):
    """Of a step, and of one in which each rank makes three times as many passes."""
    counts = []
    for rows in (4, 12):
        with Counting() as counting:
            trainer.step(BATCHES.reshape(15, -1)[:rows], 1e-3)
        counts.append(counting.counts["collectives"])
    return counts


if __name__ == "__main__":
    from node.training import ranks, rendezvous
    from node.training import trainer as trainers
    from node.training.team import Order

    folder, losses.CHUNK_LOGITS = Path(sys.argv[1]), 7 * 256
    team, _ = rendezvous.join(False, has_hotkey=sys.argv[2] == "hotkey")
    for case, lora in CASES.items():
        trainers.free_memory = lambda *_, case=case: 0 if case == "adamw" else 10**9
        model = ranks.load_sharded(folder, team, lora, False)
        trainer = ranks.ShardedTrainer(team, model, *settings(case))
        if model.leads:
            found = exercise(trainer) | {"micro_batch": trainer.micro_batch}
            np.savez(
                folder / f"{sys.argv[2]}-{case}", **found, collectives=count_collectives(trainer)
            )
            team.order(Order.LEAVE)
        else:
            if team.rank == team.size - 1:
                run_out_of_memory(trainer)
            trainer.obey()
    os._exit(0)  # As muster does. gloo's threads can abort a normal exit.
