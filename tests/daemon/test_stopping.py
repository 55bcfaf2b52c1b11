"""SIGTERM lets a validator cast a vote that it is working on, within a bound."""

import asyncio
import signal

import pytest

from node.daemon.stopping import Stopping
from node.observe.events import Entered, Finishing, Phase, Trouble, Voted
from tests.support import when


def stopped(world, kind, phase, signals, timeout=240):
    """Signal a simulated node as it enters a phase. Returns what it did until it could go."""
    w = world("validator", "validator", "validator", "miner", rounds=3)

    async def script():
        stoppings = {actor: Stopping(timeout) for actor in w.actors}
        w.watchers.append(lambda actor, event: stoppings[actor](event))
        w.start()
        await when(w, w.actors[0], Entered, round=2, phase=Phase.DELIVERING)
        actor = next(actor for actor in w.actors if actor.kind == kind)
        waiting = asyncio.ensure_future(stoppings[actor].signalled(actor.events.append))
        await when(
            w, actor, Entered, round=2 + (phase in (Phase.SYNCING, Phase.PROBING)), phase=phase
        )
        before = len(actor.events)
        for number in signals:
            stoppings[actor].receive(number)
        assert await waiting == signals[0].name
        return [type(event) for event in actor.events[before:]]

    return w.play(script())


@pytest.mark.parametrize("phase", [Phase.JUDGING, Phase.VOTING])
def test_a_validator_casts_its_vote_and_then_goes(world, phase):
    did = stopped(world, "validator", phase, [signal.SIGTERM])
    assert Finishing in did and did[-2:] == [Voted, Entered]


def test_the_wait_is_bounded(world):
    assert stopped(world, "validator", Phase.JUDGING, [signal.SIGTERM], 3) == [Finishing, Trouble]


def test_a_second_signal_ends_the_wait(world):
    assert stopped(world, "validator", Phase.VOTING, [signal.SIGTERM] * 2) == [Finishing]


@pytest.mark.parametrize(
    ("kind", "phase", "number"),
    [
        ("validator", Phase.VOTING, signal.SIGINT),
        ("validator", Phase.SYNCING, signal.SIGTERM),
        ("validator", Phase.PROBING, signal.SIGTERM),
        ("miner", Phase.SYNCING, signal.SIGTERM),
    ],
)
def test_otherwise_a_node_goes_at_once(world, kind, phase, number):
    assert not {Finishing, Voted} & set(stopped(world, kind, phase, [number]))
