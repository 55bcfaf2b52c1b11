"""Real daemons, on a chain that the test advances."""

import asyncio
import os
import signal
import socket
import subprocess

from numpy._core._multiarray_umath import __cpu_dispatch__

from node.rehearsal.swarm import Seat, Swarm
from tests.support import STDLIB, key, muster, processes_mentioning, require_procps

SMALL = {"data": {"held_out": 32, "sequence_length": 64}}
PLAIN_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
}


async def test_unlike_machines_agree_and_survive_kills(tmp_path):
    require_procps()
    seats = [
        Seat("validator", {"training": {"enabled": True}}),
        Seat("validator", environment=PLAIN_CPU),
        Seat(
            "miner",
            {"training": {"threads": 2}},
            {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"},
        ),
        Seat("miner", {"p2p": {"inbound": False}}, PLAIN_CPU),
        Seat("miner"),
    ]
    swarm = Swarm(tmp_path, seats, 0, fork=True)
    async with swarm.running(swarm.recipe(STDLIB / "argparse.py", 5, **SMALL)):
        await swarm.start_all()
        await swarm.play(1)

        # Mid-round: it has committed, and will never deliver.
        await swarm.until(lambda: len(swarm.events(4, "committed")) == 2)
        seats[4].process.kill()
        (p2pd,) = subprocess.check_output(
            ["pgrep", "-P", str(seats[2].process.pid), "p2pd"]
        ).split()
        os.kill(int(p2pd), signal.SIGKILL)
        await swarm.until(lambda: swarm.events(2, "reconnected"))
        await swarm.play(2)

        # Killed after its commitment and started again, it delivers that very update.
        await swarm.until(lambda: len(swarm.events(3, "committed")) == 3)
        seats[3].process.kill()
        seats[3].process.wait()
        await swarm.start_all([3])
        await swarm.play(3)
        second = await asyncio.to_thread(muster, *swarm.command(2))
        assert second.returncode == 78 and "in use by another process" in second.stderr

        for uid in (1, 3):
            seats[uid].process.terminate()
            assert seats[uid].process.wait() == 0
            assert swarm.events(uid, "stopped")[0]["cause"] == "SIGTERM"
            await swarm.until(lambda uid=uid: not processes_mentioning(swarm.home(uid)))

    records = swarm.records()
    reasons = [[entry.verdict.reason for entry in record.entries] for record in records]
    assert [{e.finding.uid for e in record.accepted} for record in records] == [
        {0, 2, 3, 4},
        {0, 2, 3},
        {0, 2, 3},
    ]
    assert (reasons[1][4], reasons[2][4], reasons[2][1]) == ("undelivered", "silent", "validating")
    assert records[2].entries[3].finding.manifest == swarm.events(3, "committed")[2]["manifest"]
    for number, states in swarm.states().items():
        assert {0, 1, 2, 3} <= states.keys() and set(states.values()) == {records[number - 1].state}


async def test_a_node_waits_out_an_outage_and_names_each_mistake_in_one_line(tmp_path):
    swarm = Swarm(tmp_path, [Seat("validator"), Seat("miner")], 0, fork=True)
    async with swarm.running(swarm.recipe(STDLIB / "argparse.py", 1, **SMALL)):
        key("stranger").save(swarm.home(0) / "wallets", "demo", "stranger")
        (tmp_path / "empty.txt").touch()
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = str(taken.getsockname()[1])
            mistakes = {
                "missing.txt does not exist": {"MUSTER_DATA": "missing.txt"},
                "empty.txt is empty": {"MUSTER_DATA": str(tmp_path / "empty.txt")},
                "nobody does not exist": {"MUSTER_WALLET__HOTKEY": "nobody"},
                f"port {port}: Address already in use": {"MUSTER_P2P__PORT": port},
                "set p2p.announce": {"MUSTER_P2P__INBOUND": "false"},
                "cannot get run 000000000000": {"MUSTER_RUN__ID": "0" * 64},
                f"{key('stranger').hotkey} is not registered": {
                    "MUSTER_WALLET__HOTKEY": "stranger"
                },
                "differs from the run's": {"MUSTER_DATA": str(STDLIB / "typing.py")},
                "belongs to run": {"MUSTER_RUN__ID": "0" * 64},
            }
            for cause, environment in mistakes.items():
                done = await asyncio.to_thread(muster, *swarm.command(0), **environment)
                assert (done.returncode, done.stderr.count("\n")) == (
                    78,
                    1,
                ) and cause in done.stderr, done.stderr
            done = muster("devnet", "--dir", tmp_path / "other", "--port", port)
            assert done.returncode == 78 and "Address already in use" in done.stderr

        swarm.devnet.kill()
        swarm.devnet.wait()
        for uid in swarm.daemons:
            swarm.start(uid)
        await swarm.until(
            lambda: (
                {"reaching the chain", "fetching the run"}
                <= {e["task"] for e in swarm.events(1, "trouble")}
            )
        )
        await swarm.start_devnet("--on-demand")
        await swarm.finish()
        assert [seat.process.wait() for seat in swarm.seats] == [0, 0]
    assert swarm.states()[swarm.records()[0].round].keys() == {0, 1}
