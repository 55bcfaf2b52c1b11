"""Private runs from the command line, on a devnet that listens beyond loopback."""

import asyncio
import json
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomli_w

from node.chain.connection import Connection
from node.chain.keys import Key
from node.config.schema import secret
from node.config.sources import load_config
from node.devnet import server
from node.devnet.tokens import Tokens
from node.hub.client import HubClient
from node.protocol.errors import NeedsOperator
from node.rehearsal import reference
from tests.support import STDLIB, in_process, key, push_data_set

OWNER = key("lab")
LOCAL, ON_THE_HUB = {"path": "code.txt"}, {"repo": "lab/code"}


@pytest.fixture(scope="module")
def devnet_thread(tmp_path_factory):
    folder, found, ready = tmp_path_factory.mktemp("devnet"), {}, threading.Event()

    async def serve():
        found["loop"], found["over"] = asyncio.get_running_loop(), asyncio.Event()
        async with server.running(folder, server.Options("0.0.0.0")) as (found["address"], _):
            tokens = Tokens.in_folder(folder)
            async with Connection([found["address"]], token=tokens.host) as chain:
                await server.register(chain, tokens, OWNER.hotkey, 1000)
                await chain.wait_for_writes()
            ready.set()
            await found["over"].wait()

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    assert ready.wait(120)
    hub = HubClient(found["address"], Tokens.in_folder(folder).host)
    for repo in ("lab/code", "lab/secrets"):
        push_data_set(hub, repo, {"code.txt": STDLIB / "shlex.py"})
    hub.api.update_repo_settings("lab/secrets", repo_type="dataset", private=True)
    yield folder, hub
    found["loop"].call_soon_threadsafe(found["over"].set)
    thread.join()


@dataclass
class Lab:
    """An owner who hosts the devnet. Its commands are about the run that it made last."""

    folder: Path
    devnet: Path
    hub: HubClient
    capsys: object
    monkeypatch: object

    def muster(self, *arguments):
        return in_process(self.capsys, *arguments)

    def as_host(self, *arguments):
        with self.monkeypatch.context() as patch:
            patch.setenv("MUSTER_HUB__TOKEN", self.hub.api.token)
            return self.muster(*arguments, "--network", self.hub.api.endpoint)

    def owner(self, *arguments):
        return self.muster(*arguments, "--config", self.folder / "owner.toml")

    def write_spec(self, *sources, **changes):
        spec = {
            "name": "run",
            "netuid": 1,
            "rounds": 40,
            "owner": OWNER.hotkey,
            "model": {"config": reference.MODEL | {"num_hidden_layers": 1}},
            "data": {"sources": list(sources), "sequence_length": 16, "held_out": 4},
            "validators": {"first": [OWNER.hotkey]},
        }
        (file := self.folder / "run.toml").write_text(tomli_w.dumps(spec | changes))
        return file

    def genesis(self, repo, *sources, **changes):
        spec = self.write_spec(*sources, **changes)
        code, shown, said = self.as_host("genesis", spec, "--repo", repo, "--json")
        if code == 0:
            config = {
                "network": self.hub.api.endpoint,
                "data": "code.txt",
                "run": {"repo": repo, "id": json.loads(shown)["run"]},
                "wallet": {"path": ".", "name": "lab"},
                "hub": {"token": self.hub.api.token},
            }
            (self.folder / "owner.toml").write_text(tomli_w.dumps(config))
        return code, shown, said

    def amend(self, *sources, **changes):
        return self.owner("amend", self.write_spec(*sources, **changes), "--yes")

    def is_private(self, repo):
        return self.hub.api.model_info(repo).private


@pytest.fixture
def lab(devnet_thread, tmp_path, capsys, monkeypatch):
    shutil.copy(STDLIB / "cmd.py", tmp_path / "code.txt")
    OWNER.save(tmp_path, "lab", "default")
    return Lab(tmp_path, *devnet_thread, capsys, monkeypatch)


@pytest.mark.parametrize(
    ("name", "sources", "changes", "private"),
    [
        ("local", [LOCAL], {}, True),
        ("mixed", [ON_THE_HUB, LOCAL | {"name": "own", "weight": 0}], {}, True),
        ("released", [LOCAL], {"public": True}, False),
        ("open", [ON_THE_HUB], {}, False),
        ("withheld", [ON_THE_HUB], {"public": False}, True),
        ("private-set", [{"repo": "lab/secrets"}], {}, True),
    ],
)
def test_the_data_decides_unless_the_spec_does(lab, name, sources, changes, private):
    code, shown, said = lab.genesis(f"lab/{name}", *sources, **changes)
    assert code == 0, said
    assert lab.is_private(f"lab/{name}") is json.loads(shown)["private"] is private
    kind = "private" if private else "public"
    assert said.count(f"The run is {kind}: only those whom the devnet's host has invited") == 1


def test_a_public_repo_is_refused_before_anything_is_uploaded(lab):
    lab.hub.api.create_repo("lab/in-the-open")
    code, _, said = lab.genesis("lab/in-the-open", LOCAL)
    assert code == 78 and "anyone can read the repo lab/in-the-open" in said
    assert "`public = true`" in said and lab.hub.api.list_repo_files("lab/in-the-open") == []


