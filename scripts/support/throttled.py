"""A miner that scripts/bench-goodput starts in place of `python -m node`.

It trains as usual, and then waits until each sequence has taken the seconds in the file `seconds`.
So one machine can stand for devices of several speeds, and what each could have done is known.
"""

import sys
import time
from pathlib import Path

from node.cli.common import run_async
from node.config.schema import NodeConfig
from node.config.sources import load_config
from node.daemon import equipment, process
from node.daemon.assembly import Conduct, Equipment
from node.data.corpus import Batch
from node.exchange.state import State
from node.protocol.run import Run
from node.protocol.wire import Verify


def equip(config: NodeConfig, validates: bool, run: Run, start: State, verify: Verify) -> Equipment:
    made = equipment.equip(config, validates, run, start, verify)
    assert made.trainer
    seconds, full_speed = float((config.folder / "seconds").read_text()), made.trainer.step

    def step(batch: Batch, rate: float) -> float:
        due = time.monotonic() + seconds * len(batch)
        loss = full_speed(batch, rate)
        time.sleep(max(0, due - time.monotonic()))
        return loss

    made.trainer.step = step
    return made


if __name__ == "__main__":
    run_async(process.serve(load_config(Path(sys.argv[-1])), False, Conduct(), equip), False)
