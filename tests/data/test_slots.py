"""A large data set on the Hub, of which a node tokenizes only the sequences that it needs."""

import json
import random
from concurrent.futures import wait

import numpy as np
import pytest

from node.data import groups
from node.data.corpus import Stream
from node.data.masks import ids_of
from node.data.opening import DataAccess
from node.data.slots import SAMPLED_GROUPS
from node.data.tokens import END_OF_TEXT, Tokenizer
from node.protocol.errors import Unavailable
from tests.data.samples import WORDS, Repo, json_lines, made_up_chats, parquet, pinned
from tests.support import make_run

STREAM = Stream("run", "hotkey", "block")
LENGTH, GROUP_SEQUENCES = 32, 32
SETTINGS = {"repo": "o/d", "sequence_length": LENGTH, "group_sequences": GROUP_SEQUENCES}


def documents(file):
    draws = random.Random(file)
    words = (draws.choices(WORDS, k=draws.randrange(1, 40)) for _ in range(1000))
    return [{"text": " ".join(f"{word}{draws.randrange(99)}" for word in each)} for each in words]


FILES = {f"data/{file}.parquet": parquet(documents(file), 50) for file in range(20)}


def node(repo, cache=None, cache_mb=0):
    """The corpus as a node opens it from the published spec."""
    spec = pinned(hub=Repo(repo.contents), **SETTINGS).spec
    run = make_run(data={"path": None} | spec.model_dump())
    return DataAccess(None, lambda *_: repo, cache, cache_mb).for_run(run, None)


def rows_of(batch):
    return {row.tobytes() for row in batch}


def test_a_sequence_is_a_stretch_of_the_text_and_none_is_held_out():
    corpus = node(Repo(FILES), cache_mb=100)
    batch = corpus.assigned(STREAM, range(2000))
    text = "".join(row["text"] + END_OF_TEXT for file in range(20) for row in documents(file))
    found = [Tokenizer(None).decode(ids_of(row)) in text for row in batch[:300]]
    assert sum(found) > 290  # The rest go round from the end of a group to its start.
    assert not rows_of(corpus.held_out) & rows_of(batch) and len(rows_of(batch)) > 1900
    assert np.array_equal(corpus.assigned(STREAM, range(30, 70)), batch[30:70])


def test_a_miners_next_batch_is_ready_before_it_is_asked_for(monkeypatch):
    corpus, expected = node(Repo(FILES)), node(Repo(FILES)).assigned(STREAM, range(600))
    corpus.assigned(STREAM, range(300))
    wait(list(corpus._shares.values()))

    def fail(*_):
        raise Unavailable("nothing more is tokenized")

    monkeypatch.setattr(corpus, "_sequences", fail)
    assert np.array_equal(corpus.assigned(STREAM, range(300, 600)), expected[300:])


def test_a_validator_tokenizes_little_more_than_its_sample(monkeypatch):
    trained = (miner := node(Repo(FILES))).assigned(STREAM, range(3000))
    wait(list(miner._shares.values()))  # What it tokenizes ahead must not be counted below.
    validator, characters, encode = node(repo := Repo(FILES)), [], Tokenizer.encode

    def counted(self, texts):
        characters.extend(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    repo.reads.clear()
    batch, clusters = validator.sample([(STREAM, 3000)], 64, "seed")
    assert len(batch) == 64 and rows_of(batch) <= rows_of(trained)
    assert len(set(clusters)) == SAMPLED_GROUPS and len(repo.reads) <= 2 * SAMPLED_GROUPS + 2
    assert sum(characters) < 1.5 * batch.size


def test_a_short_claim_is_sampled_only_where_it_reaches():
    corpus = node(Repo(FILES))
    batch, _ = corpus.sample([(STREAM, 40)], 24, "seed")
    assert len(batch) >= 20 and rows_of(batch) <= rows_of(corpus.assigned(STREAM, range(40)))


def test_decoys_come_in_small_clusters():
    batch, clusters = node(Repo(FILES)).draw(30, "decoys", "seed")
    assert len(rows_of(batch)) == 30 and np.bincount(clusters).tolist() == [4] * 7 + [2]


def test_a_footer_is_downloaded_once_and_again_only_if_its_copy_is_damaged(tmp_path):
    def footers_read():
        corpus = node(repo := Repo(FILES), tmp_path)
        batch = corpus.sample([(STREAM, 10**6)], 16, "seed").batch
        for seed in range(8):
            corpus.draw(4, "decoys", str(seed))
        return [name for name, at, size in repo.reads if at + size == len(FILES[name])], batch

    first, expected = footers_read()
    assert len(set(first)) > 10 and len(first) == len(set(first))
    assert footers_read()[0] == []
    kept = next((tmp_path / "footers").iterdir())
    kept.write_bytes(kept.read_bytes()[:-20] + bytes(20))
    again, batch = footers_read()
    assert len(again) == 1 and np.array_equal(batch, expected)


def test_a_broken_file_is_never_assigned_and_an_outage_changes_nothing():
    files = FILES | {"data/noise.parquet": random.Random(0).randbytes(10**6)}
    expected, corpus = node(Repo(files)).assigned(STREAM, range(500)), node(repo := Repo(files))

    def fail(*_):
        raise Unavailable("the Hub is down")

    repo.read = fail
    with pytest.raises(Unavailable, match="the Hub is down"):
        corpus.assigned(STREAM, range(1))
    del repo.read
    for counters in (range(1), range(500)):
        assert np.array_equal(corpus.assigned(STREAM, counters), expected[: len(counters)])


def test_a_sequence_of_chats_begins_with_a_question_and_has_an_answer_to_learn():
    chats = made_up_chats(2400, words=2)
    files = {f"{n}.jsonl": json_lines(chats[n::12]) for n in range(12)}
    data = pinned(hub=Repo(files), **SETTINGS | {"sequence_length": 96, "group_sequences": 16})
    batch = data.corpus.assigned(STREAM, range(100))
    assert all(Tokenizer(None).decode(ids_of(row[:6])) == "User:\n" for row in batch)
    assert (batch[:, 1:] >= 0).any(axis=1).all()
    tally = data.sources[0].tally
    assert tally.estimated and tally.chats == pytest.approx(2400, rel=0.1)


@pytest.mark.parametrize("size", [20, 50, 333, 10**6])
def test_the_groups_of_a_json_lines_file_hold_each_row_once(monkeypatch, size):
    monkeypatch.setattr(groups, "JSON_GROUP_BYTES", size)
    monkeypatch.setattr(groups, "_OVERHANG", 3)
    texts = [f"línea {number}\nand\u2028its second" for number in range(200)]
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    (file,) = (repo := Repo({"a.jsonl": "\r\n".join(lines).encode()})).files()
    reader = groups.Groups(repo, [file])
    found = (line for number in range(reader.count(file)) for line in reader.lines(file, number))
    assert [json.loads(line)["text"] for line in found] == texts