def test_a_repo_that_was_made_public_meanwhile_gets_no_more(lab):
    files, blobs = {"model.safetensors": lab.folder / "code.txt"}, lab.devnet / "hub/blobs"
    asyncio.run(lab.hub.push("lab/flipped", {"a": STDLIB / "bisect.py"}, "x"))
    lab.hub.api.update_repo_settings("lab/flipped", private=False)
    before = set(blobs.iterdir())
    with pytest.raises(NeedsOperator, match="anyone can read"):
        asyncio.run(lab.hub.push("lab/flipped", files, "x"))
    assert set(blobs.iterdir()) == before


def test_a_run_from_a_private_runs_checkpoint_is_private_and_stays_so(lab):
    assert lab.genesis("lab/first", LOCAL)[0] == lab.genesis("lab/plain", ON_THE_HUB)[0] == 0
    folder = lab.hub.api.snapshot_download("lab/first", local_dir=lab.folder / "first")
    for name, start, private in (
        ("a", "lab/plain", False),
        ("b", folder, True),
        ("c", "lab/first", True),
    ):
        model = {"pretrained": str(start)}
        code, _, said = lab.genesis(f"lab/next-{name}", ON_THE_HUB, model=model)
        assert code == 0 and lab.is_private(f"lab/next-{name}") is private, said
    assert "Nothing to publish" in lab.amend(ON_THE_HUB, model=model)[1]


def test_private_data_joins_a_public_run_only_on_the_owners_word(lab):
    lab.genesis("lab/grows", ON_THE_HUB)
    before = lab.hub.api.model_info("lab/grows").sha
    for source in (LOCAL | {"name": "own"}, {"repo": "lab/secrets"}):
        code, _, said = lab.amend(ON_THE_HUB, source)
        assert code == 78 and "anyone can read the repo lab/grows" in said
    assert lab.hub.api.model_info("lab/grows").sha == before
    assert lab.amend(ON_THE_HUB, LOCAL | {"name": "own"}, public=True)[0] == 0


def test_only_public_true_ends_a_runs_privacy(lab):
    lab.genesis("lab/shrinks", LOCAL)
    code, shown, _ = lab.amend(ON_THE_HUB)
    assert code == 0 and "becomes public" not in shown
    lab.hub.api.update_repo_settings("lab/shrinks", private=False)
    assert lab.amend(ON_THE_HUB, rounds=50)[0] == 78
    code, shown, _ = lab.amend(ON_THE_HUB, public=True)
    assert code == 0 and "The run becomes public" in shown


def test_a_public_run_does_not_give_away_a_private_successor(lab):
    following = json.loads(lab.genesis("lab/later", LOCAL)[1])["run"]
    lab.genesis("lab/earlier", ON_THE_HUB)
    code, _, said = lab.owner("successor", "--run-repo", "lab/later", "--run-id", following)
    assert code == 78 and "the next run is private" in said


def test_commands_show_their_token_and_get_nothing_without_one(lab):
    first = json.loads(lab.genesis("lab/read", ON_THE_HUB)[1])["tag"]
    export = "export", "--repo", "lab/read", "--tag", first, "--out", lab.folder / "out"
    code, _, said = lab.muster(*export, "--network", lab.hub.api.endpoint)
    assert code == 78 and "only those with credentials" in said and "MUSTER_HUB__TOKEN" in said
    assert lab.as_host(*export)[0] == 0
    code, _, said = lab.as_host("eval", "lab/read", "--out", lab.folder / "results.json")
    assert code == 0, said


def test_a_blocked_partner_is_cut_off_until_it_is_unblocked(lab):
    lab.genesis("lab/shared", LOCAL)
    word, file = lab.owner("invite")[1].strip(), lab.folder / "partner.toml"
    join = "join", word, "--config", file, "--wallet-path", lab.folder / "wallets"
    code, _, said = lab.muster(*join)
    assert code == 0, said
    config = load_config(file)
    hotkey = Key.load(config.wallet.keyfile).hotkey

    def can_read():
        hub = HubClient(config.network, secret(config.hub.token))
        try:
            return bool(asyncio.run(hub.files("lab/shared")))
        except NeedsOperator as error:
            assert "withdrawn" in str(error)
            return False

    assert can_read()
    assert f"stops answering {hotkey}" in lab.amend(LOCAL, blocked=[hotkey])[1]
    code, _, said = lab.muster(*join)
    assert not can_read() and code == 78 and "withdrawn" in said
    assert lab.amend(LOCAL)[0] == 0 and can_read()

    withdraw = "devnet", "withdraw", hotkey, "--dir", lab.devnet
    assert json.loads(lab.muster(*withdraw)[1]) == {"withdrawn": [hotkey]} and not can_read()
    assert lab.muster(*withdraw, "--undo")[0] == 0 and can_read()


def test_a_containers_folder_gets_the_shared_data(lab, monkeypatch):
    lab.genesis("lab/contained", LOCAL)
    word, file = lab.owner("invite")[1].strip(), lab.folder / "contained.toml"
    monkeypatch.setenv("MUSTER_FOLDER", str(volume := lab.folder / "volume"))
    code, _, said = lab.muster("join", word, "--config", file, "--wallet-path", volume / "wallets")
    assert code == 0, said
    assert load_config(file).data == volume / "shared-data" and any(
        (volume / "shared-data").iterdir()
    )
