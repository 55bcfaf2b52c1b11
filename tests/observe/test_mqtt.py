import asyncio
import json
import subprocess
from dataclasses import replace

from node.observe import events
from node.observe.board import Board
from node.observe.mqtt import QUEUED, Broker, Mqtt
from node.protocol.voids import Cause
from tests.support import free_port, require_program

TOPIC = "muster/hotkey"


def sink(broker):
    troubles = asyncio.Queue()
    board = Board("miner", "hotkey", lambda: True, lambda: False)
    return Mqtt(broker, TOPIC, board, troubles.put_nowait), troubles


async def heard(client, topic):
    async for message in client.messages:
        if message.topic.value == f"{TOPIC}/{topic}":
            return json.loads(message.payload)


async def test_tls_and_credentials_are_checked(mosquitto, tmp_path):
    key, certificate, passwords = tmp_path / "key", tmp_path / "certificate", tmp_path / "passwords"
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    )
    for command in (
        [
            require_program("openssl", "openssl"),
            *request.split(),
            "-keyout",
            key,
            "-out",
            certificate,
        ],
        ["mosquitto_passwd", "-c", "-b", passwords, "user", "hunter2"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    broker = Broker("127.0.0.1", free_port(), "user", "hunter2", True, certificate)
    settings = f"keyfile {key}", f"certfile {certificate}", f"password_file {passwords}"
    with mosquitto(broker.port, *settings):
        for change, cause in (
            ({"password": "x"}, "authorized"),
            ({"ca_file": None}, "certificate"),
        ):
            mqtt, troubles = sink(replace(broker, **change))
            async with mqtt.running():
                assert cause in (await troubles.get()).error
        async with broker.client(broker.context()) as client:
            await client.subscribe("#")
            async with sink(broker)[0].running():
                assert (await heard(client, "status"))["online"]
            assert await heard(client, "status") == {"online": False}


async def test_events_wait_for_a_broker_and_a_peers_text_never_reaches_a_topic(mosquitto):
    mqtt, troubles = sink(broker := Broker("127.0.0.1", free_port()))
    async with mqtt.running():
        await troubles.get()
        mqtt(events.Trouble("delivering", "a/#/+\0"))
        with mosquitto(broker.port):
            async with broker.client(None) as client:
                await client.subscribe("#")
                mqtt(events.Trouble("delivering", "b/#/+\0"))
                while (alert := await heard(client, "alert"))["error"][0] != "b":
                    assert alert["error"] == "a/#/+\0"
        mqtt(events.Void(1, Cause.SPLIT, "", ""))
        await troubles.get()
        with mosquitto(broker.port):  # A new broker has lost what was retained.
            async with broker.client(None) as client:
                await client.subscribe("#")
                assert (await heard(client, "status"))["online"]


async def test_a_silent_broker_holds_up_nothing_and_the_queue_is_bounded(silent_port):
    mqtt, _ = sink(Broker("127.0.0.1", silent_port))
    async with mqtt.running():
        await asyncio.sleep(0)
        for number in range(3 * QUEUED):
            mqtt(events.Published("a/b", str(number)))
    assert len(mqtt._queue) == QUEUED and f'"{3 * QUEUED - 1}"' in mqtt._queue[-1][1]
