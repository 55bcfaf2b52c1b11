"""The real roles in the simulator, when little or nothing goes wrong."""

import asyncio
import json
from collections import defaultdict

import numpy as np
import pytest

from node.chain.keys import verify
from node.data.local import LocalCorpus
from node.exchange.layout import Layout
from node.observe.events import (
    Applied,
    Committed,
    Published,
    Recorded,
    Reduced,
    Trained,
    Trouble,
    Void,
    WeightsSet,
)
from node.protocol.calls import Method, Reply, unpack
from node.protocol.errors import Refused, Unavailable
from node.protocol.messages import Manifest, steps_in
from node.protocol.units import FACTOR_UNIT
from node.protocol.wire import unseal
from node.store import history
from node.store.deny import DenyList
from tests.sim import toy
from tests.sim.network import SimTransport
from tests.sim.world import Actor, World, cast
from tests.support import play_through, play_until, reasons, succeeded, troubles, when

THREE = ["validator"] * 3


def test_a_quiet_run_has_no_trouble_and_miners_reduce_among_themselves(world):
    w = world("validator", "miner", "miner", "miner", "idle", rounds=4)
    play_through(w)
    assert not [event for actor in w.actors for event in actor.seen(Trouble)]
    for miner in w.actors[1:4]:
        assert succeeded(miner) == [1, 2, 3, 4]
        assert {(e.reduced, e.from_miners, e.from_validators) for e in miner.seen(Reduced)} == {
            (1, 2, 0)
        }
    losses = [event.loss for event in w.actors[4].seen(Applied)]
    assert losses == sorted(losses, reverse=True) and set(reasons(w.actors[4]).values()) == {
        "paused"
    }


def test_the_state_that_nodes_hold_is_a_plain_mean_of_the_updates(world):
    _, *miners = actors = cast("validator", "miner", "miner", "miner")
    w = world(*actors, rounds=1, exchange={"codec": "fp32", "outer_momentum": 0})

    async def script():
        w.start()
        await w.chain.reached(w.round(1).commit)
        local = [actor.participant.training.model.trainer.weights() for actor in miners]
        await w.finished(2)
        return local

    mean = np.mean(np.array(w.play(script()), np.float64), axis=0)
    assert abs(mean).max() > 0.01
    for actor in w.actors:
        np.testing.assert_allclose(actor.participant.follower.state.weights, mean, atol=1e-7)
    record = miners[0].seen(Recorded)[0].record
    assert [entry.verdict.factor for entry in record.accepted] == [FACTOR_UNIT // 3] * 3


def test_the_pieces_that_a_miner_sends_do_not_grow_with_the_swarm(tmp_path):
    def sent(count):
        w = World(
            tmp_path / str(count),
            0,
            cast("validator", *["miner"] * count),
            rounds=1,
            exchange={"codec": "fp32", "piece_size": 256},
        )
        sizes, miner = [], w.actors[1]

        async def script():
            w.start()
            await when(w, miner, Committed)
            handle = miner.adapters.transport.handle

            async def counting(peer, request):
                reply = await handle(peer, request)
                sizes.append(
                    len(reply.partition(b"\n")[2]) * (b'"document","sender' not in request)
                )
                return reply

            miner.adapters.transport.handle = counting
            await w.finished(2)

        w.play(script())
        return sum(sizes) / (4 * w.run.spec.genesis.parameters)

    assert (sent(3), sent(9)) == pytest.approx((2 * 2 / 3, 2 * 8 / 9))


def test_a_validator_that_trains_is_judged_like_a_miner(world):
    actors = cast(*THREE, "miner")
    actors[1].config = {"training": {"enabled": True}}
    play_through(world(*actors, rounds=4))
    assert succeeded(actors[1]) == succeeded(actors[3]) == [1, 2, 3, 4]
    assert set(reasons(actors[0]).values()) == {"validating"}


def test_overlapping_steps_count_towards_the_next_update(world):
    w = world("validator", "miner", "miner", rounds=3, training={"overlap_steps": 1})
    play_through(w)
    miner = w.actors[1]
    claim = miner.seen(Recorded)[2].record.entry(miner.key.hotkey).finding.claim
    assert succeeded(miner) == [1, 2, 3] and steps_in(claim) == 2
    # With overlap, the steps on a new state take their data from one block back.
    assert claim[0].block <= w.round(2).commit and w.round(2).tally - 1 <= claim[-1].block


def test_void_rounds_lose_no_work(world):
    w = world("validator", "miner", rounds=2)
    validator, miner = w.actors

    async def script():
        w.start()
        await when(w, miner, Applied, round=1)
        await w.crash(validator)
        await when(w, miner, Void, round=3)
        w.start(validator)
        await w.finished(6)

    w.play(script())
    assert [(e.round, e.steps) for e in miner.seen(Committed)] == [(1, 2), (2, 2), (3, 4), (4, 6)]
    assert succeeded(miner) == [1, 4] and len(miner.seen(Trained)) == 4


def test_with_no_updates_a_record_is_decided_and_no_weights_are_set(world):
    w = world("validator", "idle", rounds=3)
    play_until(w, 3)
    assert {(e.outcome, e.state) for e in w.actors[1].seen(Applied)} == {
        ("empty", w.genesis.digest)
    }
    assert not w.actors[0].seen(WeightsSet)


@pytest.mark.parametrize("overlap_steps", [0, 1])
@pytest.mark.parametrize("voids", [1, 2])
def test_work_that_is_carried_over_void_rounds_is_paid_in_full(world, overlap_steps, voids):
    w = world("validator", *["miner"] * 3, rounds=4, training={"overlap_steps": overlap_steps})
    validator, *miners = w.actors

    async def script():
        w.start()
        await when(w, miners[0], Applied, round=2)
        await w.crash(validator)
        await when(w, miners[0], Void, round=2 + voids)
        w.start(validator)
        await w.finished(8)

    w.play(script())
    standings = validator.participant.follower.head.standings
    assert [standings[each.key.hotkey].credit for each in miners] == [(4 + voids) * 256] * 3


@pytest.mark.parametrize("liar", ["censor", "slanderer", "flatterer", "forger"])
def test_a_lying_minority_changes_nothing(tmp_path, liar):
    def records(w):
        play_through(w)
        ends = [event.record for event in w.actors[0].seen(Recorded)]
        return [(r.state, r.loss, r.entries[3:]) for r in ends]

    def played_with(kind):
        actors = cast("validator", "validator", "validator", "miner", "miner", "noise")
        actors[2] = Actor(actors[2].name, kind)
        return World(tmp_path / kind, 0, actors, rounds=3)

    assert records(played_with(liar)) == records(played_with("validator"))


def test_a_dead_minority_changes_nothing_and_the_rest_set_the_same_weights(world):
    w = world(*THREE, "miner", "miner", rounds=6)

    async def script():
        w.start()
        await when(w, w.actors[0], Applied)
        await w.crash(w.actors[0])
        await w.finished(7)

    w.play(script())
    assert succeeded(w.actors[3]) == [1, 2, 3, 4, 5, 6]
    first, second = (actor.seen(WeightsSet)[-1] for actor in w.actors[1:3])
    assert first == second and first.round == 7 and set(first.weights) == {3, 4}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("malformed", ["malformed"] * 3 + ["banned"]),
        ("nan", ["non_finite"] * 3 + ["banned"]),
        ("switcher", ["not_as_committed"] * 4),
    ],
)
def test_a_bad_update_fails_and_harms_nobody(world, kind, expected):
    w = world("validator", "miner", "miner", kind, rounds=4)
    play_through(w)
    assert list(reasons(w.actors[3]).values()) == expected
    assert succeeded(w.actors[1]) == [1, 2, 3, 4]


