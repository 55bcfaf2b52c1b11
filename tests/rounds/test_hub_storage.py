"""A validator that bounds its repo by deleting old aggregates."""

import asyncio

import pytest

from node.config.schema import HubConfig
from node.data.opening import DataAccess
from node.observe.events import Applied, Restored, Trouble
from node.protocol.errors import Unavailable
from node.results.audit_run import Audit
from node.results.published import Published
from node.store import history
from tests.sim.adapters import SimHub
from tests.sim.network import Link
from tests.sim.world import cast


def test_deleting_aggregates_needs_checkpoints_that_stand_for_them():
    with pytest.raises(ValueError, match="needs keep_checkpoints"):
        HubConfig(keep_aggregates=False)


def test_without_old_aggregates_a_newcomer_catches_up_and_an_audit_needs_another_repo(world):
    actors = cast("validator", "validator", "miner", "miner")
    actors[0].config = {"hub": {"keep_checkpoints": 1, "keep_aggregates": False}}
    w, newcomer = world(*actors, rounds=12, checkpoint_every=3), actors[3]
    bounded, whole = "validator-0/model", "validator-1/model"

    async def script():
        actors[1].link.hub_up = False
        actors[1].config = {"storage": {"keep_rounds": 20}}
        w.start(*actors[:3])
        await w.chain.reached(w.round(11).commit)
        w.start(newcomer)
        await w.chain.reached(w.round(12).commit)
        actors[1].link.hub_up = True
        await w.finished(16)

    w.play(script())
    files = w.repos[bounded]["main"]
    assert history.rounds_with(w.run.id, history.AGGREGATE, files) == [10, 11, 12]
    assert history.rounds_with(w.run.id, history.RECORD, files) == list(range(1, 14))
    assert [event.round for event in newcomer.seen(Restored)] == [9] and not newcomer.seen(Trouble)
    assert newcomer.seen(Applied)[-1].state == actors[0].seen(Applied)[-1].state

    async def audit(*repos):
        said, published = [], Published(SimHub(w.repos, Link()), w.run, w.root / str(len(repos)))
        await published.add(repos)
        await Audit(published, said.append).replay(DataAccess(None, None))
        return "\n".join(said)

    with pytest.raises(Unavailable, match=r"1\.aggregate\.safetensors is not published"):
        asyncio.run(audit(bounded))
    assert "bit for bit" in asyncio.run(audit(bounded, whole))
