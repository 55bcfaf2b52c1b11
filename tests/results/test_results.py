"""`data`, `ledger`, `export` and `eval`, and a run that goes on from another's checkpoint.

The first run is the LoRA run that release 1 stored. The second is made from its result, in the
same repo, and is trained here for two rounds.
"""

import asyncio
import csv
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import peft
import pytest
import tomli_w
import torch
import transformers

from node.config.files import load_recipe
from node.data.masks import ids_of
from node.data.pinning import pin
from node.data.tokens import Tokenizer
from node.devnet.tokens import Tokens
from node.hub.client import HubClient
from node.proof.losses import held_out_loss
from node.protocol.adoption import next_amendment
from node.protocol.amendments import Adopted, changes_between
from node.protocol.errors import ConfigError
from node.protocol.head import Head
from node.protocol.run import tag
from node.protocol.wire import seal
from node.publishing.leftovers import leftovers
from node.rehearsal import reference
from node.rehearsal.in_process import Rehearsal
from node.runs.genesis import create, publish
from node.store import checkpoint, history
from node.store.files import write_bytes
from node.training import fresh
from tests.data.samples import (
    END,
    documents_of,
    json_lines,
    made_up_chats,
    save_chat_tokenizer,
    table,
)
from tests.stored.reopening import (
    PUBLISHED_REPO,
    muster,
    muster_json,
    reopened,
    said_by_release_2,
)
from tests.support import STDLIB, in_process, key
from tests.support import muster as in_a_process

FIRST = said_by_release_2("release_1/lora")["hub"]["ledger"]["run"]
TOKENS = torch.tensor([list(b"def main(): pass")])
SECOND = {
    "name": "second",
    "netuid": 1,
    "rounds": 2,
    "owner": key("owner").hotkey,
    "model": {"pretrained": PUBLISHED_REPO, "revision": tag(FIRST, 10)},
    "lora": {"rank": 4},
    "data": {"path": "data.txt", "sequence_length": 16, "held_out": 16},
    "training": {"inner_steps": 4, "batch_size": 6, "warmup_steps": 0, "optimizer": "adamw"},
    "scoring": {"samples": 24},
    "schedule": {"start_block": 2000},
    "validators": {"first": [key("v").hotkey]},
}


def write_spec(file, **changes):
    file.write_text(tomli_w.dumps(reference.amended(SECOND, changes)))
    return file


