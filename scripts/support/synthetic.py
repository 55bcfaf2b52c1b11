"""A run without a model, for measuring the exchange. All but training and losses is the daemon's.

As a program, it is such a daemon. It takes one step for each byte that arrives in the pipe `go`
in its folder, and writes to `times` when its training was done and its new weights were in place.
"""

import sys
import time
from pathlib import Path

import numpy as np

from node.chain.keys import verify
from node.cli.common import run_async
from node.config.sources import load_config
from node.daemon import process
from node.daemon.assembly import Conduct, Equipment
from node.exchange.layout import Layout
from node.exchange.state import State
from node.exchange.vectors import DEFAULT_ALLOCATOR, Computed, Ranged, parts, strides
from node.miner.training import Training
from node.proof.judge import Judge
from node.protocol.spec import ExchangeSpec
from tests.sim import toy

LAYERS = 8
SCHEDULE = {"start_block": 1, "train_blocks": 90, "deliver_blocks": 2, "slots": 1, "slot_blocks": 2}


def create(folder, size, validators, codec="2bit"):
    share = size // LAYERS
    sizes = [share] * (LAYERS - 1) + [size - share * (LAYERS - 1)]
    layout = Layout(tuple((f"layers.{n}.weight", (length,)) for n, length in enumerate(sizes)))
    state = State.at_rest(layout, np.random.default_rng(0).standard_normal(size, np.float32))
    changes = {
        "rounds": 1000,
        "checkpoint_every": 1000,
        "training": {"inner_steps": 1},
        "exchange": ExchangeSpec(codec=codec).model_dump(),
        "scoring": {"grace_rounds": 1000, "samples": 8},
        "schedule": SCHEDULE | {"lead_blocks": 1},
    }
    return toy.create(folder, toy.corpus(), validators, Flat(), state, **changes)


class Flat:
    """Every loss is 1, and costs nothing."""

    def measure(self, weights, batch):
        return np.ones((len(batch), batch.shape[1] - 1), np.float32)

    def starting_losses(self, batch):
        return self.measure(None, batch)

    def losses_along(self, step, scales, batch):
        return [self.measure(None, batch) for _ in scales]

    def study(self, band, calibration, decoys):
        self._decoys = len(decoys)

    def scores(self, assigned, directions):
        return np.zeros((len(assigned) + self._decoys, 2, 1, len(directions)))

    def load(self, weights, halfway):
        pass

    def release(self):
        pass


class Drifter:
    """A step adds noise to weights that are held as a model's are."""

    micro_batch = 1

    def __init__(self, size, seed):
        self._weights, self._random = np.empty(size, np.float32), np.random.default_rng(seed)

    def weights(self):
        copy = DEFAULT_ALLOCATOR.blank(len(self._weights))
        copy[:] = self._weights
        return copy

    def set_weights(self, weights):
        for where, values in parts(weights, slice(0, len(weights))):
            self._weights[where] = values

    def shift_weights(self, change: Ranged) -> None:
        self.set_weights(Computed(len(change), lambda where: self._weights[where] + change[where]))

    def step(self, batch, rate):
        for where in strides(len(self._weights)):
            self._weights[where] += self._random.standard_normal(where.stop - where.start, "f") / 99
        return 1.0

    def optimizer_state(self):
        return {}

    def set_optimizer_state(self, tensors):
        pass


class Timed(Drifter):
    def __init__(self, size, folder):
        super().__init__(size, int(folder.name))
        self._folder = folder

    def note(self, what):
        with (self._folder / "times").open("a") as file:
            print(what, time.monotonic(), file=file)

    def set_weights(self, weights):
        super().set_weights(weights)
        self.note("placed")

    def step(self, batch, rate):
        await_go(self._folder)
        super().step(batch, rate)
        self.note("ready")
        await_go(self._folder)
        self.note("trained")
        return 1.0


class Late(Training):
    """Trains in the last block that it may, so that no idle blocks fall into the time measured."""

    async def await_start(self, until):
        await self.chain.wait(until - 1)


def await_go(folder):
    with (folder / "go").open("rb", buffering=0) as pipe:
        pipe.read(1)


def equip(config, validator, run, genesis, _):
    corpus, size = toy.corpus(), genesis.layout.size
    if not validator:
        return Equipment(genesis, corpus, Timed(size, config.folder))
    return Equipment(genesis, corpus, None, Judge(corpus, Flat(), verify))


if __name__ == "__main__":
    settings = load_config(Path(sys.argv[-1]))
    run_async(
        process.serve(settings, "validator" in sys.argv, Conduct(training=Late), equip), False
    )
