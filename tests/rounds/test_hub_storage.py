"""A validator that bounds its repo by deleting old aggregates."""

import asyncio

import pytest

from node.config.schema import HubConfig
from node.data.opening import DataAccess
from node.observe.events import Applied, Restored, Trouble, Voted
from node.protocol.errors import Unavailable
from node.protocol.head import Head
from node.publishing import round_files
from node.results.audit_record import updates_in
from node.results.audit_run import Audit
from node.results.published import Published
from node.store import history
from tests.sim.adapters import SimHub
from tests.sim.network import Link
from tests.sim.world import cast
from tests.support import play_through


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


def test_a_rounds_updates_are_published_in_shards_and_read_as_one(world, monkeypatch):
    monkeypatch.setattr(round_files, "MEGABYTE", 1000)
    actors = cast("validator", "miner", "miner", "miner")
    actors[0].config = {"hub": {"publish_updates": True, "keep_checkpoints": 1}}
    w = world(*actors, rounds=4, checkpoint_every=2, shard_mb=1)
    play_through(w)
    files = w.repos["validator-0/model"]["main"]
    shards = history.files_of_updates(w.run.id, files)
    assert list(shards) == [3, 4] and len(shards[4]) > 3
    assert all(len(files[name]) < 2000 for name in shards[4])

    async def read():
        published = Published(SimHub(w.repos, Link()), w.run, w.root / "read")
        await published.add(["validator-0/model"])
        parent, record = Head(w.run, await published.record(3)), await published.record(4)
        return updates_in(await published.updates(4), parent, record.body)

    assert len(asyncio.run(read()).manifests) == 3


def test_the_disk_budget_leaves_room_for_the_coming_round(world):
    actors = cast("validator", *["miner"] * 8)
    actors[0].config = {"storage": {"keep_rounds": 999, "max_gb": (budget := 700_000) / 1e9}}
    w, peaks = world(*actors, rounds=12, exchange={"codec": "fp32"}), []

    def measure(actor, event):
        if isinstance(event, Voted):
            peaks.append(actor.adapters.database.size() + w.folder(actor).size_without_database())

    w.watchers.append(measure)
    play_through(w)
    assert 0.8 * budget < max(peaks) <= budget
