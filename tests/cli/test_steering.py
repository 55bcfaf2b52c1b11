"""The owner's commands and `muster join`, against a devnet on which no daemon runs."""

import asyncio
import io
import json
import shutil
import stat
import textwrap
import threading
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import transformers

from node.chain.connection import Connection
from node.chain.keys import Key, verify
from node.chain.registration import newest_subnet
from node.chain.subtensor import SubtensorChain
from node.cli.main import run
from node.config.sources import load_config
from node.data.tokens import byte_tokenizer
from node.devnet import server
from node.devnet.tokens import Tokens
from node.hub.client import HubClient
from node.protocol.errors import ConfigError, Malformed, Refused
from node.protocol.successor import Successor, read_successor
from node.protocol.wire import seal
from node.publishing import notices, shared_data
from node.rehearsal import reference
from node.runs.invite import Invite
from node.runs.opened_run import OpenedRun
from tests.data.samples import json_lines, made_up_chats, parquet
from tests.support import STDLIB, ZEROS, in_process, key, make_run

OWNER = key("lab")
EXAMPLE = Invite(network="http://10.0.0.5:9955", repo="lab/run", run=ZEROS, secret="ab" * 16)


@pytest.fixture(scope="module")
def devnet_thread(tmp_path_factory):
    """An on-demand devnet's address and tokens. The owner validates on it."""
    folder, found, ready = tmp_path_factory.mktemp("devnet"), {}, threading.Event()

    async def serve():
        found["loop"], found["over"] = asyncio.get_running_loop(), asyncio.Event()
        async with server.running(folder, server.Options()) as (found["address"], _):
            async with Connection([found["address"]]) as chain:
                await server.register(chain, Tokens.in_folder(folder), OWNER.hotkey, 1000)
                await chain.wait_for_writes()
            ready.set()
            await found["over"].wait()

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    assert ready.wait(120)
    yield found["address"], Tokens.in_folder(folder), folder
    found["loop"].call_soon_threadsafe(found["over"].set)
    thread.join()


@dataclass
class Lab:
    """An owner's folder, with a run that it has published."""

    folder: Path
    address: str
    spec: dict
    capsys: object

    def write_spec(self, **changes):
        self.spec = reference.amended(self.spec, changes)
        (self.folder / "run.toml").write_text(tomli_w.dumps(self.spec))

    def muster(self, *arguments):
        return in_process(self.capsys, *arguments, "--config", self.folder / "owner.toml")

    def amend(self, *flags, **changes):
        self.write_spec(**changes)
        return self.muster("amend", self.folder / "run.toml", *(flags or ["--yes"]))

    def live(self):
        async def read():
            opened = await OpenedRun.open(
                load_config(self.folder / "owner.toml"), self.folder / "seen"
            )
            async with opened.connect() as connection:
                return await opened.live(connection)

        return asyncio.run(read())

    def invite(self, *flags):
        code, word, said = self.muster("invite", *flags)
        assert code == 0, said
        return word.strip()

    def join(self, name, *arguments):
        (home := self.folder / name).mkdir(exist_ok=True)
        where = "--config", home / "miner.toml", "--wallet-path", home / "wallets"
        return in_process(self.capsys, "join", *arguments, *where)


@pytest.fixture
def lab(devnet_thread, tmp_path, capsys, monkeypatch):
    address, tokens, _ = devnet_thread
    (tmp_path / "data").mkdir()
    shutil.copy(STDLIB / "bisect.py", tmp_path / "data" / "code.txt")
    rows = (f"{n},someone{n}@example.org,Note {n} says {n * n}." for n in range(99))
    (tmp_path / "data" / "notes.csv").write_text("\n".join(["id,email,text", *rows]))
    (tmp_path / "data" / "diary.txt").write_text("Not a source, and so nobody's business.")
    sources = [{"path": "data/code.txt"}, {"path": "data/notes.csv"}]
    spec = {
        "name": tmp_path.name,
        "netuid": 1,
        "rounds": 40,
        "owner": OWNER.hotkey,
        "model": {"config": reference.MODEL | {"num_hidden_layers": 1}},
        "data": {"sources": sources, "sequence_length": 16, "held_out": 4},
        "training": {"warmup_steps": 0, "decay_rounds": 5}
        | {"inner_steps": 15, "batch_size": 4, "learning_rate": 0.006},
        "validators": {"first": [OWNER.hotkey]},
    }
    (made := Lab(tmp_path, address, spec, capsys)).write_spec()
    with monkeypatch.context() as patch:
        patch.setenv("MUSTER_HUB__TOKEN", tokens.host)
        flags = ["--repo", "lab/run", "--network", address, "--json"]
        assert run(["genesis", str(tmp_path / "run.toml"), *flags]) == 0
    OWNER.save(tmp_path, "lab", "default")
    config = {
        "network": address,
        "data": "data",
        "run": {"repo": "lab/run", "id": json.loads(capsys.readouterr().out)["run"]},
        "wallet": {"path": ".", "name": "lab"},
        "hub": {"token": tokens.host},
    }
    (tmp_path / "owner.toml").write_text(tomli_w.dumps(config))
    return made


