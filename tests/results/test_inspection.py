"""`muster inspect`, and `muster eval` on files and on repos that are no muster run."""

import asyncio
import base64
import json

import pytest
import torch

from node.hub.client import HubClient
from node.protocol.spec import ModelSpec
from node.rehearsal.reference import MODEL
from node.results.evaluate import every_nth
from node.store.checkpoint import files_in
from node.training import fresh
from tests.support import STDLIB, in_process, muster

RESULTS = {"a/$x^$": {"10": [2.0], "9": [1.0, 2.0], "0": [5.0]}, "a/b": {"0": [4.0], "5": []}}


@pytest.fixture
def inspect(tmp_path, capsys):
    def inspect(contents, *flags):
        (tmp_path / "file").write_text(json.dumps(contents, indent=1), "utf-8-sig", newline="\r\n")
        status, out, error = in_process(capsys, "inspect", tmp_path / "file", *flags)
        return error if status else json.loads(out) if flags else out

    return inspect


def test_a_bare_config_gives_its_statuses_and_parameters(inspect):
    scores = {"0": "SUCCESS", "1": "FAIL", "2": "FAIL"}
    metadata = {"inner_step": 3, "block_list": [7, 9], "last_allreduce_block": 5}
    found = inspect(MODEL | {"vocab_size": 256, "all_reduce_scores": scores} | metadata, "--json")
    assert found["status_counts"] == {
        "SUCCESS": 1,
        "FAIL": 2,
        "NON_PARTICIPATING": 0,
        "NOT_ALIVE": 0,
    }
    assert found.items() >= (metadata | {"parameters": 252_384}).items()


def test_a_hostile_config_is_neither_built_nor_printed_raw(inspect):
    text = inspect(MODEL | {"num_hidden_layers": 10**9, "all_reduce_scores": {"0": "\x1b[2J"}})
    assert "parameters: None" in text and "over 1000 layers" in text and "\x1b" not in text


def test_results_devices_and_sharding_are_summarized(inspect):
    first = inspect(RESULTS, "--json")["repos"]["a/$x^$"]
    assert (first["last"], first["best"]) == ({"tag": "10", "loss": 2}, {"tag": "9", "loss": 1.5})
    devices = inspect({"parameter_counts_by_device": {"cuda:0": 30, "cuda:1": 40}}, "--json")
    assert (devices["parameters"], devices["balance"]) == (70, 0.75)
    names = ["q.kernel", "q.lora.lora_a.value", "flora_bias"]
    place = json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": "cuda:1"})
    found = inspect({base64.b64encode(name.encode()).decode(): place for name in names}, "--json")
    assert (found["tensors"], found["lora_factors"]) == (dict.fromkeys(names, "cuda:1"), names[1:2])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([1], "is none of"),
        ({"a": {"0": "x"}}, "not a valid results"),
        ({"parameter_counts_by_device": {}}, "not a valid device"),
    ],
)
def test_any_other_file_is_refused(inspect, contents, cause):
    assert cause in inspect(contents)


def test_tags_are_taken_in_numeric_order():
    assert every_nth(["10", "9", "0", "100"], 2) == ["0", "10", "100"]
    tags = [f"0123456789ab.{number}.0" for number in (2, 10, 1)]
    assert every_nth(tags, 1) == [tags[2], tags[0], tags[1]]


def test_an_existing_file_is_plotted(tmp_path, capsys):
    (results := tmp_path / "results.json").write_text(json.dumps(RESULTS))
    assert in_process(capsys, "eval", "--out", results, "--plot", tmp_path / "p.svg")[0] == 0
    assert all(repo in (tmp_path / "p.svg").read_text() for repo in RESULTS)


async def test_any_models_tags_are_measured_and_a_broken_one_loses_nothing(devnet, tmp_path):
    torch.manual_seed(0)
    fresh.skeleton(MODEL | {"vocab_size": 256}, "cpu").save_pretrained(model := tmp_path / "model")
    fresh.load_tokenizer(ModelSpec(config=MODEL)).save_pretrained(model)
    async with devnet() as (address, tokens):
        hub = HubClient(address, tokens.host)
        await hub.push("a/b", files_in(model), "Whole", "5")
        (model / "model.safetensors").write_bytes(b"broken")
        await hub.push("a/b", files_in(model), "Broken", "0")
        options = "--hub", address, "--data", STDLIB / "typing.py", "--out", tmp_path / "r.json"
        done = await asyncio.to_thread(muster, "eval", "a/b", "--sequence-length", 32, *options)
    assert done.returncode == 1 and "1 tags could not be measured" in done.stderr
    assert json.loads((tmp_path / "r.json").read_text()) == {
        "a/b": {"5": [pytest.approx(5.55, abs=0.2)]}
    }
