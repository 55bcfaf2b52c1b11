"""Pay and standing as the chain moves UIDs about: swaps, newcomers and eviction."""

import pytest

from node.chain.keys import Key
from node.devnet.sim.world import cast
from node.observe.events import Judged, Void
from tests.support import reasons, succeeded


async def swap(w, actor):
    """As an operator would: stop the node, swap its hotkey, and start it in the same folder."""
    await w.crash(actor)
    old, actor.key = actor.key, Key.from_phrase(f"after {actor.key.hotkey}")
    w.chain.ledger.swap(old.hotkey, actor.key.hotkey)
    w.promises.enrol(actor.key.hotkey, actor.honest, actor.stake)
    await w.chain.reached(w.chain.ledger.head + 1)
    w.start(actor)


def test_a_swap_keeps_an_honest_miners_pay_and_a_cheats_ban(world):
    w = world("validator", "validator", "miner", "miner", "malformed", rounds=7)
    validator, _, steady, honest, cheat = w.actors

    async def script():
        w.start()
        await w.chain.reached(w.round(4).tally + 2)
        for actor in (honest, cheat):
            await swap(w, actor)
        await w.finished(9)

    w.play(script())
    assert not validator.seen(Void) and succeeded(honest)[-3:] == [5, 6, 7]
    assert [reasons(cheat)[number] for number in (5, 6, 7)] == ["banned"] * 3
    standings = validator.participant.follower.head.standings
    assert standings[honest.key.hotkey].credit == sum(e.credit for e in honest.seen(Judged))
    assert honest.seen(Judged)[-1].weight == pytest.approx(steady.seen(Judged)[-1].weight, abs=0.05)