def test_each_edit_becomes_an_amendment_with_just_its_differences(lab):
    assert "Nothing to publish" in lab.amend()[1]
    code, shown, _ = lab.amend("--yes", "--at", 9, training={"learning_rate": 0.003})
    assert code == 0 and "Amendment 1, from round 9" in shown
    assert "training.learning_rate: 0.006 -> 0.003" in shown and "0.003 in place of 0.006" in shown
    shown = lab.amend(paused=True, rounds=80, blocked=[key("cheat").hotkey])[1]
    assert "Amendment 2, from round 3" in shown and f'blocked: + "{key("cheat").hotkey}"' in shown
    assert "learning" not in shown and "Amendment 2 is not adopted yet: rounds" in lab.amend()[1]

    amended = lab.live().run
    rules = [amended.spec_in(number) for number in (2, 3, 9)]
    assert [(s.paused, s.rounds, s.training.learning_rate) for s in rules] == [
        (False, 40, 0.006),
        (True, 80, 0.006),
        (True, 80, 0.003),
    ]
    shown = lab.amend("--yes", "--at", 2)[1]  # The planned rate is brought forward.
    assert "too soon" in shown and "overrides training.learning_rate of amendment 1" in shown
    assert lab.live().run.spec_in(3).training.learning_rate == 0.003


def test_an_amendment_that_leaves_too_little_for_a_proof_ends_the_tests_of_work(lab):
    code, shown, _ = lab.amend(training={"inner_steps": 2})
    assert code == 0 and "scoring.test_work: true -> false" in shown
    assert "Work is not tested, as a miner's round has only 8 sequences" in shown
    assert "test_work" not in lab.amend(rounds=50)[1]
    code, _, error = lab.amend(public=True)
    assert code == 78 and "pay would be a matter of chance" in error
    del lab.spec["public"]
    assert "test_work" not in lab.amend("--yes", "--same-data", training={"inner_steps": 3})[1]
    assert "scoring.test_work: false -> true" in lab.amend(training={"inner_steps": 15})[1]
    shown = lab.amend(training={"inner_steps": 2}, scoring={"test_work": True})[1]
    assert "training.inner_steps: 15 -> 2" in shown and "test_work" not in shown


@pytest.mark.parametrize(
    ("changes", "outcome", "told"),
    [
        ({}, True, ""),
        ({"training": {"inner_steps": 2}}, False, "round has only 8 sequences"),
        ({"training": {"batch_size": 40}}, False, "sequences, and a proof needs 1,200"),
        ({"training": {"inner_steps": 2}, "scoring": {"trusted": [OWNER.hotkey]}}, True, ""),
        ({"training": {"inner_steps": 2}, "public": True}, None, "a matter of chance"),
        ({"public": True, "scoring": {"test_work": False}}, False, ""),
    ],
)
def test_genesis_does_not_let_a_run_pay_by_chance(
    lab, devnet_thread, monkeypatch, changes, outcome, told
):
    monkeypatch.setenv("MUSTER_HUB__TOKEN", devnet_thread[1].host)
    lab.write_spec(**changes)
    where = "--repo", f"lab/{lab.folder.name}", "--network", lab.address, "--json"
    code, shown, said = in_process(lab.capsys, "genesis", lab.folder / "run.toml", *where)
    assert told in said and ("Work is not tested" in said) == (outcome is False and bool(told))
    assert code == 78 if outcome is None else json.loads(shown)["tests_work"] is outcome


