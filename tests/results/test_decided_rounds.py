"""Exporting rounds that have no checkpoint, and finding the best of them."""

import asyncio
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest
from safetensors.numpy import load_file

from node.following import loss_curve
from node.following.loss_curve import LossCurve
from node.observe.events import Alert, Applied
from node.protocol.errors import Malformed, Unavailable
from node.protocol.head import Head
from node.protocol.record import Outcome
from node.protocol.units import MICRO
from node.results.decided_rounds import DecidedRounds
from node.results.finding_runs import find_run
from node.results.published import Published
from node.store import history
from node.store.scratch import scratch_beside
from tests.sim.adapters import SimHub
from tests.sim.network import Link
from tests.sim.time import VirtualLoop
from tests.stored.reopening import failure, muster_json, unpack
from tests.support import decide, make_run, play_through, play_until, probed

REPO = "validator-0/model"


def read(world, work):
    """What `work` makes of the rounds that a simulated validator has published."""

    async def reading():
        hub, scratch = SimHub(world.repos, Link()), world.root / "reader"
        published = Published(hub, run := await find_run(hub, REPO, None, scratch), scratch)
        await published.add([REPO])
        return await work(DecidedRounds(run, None, published, scratch))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(reading())


def state_after(world, number):
    async def digest(rounds):
        return (await rounds.state(await rounds.after(number), print)).digest

    return read(world, digest)


def test_every_round_replays_to_the_state_that_the_nodes_had(world):
    play_through(w := world("validator", "miner", rounds=6))
    had = {event.round: event.state for event in w.actors[1].seen(Applied)}
    assert {number: state_after(w, number) for number in had} == had and len(set(had.values())) == 6

    files = w.repos[REPO]["main"]
    first, second = (history.path(w.run.id, number, history.AGGREGATE) for number in (1, 2))
    files[second] = files.pop(first)
    assert state_after(w, 5) == had[5]  # It starts from the checkpoint of round 4.
    with pytest.raises(Unavailable, match=r"1\.aggregate\.safetensors is not published"):
        state_after(w, 3)
    files[first], files[second] = files[second], files[second]
    with pytest.raises(Malformed, match="not the one on record"):
        state_after(w, 2)


def test_a_validators_repo_can_be_read_before_its_first_checkpoint(world):
    play_until(w := world("validator", "miner"), 2)
    assert list(w.repos[REPO]) == ["main"]
    assert state_after(w, 2) == w.actors[1].seen(Applied)[-1].state


def test_a_loss_that_keeps_rising_raises_an_alert_and_the_best_round_is_found(world, monkeypatch):
    losses = iter([3.0, 2.0, 2.1, 2.2, 2.3, 2.4])
    monkeypatch.setattr(
        "node.proof.judge.held_out_losses", lambda *_: (round(next(losses) * MICRO), {})
    )
    play_through(w := world("validator", "miner", rounds=6))
    for actor in w.actors:
        alerts = [each for each in actor.seen(Alert) if each.task == loss_curve.TASK]
        assert len(alerts) == 2 and "from 2.0000 in round 2 to 2.3000" in alerts[0].error
        assert "export --best" in alerts[0].remedy
    assert read(w, DecidedRounds.best).round == 2


@pytest.mark.parametrize(
    ("losses", "best", "rises"),
    [
        ([3, 2, 2.1, 2.2], 2, False),
        ([3, 2, 2.2, 2.1, 2.3], 2, True),
        ([3, 2, 2.5, 2.3, 2.1], 2, False),
        ([3, 2, 2.001, 2.002, 2.003], 2, False),
        ([3, 2, 2.1, None, None, 2.2], 2, False),
        ([6, 7, 8], 0, True),
        ([4 - step / 20 for step in range(30)] + [3, 3.1, 3.2], 30, False),
    ],
)
def test_noise_a_recovery_and_rounds_that_learned_nothing_are_no_rise(losses, best, rises):
    curve = LossCurve(head := Head(make_run()))
    for loss in losses:
        fields = {"loss": round(loss * MICRO)} if loss else {"outcome": Outcome.ROLLED_BACK}
        curve.add(head := decide(head, [probed(1)], **fields))
    assert (curve.best.round, bool(curve.rise)) == (best, rises)


def test_any_round_of_a_stopped_swarm_is_exported_from_its_folder(tmp_path):
    """The stored run has amended data, a rollback and a void round."""
    folder = unpack("release_2/2bit", tmp_path / "run")
    network = tomllib.loads((folder / "nodes/0/config.toml").read_text())["network"]
    (folder / "devnet/address").write_text(network)
    told = muster_json("explain", 1, "--dir", folder)
    (void,) = set(range(1, 11)) - {each["round"] for each in told if each["status"] != "VOID"}

    def exported(*flags):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        facts = muster_json("export", "--dir", folder, "--out", out, *flags)
        return facts, next(iter(load_file(out / "model.safetensors").values())).tobytes()

    (first, weights), (second, others) = exported("--round", 1), exported("--round", 2)
    assert (first["round"], second["round"]) == (1, 2) and weights != others
    assert exported("--round", void)[0]["round"] == void - 1
    best, weights = exported("--best")
    assert best["round"] > 2 and weights == exported("--round", best["round"])[1]
    status, said = failure("export", "--dir", folder, "--round", 11, "--out", tmp_path / "no")
    assert status == 78 and "the last round is 10" in said
    assert (folder / "devnet/address").read_text() == network


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_leaves_no_scratch_folder(tmp_path, number):
    program = (
        "import pathlib, sys; from node.store.scratch import scratch_beside\n"
        "with scratch_beside(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'weights').touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "out"], **pipes) as child:
        child.stdout.readline()
        (tmp_path / ".out.powercut.scratch").mkdir()
        with scratch_beside(tmp_path / "out") as own:
            (theirs,) = set(tmp_path.iterdir()) - {own}
        assert (theirs / "weights").exists()
        child.send_signal(number)
        child.stdout.read()  # The shell that removes the folder holds this pipe too.
    assert not list(tmp_path.iterdir())
