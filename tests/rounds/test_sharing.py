"""Validators agree on what arrived, whatever miners and a minority of the stake do."""

import asyncio
import tomllib
import traceback
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from pathlib import Path

import pytest

from node.exchange.exchange import exchange_for
from node.miner.delivery import Delivery, streams_for
from node.observe.events import Applied, Delivered, Recorded, Reduced
from node.protocol.calls import Method
from node.protocol.commitment import NIL
from node.protocol.errors import Refused
from node.protocol.messages import Attestation, Heartbeat, Presence
from node.protocol.wire import seal
from node.store.database import Database
from node.validator.inbox import Inbox
from tests.sim.full_size import play_round
from tests.sim.liars import LIARS
from tests.sim.time import VirtualLoop
from tests.sim.world import cast
from tests.support import applied, play_through, reasons, succeeded, troubles, when

THREE = ["validator"] * 3


def test_miners_that_each_serve_another_validator_void_nothing(world):
    w = world(*THREE, "miner", *["selective"] * 3, "withholder", rounds=3)
    play_through(w)
    assert applied(w.actors[0]) == succeeded(w.actors[3]) == succeeded(w.actors[4]) == [1, 2, 3]
    assert set(reasons(w.actors[7]).values()) == {"undelivered"}


def test_committing_an_old_records_digest_costs_honest_miners_nothing(world):
    w = world(*THREE, "old-record", "miner", "miner", rounds=3)

    async def refuse(request, payload):
        raise Refused("not held here")

    async def script():
        w.start()
        await when(w, w.actors[0], Applied, round=1)
        for miner in w.actors[4:]:  # Validators can then get the updates only from each other.
            miner.participant.service.handlers[Method.PIECE] = refuse
        await w.finished(4)

    w.play(script())
    assert succeeded(w.actors[4]) == succeeded(w.actors[5]) == [1, 2, 3]
    assert not any("record" in troubles(actor) for actor in w.actors[:3])


@pytest.mark.parametrize("liar", LIARS)
def test_a_validator_with_nearly_half_of_the_stake_keeps_no_miner_out_or_unpaid(world, liar):
    actors = cast("validator", "validator", liar, *["miner"] * 3, *["selective"] * 3)
    actors[2].stake = 1999
    w = world(*actors, rounds=3, seed=1)
    w.promises.forbids_voids = True
    play_through(w)
    assert [succeeded(miner) for miner in actors[3:6]] == [[1, 2, 3]] * 3
    standings = actors[0].participant.follower.head.standings
    assert [standings[miner.key.hotkey].credit for miner in actors[3:6]] == [3 * 256] * 3


def test_without_the_second_upload_a_hoarder_would_keep_a_miner_out(world, monkeypatch):
    async def trusting(self, errand):
        pass

    monkeypatch.setattr(Delivery, "_to_half_of_the_stake", trusting)
    w = world("validator", "validator", "hoarder", *["miner"] * 3, rounds=3)
    with pytest.raises(AssertionError, match="honest, connected miner failed"):
        play_through(w)


def test_an_accusation_that_one_validator_is_told_reaches_the_others(world):
    w = world(*THREE, "miner", "miner", rounds=2)
    rogue = w.actors[4]
    w.promises.disturb(rogue.key.hotkey, w.round(2).commit, w.round(2).commit)

    async def script():
        w.start()
        parent = (await when(w, rogue, Applied)).record
        stamp = {"run": w.run.id, "signer": rogue.key.hotkey}
        wrong = Attestation(**stamp, round=1, record=parent, index=0, piece=NIL)
        accusations = (seal(wrong, rogue.key).raw.decode(),)
        beat = Heartbeat(**stamp, round=2, presence=Presence.TRAINING, accusations=accusations)
        await w.chain.reached(w.round(2).deliver - 1)
        told, raw = w.actors[0].key.hotkey, seal(beat, rogue.key).raw
        await rogue.participant.peers.call(told, Method.HEARTBEAT, payload=raw)
        assert (await when(w, w.actors[1], Recorded)).record.accusations == accusations
        assert not any("record" in troubles(actor) for actor in w.actors[:3])

    w.play(script())


def test_a_validator_that_restarts_after_its_receipt_still_shares_the_update(world):
    w = world(*THREE, "miner", rounds=1)
    miner = w.actors[3]

    async def script():
        w.start()
        hotkey = (await when(w, miner, Delivered)).validator
        home = next(actor for actor in w.actors if actor.key.hotkey == hotkey)
        await w.crash(miner)
        await w.crash(home)
        w.start(home)
        await when(w, home, Applied)
        return home.participant.follower.head.record.body.accepted

    assert [entry.finding.uid for entry in w.play(script())] == [3]


