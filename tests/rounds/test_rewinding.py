"""An owner takes a simulated run back to an earlier round."""

import asyncio

import pytest

from node.data.opening import DataAccess
from node.observe.events import Applied, Recorded
from node.protocol.errors import ConfigError, Malformed
from node.protocol.head import REWIND_ROUNDS
from node.protocol.record import Record
from node.protocol.sizing import Course
from node.protocol.wire import seal, unseal
from node.results.audit_run import Audit
from node.results.published import Published
from node.store import history
from tests.sim.adapters import SimHub
from tests.sim.network import Link
from tests.sim.owner import KEY, Owner
from tests.support import troubles, when

NODES = [*["validator"] * 3, "miner", "miner"]


def steer(w, act, during=None, last=14):
    """The owner acts early in round 4, so that its amendment holds from round 6."""

    async def script():
        w.start()
        await when(w, w.actors[0], Applied, round=3)
        await asyncio.sleep(5)
        await act(Owner(w))
        if during:
            await during()
        await w.finished(last)

    w.play(script())
    return {event.record.round: event.record for event in w.actors[0].seen(Recorded)}


def audit(w, scratch):
    said = []

    async def check():
        published = Published(SimHub(w.repos, Link()), w.run.on(Course()), scratch)
        await published.add(["validator-0/model"])
        await (audit := Audit(published, said.append)).replay(DataAccess(None, None))
        await audit.checkpoints()

    asyncio.run(check())
    return said


@pytest.mark.parametrize("number", [0, 2])
def test_a_rewind_brings_back_the_model_and_keeps_all_credit(world, tmp_path, number):
    w = world(*NODES, owner=KEY.hotkey, rounds=5)  # The run would end just before it holds.
    records = steer(w, lambda owner: owner.rewind(lambda _: number, {}))
    earlier, rewound = records.get(number, w.run.spec.genesis), records[6]
    assert (rewound.outcome, rewound.learned) == ("rewound", number)
    assert (rewound.state, rewound.loss) == (earlier.state, earlier.loss)
    *_, last = records.values()
    assert (last.round, last.learned) == (12 - number, 5)
    assert [last.standings[a.key.hotkey].credit for a in w.actors[3:]] == [(10 - number) * 256] * 2
    assert {actor.participant.follower.state.digest for actor in w.actors} == {last.state}
    assert f"round 6 rewinds the run to the model of round {number}" in audit(w, tmp_path)


def test_a_run_can_be_rewound_and_ended_at_once(world):
    w = world(*NODES, owner=KEY.hotkey)
    records = steer(w, lambda owner: owner.rewind(lambda _: 1, {"ended": True}))
    assert (max(records), records[6].state) == (6, records[1].state)
    assert f"{w.run.id[:12]}.6.0" in w.repos["validator-0/model"]


@pytest.mark.parametrize("uid", [2, 3])
@pytest.mark.parametrize("fault", ["down", "without the Hub"])
def test_a_node_that_misses_the_rewind_gets_its_state(world, uid, fault):
    w = world(*NODES, owner=KEY.hotkey, rounds=5)
    actor = w.actors[uid]
    w.promises.disturb(actor.key.hotkey, w.round(5).opens, w.round(9).tally)

    async def miss():
        await w.chain.reached(w.round(5).commit)
        if fault == "down":
            await w.crash(actor)
        else:
            actor.link.hub_up = False
        await when(w, w.actors[0], Applied, round=7)
        assert fault == "down" or actor.seen(Applied, round=6)
        actor.link.hub_up = True
        w.start()

    *_, last = steer(w, lambda owner: owner.rewind(lambda _: 2, {}), miss).values()
    assert (last.round, actor.participant.follower.state.digest) == (10, last.state)


def test_a_rewind_whose_state_nobody_can_get_lapses(world):
    w = world(*NODES, owner=KEY.hotkey, rounds=6)

    async def name_a_missing_state(owner):
        rewind = w.actors[0].participant.follower.head.as_rewind()
        owner.amend({}, rewind=rewind)

    outcomes = [record.outcome for record in steer(w, name_a_missing_state).values()]
    assert outcomes == ["applied"] * 5 + ["empty"] * REWIND_ROUNDS + ["applied", "empty"]
    assert "rewinding" in [event.task for event in w.actors[0].events if event.name == "trouble"]
    assert ".3.0" in troubles(w.actors[0])


def test_the_audit_names_a_rewind_to_what_never_was(world, tmp_path):
    w = world(*NODES, owner=KEY.hotkey, rounds=5)

    async def cheat(owner):
        await when(w, w.actors[0], Applied, round=4)
        rewind = w.actors[0].participant.follower.head.as_rewind()
        owner.amend({"rounds": 7}, rewind=rewind.model_copy(update={"learned": 6}))

    steer(w, cheat)
    with pytest.raises(Malformed, match="rewinds to a model that is not that of round 4"):
        audit(w, tmp_path)


def test_the_owner_believes_no_record_that_is_off_the_decided_line(world):
    w = world(*NODES, owner=KEY.hotkey, rounds=4)

    async def forge(owner):
        files = w.repos["validator-0/model"]["main"]
        place = history.path(w.run.id, 1, history.RECORD)
        forged = unseal(Record, files[place], None).body.model_copy(update={"state": "0" * 64})
        files[place] = seal(forged, w.actors[0].key).raw
        with pytest.raises(Malformed, match="does not follow"):
            await owner.rewind(lambda _: 1, {})
        with pytest.raises(ConfigError, match="nothing to undo"):
            await owner.rewind(lambda head: head.round, {})

    assert "rewound" not in {record.outcome for record in steer(w, forge).values()}
