"""Tries the ways in which a GPU could do a miner's work, and keeps the faster."""

import logging
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from node.data.corpus import Batch, as_batch
from node.data.masks import as_document
from node.exchange.exchange import Encoder, Exchange
from node.failures.machine import OutOfMemory
from node.protocol.errors import printable
from node.protocol.spec import ExchangeSpec
from node.training.encoder import DeviceEncoder
from node.training.trainer import Trainer

_TRIED_PIECES = 16
_log = logging.getLogger(__name__)


def _seconds(work: Callable[[], object]) -> float:
    """The best of a few tries, of which the first also warms up."""

    def once() -> float:
        began = perf_counter()
        work()
        return perf_counter() - began

    return min(once() for _ in range(3))


def _rows(count: int, length: int) -> Batch:
    """Each holds two documents, as a run's rows do."""
    parts = np.array_split(np.zeros(length + 1, np.uint32), 2)
    return np.tile(as_batch(np.concatenate(list(map(as_document, parts)))), (count, 1))


def compile_now(trainer: Trainer, length: int) -> None:
    """So that no step will wait for the compiler."""
    trainer.model.compile()
    trainer.try_pass(_rows(trainer.micro_batch, length))


def compile_if_faster(trainer: Trainer, length: int) -> bool:
    """A model that cannot be compiled here is trained as it is."""

    def one_pass() -> None:
        trainer.try_pass(_rows(trainer.micro_batch, length))

    try:
        eager = _seconds(one_pass)
        compile_now(trainer, length)
        speed = eager / _seconds(one_pass)
        _log.info("compiled, the model trains %.2f times as fast", speed)
    except Exception as error:  # noqa: BLE001  The compiler has errors of many kinds.
        speed, reason = 0, printable(str(error).partition("\n")[0])
        _log.warning("the model is trained without compiling, which failed: %s", reason)
    if speed <= 1:
        trainer.model.uncompile()
    return speed > 1


def faster_encoder(device: torch.device, spec: ExchangeSpec) -> Encoder | None:
    """None if the host is faster, or if the device does not give the host's bytes."""
    change = np.random.default_rng(0).standard_normal(_TRIED_PIECES * spec.piece_size, np.float32)
    exchange, encoder = Exchange(spec, len(change)), DeviceEncoder(device)

    def encode(way: Encoder | None) -> tuple[list[bytes], bytes]:
        pieces, left = exchange.encode(change, change, way)
        return pieces, left.tobytes()

    try:
        faster = _seconds(lambda: encode(encoder)) < _seconds(lambda: encode(None))
        return encoder if faster and encode(encoder) == encode(None) else None
    except OutOfMemory:
        return None
