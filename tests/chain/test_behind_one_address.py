"""A whole run over the link to a real node, on a subnet like a public one, on virtual time."""

import asyncio
import random
from contextlib import AsyncExitStack
from itertools import pairwise

import pytest

from node.chain.connection import Connection
from node.chain.subtensor import SubtensorChain
from node.config.schema import P2pConfig
from node.devnet.rate_limit import RateLimit
from node.observe.events import Judged, Trouble, Void
from node.protocol.schedule import Schedule
from tests.chain.runtime_node import RuntimeNode
from tests.sim import network
from tests.sim import world as simulation
from tests.sim.world import cast

pytestmark = pytest.mark.downloads
ROUNDS, TEMPO = 5, 460


def test_six_nodes_share_one_request_a_second_and_are_paid_as_explained(
    world, monkeypatch, tmp_path, record_property
):
    random.seed(0)
    default = Schedule(start_block=20).model_dump()
    nodes = cast(*["validator"] * 3, *["miner"] * 3)
    # Trusted miners earn exactly what they claim, so any work that the chain costs them shows.
    scoring = {"trusted": [actor.key.hotkey for actor in nodes[3:]]}
    w = world(*nodes, lag=2, rounds=ROUNDS, schedule=default, scoring=scoring)
    w.folder(nodes[5]).path.mkdir()
    (paused := w.folder(nodes[5]).paused).touch()
    w.chain.ledger.change(tempo=TEMPO, commit_reveal=True)
    node, limit = RuntimeNode(w.chain, monkeypatch, tmp_path), RateLimit(1)
    node.limit = limit
    actors = {actor.key.hotkey: actor for actor in w.actors}
    connections = {hotkey: Connection([f"ws://{a.name}"]) for hotkey, a in actors.items()}

    def real_chain(shared, link, hotkey):
        return SubtensorChain(connections[hotkey], 1, w.run.id, actors[hotkey].key)

    monkeypatch.setattr(simulation, "SimChain", real_chain)
    for module in (simulation, network):  # Their own timeout is for blocks of one second.
        monkeypatch.setattr(module, "TIMEOUT", P2pConfig().timeout)

    async def script():
        totals = []
        async with AsyncExitStack() as stack:
            for connection in connections.values():
                await stack.enter_async_context(connection)
            w.start()
            for number in range(1, ROUNDS + 2):
                await w.chain.reached(w.round(number).opens)
                if number == 2:
                    paused.unlink()
                totals.append({name: sent.total() for name, sent in node.requests.items()})
            await w.finished(ROUNDS + 2)
        await w.chain.reached((w.chain.final // TEMPO + 2) * TEMPO)
        await asyncio.sleep(0)
        return totals

    totals = w.play(script(), block_time=lambda: 12)
    for actor in w.actors:
        assert not actor.seen(Void) and not actor.seen(Trouble)
        most = max(b[actor.name] - a[actor.name] for a, b in pairwise(totals))
        record_property(f"most requests of {actor.name} in a round, refused ones too", most)
        assert most < 100 and node.dials[actor.name] == 1
    paid = [neuron.incentive for neuron in w.chain.subnet(w.chain.final).neurons]
    assert paid == pytest.approx([a.seen(Judged)[-1].weight for a in w.actors], abs=1e-4)
    assert paid == pytest.approx([0, 0, 0, 5 / 14, 5 / 14, 4 / 14], abs=1e-4)
