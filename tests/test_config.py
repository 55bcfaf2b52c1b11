import re
from pathlib import Path

import pytest

from node.config.files import keys_of, load_recipe
from node.config.schema import NodeConfig
from node.config.sources import load_config
from node.protocol.errors import ConfigError
from node.protocol.reasons import Reason
from node.protocol.spec import PROTOCOL, Recipe
from tests.support import key

ROOT = Path(__file__).parents[1]
BASE = f'network = "http://127.0.0.1:1"\ndata = "text"\n[run]\nrepo = "a/b"\nid = "{"0" * 64}"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.toml")

    return load


def test_paths_are_relative_to_the_file_and_a_devnet_is_its_own_hub(load, tmp_path):
    config = load(BASE)
    assert (config.folder, config.data) == (tmp_path, tmp_path / "text")
    assert config.wallet.path == (Path.home() / ".bittensor/wallets").resolve()
    assert (config.hub.endpoint, config.p2p.allow_private) == ("http://127.0.0.1:1", True)
    public = load(BASE.replace("http://127.0.0.1:1", " Finney "))
    assert (public.network, public.hub.endpoint, public.p2p.allow_private) == (
        "finney",
        None,
        False,
    )


def test_the_environment_overrides_single_keys(load, monkeypatch):
    for name, value in {
        "P2P__PORT": "7",
        "HUB__TOKEN": "hunter2",
        "CHAIN__FALLBACKS": '["test"]',
    }.items():
        monkeypatch.setenv(f"MUSTER_{name}", value)
    config = load(BASE + "[p2p]\nport = 1\ntimeout = 9\n")
    assert (config.p2p.port, config.p2p.timeout, config.chain.fallbacks) == (7, 9, ["test"])
    assert config.hub.token.get_secret_value() == "hunter2" and "hunter2" not in repr(config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(BASE.replace("\n", "\r\n"), encoding) == load(BASE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BASE.replace("network", "netwrok"), "unknown key netwrok; did you mean network?"),
        (BASE.replace("network", "Network"), "did you mean network?"),
        (BASE + "port = 1\n", "unknown key run.port; did you mean p2p.port?"),
        (BASE.partition("\n")[2], "network is not set"),
        (BASE.replace("http://", ""), "network: '127.0.0.1:1' is not"),
        (BASE + "[p2p]\nport = 99999\n", "p2p.port: "),
        (BASE + '[p2p]\nannounce = "example"\n', "p2p.announce: "),
        (BASE.replace('"text"', '"~no-such-user/x"'), "cannot use the path ~no-such-user/x"),
        (BASE + '[mqtt]\nhost = "a..b"\n', "mqtt.host: "),
        (BASE + "[p2p\n", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(load, text, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        load(text)


def test_the_example_run_loads():
    assert load_recipe(ROOT / "configs/run.toml").rounds == 30


def test_the_docs_name_every_key_and_reason():
    keys = [key for model in (NodeConfig, Recipe) for key in keys_of(model)]
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    text = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in (*leaves, *Reason) if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("changes", "samples"),
    [({}, 192), ({"scoring": {"samples": 48}}, 48), ({"exchange": {}}, 48)],
)
def test_thin_updates_get_more_samples_unless_the_spec_says_otherwise(changes, samples):
    fields = {"name": "a", "netuid": 1, "rounds": 1, "model": {"config": {}}}
    fields |= {"validators": {"first": ["5" * 48]}, "exchange": {"codec": "thin"}}
    assert Recipe.model_validate(fields | changes).scoring.samples == samples


def test_a_spec_of_an_earlier_protocol_makes_a_run_of_this_one_and_a_later_one_is_refused():
    fields = {"name": "a", "netuid": 1, "rounds": 1, "model": {"config": {}}}
    fields["validators"] = {"first": [key("v").hotkey]}
    assert {Recipe(**fields, protocol=number).protocol for number in (1, 2)} == {PROTOCOL}
    with pytest.raises(ValueError, match="remove the key"):
        Recipe(**fields, protocol=PROTOCOL + 1)
