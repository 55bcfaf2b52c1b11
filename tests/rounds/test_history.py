"""What reaches the Hub after an outage that was longer than the disk budget allows for."""

from node.observe.events import Applied
from node.store import history
from tests.sim.world import cast
from tests.support import troubles, when

ROUNDS = list(range(1, 7))


def published_after_an_outage(world, *kinds):
    actors = cast(*kinds, "miner")
    tight = actors[0]
    tight.config, tight.link.hub_up = {"storage": {"max_gb": 1e-6}}, False
    w = world(*actors, rounds=ROUNDS[-1])

    async def script():
        w.start()
        await when(w, tight, Applied, round=5)
        tight.link.hub_up = True
        await w.finished(9)

    w.play(script())
    files = w.repos["validator-0/model"]["main"]
    assert history.rounds_with(w.run.id, history.RECORD, files) == [*ROUNDS, 7]
    return history.rounds_with(w.run.id, history.AGGREGATE, files), troubles(tight)


def test_aggregates_that_had_to_be_dropped_are_fetched_again(world):
    aggregates, warnings = published_after_an_outage(world, "validator", "validator")
    assert aggregates == ROUNDS and "lacks the aggregate" not in warnings


def test_an_aggregate_that_nobody_has_any_more_is_reported_as_a_hole(world):
    aggregates, warnings = published_after_an_outage(world, "validator")
    holes = ", ".join(str(number) for number in ROUNDS if number not in aggregates)
    assert holes and f"lacks the aggregate of round {holes}, which" in warnings