@pytest.mark.parametrize("number", [1, 3])
def test_calls_answered_under_an_outdated_schedule_leave_nothing_behind(world, number):
    """As by a validator that has lost its state, and with it an amendment."""
    w = world("validator", "miner", rounds=2)
    outdated = copy(w.run)
    object.__setattr__(outdated, "round", lambda n: replace(w.round(n), commit=2))

    async def script():
        w.start()
        await w.chain.reached(10)
        inbox = w.actors[0].participant.role.inbox
        run, inbox.run = inbox.run, outdated
        await inbox.updates(outdated.round(number))
        inbox.run = run
        await w.finished(3)

    w.play(script())
    assert succeeded(w.actors[1]) == [1, 2]


def test_at_full_size_the_load_is_even_and_few_updates_are_sent_twice(tmp_path):
    spec = tomllib.loads((Path(__file__).parents[2] / "configs/runs/llama-1b.toml").read_text())
    load = play_round(tmp_path, 3, ["miner"] * 64, spec["schedule"])
    # The last updates are still spreading when their miners ask for receipts, and are sent again.
    assert load.honest_averaged == 64 and load.most_uploads <= 2
    assert load.most_sent_to_mean <= 1.5 and load.most_received_to_updates <= 1.1


def test_owners_have_their_pieces_before_the_tally(world):
    w = world("validator", "miner", "miner", "miner", "withholder", rounds=2)
    miners, piece = w.actors[1:4], exchange_for(w.run, 1).sizes[0]

    async def script():
        w.start()
        await w.chain.reached(w.round(2).tally - 1)
        before = [miner.link.down.carried for miner in miners]
        await w.finished(3)
        return [miner.link.down.carried - old for miner, old in zip(miners, before, strict=True)]

    # All that is left to fetch is the two pieces of the aggregate that others own.
    assert w.play(script()) == [2 * piece] * 3
    assert {(e.reduced, e.from_validators) for m in miners for e in m.seen(Reduced)[1:]} == {(1, 0)}


def test_the_database_is_never_queried_on_the_event_loop(world, monkeypatch):
    """Even a small query waits for the lock, which a thread may hold while the disk is slow."""
    working, on_the_loop, hand_over = [], [], VirtualLoop.run_in_executor

    def noting(loop, executor, work, *arguments):
        def marked():
            working.append(work)
            try:
                return work(*arguments)
            finally:
                working.pop()

        return hand_over(loop, executor, marked)

    def checked(database, query=Database._transaction):
        on_the_loop.extend([] if working else traceback.format_stack(limit=4))
        return query(database)

    async def script():
        w.start()
        await w.chain.reached(w.round(1).commit - 1)
        monkeypatch.setattr(VirtualLoop, "run_in_executor", noting)
        monkeypatch.setattr(Database, "_transaction", checked)
        await w.finished(4)

    (w := world(*THREE, "miner", "miner", rounds=3)).play(script())
    assert not on_the_loop


def test_an_offer_waits_for_a_busy_disk_no_longer_in_a_crowd(world, monkeypatch):
    w = world("validator", *["miner"] * 16, rounds=1)
    offering, waits, backlog, to_thread = ContextVar("offering"), [], 0.5, asyncio.to_thread

    async def behind_the_pieces(work, *arguments):
        await asyncio.sleep(backlog if offering.get(False) else 0)
        return await to_thread(work, *arguments)

    async def timed(inbox, request, payload, offer=Inbox._offer):
        now = asyncio.get_running_loop().time
        began, token = now(), offering.set(True)
        try:
            return await offer(inbox, request, payload)
        finally:
            waits.append(now() - began)
            offering.reset(token)

    monkeypatch.setattr(asyncio, "to_thread", behind_the_pieces)
    monkeypatch.setattr(Inbox, "_offer", timed)
    play_through(w)
    assert backlog <= max(waits) < 4 * backlog
    assert [succeeded(miner) for miner in w.actors[1:]] == [[1]] * 16


@pytest.mark.parametrize(
    ("miners", "validators", "streams"),
    [(4, 1, 8), (64, 3, 8), (253, 3, 3), (255, 1, 1), (1000, 1, 1), (4, 0, 1), (0, 3, 8)],
)
def test_miners_deliver_over_fewer_streams_in_a_crowd(miners, validators, streams):
    assert streams_for(miners, validators) == streams
