"""A miner that starts in the middle of a round."""

from node.observe.events import Judged


def test_a_miner_that_starts_too_late_for_a_round_is_not_told_to_start(world):
    w = world("validator", "miner", "miner", rounds=2)
    *early, late = w.actors

    async def script():
        w.start(*early)
        await w.chain.reached(w.round(1).shared)
        w.start(late)
        await w.finished(4)

    w.play(script())
    missed, following, _ = late.seen(Judged)
    assert (missed.reason, following.status) == ("silent", "SUCCESS")
    assert "To do: Normal for the round in which a node starts." in missed.explanation
