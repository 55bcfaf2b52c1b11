import json
import subprocess
import sys

import pytest

from node.cli.demo import KINDS
from node.rehearsal.adversaries import ADVERSARIES
from tests.support import key, muster


def test_help_loads_no_heavy_library():
    program = "import sys; from node.cli.main import parser; parser(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {
        "torch",
        "transformers",
        "hivemind",
        "bittensor",
        "numpy",
        "huggingface_hub",
    }


def test_every_adversary_can_be_asked_for():
    assert set(KINDS) == set(ADVERSARIES)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["miner", "--config", "absent.toml"], "absent.toml: No such file"),
        (
            ["genesis", "absent.toml", "--repo", "a/b", "--network", "http://127.0.0.1:1"],
            "absent.toml: No such file",
        ),
        (["demo", "--data", "absent.txt"], "absent.txt does not exist"),
        (["demo", "--data", "nodes"], "is empty"),
        (["demo", "--dir", "."], "would overwrite"),
        (["audit", "absent"], "absent is not a folder"),
        (["explain", "1"], "--repo"),
        (["devnet", "register", key(0).hotkey], "no devnet has run"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes").mkdir()
    done = muster(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (78, 1) and cause in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["nodes"]


def test_keys_are_denied_listed_and_allowed_again(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f'network = "local"\n[run]\nrepo = "a/b"\nid = "{"0" * 64}"\n')

    def deny(*arguments):
        return muster("deny", *arguments, MUSTER_CONFIG=str(config))

    for arguments in (("add", key(0).hotkey), ("add", key(1).hotkey), ("remove", key(0).hotkey)):
        assert deny(*arguments).returncode == 0
    assert json.loads(deny("list", "--json").stdout) == [key(1).hotkey]
    assert "not an SS58 address" in deny("add", "typo").stderr
    assert "not on the deny list" in deny("remove", key(0).hotkey).stderr
