"""TensorBoard's own reader, and the records of W&B's offline mode, give back what was logged."""

import json
import struct
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from node.config.schema import NodeConfig
from node.daemon.monitor import monitoring
from node.observe import events
from node.protocol.errors import ConfigError
from node.store.folder import Folder
from tests.observe import made_up
from tests.stored.reopening import muster_json, unpack
from tests.support import ZEROS, key


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Finds the extras where .ci/run puts them, and keeps all of W&B's files in `tmp_path`."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix) / "trackers")])
    if not (find_spec("tensorboard") and find_spec("wandb")):
        pytest.skip("needs the extras tensorboard and wandb, which .ci/run installs")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))


def read_tensorboard(folder):
    """Round -> tag -> value."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    (run,) = folder.iterdir()
    reader, rounds = EventAccumulator(str(run), size_guidance={"tensors": 0}).Reload(), {}
    for tag in reader.Tags()["tensors"]:
        assert reader.SummaryMetadata(tag).plugin_data.plugin_name == "scalars"
        for event in reader.Tensors(tag):
            assert tag not in rounds.setdefault(event.step, {})
            rounds[event.step][tag] = make_ndarray(event.tensor_proto).item()
    return rounds


def wandb_records(folder):
    """What `wandb sync` would send. The file is a LevelDB log, here of less than one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    raw, start = file.read_bytes(), 7
    assert raw.startswith(b":W&B") and len(raw) < 32768
    while start < len(raw):
        _, size, _ = struct.unpack_from("<IHB", raw, start)
        yield Record.FromString(raw[start + 7 : (start := start + 7 + size)])


def read_wandb(folder):
    rounds = {}
    for record in wandb_records(folder):
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        if row:
            rounds[row["_step"]] = {tag: v for tag, v in row.items() if not tag.startswith("_")}
    return rounds


def node_config(folder, **trackers):
    values = {"network": "local", "folder": folder, "run": {"repo": "a/b", "id": ZEROS}}
    return NodeConfig.model_validate(values | {"http": {"port": 0}, "trackers": trackers})


def apply(emit, head):
    emit(events.Recorded(head))
    emit(events.Applied(head.round, "", "applied", 1, "", 0, 0))


async def test_a_node_logs_the_rounds_that_it_applies_with_its_own_figures(offline, tmp_path):
    recalled, *heads = made_up.crowded(8, 4)
    config = node_config(tmp_path, tensorboard=tmp_path / "board", wandb="team/models")
    async with monitoring(config, "miner", key(3).hotkey) as emit:
        emit(events.Recorded(recalled))
        for head in heads:
            emit(events.Trained(head.round, 15, head.round / 4, 900.0, 1.0))
            apply(emit, head)
    logged = read_wandb(tmp_path)
    assert read_tensorboard(tmp_path / "board") == {n: pytest.approx(r) for n, r in logged.items()}
    assert list(logged) == [2, 3, 4] and logged[3]["node/training_loss"] == 0.75
    record, last = heads[-1].record.body, logged[4]
    assert (last["loss/held_out"], last["run/tokens"]) == (record.loss / 1e6, record.tokens)
    assert last["source_loss/books"] == record.source_losses["books"] / 1e6
    assert last["node/credit"] == record.entry(key(3).hotkey).verdict.credit > 0

    sent = list(wandb_records(tmp_path))
    (run,) = (record.run for record in sent if record.HasField("run"))
    assert (run.entity, run.project, run.host) == ("team", "models", "muster")
    assert not run.git.commit
    assert not {r.WhichOneof("record_type") for r in sent} & {"stats", "output_raw", "files"}


def test_watch_logs_every_round_of_a_run(offline, tmp_path, dead_end):
    source = "--dir", unpack("release_2/2bit", tmp_path / "run"), "--network", dead_end
    said = muster_json("watch", *source, "--tensorboard", tmp_path / "board", "--wandb", "models")
    for logged in (read_tensorboard(tmp_path / "board"), read_wandb(tmp_path)):
        assert sorted(logged) == [each["round"] for each in said["rounds"]] != []
        for each in said["rounds"]:
            wanted = each["loss"], each["source_losses"]["code"], each["statuses"]["FAIL"]
            tags = "loss/held_out", "source_loss/code", "uids/FAIL"
            assert [logged[each["round"]][tag] for tag in tags] == pytest.approx(wanted)


async def test_a_tracker_that_fails_is_a_warning(offline, tmp_path):
    (tmp_path / "file").touch()
    config = node_config(tmp_path, tensorboard=tmp_path / "file")
    async with monitoring(config, "miner", "hotkey") as emit:
        apply(emit, next(made_up.crowded(4, 1)))
    assert "cannot log to TensorBoard" in Folder(tmp_path).log.read_text()


async def test_a_missing_extra_is_named_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=r"Weights & Biases is not installed.*node\[wandb\]"):
        async with monitoring(node_config(tmp_path, wandb="models"), "miner", "hotkey"):
            pass
