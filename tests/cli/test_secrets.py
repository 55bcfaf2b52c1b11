"""No command prints a secret, whatever stray characters it has and whatever a server repeats.

The commands and their arguments are read from the parser, so a new command is covered unasked.
"""

import argparse
import asyncio
import json
import os
import signal
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import tomli_w
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import example, given, settings
from hypothesis import strategies as st

from node.chain.connection import Connection
from node.cli.main import parser, run
from node.devnet import server
from node.devnet.tokens import Tokens
from node.observe import secrecy
from node.protocol.errors import ConfigError
from node.rehearsal import reference
from node.runs.invite import Invite
from tests.support import ZEROS, key, muster

HALVES = "Qz7mK2pXw9LdRb4T", "Vn3sJ8cYe5HgUa6F"
SECRET = "".join(HALVES)
STRAYS = st.text("\r\n\t \x0b\x1b\x7f\xa0\u200b\ufeff\xe9\"'\\%@#:/", max_size=2)
PATIENCE_SECONDS = 20


def commands(node=None, words=()):
    """Each command's words, with its parser."""
    node = node or parser()
    if node.get_default("command"):
        yield words, node
    for action in node._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from commands(inner, (*words, name))


COMMANDS = {" ".join(words): (words, node) for words, node in commands()}
NEED_NO_HUB = {
    *("demo", "init", "config check", "config show", "status", "pause", "resume", "bench", "plan"),
    "launch",
    *(name for name in COMMANDS if name.startswith(("deny", "devnet"))),
} - {"devnet adversary"}
"""Every other command must get as far as the Hub here, or its test would show little."""


class Servers:
    """A devnet, and a Hub that refuses every request and repeats the credentials that it got."""

    def __init__(self, folder):
        self.folder, self.heard = folder, []

    async def _refuse(self, request):
        self.heard.append(said := request.headers.get("Authorization", ""))
        reason = f"Invalid credentials in Authorization header: {said} for {request.url}"
        return web.json_response({"error": reason}, status=400 if len(self.heard) % 2 else 401)

    async def serve(self, ready):
        self.loop, self.over = asyncio.get_running_loop(), asyncio.Event()
        async with (
            server.running(self.folder, server.Options()) as (self.chain, _),
            RawTestServer(self._refuse) as hub,
        ):
            async with Connection([self.chain]) as chain:
                await server.register(chain, Tokens.in_folder(self.folder), key("v").hotkey, 1000)
                await chain.wait(await chain.head(fresh=True) + 5)
            self.hub = str(hub.make_url("")).rstrip("/")
            ready.set()
            await self.over.wait()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    found, ready = Servers(tmp_path_factory.mktemp("devnet")), threading.Event()
    (thread := threading.Thread(target=asyncio.run, args=[found.serve(ready)])).start()
    assert ready.wait(120)
    yield found
    found.loop.call_soon_threadsafe(found.over.set)
    thread.join()


