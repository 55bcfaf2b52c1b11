"""What an operator sees of real daemons."""

import asyncio
import json
import re
import socket
import subprocess
from pathlib import Path

import aiomqtt

from node.hub.client import HubClient
from node.protocol.run import tag
from node.rehearsal.swarm import GENESIS_REPO, Seat, Swarm
from tests.support import STDLIB, free_port, get, muster, require_program

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = {"data": {"held_out": 32, "sequence_length": 64}, "scoring": {"grace_rounds": 9}}


async def command(swarm, uid, *arguments, **environment):
    config = "--config", swarm.home(uid) / "config.toml"
    return await asyncio.to_thread(muster, *arguments, *config, **environment)


async def doctor(swarm, uid, *arguments, **environment):
    done = await command(swarm, uid, "doctor", "--json", *arguments, **environment)
    rows = {row["check"]: row for row in json.loads(done.stdout)["checks"]}
    assert done.returncode == any(row["result"] == "fail" for row in rows.values())
    assert all(row["remedy"] for row in rows.values() if row["result"] != "pass")
    return {name: row["result"] for name, row in rows.items() if row["result"] != "pass"}, rows


def check_metrics(page):
    metrics = get(f"{page}/metrics")[1]
    lint = [require_program("promtool", "prometheus"), "check", "metrics"]
    assert subprocess.run(lint, input=metrics, text=True).returncode == 0
    used = (CONFIGS / "prometheus/alerts.yml").read_text() + (
        CONFIGS / "grafana/muster.json"
    ).read_text()
    named = set(re.findall(r"\b(?:muster|process)_\w+", used))
    assert len(named) > 15 and named <= set(re.findall(r"(?m)^\w+", metrics))
    assert named - {"process_resident_memory_bytes"} <= set(
        re.findall(r"muster_\w+", (CONFIGS.parent / "docs/monitoring.md").read_text())
    )


async def test_a_node_is_watched_paused_and_told_of_its_closed_port(tmp_path, mosquitto):
    broker, systemd = free_port(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    systemd.bind("")
    notify = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "9000000"}
    seats = [
        Seat("validator", {"mqtt": {"host": "127.0.0.1", "port": free_port()}}),  # A dead broker.
        Seat("miner", {"mqtt": {"host": "127.0.0.1", "port": broker}}, notify),
        Seat("miner", {"p2p": {"announce_port": free_port()}}),
    ]
    swarm = Swarm(tmp_path, seats, 0, fork=True)
    topic = f"muster/{swarm.keys[1].hotkey}"
    # Overlapped steps would be submitted in the round after the pause, if any came before it.
    recipe = swarm.recipe(STDLIB / "argparse.py", 99, training={"overlap_steps": 0}, **SMALL)
    with systemd, mosquitto(broker):
        async with (
            swarm.running(recipe),
            aiomqtt.Client("127.0.0.1", broker) as listener,
        ):
            await listener.subscribe("#", qos=1)
            await swarm.start_all()
            assert [systemd.recv(99), systemd.recv(99)] == [
                b"READY=1\nSTATUS=starting",
                b"WATCHDOG=1",
            ]
            for number in (1, 2):
                await swarm.play(number)
            await swarm.until(lambda: len(swarm.events(1, "committed")) == 3)
            status = json.loads((await command(swarm, 1, "status", "--json")).stdout)
            assert (status["round"], status["in_sync"], status["peers"]["alive"]) == (3, True, 3)
            assert status["last_verdict"]["status"] == "SUCCESS" and status["tokens_per_second"] > 0
            assert (status["device"], status["precision"]) == ("cpu", "fp32")
            assert swarm.events(1, "equipped")[0]["message"].startswith("computing on cpu")
            assert 'muster_device_info{device="cpu"' in get(f"{swarm.page(1)}/metrics")[1]
            assert status["loss"] == swarm.records()[-1].loss / 1e6
            assert [get(f"{swarm.page(1)}/{r}")[0] for r in ("healthz", "readyz", "")] == [200] * 3

            assert (await command(swarm, 1, "pause")).returncode == 0
            for number in (3, 4):
                await swarm.play(number)
            shown = (await command(swarm, 1, "status")).stdout
            assert "in sync, paused" in shown and "Device   cpu (1 thread), fp32" in shown
            await command(swarm, 1, "resume")
            await swarm.play(5)
            check_metrics(swarm.page(1))

            problems, rows = await doctor(swarm, 2)
            assert (
                problems == {"dial-back": "warn"} and "p2p.announce" in rows["dial-back"]["remedy"]
            )
            assert any(event["task"] == "dial-back" for event in swarm.events(2, "trouble"))
            neurons = (await swarm.chain.subnet(await swarm.chain.head())).neurons
            assert neurons[1].commitment.address and not neurons[2].commitment.address

            seats[1].process.kill()
            seen = {}
            async for message in listener.messages:
                seen[message.topic.value] = json.loads(message.payload)
                if seen.get(f"{topic}/status") == {"online": False}:  # The last will.
                    break
            assert seen.keys() >= {f"{topic}/{kind}" for kind in ("round", "verdict", "checkpoint")}
            assert "no node is running" in (await command(swarm, 1, "status")).stderr

            # Without a daemon, the doctor listens itself.
            seats[1].process.wait()
            problems, rows = await doctor(swarm, 1)
            assert problems == {} and "a training step on 64 tokens" in rows["device"]["detail"]
            moved = {"MUSTER_P2P__ANNOUNCE_PORT": str(free_port())}
            blocks = asyncio.ensure_future(swarm.chain.wait(10**6))
            assert (await doctor(swarm, 1, "--announce", **moved))[0] == {"dial-back": "warn"}
            blocks.cancel()

    records = swarm.records()[:5]
    assert [record.entries[1].verdict.status for record in records].count("SUCCESS") == 4
    assert records[3].entries[1].verdict.reason == "paused"
    assert all(record.entries[2].verdict.status == "SUCCESS" for record in records)

    secrets = [(tmp_path / "devnet/token").read_text().strip()]
    for uid in swarm.daemons:
        secrets += re.findall(r'token = "(.*)"', (swarm.home(uid) / "config.toml").read_text())
        hotkey = json.loads((swarm.home(uid) / "wallets/demo/hotkeys/default").read_text())
        secrets += [hotkey["privateKey"].removeprefix("0x")]
    public = [
        *tmp_path.glob("nodes/*/*.txt"),
        *tmp_path.glob("nodes/*/log*"),
        *tmp_path.glob("devnet/hub/blobs/*"),
    ]
    for text in (json.dumps(status).encode(), *map(Path.read_bytes, public)):
        assert not any(secret.encode() in text for secret in secrets)


