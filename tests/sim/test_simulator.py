import pytest

from node.following.catching_up import CatchUp
from node.observe.events import Applied
from node.protocol import reports, rewards
from node.protocol.head import Head
from node.protocol.reasons import Reason
from node.store.folder import Folder
from node.validator import relay, weights
from tests.sim.faults import Story, build, simulate
from tests.sim.promises import BrokenPromise


@pytest.mark.parametrize("seed", range(30))
def test_the_promises_hold_under_random_faults(tmp_path, seed):
    assert simulate(tmp_path, seed)["decided"] >= 3


def test_a_trace_tells_each_nodes_story(tmp_path, capsys):
    simulate(tmp_path, 0, trace=True)
    lines = capsys.readouterr().out.splitlines()
    assert any("miner-3" in line and "round 7: SUCCESS" in line for line in lines)


def test_a_seed_replays_exactly(tmp_path):
    def trace(name):
        world, lines = build(tmp_path / name, 5, 3), []
        world.watchers.append(
            lambda a, e: lines.append((world.chain.final, a.name, e.name, getattr(e, "state", "")))
        )
        world.play(Story(world, 5).tell())
        return lines

    assert trace("first") == trace("second")


def believe_any_validator(patch):
    def obstacle(said, uid):
        return Reason.UNDELIVERED if set(said.reporters) - set(said.holders(uid)) else None

    patch.setattr(reports.Reports, "obstacle", obstacle)


def pass_nothing_on(patch):
    patch.setattr(relay, "step_ends", lambda blocks, stakes: [blocks.stop])


def forget_to_save_the_state(patch):
    patch.setattr(Folder, "save_state", lambda *_: None)


def skip_the_state_check_and_apply_twice_when_behind(patch):
    original = CatchUp._missed_records

    async def missed_records(self, newest):
        follower, missed = self.follower, await original(self, newest)
        for record in missed[:-1]:
            await self.sources.complete_aggregate(record.body)
            for _ in range(2):
                follower.state = await follower.begin_next_state(record).finish()
            follower.head = Head(follower.run, record)
            self.emit(Applied(record.body.round, record.digest, "", 0, follower.state.digest, 0, 0))
        return missed[-1:]

    patch.setattr(CatchUp, "_missed_records", missed_records)


def let_weights_depend_on_when_they_are_set(patch):
    calls = iter(range(10**9))

    def drifting(record, holders=None):
        shares = {
            uid: share + next(calls) * 1e-6
            for uid, share in rewards.weights(record, holders).items()
        }
        return {uid: share / sum(shares.values()) for uid, share in shares.items()}

    patch.setattr(weights, "weights", drifting)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (believe_any_validator, "honest, connected miner failed|no progress|honest and connected"),
        (pass_nothing_on, "honest and connected"),
        (forget_to_save_the_state, "applied round . again"),
        (skip_the_state_check_and_apply_twice_when_behind, "two states"),
        (let_weights_depend_on_when_they_are_set, "different weights"),
    ],
)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(BrokenPromise, match=symptom):
        for seed in range(30):
            simulate(tmp_path / str(seed), seed)


@pytest.mark.parametrize("seed", [80991, 81046])
def test_a_validator_with_half_of_the_stake_learns_of_the_amendment_that_gave_it_that(
    tmp_path, seed
):
    """It was down while the other two removed one of themselves, so only its tally can tell it."""
    assert simulate(tmp_path, seed)["amended"]
