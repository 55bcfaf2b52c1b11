"""The real roles in the simulator, under one fault at a time."""

import asyncio
import gc
import shutil
import weakref
from math import nan

import numpy as np
import pytest

from node.chain.keys import verify
from node.observe.events import (
    Applied,
    Committed,
    Delivered,
    Published,
    Reduced,
    Restored,
    Synced,
    Trained,
    Void,
    Voted,
    WeightsSet,
)
from node.peers.fetcher import Fetcher
from node.protocol.calls import Method, Reply, pack
from node.protocol.errors import ConfigError, Refused, Unavailable
from node.protocol.record import Record
from node.store import history, snapshot
from tests.sim.world import Actor, cast
from tests.support import applied, play_through, reasons, succeeded, troubles, when

THREE = ["validator"] * 3


def test_nodes_that_start_in_an_outage_show_it_and_join_unaided(world):
    w = world("validator", "miner", rounds=4)
    validator, miner = w.actors

    async def script():
        miner.link.chain_up = miner.link.hub_up = validator.link.hub_up = False
        w.start(miner)
        await w.chain.reached(w.round(1).opens + 20)
        miner.link.chain_up = True
        await w.chain.reached(w.round(2).tally)
        w.start(validator)
        await when(w, validator, Applied, round=4)
        validator.link.hub_up = True
        await w.finished(7)

    w.play(script())
    assert "the chain does not answer" in troubles(miner) and "no validator is active" in troubles(
        miner
    )
    assert "503" in troubles(validator) and succeeded(miner) == [3, 4, 5, 6]


@pytest.mark.parametrize("knows", [True, False])
def test_a_miner_that_cannot_be_dialled_still_earns(world, knows):
    actors = cast(*THREE, "miner", "miner", "miner")
    actors[3].link.inbound, actors[3].config = False, {"p2p": {"inbound": not knows}}
    play_through(world(*actors, rounds=4))
    assert all(succeeded(miner) == [1, 2, 3, 4] for miner in actors[3:])
    if knows:  # It owns no piece, and the owners reach it over its own connections.
        assert {e.from_validators for miner in actors[3:] for e in miner.seen(Reduced)} == {0}


def test_a_split_network_never_has_two_states(world):
    w = world(*["validator"] * 4, "miner", "miner", rounds=3)

    async def script():
        w.start()
        await when(w, w.actors[4], Applied, round=1)
        for actor in w.actors[::2]:
            actor.link.side = 1
        await when(w, w.actors[4], Void, round=3)
        for actor in w.actors:
            actor.link.side = 0
        await w.finished(6)

    w.play(script())
    assert all(applied(actor) == [1, 4, 5] for actor in w.actors)
    assert succeeded(w.actors[4]) == succeeded(w.actors[5]) == [1, 4, 5]


