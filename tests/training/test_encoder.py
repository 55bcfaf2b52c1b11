import numpy as np
import pytest
import torch

from node.exchange.exchange import Exchange, Part
from node.exchange.layout import Layout
from node.exchange.state import State
from node.protocol.spec import ExchangeSpec
from node.protocol.units import FACTOR_UNIT
from node.training.encoder import DeviceEncoder
from tests.exchange.test_exchange import noise
from tests.training.test_trainer import CUDA

SIZE = 20_077


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("codec", ["2bit", "thin"])
def test_a_device_and_the_host_reach_the_same_state_and_residual(codec, device):
    engine = Exchange(ExchangeSpec(codec=codec, piece_size=8192), SIZE)
    scales = np.float32(10) ** np.repeat(np.arange(-42, 4, dtype=np.float32), 500)[-SIZE:]

    def rounds(encoder):
        state = State.at_rest(Layout((("w", (SIZE,)),)), noise(9, SIZE))
        residual = np.zeros(SIZE, np.float32)
        for change in (noise(0, SIZE) * scales, noise(1, SIZE), np.round(noise(2, SIZE) / 3)):
            pieces, residual = engine.encode(change, residual, encoder)
            parts = ([Part(FACTOR_UNIT, FACTOR_UNIT, piece)] for piece in pieces)
            state = engine.step(state, [engine.reduce(*pair) for pair in enumerate(parts)])
            yield pieces, residual.tobytes(), state.digest

    assert list(rounds(DeviceEncoder(torch.device(device)))) == list(rounds(None))