def test_a_signed_wrong_piece_earns_a_ban_that_expires(world):
    w = world(*THREE, "miner", "miner", "bad-reducer", rounds=5, scoring={"ban_rounds": 2})
    play_through(w)
    assert [reasons(w.actors[5])[number] for number in (2, 3, 4)] == ["banned"] * 3
    assert reasons(w.actors[5])[5] == "probation" and succeeded(w.actors[3]) == [1, 2, 3, 4, 5]


def test_nobody_can_fetch_an_update_to_copy_before_the_deadline(world):
    w = world("validator", "miner", "idle", rounds=1)
    _, miner, copier = w.actors

    async def script():
        w.start()
        digest = (await when(w, miner, Committed)).manifest
        peers = copier.participant.peers
        await w.chain.reached(w.round(1).commit - 1)
        await peers.refresh()
        with pytest.raises(Refused, match="not held here"):
            await peers.call(miner.key.hotkey, Method.DOCUMENT, digest)
        await w.chain.reached(w.round(1).commit + 1)
        _, raw = await peers.call(miner.key.hotkey, Method.DOCUMENT, digest)
        assert unseal(Manifest, raw, verify).digest == digest

    w.play(script())


@pytest.mark.parametrize("by_coldkey", [False, True])
def test_a_deny_list_takes_effect_at_once_and_does_not_sway_votes(world, by_coldkey):
    w = world(*THREE, "miner", "miner", rounds=5)
    host, denied = w.actors[0], w.actors[3]
    w.chain.ledger.register(denied.key.hotkey, "coldkey", 0)

    async def script():
        w.start()
        await when(w, host, Applied)
        peer = w.chain.subnet(w.chain.final).by_hotkey[denied.key.hotkey].commitment.peer
        assert await host.participant.peers.admits(peer)
        DenyList(w.folder(host).deny).add("coldkey" if by_coldkey else denied.key.hotkey)
        assert not await host.participant.peers.admits(
            peer
        ) and not await host.participant.peers.admits("0" * 64)
        await w.finished(6)

    w.play(script())
    assert succeeded(denied) == [1, 2, 3, 4, 5]