@contextmanager
def bounded():
    """Interrupt a command that would serve for ever, and undo what a daemon does to signals."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    timer = threading.Timer(PATIENCE_SECONDS, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


def write_files(folder, chain, hub, token):
    key("v").save(folder, "w", "default")
    config = {
        "network": chain,
        "folder": "state",
        "run": {"repo": "a/b", "id": ZEROS},
        "wallet": {"path": ".", "name": "w"},
        "hub": {"endpoint": hub, "repo": "a/b"} | ({"token": token} if token else {}),
        "http": {"port": 0},
    }
    (folder / "node.toml").write_text(tomli_w.dumps(config))
    spec = {
        "name": "x",
        "netuid": 1,
        "rounds": 1,
        "model": {"config": reference.MODEL},
        "data": {"repo": "a/data"},
        "validators": {"first": [key("v").hotkey]},
    }
    (folder / "run.toml").write_text(tomli_w.dumps(spec))


def command_line(words, node, known):
    """Fill in each argument that is known or required. Other paths cannot exist, to end it soon."""
    line = list(words)
    for action in node._actions:
        if isinstance(action, argparse._SubParsersAction) or action.nargs == 0:
            continue
        value = known.get(action.dest)
        if value is None and (action.required or (action.dest == "dir" and action.default)):
            is_path = getattr(action.type, "__name__", "") == "path"
            value = next(iter(action.choices or ["node.toml/x" if is_path else "1"]))
        if value is not None:
            line += [*action.option_strings[:1], value]
    return line


def output_of(name, servers, folder, capfd, source, typed):
    """All that the command prints and logs, when a secret comes from this source."""
    words, node = COMMANDS[name]
    hub, chain, environment = servers.hub, servers.chain, {}
    if source == "address":
        hub = hub.replace("://", f"://me:{typed}@")
    elif source == "chain address":
        chain = chain.replace("://", f"://me:{typed}@")
    elif source == "credential":
        environment["CREDENTIALS_DIRECTORY"] = str(folder)
        (folder / "hub.token").write_text(typed)
    elif source != "file":
        environment = {source: typed, "MUSTER_MQTT__USERNAME": "me"}
    write_files(folder, chain, hub, typed if source == "file" else None)
    flags = node._option_string_actions
    known = dict.fromkeys(("repo", "repos", "source", "run_repo"), "a/b")
    known |= {"config": "node.toml", "file": "node.toml", "network": chain, "hub": hub}
    known["invite"] = Invite(network=servers.chain, repo="a/b", run=ZEROS).encode()
    if name not in NEED_NO_HUB:
        known |= {"spec": "run.toml", "out": "out", "run_id": "1" * 64}
    elif name == "bench":
        known["spec"] = "node.toml"  # Without a spec, it would measure the demo's model at length.
    if "--hub" not in flags:
        known["data_hub"] = hub
    if source == "MUSTER_HUB__TOKEN" and "--repo" in flags and name != "migrate":
        del known["config"]
    capfd.readouterr()
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(secrecy, "_admitted", set()),
        bounded(),
        suppress(SystemExit),
    ):
        run(command_line(words, node, known))
    logs = [path.read_text() for path in folder.rglob("*.jsonl")]
    return "".join([*capfd.readouterr(), *logs])


SOURCES = (
    *("MUSTER_HUB__TOKEN", "MUSTER_WALLET__PASSWORD", "MUSTER_MQTT__PASSWORD", "HF_TOKEN"),
    *("file", "credential", "address", "chain address"),
)


@pytest.mark.parametrize("name", COMMANDS)
@settings(max_examples=5)
@given(source=st.sampled_from(SOURCES), before=STRAYS, inside=STRAYS, after=STRAYS)
@example(source="MUSTER_HUB__TOKEN", before="", inside="", after="\r")
@example(source="MUSTER_HUB__TOKEN", before="", inside="\n", after=" ")
@example(source="file", before="", inside="\x0b", after="")
@example(source="address", before="", inside=" ", after="")
@example(source="address", before="", inside="", after="")
@example(source="chain address", before="", inside="", after="")
def test_no_command_prints_a_secret(
    name, servers, tmp_path_factory, monkeypatch, capfd, source, before, inside, after
):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("node"))
    typed = before + inside.join(HALVES) + after
    printed = output_of(name, servers, folder, capfd, source, typed)
    assert printed and not [half for half in HALVES if half[:8] in printed or half[8:] in printed]


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - NEED_NO_HUB))
def test_a_token_with_a_line_end_is_sent_without_it(name, servers, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    servers.heard.clear()
    source = "file" if name == "join" else "MUSTER_HUB__TOKEN"  # It refuses the variable.
    printed = output_of(name, servers, tmp_path, capfd, source, f'\ufeff"{SECRET}" \r')
    assert set(servers.heard) == {f"Bearer {SECRET}"}, printed


def test_a_stray_character_inside_a_token_is_named():
    with pytest.raises(ConfigError, match=r"TOKEN .* position 17 \(U\+00A0, no-break space\)"):
        secrecy.admit_token("\xa0".join(HALVES), "TOKEN")


@pytest.mark.parametrize(
    "arguments",
    [["status", "--token", f"hf_{SECRET}"], ["audit", "--network", f"wws://node/v1/{SECRET}"]],
)
def test_a_secret_in_the_wrong_place_is_not_repeated(arguments):
    done = muster(*arguments, MUSTER_CONFIG="node.toml")
    assert done.returncode == 2 and "***" in done.stderr and SECRET not in done.stderr


@pytest.mark.parametrize("damage", [lambda text: text[:-9], json.dumps, lambda text: f"[{text}]"])
def test_a_damaged_hotkey_file_is_not_quoted(tmp_path, capfd, damage):
    key("v").save(tmp_path, "w", "default")
    text = (file := tmp_path / "w/hotkeys/default").read_text()
    file.write_text(damage(text))
    (config := tmp_path / "node.toml").write_text(
        f'network = "local"\nwallet.hotkey_file = "{file}"\nrun = {{repo = "a/b", id = "{ZEROS}"}}'
    )
    with bounded():
        assert run(["miner", "--config", str(config)]) == 78
    assert json.loads(text)["privateKey"][2:18] not in "".join(capfd.readouterr())