def logits(module):
    with torch.no_grad():
        return module(TOKENS).logits.float()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def first_result(folder):
    return peft.PeftModel.from_pretrained(
        load(folder / "nodes/0/genesis/base"), folder / "checkpoint"
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with reopened("release_1/lora", folder := tmp_path_factory.mktemp("runs")) as stored:
        address = stored.swarm.address
        hub = HubClient(address, Tokens.in_folder(folder / "devnet").host)
        assert hub.api.endpoint == address
        recipe = load_recipe(write_spec(folder / "second.toml"))
        (start := folder / "second").mkdir()
        game = Rehearsal(recipe, start, hub)
        at_start = logits(game.model.module)
        (again := folder / "again").mkdir()
        made = create(recipe, game.run.spec.genesis.repo, again, hub)
        assert made.run.id == game.run.id
        asyncio.run(publish(made, again, hub))
        game.join("a")
        game.join("b", speed=0.5)
        game.validator, records = game.players["a"].model.signer, []  # It needs a UID.
        for number in (1, 2):
            records.append(game.play())
            out = folder / f"round-{number}"
            checkpoint.write_checkpoint(out, start, game.head, game.state, game.validator, None)
            write_bytes(
                out / history.path(game.run.id, number, history.RECORD), game.head.record.raw
            )
            files = checkpoint.files_in(out)
            asyncio.run(hub.push(PUBLISHED_REPO, files, "Round", tag(game.run.id, number)))
        source = "--repo", PUBLISHED_REPO, "--network", address
        unclosed = muster_json("ledger", *source), muster("explain", 1, *source)
        closing, place = game.play(), history.path(game.run.id, 3, history.RECORD)
        write_bytes(folder / place, game.head.record.raw)
        asyncio.run(hub.push(PUBLISHED_REPO, {place: folder / place}, "Close"))
        game.model.set_weights(game.state.weights)
        yield SimpleNamespace(**locals())


def test_the_second_run_starts_from_the_first_ones_result(runs):
    torch.testing.assert_close(runs.at_start, logits(first_result(runs.folder)), atol=1e-4, rtol=0)
    assert not torch.allclose(runs.at_start, logits(load(runs.folder / "nodes/0/genesis/base")))
    files = checkpoint.files_in(runs.start).values()
    assert not any(str(runs.folder).encode() in file.read_bytes() for file in files)


def test_adapters_name_a_base_that_anyone_can_download(runs, tmp_path):
    config = json.loads((runs.start / checkpoint.ADAPTER_CONFIG).read_text())
    repo, revision = config["base_model_name_or_path"], config["revision"]
    runs.hub.api.snapshot_download(repo, revision=revision, local_dir=tmp_path)
    stock = peft.PeftModel.from_pretrained(load(tmp_path), runs.folder / "round-2")
    torch.testing.assert_close(logits(stock), logits(runs.game.model.module))
    assert "model.safetensors" not in asyncio.run(runs.hub.files(repo, tag(runs.game.run.id, 0)))


def test_genesis_takes_a_downloaded_checkpoint_and_clears_the_last_runs_files(
    runs, tmp_path, monkeypatch, capsys
):
    first = load_recipe(runs.folder / "run.toml")
    fields = {k: v for k, v in SECOND.items() if k not in ("lora", "schedule")} | {
        "model": {"pretrained": str(runs.folder / "checkpoint")},
        "data": first.data.model_dump(exclude_none=True),
        "validators": {"first": first.validators.first},
    }
    (spec := tmp_path / "run.toml").write_text(tomli_w.dumps(fields))
    monkeypatch.setenv("MUSTER_HUB__TOKEN", runs.hub.api.token)
    asyncio.run(runs.hub.push("o/shared", checkpoint.files_in(runs.folder / "checkpoint"), "Old"))
    status, out, said = in_process(
        capsys, "genesis", spec, "--repo", "o/shared", "--network", runs.address
    )
    assert status == 0 and "1 document" in said
    # The new run ends each document with a token, and so it holds other rows out than the first.
    (folder := tmp_path / "again").mkdir()
    held_out = create(load_recipe(spec), "a/b", folder, runs.hub).corpus.held_out
    parts = [torch.from_numpy(ids_of(part))[None] for part in documents_of(held_out)]
    model, counts = first_result(runs.folder), [part.shape[1] - 1 for part in parts]
    loss = fmean([model(part, labels=part).loss.item() for part in parts], counts)
    assert float(out.split("loss ")[1][:6]) == pytest.approx(loss, abs=2e-4)
    files = asyncio.run(runs.hub.files("o/shared"))
    assert not {checkpoint.ADAPTER_CONFIG, checkpoint.RECORD, checkpoint.MOMENTUM} & set(files)
    assert asyncio.run(leftovers(runs.hub, "o/none", [])) == []


def test_each_run_of_a_repo_can_be_named_and_the_newest_is_the_default(runs, tmp_path):
    second, data = runs.game.run.id, ("--data", runs.folder / "data.txt")
    assert muster_json("ledger", *runs.source)["run"] == second
    assert muster_json("audit", *runs.source, "--run", FIRST[:12])["holds"]
    assert len(muster_json("explain", 1, *runs.source, "--run", FIRST)) == 10

    evaluate = (
        "eval",
        PUBLISHED_REPO,
        "--network",
        runs.address,
        *data,
        "--out",
        tmp_path / "r.json",
    )
    losses = muster_json(*evaluate, "--every", 5)[PUBLISHED_REPO]
    assert losses == {
        tag(second, r.round): [pytest.approx(r.loss / 1e6, abs=1e-4)] for r in runs.records
    }
    assert f"run {FIRST[:12]}: 1 tags" in muster(*evaluate, "--run", FIRST[:6])


def test_a_tag_is_measured_on_the_data_of_its_round(runs, tmp_path):
    game, spec = runs.game, runs.game.run.spec
    other = spec.data.model_copy(update={"path": str(STDLIB / "typing.py"), "digest": None})
    data = pin(other, Tokenizer.of_run(game.run.spec.genesis, runs.start), None)
    pins = spec.genesis.model_copy(update={"data": data.corpus.digest})
    changes = changes_between(spec, spec.model_copy(update={"data": data.spec, "genesis": pins}))
    signed = seal(next_amendment(game.run, changes, 2), key("owner")).raw.decode()
    amended = {"amendments": (Adopted(signed=signed, holds_from=2),)}
    head = Head(game.run, seal(runs.records[-1].model_copy(update=amended), game.validator))
    checkpoint.write_checkpoint(
        out := tmp_path / "out", runs.start, head, game.state, key("v"), None
    )
    name = tag(game.run.id, 2)
    asyncio.run(runs.hub.push("o/amended", checkpoint.files_in(out), "Round", name))
    found = muster_json(
        *("eval", "o/amended", "--network", runs.address),
        *("--data", other.path, "--out", tmp_path / "r.json"),
    )
    expected = held_out_loss(game.model, data.corpus, game.state.weights) / 1e6
    assert found["o/amended"][name] == [pytest.approx(expected, abs=1e-4)]
    assert abs(expected - runs.records[-1].loss / 1e6) > 0.01


def test_the_ledger_adds_up_the_records(runs):
    found = muster_json("ledger", *runs.source)
    assert (found["tokens"], found["final"], found["round"]) == (runs.closing.tokens, True, 2)
    assert [line["tokens"] for line in found["hotkeys"]] == [2 * 24 * 16, 24 * 16]
    credits = {hotkey: each.credit for hotkey, each in runs.closing.standings.items()}
    assert {line["hotkey"]: line["credit"] for line in found["hotkeys"]} == credits
    (line,) = muster_json("ledger", *runs.source, "--run", FIRST)["hotkeys"]
    assert (line["tokens"], line["credit"], line["share"]) == (19_200, 19_200, 1)


def test_the_newest_round_is_still_to_be_judged_until_the_closing_record(runs):
    ledger, told = runs.unclosed
    assert (ledger["round"], ledger["final"], ledger["to_judge"]) == (2, False, 36 * 16)
    first, second = told.split("round 2:")
    assert "Evidence" in first and "Still to judge" not in first
    assert "Still to judge: the work behind this round's 192 tokens" in second
    assert "Evidence" not in second
    rounds = muster_json("explain", 1, *runs.source)
    assert [(each["round"], each["to_judge"]) for each in rounds] == [(1, ""), (2, "")]
    assert all(each["evidence"] for each in rounds)


def test_a_nodes_folder_gives_the_ledger_as_a_table_and_as_csv(tmp_path):
    told = said_by_release_2("release_1/2bit")["folders"]["explain"]
    paid = {int(uid): sum(each["credit"] for each in own) for uid, own in told.items()}
    with reopened("release_1/2bit", tmp_path) as stored:  # It shows that no round came after.
        written = muster("ledger", "--config", stored.config(1), *stored.network, "--csv")
    rows = list(csv.DictReader(io.StringIO(written)))
    assert {int(row["uid"]): int(row["credit"]) for row in rows} == {
        u: paid[u] for u in range(1, 5)
    }
    assert sum(float(row["share"]) for row in rows) == pytest.approx(1)
    assert f"{sum(paid.values()):,}" in muster("ledger", "--dir", tmp_path).splitlines()[-1]


def test_an_export_is_the_checkpoint_with_its_adapters_merged(runs, tmp_path):
    muster("export", *runs.source, "--out", tmp_path / "new")
    expected = logits(runs.game.model.module)
    torch.testing.assert_close(logits(load(tmp_path / "new")), expected, atol=1e-4, rtol=0)
    names = {file.name for file in (tmp_path / "new").iterdir()}
    assert "generation_config.json" in names and not names & {"adapter_config.json", "muster"}
    assert "all_reduce_scores" not in (tmp_path / "new/config.json").read_text()

    muster(
        "export", *runs.source, "--tag", tag(FIRST, 10), "--dtype", "bf16", "--out", tmp_path / "a"
    )
    old = load(tmp_path / "a")
    assert old.dtype == torch.bfloat16
    torch.testing.assert_close(logits(old), logits(first_result(runs.folder)), atol=0.2, rtol=0)


def test_a_bad_export_is_refused_and_leaves_nothing(runs, tmp_path, capsys):
    forged = shutil.copytree(runs.folder / "round-2", tmp_path / "forged")
    shutil.copy(runs.folder / "round-1/adapter_model.safetensors", forged)
    for arguments, cause in [
        ((forged, "--network", runs.address), "not the state of round 2"),
        ((*runs.source, "--round", 7), "round 7 is not decided: the last round is 2"),
        ((*runs.source, "--run", "abcdef"), f"no checkpoint of run abcdef, but .*{FIRST[:12]}"),
        ((*runs.source, "--out", forged), "already exists"),
    ]:
        status, _, said = in_process(capsys, "export", "--out", tmp_path / "out", *arguments)
        assert status and re.search(cause, said), said
    assert [each.name for each in tmp_path.iterdir()] == ["forged"]


@pytest.fixture
def chat_model(tmp_path):
    torch.manual_seed(0)
    fresh.skeleton(reference.MODEL | {"vocab_size": 259}, "cpu").save_pretrained(tmp_path / "model")
    save_chat_tokenizer(tmp_path / "model")
    # transformers loads a temperature without do_sample, but refuses to save it.
    settings = {"eos_token_id": [256, 10], "temperature": 0.2}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(settings))
    (tmp_path / "chats.jsonl").write_bytes(json_lines(made_up_chats(300)))
    return tmp_path / "model"