def test_genesis_shows_what_it_derived_and_pins_it(lab, devnet_thread, monkeypatch):
    monkeypatch.setenv("MUSTER_HUB__TOKEN", devnet_thread[1].host)
    lab.spec["training"] = {"weight_decay": 0.5}
    lab.write_spec()
    where = "--repo", "lab/derived", "--network", lab.address
    made = "genesis", lab.folder / "run.toml", *where, "--miners", 2
    said = in_process(lab.capsys, *made)[2]
    assert "Derived for 2 miners" in said and 'optimizer = "muon"' in said
    assert "weight_decay" not in said
    plan = json.loads(in_process(lab.capsys, "plan", *where, "--gpu", "A100", "--json")[1])
    assert f"inner_steps = {plan['inner_steps']}," in said and plan["rounds"] == 40


def test_nothing_is_published_without_a_yes(lab, monkeypatch):
    for answer, expected in (("", 1), ("no\n", 1), (" Yes\r\n", 0)):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        code, shown, _ = lab.amend("--same-data", rounds=50)
        assert code == expected and "rounds: 40 -> 50" in shown
        assert len(lab.live().run.amendments) == 1 - expected


def test_what_cannot_be_amended_is_refused_by_name(lab):
    original, stranger = lab.spec, key("stranger").hotkey
    for cause, changes in {
        "model.config cannot be amended": {"model": {"config": reference.MODEL}},
        "data.sequence_length cannot be": {"data": {"sequence_length": 32}},
        "owner cannot be": {"owner": stranger},
        "exchange.codec cannot be": {"exchange": {"codec": "fp32"}},
        "schedule.start_block cannot be": {"schedule": {"start_block": 9999}},
        f"{stranger} lacks a permit": {"validators": {"first": [stranger]}},
        "lacks a permit or validators.min_stake": {"validators": {"min_stake": 5000}},
        "no round would ever be decided": {"validators": {"min_deciding_stake": 1e6}},
        "Make schedule.lead_blocks at least": {"schedule": {"lead_blocks": 1}},
        "is not an SS58 address": {"blocked": [stranger[:-2] + "zz"]},
        "did you mean paused?": {"validators": {"paused": True}},
    }.items():
        lab.spec = original
        code, _, error = lab.amend(**changes)
        assert code == 78 and cause in error
    lab.spec = original
    key("stranger").save(lab.folder, "other", "default")
    code, _, error = lab.amend("--yes", "--wallet", "other", rounds=50)
    assert code == 78 and f"the run's owner is {OWNER.hotkey}" in error
    assert not lab.live().run.amendments


def test_a_posted_file_that_is_no_amendment_is_replaced(lab, devnet_thread):
    hub = HubClient(lab.address, devnet_thread[1].host)
    asyncio.run(notices.post(hub, lab.live().run, 1, b"\xff not signed", lab.folder))
    assert "replaces a posted amendment" in lab.amend(rounds=50)[1]
    assert lab.live().run.spec_in(3).rounds == 50


def test_an_invite_registers_one_partner_and_brings_the_data_and_nothing_else(lab, devnet_thread):
    word = lab.invite()
    code, shown, said = lab.join("partner", *textwrap.wrap(word, 72))
    assert code == 0 and "pass     data" in shown and "muster miner --config" in shown
    config = load_config(file := lab.folder / "partner" / "miner.toml")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and (config.folder / "genesis").is_dir()
    digests = {source.digest for source in lab.live().run.spec.data.sources}
    assert {path.name for path in config.data.glob("*/*")} == digests
    hotkey = Key.load(config.wallet.keyfile).hotkey
    assert hotkey in lab.live().subnet.by_hotkey

    (note := lab.folder / "invite.txt").write_text(f'Hello,\r\n\r\n"{word}"\r\nBye', "utf-16")
    again, other = lab.join("partner", note), lab.join("stranger", note)
    assert again[0] == 0 and other[0] == 78 and f"used by the hotkey {hotkey}" in other[2]
    assert not (lab.folder / "stranger" / "miner.toml").exists()

    secret = Invite.decode(word).secret
    kept = (*devnet_thread[2].rglob("*"), *(lab.folder / "partner").rglob("*"))
    assert not [p for p in kept if p.is_file() and secret.encode() in p.read_bytes()]
    assert not [t for t in (shown, said, *again[1:], *other[1:]) if secret in t or word[-40:] in t]
    with pytest.raises(Refused):
        asyncio.run(HubClient(lab.address, None).files(shared_data.repo_of(lab.live().run)))