async def test_the_doctor_names_each_fault_and_says_what_it_cannot_know(tmp_path):
    swarm = Swarm(tmp_path, [Seat("validator"), Seat("miner")], 0)
    async with swarm.running(swarm.recipe(STDLIB / "argparse.py", 9, **SMALL)):
        wrong = {
            "MUSTER_DATA": str(STDLIB / "typing.py"),
            "MUSTER_HUB__REPO": "uid-0/model",
            "MUSTER_MQTT__HOST": "127.0.0.1",
            "MUSTER_MQTT__PORT": str(free_port()),
            "MUSTER_TRAINING__DEVICE": "cuda:99",
        }
        problems, _ = await doctor(swarm, 1, "--role", "validator", **wrong)
        failed = dict.fromkeys(("permit", "hub", "data", "device", "memory", "mqtt"), "fail")
        assert problems == failed | {"dial-back": "unknown"}

        rows = (await doctor(swarm, 0, "--role", "validator"))[1]
        assert "judging 64 tokens" in rows["device"]["detail"]

        # The run's tag is moved to other weights of the same size.
        start, weights = tag(swarm.run.id, 0), tmp_path / "model.safetensors"
        await swarm.hub.download(GENESIS_REPO, start, [weights.name], tmp_path, 10**8)
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        owner = HubClient(swarm.address, (tmp_path / "devnet/token").read_text())
        await owner.forget(GENESIS_REPO, [start], [])
        await owner.push(GENESIS_REPO, {weights.name: weights}, "Swap", start)
        problems, rows = await doctor(swarm, 1)
        daemon = await command(swarm, 1, "miner")
        assert (problems["run"], daemon.returncode) == ("fail", 78)
        assert "not the state" in rows["run"]["detail"] and rows["run"]["detail"] in daemon.stderr
    problems, _ = await doctor(swarm, 1)
    unknown = dict.fromkeys(
        ("registration", "subnet", "dial-back", "data", "memory", "disk"), "unknown"
    )
    assert problems == unknown | dict.fromkeys(("chain", "run", "hub"), "fail")
