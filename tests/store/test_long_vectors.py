import json
import os

import numpy as np
import pytest
import transformers

from node.exchange import vectors
from node.exchange.state import State
from node.protocol.errors import Malformed
from node.protocol.head import Head
from node.publishing.archive import read_genesis
from node.rehearsal import reference
from node.runs.genesis import create
from node.store.checkpoint import write_checkpoint
from node.store.files import write_bytes
from node.store.folder import Folder
from node.training.model import LanguageModel
from node.training.needs import memory_limits
from tests.support import STDLIB, key


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path, vector_bytes=100)


def filled(folder, value):
    (vector := folder.allocator.blank(1000))[:] = value
    return vector


def test_a_long_vector_is_saved_by_a_link_and_its_file_goes_with_it(folder):
    vector = filled(folder, 1)
    folder.save_work({"a": vector, "zeros": np.zeros(1000, np.float32), "short": vector[:3]}, b"m")
    (saved,) = folder.path.glob("work-*")
    assert saved.samefile(vectors.file_of(vector))
    del vector
    assert not list(folder.vectors.iterdir())
    loaded = folder.load_work()[0]
    assert {name: t.sum() for name, t in loaded.items()} == {"a": 1000, "zeros": 0, "short": 3}
    folder.save_work({"a": loaded["a"]}, b"m")
    assert not saved.exists() and folder.load_work()[0]["a"].sum() == 1000


def test_a_failed_save_keeps_the_last_one_and_damage_is_noticed(folder):
    folder.save_work({"a": filled(folder, 1)}, b"m")
    with pytest.raises(OSError, match="cannot write"):
        folder.save_work({"a": filled(folder, 2), "unsavable": np.zeros(1, "U1")}, b"m")
    (saved,) = folder.path.glob("work-*")
    assert folder.load_work()[0]["a"].sum() == 1000
    saved.write_bytes(saved.read_bytes()[:-1])
    with pytest.raises(Malformed):
        folder.load_work()


LONG = vectors.LONG_BYTES // 4 + 1


def test_a_vectors_memory_is_used_again_but_not_while_a_view_of_it_lives():
    vectors._spare.clear()
    (first := vectors.DEFAULT_ALLOCATOR.blank(LONG))[:] = 1
    address, view = first.ctypes.data, first[5:][:3]
    del first
    (second := vectors.DEFAULT_ALLOCATOR.blank(LONG))[:] = 2
    assert view.tolist() == [1, 1, 1]
    del view
    assert vectors.DEFAULT_ALLOCATOR.blank(LONG).ctypes.data == address != second.ctypes.data


def test_a_vector_goes_into_a_file_only_when_memory_is_short(tmp_path):
    vectors._spare.clear()
    size = 4 * LONG

    def in_file(total, available):
        allocator = vectors.Allocator(tmp_path, 100, lambda: (total * size, available * size))
        return vectors.file_of(allocator.blank(LONG)) is not None

    assert in_file(total=100, available=50) and in_file(total=6, available=5)
    assert not in_file(total=100, available=51)
    assert not in_file(total=100, available=0)  # It takes the memory that the last one left.


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"memory.max": "7"}),
        ("0::/a/b.service", {"a/b.service/memory.max": "max", "a/memory.max": "7"}),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": "7"}),
    ],
)
def test_the_memory_limit_of_a_container_or_a_unit_is_found(tmp_path, group, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": group}).items():
        write_bytes(tmp_path / name, f"{text}\n".encode())
    assert list(memory_limits(tmp_path)) == [7]


@pytest.mark.parametrize("direct", [True, False])
def test_a_vector_in_memory_is_saved_once_and_again_if_its_file_is_lost(
    tmp_path, monkeypatch, direct
):
    if not direct:  # Opening then fails, as on a file system without direct writes.
        monkeypatch.setattr(os, "O_DIRECT", os.O_DIRECTORY)
    folder, vector = Folder(tmp_path), vectors.DEFAULT_ALLOCATOR.blank(LONG)
    vector[:] = np.arange(LONG)
    folder.save_work({"next": vector}, b"1")
    (saved,) = tmp_path.glob("work-*")
    folder.save_work({"last": vector}, b"2")
    assert list(tmp_path.glob("work-*")) == [saved]
    saved.unlink()
    folder.save_work({"last": vector}, b"3")
    assert np.array_equal(Folder(tmp_path).load_work()[0]["last"], vector)


def test_a_sharded_checkpoint_loads_with_stock_transformers(folder):
    recipe = reference.recipe(
        STDLIB / "typing.py", [key("v").hotkey], 1, 0, shard_mb=1, data={"held_out": 4}
    )
    made = create(recipe, "a/b", folder.genesis)
    run, state = read_genesis(folder.genesis, made.run.id, folder.allocator)
    moved = State.at_rest(state.layout, state.weights * np.float32(2), folder.allocator)
    write_checkpoint(out := folder.path / "out", folder.genesis, Head(run), moved, key("v"), None)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert (
        sorted(set(index["weight_map"].values()))
        == [*run.spec.genesis.weights]
        != ["model.safetensors"]
    )
    stock = LanguageModel(transformers.AutoModelForCausalLM.from_pretrained(out))
    assert np.array_equal(stock.weights(), moved.weights)


def test_a_start_removes_what_an_interrupted_save_left(folder):
    folder.save_work({"a": filled(folder, 1)}, b"m")
    names = ".work-0123.safetensors.partial", "work-0123.safetensors", "state-0123.safetensors"
    for leftover in (leftovers := [folder.path / name for name in names]):
        leftover.touch()
    with folder.locked():
        assert not any(leftover.exists() for leftover in leftovers)
        assert folder.load_work()[0]["a"].sum() == 1000