def test_deadlines_follow_the_blocks_however_many_seconds_those_take(world):
    w = world(*THREE, "miner", "miner", rounds=4)
    moments = []
    w.watchers.append(lambda _, event: moments.append((event, w.chain.final)))

    async def script():
        w.start()
        await asyncio.sleep(0.01)
        for actor in w.actors:

            async def slowly(raw, commit=actor.adapters.chain.commit):
                await w.chain.reached(w.chain.final + 2)
                await commit(raw)

            actor.adapters.chain.commit = slowly
        await w.finished(5)

    # A write takes two blocks, so between one second and 20 minutes.
    w.play(script(), block_time=lambda: 600.0 if w.chain.final // 37 % 2 else 0.5)
    assert succeeded(w.actors[3]) == succeeded(w.actors[4]) == [1, 2, 3, 4]
    windows = {Committed: "opens commit", Delivered: "commit deliver", Voted: "deliver tally"}
    timed = [(event, block) for event, block in moments if type(event) in windows]
    assert len(timed) == 4 * (2 + 2) + 5 * 3
    for event, block in timed:
        first, last = (getattr(w.round(event.round), edge) for edge in windows[type(event)].split())
        assert first <= block < last, event


@pytest.mark.parametrize(
    ("uid", "phase"),
    [
        (1, Trained),
        (1, Committed),
        (1, Delivered),
        (1, Reduced),
        (1, Applied),
        (0, Voted),
        (0, Applied),
    ],
)
@pytest.mark.parametrize("delay", [0, 0.17])
def test_a_crash_at_any_phase_applies_each_round_once_and_costs_no_verdict(
    world, uid, phase, delay
):
    w = world("validator", "miner", "miner", rounds=4)

    async def script():
        w.start()
        await when(w, w.actors[uid], phase, round=2)
        await asyncio.sleep(delay)
        await w.crash(w.actors[uid])
        w.start()
        await w.finished(5)

    w.play(script())
    assert applied(w.actors[2]) == succeeded(w.actors[2]) == [1, 2, 3, 4]
    standing = w.actors[uid].participant.follower.head.standings[w.actors[1].key.hotkey]
    assert succeeded(w.actors[1]) == [1, 2, 3, 4] and standing.credit == 4 * 2 * 8 * 16


@pytest.mark.parametrize("phase", [Committed, Applied])
def test_a_restarted_miner_has_its_optimizer_its_residual_and_its_committed_update(world, phase):
    w = world("validator", "miner", rounds=3)
    miner = w.actors[1]

    async def script():
        w.start()
        name = (await when(w, miner, Committed, round=2)).manifest
        model = miner.participant.training.model
        residual = model.residual if phase is Committed else model.submission.residual
        velocity = model.trainer.optimizer_state()["velocity"]
        if phase is Applied:
            await when(w, miner, Applied)
        await w.crash(miner)
        miner.link.thawed.clear()
        w.start()
        await asyncio.sleep(0.01)
        reborn = miner.participant.training.model
        assert reborn is not model and residual.any() and np.array_equal(reborn.residual, residual)
        assert np.array_equal(reborn.trainer.optimizer_state()["velocity"], velocity)
        miner.link.thawed.set()
        await w.chain.reached(w.round(2).tally + 20)
        assert (
            w.actors[0].participant.follower.head.record.body.accepted[0].finding.manifest == name
        )

    w.play(script())


@pytest.mark.parametrize("codec", ["2bit", "thin"])
def test_a_restarted_miner_has_the_weights_that_it_submitted(world, codec):
    w = world("validator", "miner", rounds=3, exchange={"codec": codec})
    miner = w.actors[1]

    async def script():
        w.start()
        await when(w, miner, Committed, round=2)
        model = miner.participant.training.model
        change = model.state.weights - model.submission.weights
        await w.crash(miner)
        w.start()
        await asyncio.sleep(0.01)
        reborn = miner.participant.training.model
        found = reborn.state.weights - reborn.trainer.weights()
        assert reborn is not model and np.linalg.norm(found - change) < 1e-5 * np.linalg.norm(
            change
        )

    w.play(script())


def test_a_miner_killed_before_its_new_state_is_saved_applies_the_round_again(world):
    w = world("validator", "miner", "miner", rounds=4)
    miner = w.actors[1]

    async def script():
        w.start()
        await when(w, miner, Committed, round=2)
        await when(w, miner, Synced)
        assert miner.participant.follower.head.round == 2
        await w.crash(miner)
        assert (
            w.folder(miner).load_state(w.run, w.genesis.layout, miner.adapters.verify)[0].round == 1
        )
        w.start()
        await w.finished(5)

    w.play(script())
    assert applied(miner) == succeeded(miner) == [1, 2, 3, 4]


def test_a_miner_that_dies_mid_round_costs_the_others_nothing(world):
    w = world("validator", "miner", "miner", "miner", rounds=3)

    async def script():
        w.start()
        await when(w, w.actors[3], Delivered, round=2)
        await w.crash(w.actors[3])
        await w.finished(4)

    w.play(script())
    assert succeeded(w.actors[1]) == succeeded(w.actors[2]) == [1, 2, 3]
    # Its piece is fetched from a validator once, by the stand-in.
    assert sum(e.from_validators for a in w.actors[1:3] for e in a.seen(Reduced)) == 1


@pytest.mark.parametrize("hub_up", [True, False])
def test_several_latecomers_catch_up_from_the_hub_or_from_peers(world, hub_up):
    w = world("validator", "miner", "miner", "miner", rounds=16)

    async def script():
        w.start(*w.actors[:2])
        await w.chain.reached(w.round(13).commit)
        for actor in w.actors[2:]:
            actor.link.hub_up = hub_up
        w.start()
        await w.finished(17)

    w.play(script())
    assert succeeded(w.actors[1]) == list(range(1, 17))
    for actor in w.actors[2:]:
        assert [e.source for e in actor.seen(Restored)] == ["the Hub" if hub_up else "peers"]
        assert reasons(actor)[14] == "probation" and succeeded(actor) == [15, 16]


def test_catching_up_may_take_longer_than_a_round(world):
    w = world("validator", "miner", "miner", rounds=20)
    late = w.actors[2]

    async def script():
        w.start(*w.actors[:2])
        await w.chain.reached(w.round(13).opens + 5)
        w.start()
        await asyncio.sleep(0.001)
        fetch = late.adapters.hub.download

        async def slowly(repo, revision, *rest):
            await asyncio.sleep(1 if revision == "main" else 380)
            await fetch(repo, revision, *rest)

        late.adapters.hub.download = slowly
        await w.finished(21)

    w.play(script())
    assert [e.round for e in late.seen(Restored)] == [12] and applied(late) == list(range(12, 21))
    assert succeeded(late)[-2:] == [19, 20] and succeeded(w.actors[1]) == list(range(1, 21))


def test_a_run_whose_nodes_all_slept_past_the_pruning_goes_on_from_its_last_record(world):
    w = world(*THREE, "miner", rounds=5)

    async def script():
        w.start()
        await w.chain.reached(w.round(2).tally - 1)
        for actor in w.actors:
            await w.crash(actor)
        await w.chain.reached(w.round(7).opens)
        w.start()
        await w.finished(10)

    w.play(script())
    assert all(applied(actor) == [1, 2, 7, 8, 9] for actor in w.actors)


@pytest.mark.parametrize("failure", ["dies", "stalls", "lies"])
def test_another_source_takes_over_and_verified_pieces_are_kept(world, failure):
    w = world("validator", "validator", "idle", rounds=2)
    first, second, client = w.actors
    pieces, asked = [bytes([n]) * 10 for n in range(20)], []

    async def script():
        from node.protocol.wire import digest_of

        w.start()
        await when(w, client, Applied)
        for source in (first, second):
            source.adapters.database.add_pieces(pieces, 9)

            async def handle(peer, request, source=source, honest=source.adapters.transport.handle):
                asked.append(source)
                if source is first and len(asked) > 10:
                    if failure == "dies":
                        source.adapters.transport.close()
                    await asyncio.sleep(0 if failure == "lies" else 999)
                    return pack(Reply(), b"other")
                return await honest(peer, request)

            source.adapters.transport.handle = handle
        fetcher = Fetcher(w.run, client.participant.peers, client.adapters.database, verify)
        await fetcher.store_pieces(map(digest_of, pieces), [first.key.hotkey, second.key.hotkey], 9)
        assert [client.adapters.database.piece(digest_of(piece)) for piece in pieces] == pieces

    w.play(script())
    # A source that dies also takes with it the answers that were on their way.
    assert asked.count(second) == (12 if failure == "dies" else 10)


def test_hundreds_of_rounds_leave_nothing_behind(world, monkeypatch):
    monkeypatch.setattr("node.store.database.KEPT_RECORDS", 20)
    w = world("validator", "miner", "miner", rounds=999, checkpoint_every=999)

    async def usage(number):
        while w.chain.final < w.round(number).commit - 5:
            await w.chain.reached(w.chain.final + 1)
            if w.chain.final % 1000 == 0:
                await w.crash(w.actors[2])
                w.start()
        for actor in w.actors:
            actor.events.clear()
        gc.collect()
        records = sum(type(thing) is Record for thing in gc.get_objects())
        return (
            len(asyncio.all_tasks()),
            records,
            # SQLite keeps a varying number of references to cursors that are gone.
            sum(not isinstance(thing, weakref.ref) for thing in gc.get_objects()),
            w.actors[0].adapters.database.size(),
        )

    async def script():
        w.start()
        return await usage(45), await usage(245)

    early, late = w.play(script())
    assert late[:2] == early[:2] and late[2] - early[2] < 200 and late[3] < 1.2 * early[3]


def test_training_goes_on_while_the_hub_is_down_and_the_newest_checkpoint_follows(world):
    w = world("validator", "miner", rounds=10, checkpoint_every=1)
    validator = w.actors[0]

    async def script():
        w.start()
        await when(w, validator, Published)
        validator.link.hub_up = False
        await when(w, validator, Applied, round=8)
        validator.link.hub_up = True
        await w.finished(12)

    w.play(script())
    repo = w.repos["validator-0/model"]
    assert (
        succeeded(w.actors[1])
        == history.rounds_with(w.run.id, history.AGGREGATE, repo["main"])
        == list(range(1, 11))
    )
    assert [number for number, _ in history.checkpoints(w.run.id, repo)] in (
        [1, 8, 9, 10],
        [1, 9, 10],
    )


@pytest.mark.parametrize("damaged", [None, "state", "database", "path"])
def test_a_restarted_validator_sets_the_weights_of_one_that_never_stopped(world, damaged):
    w = world(*THREE, "miner", "miner", rounds=7)
    victim = w.actors[0]

    async def script():
        w.start()
        await when(w, victim, Applied, round=2)
        await w.crash(victim)
        w.promises.lost_disk(victim.key.hotkey)
        if damaged == "path":
            shutil.rmtree(w.folder(victim).path)
        elif damaged:
            path = getattr(w.folder(victim), damaged)
            path.write_bytes(path.read_bytes()[:5000])
        await w.chain.reached(w.round(5).opens)
        w.start()
        await w.finished(8)

    w.play(script())
    assert victim.seen(WeightsSet)[-1] == w.actors[1].seen(WeightsSet)[-1]
    assert victim.seen(WeightsSet)[-1].round == 8
    assert {"state": "state.safetensors", "database": "is damaged"}.get(damaged, "") in troubles(
        victim
    )


def test_a_state_that_rots_in_memory_is_noticed_and_repaired(world):
    w = world("validator", "miner", "idle", rounds=4)
    idle = w.actors[2]

    async def script():
        w.start()
        await when(w, idle, Applied, round=2)
        idle.participant.follower.state.weights[7] += 1
        await w.finished(5)

    w.play(script())
    assert "differs from the record" in troubles(idle) and applied(idle) == [1, 2, 3, 4]


def test_a_new_peer_key_keeps_the_hotkeys_standing(world):
    w = world("validator", "miner", rounds=4)
    miner = w.actors[1]

    async def script():
        w.start()
        await when(w, miner, Applied, round=2)
        await w.crash(miner)
        miner.peer_keys_lost += 1
        w.start()
        await w.finished(5)

    w.play(script())
    assert miner.participant.follower.head.standings[miner.key.hotkey].credit == 4 * 2 * 8 * 16


def test_weights_wait_for_the_first_legal_block_and_a_rejected_write_is_retried(world):
    # These rounds are shorter than the chain's limit on setting weights.
    short = {"train_blocks": 30, "share_blocks": 8, "judge_blocks": 2}
    w = world("validator", "miner", "miner", rounds=6, lag=0, schedule=short)
    validator, writes, rejections = w.actors[0], [], [1]

    async def script():
        w.start()
        await asyncio.sleep(0.001)
        chain = validator.adapters.background_chain
        submit = chain.set_weights

        async def set_weights(weights):
            if rejections and rejections.pop():
                raise Refused("Priority is too low")
            writes.append(w.chain.final)
            return await submit(weights)

        chain.set_weights = set_weights
        await w.finished(8)

    w.play(script())
    assert troubles(validator) == "setting weights: Priority is too low"
    assert set(np.diff(writes)) == {101} and validator.seen(WeightsSet)[-1].check == "read back"


def test_weights_that_the_chain_silently_drops_are_noticed(world):
    w = world("validator", "miner", rounds=3)

    async def script():
        w.start()
        await asyncio.sleep(0.001)

        async def dropped(weights):
            return weights

        w.actors[0].adapters.background_chain.set_weights = dropped
        await w.finished(5)

    w.play(script())
    assert "does not show the weights" in troubles(w.actors[0]) and not w.actors[0].seen(WeightsSet)


def test_a_miner_whose_loss_turns_nan_rolls_back_and_says_so(world):
    w = world("validator", "miner", "miner", rounds=4)
    miner = w.actors[1]

    async def script():
        w.start()
        await when(w, miner, Applied, round=1)
        miner.participant.training.model.trainer.set_optimizer_state(
            {"velocity": np.full(48 * 48, nan)}
        )
        await w.finished(5)

    w.play(script())
    assert "rolled back" in troubles(miner)
    assert reasons(miner)[2] == "no_submission" and succeeded(miner) == [1, 3, 4]


def test_a_validator_takes_only_what_was_committed_and_no_more_than_a_piece(world):
    w = world("validator", "miner", "idle", rounds=1)
    validator, miner, idle = w.actors

    async def script():
        w.start()
        await when(w, miner, Delivered)
        manifest, size = (
            miner.participant.training.model.submission.manifest,
            validator.adapters.database.size(),
        )
        attempts = [
            (miner, Method.PUT, 0, b"x" * 100_000, "larger than any piece"),
            (miner, Method.PUT, 0, b"x", "not the one that you committed"),
            (miner, Method.PUT, 99, b"x", "offer the manifest first"),
            (idle, Method.PUT, 0, b"x", "offer the manifest first"),
            (idle, Method.OFFER, 0, manifest.raw, "none committed"),
        ]
        for actor, method, index, payload, cause in attempts:
            with pytest.raises(Refused, match=cause):
                await actor.participant.peers.call(
                    validator.key.hotkey, method, manifest.digest, index, payload
                )
        assert validator.adapters.database.size() == size
        await w.finished(2)

    w.play(script())
    assert succeeded(miner) == [1]


def test_a_peer_cannot_speak_for_another_hotkey_or_steer_us_to_a_private_address(world):
    actors = cast("validator", "miner", "idle")
    actors[2].config = {"p2p": {"allow_private": False}}
    w = world(*actors, rounds=1)

    async def script():
        from node.protocol.calls import Request, unpack

        w.start()
        await when(w, actors[1], Delivered)
        peer = w.chain.subnet(w.chain.final).neurons[2].commitment.peer
        forged = pack(Request(method=Method.PIECE, sender=actors[1].key.hotkey))
        assert (
            "does not bind"
            in unpack(Reply, await actors[0].participant.service.handle(peer, forged))[0].error
        )
        with pytest.raises(Unavailable, match="refused"):
            await actors[2].participant.peers.call(actors[1].key.hotkey, Method.HEARTBEAT)

    w.play(script())


def test_a_newcomer_on_a_uid_inherits_no_weight_and_the_old_holder_stops(world):
    w = world("validator", "miner", "miner", rounds=5)
    old = w.actors[2]

    async def script():
        w.start()
        await when(w, w.actors[0], Applied, round=3)
        await w.crash(w.actors[0])
        w.actors[2] = Actor("heir", "idle")
        w.register(w.actors[2], replace=2)
        with pytest.raises(ConfigError, match="not registered"):
            await old.task
        await w.chain.reached(w.round(5).opens)
        w.start()
        await w.finished(7)

    w.play(script())
    assert w.actors[0].seen(WeightsSet)[-1].weights == {1: 1.0}


def test_a_full_disk_leaves_the_last_good_state_and_the_node_recovers(world, monkeypatch):
    w = world("validator", "miner", "miner", rounds=6)
    miner, write = w.actors[1], snapshot.write_tensors

    def full(path, *rest):
        if path.parent == w.folder(miner).path:
            raise OSError(28, "No space left on device")
        write(path, *rest)

    async def script():
        w.start()
        await when(w, miner, Applied, round=1)
        monkeypatch.setattr(snapshot, "write_tensors", full)
        await when(w, w.actors[0], Applied, round=3)
        assert (
            w.folder(miner).load_state(w.run, w.genesis.layout, miner.adapters.verify)[0].round == 1
        )
        monkeypatch.undo()
        await w.finished(7)

    w.play(script())
    assert "No space left" in troubles(miner) and applied(miner) == [1, 2, 3, 4, 5, 6]
    assert succeeded(miner) == [1, 4, 5, 6]


def test_the_disk_budget_holds_while_rounds_pile_up(world):
    actors = cast("validator", "miner", "miner")
    actors[0].config = {"storage": {"keep_rounds": 999, "max_gb": 0.0003}}
    w = world(*actors, rounds=30, exchange={"codec": "fp32"})
    play_through(w)
    database = w.folder(actors[0]).database
    files = [database, *database.with_suffix(".pieces").iterdir()]
    assert sum(file.stat().st_size for file in files) < 300_000
    assert len(succeeded(actors[1])) == 30
