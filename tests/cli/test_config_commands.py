import json
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from node.config.sources import load_config
from node.config.template import P2P_PORTS
from node.daemon import startup
from node.devnet.tokens import Tokens
from node.protocol.errors import ConfigError
from node.store.database import Database
from tests.support import ZEROS, in_process, key

RUN = "--run-repo", "a/b", "--run-id", ZEROS


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: in_process(capsys, *arguments)


def test_init_writes_a_config_that_loads_and_never_overwrites_one(cli, tmp_path):
    options = "--network", "test", "--wallet", 'w"x', "-H", "h", "--announce", "203.0.113.7", *RUN
    assert cli("init", "--role", "validator", *options)[0] == 0
    config = load_config(file := tmp_path / "validator.toml")
    assert config.wallet.keyfile.parts[-3:] == ('w"x', "hotkeys", "h")
    assert (config.network, str(config.p2p.host), config.folder.parent) == (
        "test",
        "0.0.0.0",
        tmp_path,
    )
    before, (status, _, error) = file.read_text(), cli("init", file)
    assert (status, file.read_text()) == (78, before) and "File exists" in error


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.9", "::1"])
def test_a_node_that_announces_loopback_listens_nowhere_else(cli, tmp_path, address):
    cli("init", "--network", "local", "--announce", address, *RUN)
    assert str(load_config(tmp_path / "miner.toml").p2p.host) == address


def test_init_takes_the_token_of_the_devnet_beside_it_and_of_no_other(cli, tmp_path):
    tokens = Tokens.in_folder(tmp_path / "muster-devnet")
    (tmp_path / "muster-devnet/address").write_text("http://127.0.0.1:1\n")
    for name, port in ("own.toml", 1), ("other.toml", 2):
        assert tokens.host not in cli("init", name, "-n", f"http://127.0.0.1:{port}", *RUN)[1]
    assert load_config(tmp_path / "own.toml").chain_token == tokens.host
    assert load_config(tmp_path / "other.toml").chain_token is None


def test_two_hotkeys_that_start_together_on_one_host_take_a_port_each(cli, tmp_path, monkeypatch):
    cli("init", "--network", "test", "--announce", "203.0.113.7", *RUN)
    monkeypatch.setenv("MUSTER_P2P__HOST", "127.0.0.1")
    program = (
        "from pathlib import Path; from node.config.sources import load_config\n"
        "from node.daemon.startup import Database, listen_address\n"
        "config = load_config(Path('miner.toml'))\n"
        "print(listen_address(config, Database(Path('first.sqlite'))).port, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", program], **pipes) as first,
        closing(Database(tmp_path / "second.sqlite")) as database,
    ):
        ports = {int(first.stdout.readline())}
        ports.add(startup.listen_address(load_config(tmp_path / "miner.toml"), database).port)
        first.communicate("\n")
    assert len(ports) == 2 and ports < set(P2P_PORTS)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MUSTER_P2P__PORT", str(taken.getsockname()[1]))
        with pytest.raises(ConfigError, match=r"already in use; change p2p\.host or p2p\.port"):
            startup.check_settings(load_config(tmp_path / "miner.toml"), validator=False)


def test_every_commented_line_of_the_template_is_a_valid_setting(cli, tmp_path):
    cli("init", *RUN)
    lines = (file := tmp_path / "miner.toml").read_text().splitlines()
    file.write_text("\n".join(x.removeprefix("#") if x[1:2].isalpha() else x for x in lines))
    assert load_config(file).mqtt.tls


def test_a_network_must_be_named(cli):
    assert "Fill in network" in cli("init", *RUN)[1]
    status, out, _ = cli("config", "check", "miner.toml", "--json")
    assert status == 78 and "network is not set" in json.loads(out)["error"]
    assert cli("config", "check", "miner.toml", "--network", "finney")[0] == 0


def test_show_gives_each_source_and_no_secret(cli, tmp_path, monkeypatch):
    cli("init", "--network", "wss://node/secret0", *RUN)
    key(0).save(tmp_path, "w", "hotkey")
    (credentials := tmp_path / "w/hotkeys").joinpath("hub.token").write_text("secret1\n")
    (credentials / "mqtt.password").write_text("\n")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(credentials))
    monkeypatch.setenv("MUSTER_WALLET__PASSWORD", "secret2")
    rows = json.loads(cli("config", "show", "miner.toml", "--json", "-w", "mine")[1])
    keys = "network", "hub.token", "wallet.password", "wallet.name", "mqtt.password"
    sources = ["file", "credential", "environment", "flag", "default"]
    assert [rows[name]["source"] for name in keys] == sources
    for shown in (json.dumps(rows), cli("config", "show", "miner.toml")[1]):
        assert not any(f"secret{number}" in shown for number in range(3))
    config = load_config(tmp_path / "miner.toml")
    assert (config.secrets, config.wallet.keyfile) == (
        ["secret2", "secret1"],
        credentials / "hotkey",
    )


def test_a_misspelt_variable_is_named(cli, monkeypatch):
    cli("init", "--network", "test", *RUN)
    monkeypatch.setenv("MUSTER_PORT", "tcp://10.0.0.1:80")
    assert cli("config", "check", "miner.toml")[0] == 0
    monkeypatch.setenv("MUSTER_HUB_TOKEN", "x")
    assert "did you mean MUSTER_HUB__TOKEN?" in cli("config", "check", "miner.toml")[2]


@pytest.mark.parametrize("command", ["status", "pause", "resume"])
def test_a_command_for_a_node_that_never_ran_says_so(cli, command):
    cli("init", "--network", "test", *RUN)
    status, _, error = cli(command, "--config", "miner.toml")
    assert status and "no node" in error


def test_show_masks_each_endpoint_on_its_own(cli, monkeypatch):
    cli("init", "--network", "wss://node:443", *RUN)
    monkeypatch.setenv("MUSTER_CHAIN__FALLBACKS", '["wss://other/key"]')
    monkeypatch.setenv("MUSTER_MQTT__USERNAME", "me@example.com")
    rows = json.loads(cli("config", "show", "miner.toml", "--json")[1])
    assert rows["chain.fallbacks"]["value"] == ["wss://other/***"]
    assert rows["folder"]["value"].endswith("miner-state")


def test_a_config_and_the_data_beside_it_can_be_mounted_elsewhere(cli, tmp_path):
    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/data").symlink_to(tmp_path)
    for name, data in (("node", "docker/data"), ("other", "texts")):
        cli("init", f"docker/{name}.toml", "--network", "local", "--data", data, *RUN)
    (tmp_path / "docker/data").unlink()
    mounted = (tmp_path / "docker").rename(tmp_path / "etc")
    assert load_config(mounted / "node.toml").data == mounted / "data"
    assert load_config(mounted / "other.toml").data == tmp_path / "texts"
