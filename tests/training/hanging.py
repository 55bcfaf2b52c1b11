"""Run under torchrun: a sharded miner rests for longer than its patience, and then a rank hangs."""

import sys
from pathlib import Path
from time import sleep

from node.training import ranks, rendezvous
from tests.training.sharded import BATCHES, settings

PATIENCE = 5


def hang(*_):
    sleep(3600)


if __name__ == "__main__":
    team, _ = rendezvous.join(False, has_hotkey=True)
    model = ranks.load_sharded(Path(sys.argv[1]), team, None, False)
    trainer = ranks.ShardedTrainer(team, model, *settings("muon"))
    trainer.try_pass(BATCHES[0])
    if model.leads:
        team.limit_waits(PATIENCE)
        sleep(PATIENCE + 2)
        trainer.set_optimizer_state({})
        print("rested", flush=True)
        trainer.step(BATCHES[0], 1e-3)
    else:
        setattr(trainer, sys.argv[2], hang)
        trainer.obey()
