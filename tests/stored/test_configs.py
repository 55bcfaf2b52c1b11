"""Node configs and run specs that were written for earlier releases still say what they said."""

import tomllib

import pytest

from node.config.files import load_recipe
from node.protocol.spec import PROTOCOL
from tests.stored.reopening import FIXTURES, NAMES, muster_json, unpack


def dotted(table, prefix=""):
    flat = {}
    for key, value in table.items():
        inner = isinstance(value, dict)
        flat |= dotted(value, f"{prefix}{key}.") if inner else {prefix + key: value}
    return flat


def assert_spec_is_read_as_written(file):
    """Local paths are left out, because reading makes them absolute."""
    written = dotted(tomllib.loads(file.read_text()))
    read = dotted(load_recipe(file).model_dump(mode="json"))
    written["protocol"] = PROTOCOL  # Whichever it names, it makes a run of the present one.
    written.pop("data.path", None)
    written.pop("data.sources", None)
    assert len(written) > 10 and {key: read.get(key) for key in written} == written


@pytest.mark.parametrize("name", ["run", "llama-1b", "gpt2-250m", "smollm2-135m", "lora"])
@pytest.mark.parametrize("release", [1, 2])
def test_a_shipped_run_spec_is_read_as_written(release, name):
    assert_spec_is_read_as_written(FIXTURES / f"release_{release}/run_specs/{name}.toml")


@pytest.mark.parametrize("name", NAMES)
def test_a_run_spec_that_sets_every_default_is_read_as_written(name, tmp_path):
    assert_spec_is_read_as_written(unpack(name, tmp_path / "run") / "run.toml")


@pytest.mark.parametrize("role", ["miner", "validator"])
@pytest.mark.parametrize("release", [1, 2])
def test_a_config_from_init_is_read_as_written(release, role):
    file = FIXTURES / f"release_{release}/node_configs/{role}.toml"
    assert muster_json("config", "check", file)["valid"]
    shown = {key: row["value"] for key, row in muster_json("config", "show", file).items()}
    expected = {
        "network": "http://127.0.0.1:9955",
        "folder": str(file.resolve().with_name(f"{role}-state")),
        "run.repo": "owner/genesis",
        "run.id": "ab" * 32,
        "wallet.name": role,
        "hub.repo": f"{role}/model",
        "p2p.announce": "127.0.0.1",
    }
    assert {key: shown[key] for key in expected} == expected
