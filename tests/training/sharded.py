"""Run under torchrun: takes the steps of `exercise` as one sharded miner, and saves the results."""

import sys
from pathlib import Path

import numpy as np

from node.protocol.spec import LoraSpec, TrainingSpec
from node.training import losses
from scripts.support.counting import Counting

BATCHES = np.random.default_rng(0).integers(0, 256, (3, 5, 17))
CASES = {"muon": None, "adamw": None, "lora": LoraSpec(rank=3)}
"""With adamw, the ranks have no room to keep the whole model through a step."""


def settings(case):
    spec = TrainingSpec(batch_size=5, optimizer="muon" if case == "muon" else "adamw")
    return spec, 2, False, case == "adamw"


def exercise(trainer):
    size = trainer.model.layout.size
    trainer.set_weights(np.random.default_rng(1).normal(0, 0.05, size).astype(np.float32))
    seen = [trainer.step(batch, 1e-3) for batch in BATCHES[:2]]
    saved = trainer.optimizer_state()
    trainer.set_optimizer_state({})
    trainer.set_optimizer_state(saved)
    seen.append(trainer.step(BATCHES[2], 1e-3))
    return {"losses": seen, "weights": trainer.weights(), **trainer.optimizer_state()}


def count_collectives(trainer):
    """Of a step in which each rank makes one pass, and of one in which it makes three."""
    counts = []
    for rows in (4, 12):
        with Counting() as counting:
            trainer.step(BATCHES.reshape(15, -1)[:rows], 1e-3)
        counts.append(counting.counts["collectives"])
    return counts


if __name__ == "__main__":
    from node.training import ranks
    from node.training import trainer as trainers

    folder, device, losses.CHUNK_LOGITS = Path(sys.argv[1]), ranks.join(False), 7 * 256
    for case, lora in CASES.items():
        trainers.free_memory = lambda *_, case=case: 0 if case == "adamw" else 10**9
        model = ranks.load_sharded(folder, device, lora, False)
        trainer = ranks.ShardedTrainer(model, *settings(case))
        if model.leads:
            np.savez(folder / case, **exercise(trainer), collectives=count_collectives(trainer))
            trainer.dismiss()
        else:
            trainer.obey()
