import asyncio
import json
import socket
import sys

import pytest

from node.config.schema import NodeConfig
from node.daemon.monitor import monitoring
from node.daemon.watchdog import UNHEALTHY_ROUNDS
from node.observe import events
from node.protocol.errors import ConfigError
from node.store.folder import Folder
from tests.support import ZEROS, get


def config(folder, **changes):
    values = {"network": "local", "folder": folder, "run": {"repo": "a/b", "id": ZEROS}}
    return NodeConfig.model_validate(values | {"http": {"port": 0}} | changes)


async def ask(folder, route):
    return await asyncio.to_thread(get, Folder(folder).http.read_text().strip() + route)


async def test_a_stalled_loop_fails_health_and_stops_feeding_systemds_watchdog(
    tmp_path, monkeypatch
):
    loop, systemd = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    systemd.bind("")
    systemd.setblocking(False)
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
    monkeypatch.setenv("WATCHDOG_USEC", "4")  # A ping on every turn of the event loop.
    rounds = asyncio.Queue()

    async def messages():
        """Those of the next few turns."""
        found = []
        for _ in range(20):
            await ask(tmp_path, "/healthz")
            while True:
                try:
                    found.append(systemd.recv(999))
                except BlockingIOError:
                    break
        return found

    with systemd:
        async with monitoring(config(tmp_path), "miner", "hotkey") as emit:
            assert await loop.sock_recv(systemd, 999) == b"READY=1\nSTATUS=starting"
            assert b"WATCHDOG=1" in await messages()
            assert [(await ask(tmp_path, route))[0] for route in ("/healthz", "/readyz")] == [
                200,
                503,
            ]
            emit(events.Synced(True))
            assert (await ask(tmp_path, "/readyz"))[0] == 200

            watching = asyncio.ensure_future(emit.watch_rounds(rounds.get))
            for number in range(UNHEALTHY_ROUNDS):
                rounds.put_nowait(number)
            await messages()
            emit(events.Trouble("pushing to the Hub", "no progress of the main loop"))
            assert [(await ask(tmp_path, route))[0] for route in ("/healthz", "/readyz")] == [
                503,
                503,
            ]
            assert b"WATCHDOG=1" not in await messages()

            emit(events.Entered(9, events.Phase.TRAINING))
            assert {b"WATCHDOG=1", b"STATUS=round 9: training"} <= set(await messages())
            emit(events.Finishing(9, 240))
            assert any(m.startswith(b"EXTEND_TIMEOUT_USEC=270000000\n") for m in await messages())
            watching.cancel()


@pytest.mark.parametrize("terminal", [False, True])
async def test_no_secret_or_control_character_gets_out(tmp_path, monkeypatch, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    settings = config(tmp_path, hub={"token": "hf_secret"}, wallet={"password": "secret2"})
    async with monitoring(settings, "miner", "hotkey") as emit:
        urls = "wss://me:secret3@node/secret4: no; https://cdn/file?key=secret5"
        emit(events.Trouble("delivering", f'Bearer hf_secret secret2 {urls} \x1b[2J\n"}} peer'))
        status, metrics = [(await ask(tmp_path, route))[1] for route in ("/status", "/metrics")]
    printed = capsys.readouterr().err
    for text in (status, printed, Folder(tmp_path).log.read_text()):
        assert "wss://***@node/***: no" in text and "secret" not in text.replace(str(tmp_path), "")
        assert "\x1b" not in text and "u001b" not in text
    assert printed.count("\n") == 1 and printed.startswith("{") != terminal
    assert 'muster_troubles_total{task="delivering"} 1.0' in metrics and "[2J" not in metrics
    assert json.loads(status)["troubles"].keys() == {"delivering"}


async def test_a_port_that_was_asked_for_and_is_taken_is_an_error(tmp_path, silent_port):
    with pytest.raises(ConfigError, match=r"already in use; change http\.port"):
        async with monitoring(config(tmp_path, http={"port": silent_port}), "miner", "hotkey"):
            pass
