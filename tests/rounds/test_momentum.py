import numpy as np
import pytest

from node.observe.events import Applied, Recorded
from node.protocol.spec import ExchangeSpec
from node.protocol.verdicts.momentum import swarm_momentum


@pytest.mark.parametrize(
    ("settings", "shares", "momentum"),
    [
        ({}, [], 0.6),
        ({}, [5] * 4, 0.6),
        ({}, [5] * 16, 0.75),
        ({}, [1000] * 3 + [1] * 200, 0.6),
        ({}, [1] * 256, 0.9),
        ({"outer_momentum": 0}, [1] * 64, 0),
        ({"outer_momentum": 0.95}, [1] * 64, 0.95),
        ({"codec": "thin"}, [1] * 64, 0.6),
    ],
)
def test_the_momentum_follows_the_updates_that_count(settings, shares, momentum):
    assert swarm_momentum(ExchangeSpec(**settings), shares) == pytest.approx(momentum)


def test_every_node_steps_with_the_momentum_of_the_swarm(world):
    w = world("validator", "idle", *["miner"] * 9, rounds=1)

    async def script():
        w.start()
        await w.finished(2)

    w.play(script())
    assert len({actor.seen(Applied)[0].state for actor in w.actors}) == 1
    # From rest, the momentum becomes the aggregate, and the weights move by 1 + momentum times it.
    state = w.actors[1].participant.follower.state
    moved = np.linalg.norm(w.genesis.weights - state.weights) / np.linalg.norm(state.momentum)
    shares = [entry.verdict.share for entry in w.actors[0].seen(Recorded)[0].record.entries]
    expected = swarm_momentum(w.run.spec.exchange, shares)
    assert moved - 1 == pytest.approx(expected, abs=1e-3) and expected > 0.65
