"""Run under torchrun: a sharded miner rests for longer than its patience, and then a rank hangs."""

import sys
from datetime import timedelta
from pathlib import Path
from time import sleep

from node.training import ranks
from tests.training.sharded import BATCHES, settings

PATIENCE = 5


def hang(*_):
    sleep(3600)


if __name__ == "__main__":
    model = ranks.load_sharded(Path(sys.argv[1]), ranks.join(False), None, False)
    trainer = ranks.ShardedTrainer(model, *settings("muon"))
    trainer.try_pass(BATCHES[0])
    trainer.limit_waits(timedelta(seconds=PATIENCE))
    if model.leads:
        sleep(PATIENCE + 2)
        trainer.set_optimizer_state({})
        print("rested", flush=True)
        trainer.step(BATCHES[0], 1e-3)
    else:
        setattr(trainer, sys.argv[2], hang)
        trainer.obey()
