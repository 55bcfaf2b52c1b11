"""A run whose spec names no owner, and the config that `muster init` writes for steering it."""

import json

from node.config.sources import load_config
from tests.cli import test_steering
from tests.cli.test_steering import OWNER
from tests.support import in_process, key

devnet_thread, lab = test_steering.devnet_thread, test_steering.lab


def test_a_run_that_names_no_owner_belongs_to_its_first_validator(lab, monkeypatch):
    del lab.spec["owner"]
    lab.write_spec(paused=True)
    config = load_config(file := lab.folder / "owner.toml")
    monkeypatch.setenv("MUSTER_HUB__TOKEN", config.hub.token.get_secret_value())
    genesis = "genesis", lab.folder / "run.toml", "--repo", "lab/run", "--network", lab.address
    made = json.loads(in_process(lab.capsys, *genesis, "--json")[1])
    assert made["owner"] == OWNER.hotkey

    # The config that `init` writes serves in a terminal without the variable.
    file.unlink()
    run_and_wallet = "--run-repo", "lab/run", "--run-id", made["run"], "--wallet", "lab"
    where = "--network", lab.address, "--wallet-path", lab.folder
    assert in_process(lab.capsys, "init", file, *run_and_wallet, *where)[0] == 0
    monkeypatch.delenv("MUSTER_HUB__TOKEN")
    code, _, error = lab.amend(validators={"first": [key("other").hotkey, OWNER.hotkey]})
    assert code == 78 and "lacks a permit" in error  # And not that the owner would change.
    code, shown, _ = lab.amend(paused=False, validators={"first": [OWNER.hotkey]})
    assert code == 0 and "paused: true -> false" in shown and file.stat().st_mode & 0o77 == 0

    lab.write_spec(owner=False)
    monkeypatch.setenv("MUSTER_HUB__TOKEN", config.hub.token.get_secret_value())
    assert "has no owner" in in_process(lab.capsys, *genesis)[2]