def test_new_data_is_served_to_partners_or_else_they_are_told_ahead(lab):
    shutil.copy(STDLIB / "colorsys.py", lab.folder / "data" / "colours.txt")
    by_hand = shutil.copytree(lab.folder / "data", lab.folder / "copy")
    (by_hand / "colours.txt").unlink()
    assert lab.join("alone", lab.invite("--no-data"), "--data", by_hand)[0] == 0
    mix = [{"path": "data/code.txt", "weight": 3}, {"path": "data/colours.txt"}]
    shown = lab.amend("--yes", "--at", 7, data={"sources": mix})[1]
    for line in ("code.weight: 1.0 -> 3.0", "sources: - notes", "+ colours", "needs a copy of"):
        assert line in shown

    def doctors_word():
        config = lab.folder / "alone" / "miner.toml"
        rows = json.loads(in_process(lab.capsys, "doctor", "--json", "--config", config)[1])
        return next(row for row in rows["checks"] if row["check"] == "data")

    assert "other data from round 7: the source colours is missing" in doctors_word()["detail"]
    assert "no file or other column" in lab.muster("invite")[2]
    assert doctors_word()["result"] == "pass"
    with (lab.folder / "data" / "code.txt").open("a") as file:
        file.write("# One more line.\n")
    assert "The devnet will serve code: the tokens" in lab.amend()[1]
    assert doctors_word()["result"] == "pass"


def test_only_the_host_invites_and_an_invite_expires_and_never_lowers_a_stake(lab, monkeypatch):
    short, spare = lab.invite("--days", 1, "--no-data"), lab.invite()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 2 * 86_400)
        assert "the invite has expired" in lab.join("late", short)[2]
    forged = Invite.decode(spare).model_copy(update={"secret": "0" * 32}).encode()
    assert "did not make that invite" in lab.join("forger", forged)[2]
    with monkeypatch.context() as patch:
        patch.setenv("MUSTER_HUB__TOKEN", "meant-for-another-hub")
        assert "MUSTER_HUB__TOKEN would override" in lab.join("careless", spare)[2]
        assert "inviting takes the token file" in lab.muster("invite")[2]

    OWNER.save(lab.folder / "own" / "wallets", "default", "default")
    assert lab.join("own", spare)[0] == 0
    assert lab.live().subnet.by_hotkey[OWNER.hotkey].stake == 1000 * 10**9


def test_an_invite_that_registers_nobody_leads_to_the_btcli_commands(lab):
    """That is a subnet's invite. The devnet stands in for the subnet."""

    async def uids():
        async with Connection([lab.address]) as connection:
            await connection.wait_for_writes()
            return len((await newest_subnet(SubtensorChain(connection, 1, ""))).neurons)

    public = Invite(network=lab.address, repo="lab/run", run=lab.live().run.id)
    before = asyncio.run(uids())
    code, shown, _ = lab.join("partner", public.encode(), "--data", lab.folder / "data")
    assert code == 0 and asyncio.run(uids()) == before
    assert "btcli wallet new-coldkey" in shown and "btcli subnets register --netuid 1" in shown
    assert "token" not in tomllib.loads((lab.folder / "partner/miner.toml").read_text())["hub"]


@pytest.mark.parametrize(
    "sent", ["{}", " “{}”\n", "muster join {}\n\nRegards, 2nd floor 019", "> {}", "`{}`"]
)
def test_an_invite_survives_the_mail(sent):
    wrapped = "\r\n> ".join(textwrap.wrap(EXAMPLE.encode(), 60))
    for word in (EXAMPLE.encode(), EXAMPLE.encode().upper(), wrapped):
        assert Invite.decode(sent.format(word)) == EXAMPLE