def test_stop_tokens_are_carried_from_the_starting_model_to_the_export(chat_model, tmp_path):
    data = {"path": "chats.jsonl", "sequence_length": 64}
    spec = write_spec(tmp_path / "run.toml", model={"pretrained": "model"}, data=data)
    (folder := tmp_path / "genesis").mkdir()
    create(load_recipe(spec), "a/b", folder)
    muster("export", folder, "--out", tmp_path / "out")
    settings = load(tmp_path / "out").generation_config
    assert (settings.eos_token_id, settings.temperature) == ([256, 10, 258], 0.2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert END in tokenizer.apply_chat_template(made_up_chats(1)[0]["messages"], tokenize=False)


def test_adapters_from_elsewhere_start_a_run(chat_model, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(load(chat_model), config)).save_pretrained(tmp_path / "lora")
    model, data = {"pretrained": "lora"}, {"path": "chats.jsonl"}
    (folder := tmp_path / "genesis").mkdir()
    made = create(
        load_recipe(write_spec(tmp_path / "r.toml", model=model, data=data)), "a/b", folder
    )
    torch.testing.assert_close(logits(made.model.module), logits(adapted), atol=1e-4, rtol=0)


def test_weights_that_were_never_pulled_are_named(chat_model, tmp_path):
    (chat_model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    recipe = load_recipe(write_spec(tmp_path / "run.toml", model={"pretrained": "model"}))
    with pytest.raises(ConfigError, match=r"model\.safetensors is a Git LFS pointer.*git lfs pull"):
        create(recipe, "a/b", tmp_path)


def test_data_shows_each_source_and_the_mask(chat_model, tmp_path):
    rows = [{"email": "a@b.org", "text": f"\x1b[2JNote {n:04}"} for n in range(500)]
    (tmp_path / "notes.csv").write_bytes(table(rows))
    sources = [{"path": "chats.jsonl", "weight": 3}, {"path": "notes.csv"}]
    fields = SECOND | {"model": {"pretrained": "model"}}
    fields["data"] = {"sources": sources, "sequence_length": 128, "held_out": 4}
    (spec := tmp_path / "run.toml").write_text(tomli_w.dumps(fields))
    found = muster_json("data", spec, "--miners", 10)
    chats, notes = found["sources"]
    assert (notes["tokens"], notes["documents"], notes["unused_columns"]) == (7000, 500, ["email"])
    assert found["tokens"] == chats["tokens"] + 7000 and chats["chats"] == 300
    assert notes["sequences"] == 56  # Nine notes of 14 tokens fit into each.
    assert notes["epochs"] == pytest.approx(10 * 2 * 24 / 4 / (56 - 4))
    question, answer = chats["samples"][0][:2]
    assert question["text"].endswith("assistant\n") and not question["learned"]
    assert answer["text"].endswith(END) and answer["learned"]
    shown = muster("data", spec)
    assert "masked  '<|im_start|>user" in shown and "\x1b" not in shown and "a@b.org" not in shown


def test_data_advises_a_batch_that_leaves_most_of_it_unseen(tmp_path):
    (tmp_path / "a.txt").write_text("0123456789abcdef" * 1004 + "0")
    fields = SECOND | {"model": {"config": {"model_type": "llama"}, "tokenizer": "bytes"}}
    del fields["lora"]
    fields["data"] = {"path": "a.txt", "sequence_length": 16, "held_out": 4}
    for most, warned in (25, False), (26, True):
        fields["training"] = {"inner_steps": 10, "batch_size": 2, "max_batch_size": most}
        (spec := tmp_path / "run.toml").write_text(tomli_w.dumps(fields))
        assert ("Lower training.max_batch_size to 25," in muster("data", spec)) == warned


def test_tasks_of_local_files_are_scored_once(runs, tmp_path):
    if not (extra := Path(sys.prefix) / "tasks").is_dir():
        pytest.skip("needs lm-evaluation-harness, which .ci/run installs")
    lines = [line.strip() for line in (STDLIB / "typing.py").read_text().splitlines()]
    real = [line[:20] for line in lines if len(line) > 40][:8]
    noise = "\x01\x02\x03\x04" * 5
    rows = [
        {"q": "# ", "options": [line, noise], "answer": int(n < 2)} for n, line in enumerate(real)
    ]
    (tmp_path / "rows.jsonl").write_bytes(json_lines(rows))
    task = {
        "task": "code_or_noise",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    scores = {"settings": {}, "asked": ["code_or_noise"], "tasks": {"code_or_noise": {"acc": -1}}}
    first, last = (tag(runs.game.run.id, number) for number in (1, 2))
    (out := tmp_path / "tasks.json").write_text(json.dumps({PUBLISHED_REPO: {first: scores}}))
    done = in_a_process(
        *("eval", PUBLISHED_REPO, "--network", runs.address, "--json", "--out", out),
        *("--tasks", "code_or_noise", "--task-path", tmp_path),
        PYTHONPATH=os.pathsep.join([*sys.path, str(extra)]),
        HF_HOME=str(tmp_path / "home"),
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)[PUBLISHED_REPO]
    # The model prefers code to noise, and two of the eight answers say otherwise.
    assert [found[name]["tasks"]["code_or_noise"]["acc"] for name in (first, last)] == [-1, 0.75]
