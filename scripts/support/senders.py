"""Miners for scripts/bench-large, which add noise in place of training: `full` or `light`."""

import sys
from pathlib import Path

import numpy as np

from node.cli.common import run_async
from node.config.sources import load_config
from node.daemon import process
from node.daemon.assembly import Conduct, Equipment
from node.daemon.equipment import data_access, equip
from node.exchange.state import State
from node.following.sources import Sources
from node.miner.local_model import LocalModel
from node.miner.round import Miner
from node.protocol.head import Head
from node.protocol.record import Record
from node.protocol.wire import Signed
from node.publishing import archive

SIZE = 1e-4


class Full(LocalModel):
    """The real model, and no backward pass: gradients and optimizer state would be on the GPU."""

    def learn(self, batch, rate):
        if not self.steps:
            self.trainer.optimizer_state = dict
            for parameter in self.trainer.model.parameters.values():
                for rows in parameter.data.split(256):
                    rows.add_(rows.new_empty(rows.shape).uniform_(-SIZE, SIZE))
        return 1.0


class Light(LocalModel):
    def learn(self, batch, rate):
        return 1.0

    def submit(self, round_number):
        self.trainer.held = self.state.weights
        return super().submit(round_number)

    def encode(self, exchange, change):
        random, scales = (
            np.random.default_rng([self.head.round, *self.signer.hotkey.encode()]),
            b"\x00\x38\xa0\x38",
        )
        groups = [size // 68 for size in exchange.sizes]
        return [scales * count + random.bytes(64 * count) for count in groups], self.residual


class Weightless:
    micro_batch = 1
    optimizer_state = dict

    def weights(self):
        return self.held

    def set_weights(self, weights):
        pass

    shift_weights = set_weights


class NeverApplies(Miner):
    """Takes its share of each all-reduce, and then goes on from the record without its state."""

    async def next_state(self, record: Signed[Record], sources: Sources) -> State:
        if (step := self.follower.begin_next_state(record)).needs_aggregate:
            await self.all_reduce.fill(step.aggregate, self.run.round(record.body.round + 1).commit)
        return self.follower.state

    async def adopt(self, record: Signed[Record], state: State) -> None:
        self.follower.head = Head(self.run, record)


def without_weights(folder, run_id, allocator):
    """Zeros take neither memory nor disk, and this miner never checks its state."""
    run, state = read_genesis(folder, run_id, allocator)
    return run, State.at_rest(state.layout, np.zeros(state.layout.size, np.float32), allocator)


def lightly(config, validator, run, genesis, verify):
    corpus = data_access(config, None).for_run(run, config.folder / "genesis")
    return Equipment(genesis, corpus, Weightless())


settings, parts = load_config(Path(sys.argv[-1])), (Conduct(Full), equip)
if sys.argv[1] == "light":
    read_genesis, archive.read_genesis = archive.read_genesis, without_weights
    parts = Conduct(Light, miner=NeverApplies), lightly
run_async(process.serve(settings, False, *parts), False)