def test_a_damaged_invite_is_refused_and_not_repeated(capsys):
    word = EXAMPLE.encode()
    for damaged, cause in {
        word[:-9]: "cut short",
        word[:99] + word[100:]: "cut short",
        word[9:]: "neither a file nor an invite",
        word.replace("muster1", "muster2"): "newer muster",
    }.items():
        code, shown, error = in_process(capsys, "join", damaged)
        assert (code, shown) == (78, "") and cause in error and word[-60:-20] not in error
    with pytest.raises(SystemExit):
        run(["status", "--config", "x", word])
    assert word[-60:-20] not in capsys.readouterr().err


def test_an_invite_never_gives_away_the_key_in_an_endpoint(tmp_path):
    settings = {"network": "wss://node.example/k3yK3yK3yK3y", "run": {"repo": "a/b", "id": ZEROS}}
    (tmp_path / "owner.toml").write_text(tomli_w.dumps(settings))
    config = load_config(tmp_path / "owner.toml")
    with pytest.raises(ConfigError, match="would give away"):
        Invite.to_run_of(config, None, "miner")
    assert Invite.to_run_of(config, "finney", "miner").network == "finney"


def test_only_the_owner_names_a_successor_and_only_for_this_run():
    owned = make_run(owner=OWNER.hotkey)

    def named(signer, run_id):
        body = Successor(run=run_id, round=0, signer=signer.hotkey, repo="a/b", id=ZEROS)
        return read_successor(seal(body, signer).raw, owned, verify)

    assert named(OWNER, owned.id).id == ZEROS
    with pytest.raises(Malformed, match="not the run's owner"):
        named(key("stranger"), owned.id)
    with pytest.raises(Malformed, match="another run"):
        named(OWNER, ZEROS)


def test_chats_cannot_be_added_to_a_run_whose_tokenizer_has_no_end_token(lab, monkeypatch):
    stock = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
    stock.save_pretrained(lab.folder / "tokenizer")
    lab.spec["model"]["tokenizer"] = "tokenizer"
    lab.write_spec()
    config = tomllib.loads((file := lab.folder / "owner.toml").read_text())
    monkeypatch.setenv("MUSTER_HUB__TOKEN", config["hub"]["token"])
    flags = "--repo", "lab/endless", "--network", config["network"], "--json"
    made = json.loads(in_process(lab.capsys, "genesis", lab.folder / "run.toml", *flags)[1])
    file.write_text(tomli_w.dumps(config | {"run": {"repo": "lab/endless", "id": made["run"]}}))
    (lab.folder / "data/chats.jsonl").write_bytes(json_lines(made_up_chats(300, 1)))
    data = {"sources": [{"path": "data/code.txt"}, {"path": "data/chats.jsonl", "loss": "all"}]}
    status, _, said = lab.amend("--yes", data=data)
    assert status == 78 and "the tokenizer has no eos_token" in said


def test_no_partner_or_stranger_can_fetch_a_column_that_is_not_trained_on(lab, devnet_thread):
    """All that the devnet can serve is in its folder, and a partner's holds all that it got."""

    def holders(text):
        ids = np.frombuffer(text.encode(), np.uint8).astype("<u4")
        forms = text.encode(), ids.tobytes(), (~ids).tobytes()  # As text, or as any tokens.
        files = (f for top in (devnet_thread[2], lab.folder / "partner") for f in top.rglob("*"))
        return [f for f in files if f.is_file() and any(form in f.read_bytes() for form in forms)]

    word = lab.invite()
    rows = [{"q": f"Ask {n}", "a": f"Say {n}", "phone": f"PHONE{n}"} for n in range(99)]
    rows[0] |= {"q": "", "a": "UNASKED"}
    (lab.folder / "data" / "calls.parquet").write_bytes(parquet(rows))
    calls = {"path": "data/calls.parquet", "prompt": "q", "column": "a"}
    assert lab.amend(data={"sources": [*lab.spec["data"]["sources"], calls]})[0] == 0
    assert lab.join("partner", word)[0] == 0

    assert len(holders(" says ")) >= 2 and len(holders("Say ")) >= 2
    for private in ("@example", "someone", "PHONE", "UNASKED", "nobody's business"):
        assert holders(private) == [], private


def test_an_amendment_that_cannot_learn_is_named(lab):
    code, shown, said = lab.amend(training={"learning_rate": 5})
    assert code == 0 and "Problem: A rate of 5 would wreck this model" in shown + said
