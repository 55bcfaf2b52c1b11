import json

import pytest

from node.config.sources import load_config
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
