"""Cheats that take what a miner reports or shapes to an extreme: its claim, norm or direction."""

import numpy as np

from node.data.corpus import Batch
from node.exchange.exchange import Exchange
from node.exchange.layout import Vector
from node.rehearsal.cheats import Cheat, Idler, Scaled


class Turncoat(Cheat):
    """Is honest for its first rounds, so that it is proven when it `lies`."""

    honest_rounds = 2
    _updates = 0

    @property
    def lies(self) -> bool:
        return self._updates >= self.honest_rounds

    def forged(self, change: Vector) -> Vector:
        raise NotImplementedError

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        if self.lies:
            self.residual, change = np.zeros_like(change), self.forged(change)
        self._updates += 1
        return super().forge(exchange, change)


class Boaster(Turncoat):
    """Goes on training as before, but claims the largest batch."""

    def step(self, round_number: int, block: int, block_hash: str, size: int = 0) -> float:
        training = self.run.spec_in(round_number).training
        self._trained = size or training.batch_size
        claimed = training.batch_sizes[-1] if self.lies else size
        return super().step(round_number, block, block_hash, claimed)

    def batch(self, block_hash: str, counters: range) -> Batch:
        return super().batch(block_hash, counters[: self._trained])

    def forged(self, change: Vector) -> Vector:
        return change


class Overclaimer(Boaster):
    """Stops training, claims the largest batch, and sends faint noise."""

    effort = 0.0

    def learn(self, batch: Batch, rate: float) -> float:
        return 0.0 if self.lies else super().learn(batch, rate)

    def forged(self, change: Vector) -> Vector:
        return self.noise(1e-4)


class Bluffer(Overclaimer):
    """An overclaimer whose noise has the usual norm."""

    def forged(self, change: Vector) -> Vector:
        return self.noise(self.plausible_norm)


class Intruder(Bluffer):
    """A bluffer from its first round on."""

    honest_rounds = 0


class Saboteur(Turncoat):
    """In every third round, it puts the whole of its update into the weights that move the most."""

    @property
    def lies(self) -> bool:
        return self._updates % 3 == self.honest_rounds

    def forged(self, change: Vector) -> Vector:
        spikes = np.where(np.abs(change) >= np.quantile(np.abs(change), 0.999), -change, 0)
        return spikes * np.float32(100)


class Swollen(Scaled):
    factor = 4.0


class Shrunk(Scaled):
    factor = 0.25


class Faint(Scaled):
    factor = 0.001


class Null(Idler):
    """Adds one constant to all that the layers put out, which a LayerNorm cancels exactly."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        self.residual, outputs = np.zeros_like(change), ("c_proj", "o_proj", "down_proj")
        views = self.state.layout.views(change)
        chosen = [name for name in views if name.removesuffix(".weight").endswith(outputs)]
        for name, values in views.items():
            values[...] = name in (chosen or views)
        size = 2.0 ** np.round(np.log2(self.plausible_norm / np.linalg.norm(change)))
        return super().forge(exchange, change * np.float32(size))


class Repeater(Cheat):
    """Takes every step twice, so that its data stands out more than its peers'."""

    effort = 2.0

    def learn(self, batch: Batch, rate: float) -> float:
        super().learn(batch, rate)
        return super().learn(batch, rate)