def test_updates_over_the_cap_are_not_blamed(world):
    w = world("validator", *["miner"] * 4, rounds=3, scoring={"max_updates": 2})
    play_through(w)
    assert [sum(reasons(a)[n] == "over_cap" for a in w.actors[1:]) for n in (1, 2, 3)] == [2, 2, 2]


def test_checkpoints_carry_the_rounds_metadata(world):
    actors = cast("validator", "miner", "idle")
    actors[1].config = {"hub": {"repo": "miner/model"}}
    w = world(*actors, rounds=5)
    play_through(w)
    run = w.run.id[:12]
    assert [e.tag for e in actors[0].seen(Published)] == [f"{run}.4.0", f"{run}.5.0"]
    agreed = json.loads(w.repos["validator-0/model"][f"{run}.5.0"]["config.json"])
    own = json.loads(w.repos["miner/model"][f"{run}.4.2"]["config.json"])
    scores = {"0": "NON_PARTICIPATING", "1": "SUCCESS", "2": "NON_PARTICIPATING"}
    assert (agreed["all_reduce_scores"], agreed["last_allreduce_block"]) == (
        scores,
        w.round(5).tally,
    )
    assert (own["all_reduce_scores"], own["last_allreduce_block"]) == (scores, w.round(4).tally)
    assert agreed["inner_step"] == own["inner_step"] == 2
    assert agreed["block_list"] == own["block_list"] and own["block_list"][0] >= w.round(5).opens


@pytest.mark.parametrize(("keep", "left"), [(None, [2, 4, 6]), (1, [6])])
def test_nothing_leaves_the_hub_unless_the_operator_says_so(world, keep, left):
    actors = cast("validator", "miner")
    actors[0].config = {"hub": {"keep_checkpoints": keep, "publish_updates": True}}
    w = world(*actors, rounds=6, checkpoint_every=2)
    play_through(w)
    repo = w.repos["validator-0/model"]
    assert history.checkpoints(w.run.id, repo) == [(number, 0) for number in left]
    assert history.rounds_with(w.run.id, history.UPDATES, repo["main"])[0] == (5 if keep else 1)
    assert history.rounds_with(w.run.id, history.AGGREGATE, repo["main"]) == [1, 2, 3, 4, 5, 6]


def test_a_validators_first_checkpoint_clears_what_an_earlier_run_left(world):
    w = world("validator", "miner", rounds=2, checkpoint_every=1)
    earlier = dict.fromkeys(("muster/run.json", "adapter_config.json", "notes.txt"), b"earlier")
    repo = w.repos["validator-0/model"] = {"main": earlier, "0123456789ab.9.0": earlier}
    play_through(w)
    assert history.checkpoints(w.run.id, repo) == [(1, 0), (2, 0)]
    assert "adapter_config.json" not in repo["main"] and "notes.txt" in repo["main"]
    assert "adapter_config.json" in repo["0123456789ab.9.0"]


def test_a_short_outage_of_the_data_costs_no_round(world, monkeypatch):
    def failing_once(name):
        real, failures = getattr(LocalCorpus, name), [Unavailable("the Hub is down")]

        def call(*arguments):
            if failures:
                raise failures.pop()
            return real(*arguments)

        monkeypatch.setattr(LocalCorpus, name, call)

    failing_once("assigned")
    failing_once("sample")
    play_through(w := world("validator", "miner", rounds=2))
    assert succeeded(w.actors[1]) == [1, 2]
    assert all("the Hub is down" in troubles(actor) for actor in w.actors)


def test_a_peer_is_never_told_a_key_that_is_in_an_error(world):
    w = world("validator", "miner", rounds=1)

    async def script():
        w.start()
        await asyncio.sleep(0.01)

        async def fail(request, payload):
            raise Unavailable("chain wss://node/KEY?key=KEY: no answer")

        w.actors[0].participant.service.handlers[Method.HEARTBEAT] = fail
        await w.finished(3)

    w.play(script())
    assert "wss://node/***" in troubles(w.actors[1]) and "KEY" not in troubles(w.actors[1])


def test_two_owners_with_many_pieces_do_not_wait_on_each_other(world, monkeypatch):
    gates, call, replies = defaultdict(lambda: asyncio.Semaphore(8)), SimTransport.call, []

    async def gated(self, peer, address, request):  # As the real transport is.
        async with gates[self, peer]:
            replies.append(await call(self, peer, address, request))
            return replies[-1]

    monkeypatch.setattr(SimTransport, "call", gated)
    monkeypatch.setattr(toy, "corpus", toy.corpus.__wrapped__)  # Not into the shared cache.
    monkeypatch.setattr(toy, "TOKENS", 96)
    monkeypatch.setattr(toy, "LAYOUT", Layout((("table", (96, 96)),)))
    w = world("validator", "miner", "miner", rounds=1, exchange={"piece_size": 256})
    play_through(w)
    assert [m.seen(Reduced)[0].from_validators for m in w.actors[1:]] == [0, 0]
    assert not any(unpack(Reply, reply)[0].busy for reply in replies)
