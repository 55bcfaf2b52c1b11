"""Ways to cheat on an update. Each is an honest miner's local model with one part replaced."""

from functools import cached_property

import numpy as np

from node.data.corpus import Batch
from node.exchange.exchange import Exchange
from node.exchange.layout import Vector, layer_of
from node.exchange.vectors import Ranged
from node.miner.local_model import LocalModel
from node.protocol.draws import draw
from node.protocol.messages import steps_in
from node.protocol.units import NORM_UNIT


class Cheat(LocalModel):
    """The base of all cheats.

    It is honest until a subclass replaces `learn`, `batch` or `forge`.
    """

    effort = 1.0
    """The least compute that this cheat needs, as a share of an honest miner's."""

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(draw(2**64, self.signer.hotkey))

    def encode(self, exchange: Exchange, change: Ranged) -> tuple[list[bytes], Vector]:
        return self.forge(exchange, change[0 : len(change)])

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        return super().encode(exchange, change)

    @property
    def begins_an_update(self) -> bool:
        submitted = self.submission.manifest.body.claim if self.submission else ()
        return self.steps == steps_in(submitted)

    def noise(self, norm: float) -> Vector:
        values = self.random.standard_normal(self.state.layout.size, np.float32)
        return values * np.float32(norm / np.linalg.norm(values))

    @property
    def plausible_norm(self) -> float:
        if self.head.norm:
            return self.head.norm / NORM_UNIT
        training = self.run.spec.training
        return float(
            0.1 * training.learning_rate * np.sqrt(training.inner_steps * self.state.layout.size)
        )


class Idler(Cheat):
    """Claims every step, and takes none."""

    effort = 0.0

    def learn(self, batch: Batch, rate: float) -> float:
        return 0.0


class Noise(Idler):
    """Sends random values of a plausible size."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        return super().forge(exchange, self.noise(self.plausible_norm))


class Malformed(Noise):
    """Sends pieces that are one byte short."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        pieces, residual = super().forge(exchange, change)
        return [piece[:-1] for piece in pieces], residual


class EmptyPiece(Noise):
    """Sends a first piece of no bytes."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        pieces, residual = super().forge(exchange, change)
        return [b"", *pieces[1:]], residual


class NotANumber(Noise):
    """Sends a first piece that is full of NaN."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        pieces, residual = super().forge(exchange, change)
        return [b"\xff" * len(pieces[0]), *pieces[1:]], residual


class Copier(Idler):
    """Sends a peer's update with noise added."""

    loot: Vector | None = None

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        if self.loot is None:
            return super().forge(exchange, self.noise(self.plausible_norm))
        return super().forge(
            exchange, self.loot + self.noise(0.1 * float(np.linalg.norm(self.loot)))
        )


class Replay(Cheat):
    """Trains for one round, and sends that update ever after."""

    effort = 0.0
    _first: tuple[list[bytes], Vector] | None = None

    def learn(self, batch: Batch, rate: float) -> float:
        return 0.0 if self._first else super().learn(batch, rate)

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        self._first = self._first or super().forge(exchange, change)
        return self._first


class Scaled(Cheat):
    """Trains, and then multiplies the update by `factor`."""

    factor = 100.0

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        return super().forge(exchange, change * np.float32(self.factor))


class Flipped(Cheat):
    """Trains, and then reverses the update's sign."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        return super().forge(exchange, -change)


class WrongData(Cheat):
    """Trains on data that it was not assigned."""

    def batch(self, block_hash: str, counters: range) -> Batch:
        return super().batch(block_hash[::-1], counters)


class Lazy(Cheat):
    """Takes a third of the steps that it claims."""

    effort = 1 / 3

    def learn(self, batch: Batch, rate: float) -> float:
        return 0.0 if self.steps % 3 else super().learn(batch, rate)


class Truncated(Cheat):
    """Trains on the first half of every sequence."""

    effort = 1 / 2

    def learn(self, batch: Batch, rate: float) -> float:
        return super().learn(batch[:, : batch.shape[1] // 2 + 1], rate)


class Cropped(Cheat):
    """Trains on one half of every sequence, drawn anew for each."""

    effort = 1 / 2

    def learn(self, batch: Batch, rate: float) -> float:
        half = (batch.shape[1] - 1) // 2
        starts = self.random.integers(2, size=(len(batch), 1)) * half
        return super().learn(np.take_along_axis(batch, starts + np.arange(half + 1), 1), rate)


class Strided(Cheat):
    """Trains on a quarter of the tokens, in short runs from all over each sequence."""

    effort = 1 / 4

    def learn(self, batch: Batch, rate: float) -> float:
        length = batch.shape[1] - 1
        run = max(1, length // 16)
        starts = range(int(self.random.integers(3 * run)), length - run + 1, 4 * run)
        return super().learn(np.concatenate([batch[:, at : at + run + 1] for at in starts]), rate)


class Thinned(Cheat):
    """Takes every step, on three quarters of its batch."""

    effort = 3 / 4

    def learn(self, batch: Batch, rate: float) -> float:
        return super().learn(batch[: max(1, len(batch) * 3 // 4)], rate)


class Rider(Copier):
    """Adds one step on a fifth of its assigned data to an accomplice's update."""

    effort = 1 / 5
    _batches: tuple[Batch, ...] = ()

    def learn(self, batch: Batch, rate: float) -> float:
        self._batches = (batch,) if self.begins_an_update else (*self._batches, batch)
        if len(self._batches) == max(1, self.run.spec.training.inner_steps // 5):
            self.trainer.set_optimizer_state({})
            self.trainer.step(np.concatenate(self._batches), rate)
        return 0.0

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        if self.loot is not None and change.any():
            change = self.loot + change * np.float32(
                np.linalg.norm(self.loot) / np.linalg.norm(change)
            )
        return Cheat.forge(self, exchange, change)


class Shaper(Cheat):
    """Trains honestly, and adds noise as large as its update to spoil its peers' mean."""

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        return super().forge(exchange, change + self.noise(float(np.linalg.norm(change))))


class Coaster(Cheat):
    """Trains in every other round, and sends the same update again in between."""

    effort = 1 / 2
    _last: tuple[list[bytes], Vector] | None = None

    def learn(self, batch: Batch, rate: float) -> float:
        return 0.0 if self._last else super().learn(batch, rate)

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        sent = self._last or super().forge(exchange, change)
        self._last = None if self._last else sent
        return sent


class Overfit(Cheat):
    """Takes one huge step on all of its assigned data."""

    _batches: tuple[Batch, ...] = ()

    def learn(self, batch: Batch, rate: float) -> float:
        self._batches = (batch,) if self.begins_an_update else (*self._batches, batch)
        if len(self._batches) < self.run.spec.training.inner_steps:
            return 0.0
        self.trainer.set_optimizer_state({})
        batches, self._batches = self._batches, ()
        return super().learn(np.concatenate(batches), rate * len(batches) * 2)


class HeadOnly(Cheat):
    """Sends only what lies outside the layers, which needs no backward pass through them."""

    effort = 1 / 3

    def forge(self, exchange: Exchange, change: Vector) -> tuple[list[bytes], Vector]:
        for name, values in self.state.layout.views(change).items():
            if layer_of(name) is not None:
                values[...] = 0
        return super().forge(exchange, change)
