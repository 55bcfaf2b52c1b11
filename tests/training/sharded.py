"""Run under torchrun: takes the steps of `exercise` as one sharded miner, and saves the results."""

import sys
from pathlib import Path

import numpy as np

from node.protocol.spec import LoraSpec, TrainingSpec
from node.training import losses

BATCHES = np.random.default_rng(0).integers(0, 256, (3, 5, 17))
CASES = {"muon": None, "adamw": None, "lora": LoraSpec(rank=3)}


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


if __name__ == "__main__":
    from node.training import ranks

    folder, device, losses.CHUNK_LOGITS = Path(sys.argv[1]), ranks.join(False), 7 * 256
    trainers = {
        case: ranks.ShardedTrainer(ranks.load_sharded(folder, device, lora, False), *settings(case))
        for case, lora in CASES.items()
    }
    for case, trainer in trainers.items():
        if trainer.model.leads:
            np.savez(folder / case, **exercise(trainer))
            trainer.dismiss()
        else:
            trainer.obey()
