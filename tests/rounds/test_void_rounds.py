"""Every void round has a cause, and a run that is not learning says so."""

import asyncio
import json
from itertools import count

import pytest
from prometheus_client import generate_latest

from node.daemon.status import describe
from node.observe.board import Board
from node.observe.events import Applied, Trouble, Void
from node.observe.metrics import registry_of
from node.protocol.deciding import Decision
from tests.support import in_process, play_until, when


def first_void(w, reporter, fault):
    async def script():
        w.start()
        await when(w, reporter, Applied, round=1)
        await fault()
        void = await when(w, reporter, Void)
        await asyncio.sleep(1)
        return void

    return w.play(script())


def test_a_void_round_names_its_cause_in_every_place(world, tmp_path, capsys):
    w = world("validator", "validator", "miner")
    miner = w.actors[2]
    void = first_void(w, miner, lambda: w.crash(w.actors[1]))
    facts = "50% cast no vote: UID 1; 50% voted nil: UID 0"
    assert (void.round, void.cause) == (2, "no_votes") and facts in void.text()

    board = Board("miner", miner.key.hotkey, lambda: True, lambda: False)
    for event in miner.events:
        board(event)
    assert facts in "\n".join(describe(board.status() | {"page": ""}))
    assert b'muster_void_causes_total{cause="no_votes"} 1.0' in generate_latest(registry_of(board))

    (config := tmp_path / "config.toml").write_text(
        f'network = "local"\nfolder = "{miner.name}"\n[run]\nrepo = "a/b"\nid = "{w.run.id}"\n'
    )
    assert facts in in_process(capsys, "explain", 2, "--config", config)[1]
    decided, voided = json.loads(in_process(capsys, "explain", 2, "--config", config, "--json")[1])
    assert decided.keys() == voided.keys()
    assert (voided["round"], voided["status"], voided["reason"]) == (2, "VOID", "no_votes")


@pytest.mark.parametrize("sides", [(0, 1, 0, 1), (1, 2, 0, 0)])
def test_validators_that_are_cut_off_from_most_of_the_stake_abstain(world, sides):
    w = world("validator", "validator", "miner", "miner")

    async def partition():
        for actor, side in zip(w.actors, sides, strict=True):
            actor.link.side = side

    assert first_void(w, w.actors[2], partition).cause == "abstained"


def test_validators_that_make_different_records_split(world, monkeypatch):
    w, make, norms = world("validator", "validator", "miner"), Decision.record, count(1)

    async def differ():
        def record(*arguments):
            return make(*arguments).model_copy(update={"norm": next(norms)})

        monkeypatch.setattr(Decision, "record", record)

    assert first_void(w, w.actors[2], differ).cause == "split"


def test_a_majority_below_the_floor_and_a_run_without_validators_are_told_apart(world):
    w = world("validator", "miner", validators={"min_deciding_stake": 1001, "active_rounds": 1})

    async def script():
        w.start()
        await when(w, w.actors[1], Void, round=1)
        await w.crash(w.actors[0])
        await when(w, w.actors[1], Void, round=3)

    w.play(script())
    causes = [event.cause for event in w.actors[1].seen(Void)]
    assert causes == ["too_little_stake", "no_votes", "no_validators"]


def test_a_run_that_averages_nobody_warns_and_names_the_remedy(world):
    w = world("validator", "idle", rounds=4)
    play_until(w, 4)
    for actor in w.actors:
        first, second = actor.seen(Trouble)
        assert "averaged nobody for 3 rounds" in first.error and "for 4 rounds" in second.error
        assert first.task == "learning" and "`muster rehearse SPEC`" in first.error
