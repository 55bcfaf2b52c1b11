"""Several sources, mixed by weight."""

import shutil
from collections import Counter

import numpy as np
import pytest

from node.data.corpus import Stream
from node.data.masks import ids_of
from node.data.opening import DataAccess
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from tests.data.samples import Repo, json_lines, pinned
from tests.support import make_run

STREAM = Stream("run", "hotkey", "block")


@pytest.fixture
def sources(tmp_path):
    """Each line of a source begins with its letter, and is one sequence long."""
    (owner := tmp_path / "owner").mkdir()
    for letter in "abc":
        (owner / f"{letter}.txt").write_text("".join(f"{letter}{n:14}\n" for n in range(2000)))
    weights = {"a": 3, "b": 1, "c": 0}
    return [{"path": str(owner / f"{name}.txt"), "weight": w} for name, w in weights.items()]


def letters(batch):
    return "".join(map(chr, ids_of(batch[:, 0])))


def rows_of(batch):
    return {row.tobytes() for row in batch}


def test_every_batch_has_the_mix_and_is_the_same_however_it_is_asked_for(sources):
    corpus = pinned(sources=sources).corpus
    batches = [corpus.assigned(STREAM, range(at, at + 8)) for at in range(0, 400, 8)]
    assert all(Counter(letters(batch)) == {"a": 6, "b": 2} for batch in batches)
    assert np.array_equal(np.concatenate(batches), corpus.assigned(STREAM, range(400)))
    assert letters(corpus.held_out) == "a" * 8 + "b" * 8 + "c" * 8
    assert not rows_of(corpus.held_out) & rows_of(corpus.assigned(STREAM, range(5000)))


def test_samples_are_of_the_claim_and_decoys_have_their_mix(sources):
    corpus, other = pinned(sources=sources).corpus, Stream("run", "hotkey", "next block")
    claimed = [(STREAM, 70), (other, 30)]
    trained = rows_of(corpus.assigned(STREAM, range(70))) | rows_of(
        corpus.assigned(other, range(30))
    )
    samples = np.concatenate([corpus.sample(claimed, 20, str(seed)).batch for seed in range(50)])
    assert len(samples) == 1000 and rows_of(samples) <= trained
    assert len(rows_of(samples)) > 0.95 * len(trained)
    for batch in (samples, corpus.draw(1000, "decoys", "seed").batch):
        assert letters(batch).count("b") == pytest.approx(250, abs=45)


def test_the_digest_changes_with_all_that_changes_the_sequences(sources):
    reweighted = [sources[0] | {"weight": 2}, *sources[1:]]
    specs = [
        {"sources": sources},
        {"sources": reweighted},
        {"sources": sources, "held_out": 9},
        {"path": sources[0]["path"]},
        {"path": sources[0]["path"], "held_out": 9},
    ]
    assert len({pinned(**spec).corpus.digest for spec in specs}) == len(specs)


def test_a_node_finds_its_copies_and_a_small_hub_source_and_then_keeps_the_tokens(
    tmp_path, sources
):
    hub = Repo(
        {"README.md": b"About", "x.jsonl": json_lines({"text": f"h{n}"} for n in range(999))}
    )
    owner = pinned(hub=hub, sources=[*sources, {"repo": "o/d"}])
    assert str(tmp_path) not in owner.spec.model_dump_json()
    run = make_run(data={"path": None} | owner.spec.model_dump())
    copy = shutil.copytree(tmp_path / "owner", tmp_path / "copy")
    access = DataAccess(copy, lambda *_: hub, tmp_path / "cache")

    (copy / "b.txt").rename(copy / "elsewhere")
    with pytest.raises(ConfigError, match=r"source b is missing: .*copy/b\.txt"):
        access.for_run(run, tmp_path)
    (copy / "b.txt").write_text((copy / "a.txt").read_text())
    with pytest.raises(ConfigError, match=r"b\.txt differs from the run's"):
        access.for_run(run, tmp_path)
    (copy / "elsewhere").replace(copy / "b.txt")

    expected = owner.corpus.assigned(STREAM, range(50))
    for each in (access, DataAccess(None, None, tmp_path / "cache")):
        corpus = each.for_run(run, tmp_path)
        assert corpus.digest == owner.corpus.digest
        assert np.array_equal(corpus.assigned(STREAM, range(50)), expected)
    assert Tokenizer(None).decode(ids_of(expected).flatten()).count("h") > 10
