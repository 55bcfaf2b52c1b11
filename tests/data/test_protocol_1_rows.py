"""JSON Lines and Parquet as protocol 1 reads them, on disk and on the devnet's Hub."""

import asyncio
import codecs
import gzip
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from node.data import groups
from node.data.corpus import Stream
from node.data.tokens import Tokenizer
from node.data.v1 import local
from node.data.v1.remote import PROBED_GROUPS, RemoteCorpus, TextGroups
from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.protocol.errors import ConfigError, Unavailable
from node.protocol.spec import DataSpec
from tests.support import fineweb, push_data_set

BYTES, SPEC = Tokenizer(None), DataSpec(sequence_length=16, held_out=20)
TEXTS = [f"línea {number}\nand\u2028its second" for number in range(200)]
STREAM = Stream("run", "hotkey", "block")
REMOTE = SPEC.model_copy(
    update={"repo": "o/d", "include": ("sample/10BT/*",), "group_sequences": 32}
)


def lines(texts):
    return "".join(
        json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in texts
    ).encode()


def parquet(texts):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), out := pyarrow.BufferOutputStream(), 7
    )
    return out.getvalue().to_pybytes()


MESSY = [x for t in TEXTS for x in ("\ufeff" + t.replace("\n", "\r\n\r\n"), "", None, " \n")]
COPIES = {
    "clean.jsonl": lines(TEXTS),
    "windows.JSONL": codecs.BOM_UTF8 + lines(TEXTS).replace(b"\n", b"\r\n\r\n"),
    "messy.jsonl.gz": gzip.compress(lines(MESSY)),
    "clean.parquet": parquet(TEXTS),
    "messy.parquet": parquet(MESSY),
}


@pytest.mark.parametrize("name", COPIES)
def test_every_copy_gives_the_samples_of_the_plain_text(tmp_path, name):
    (tmp_path / name).write_bytes(COPIES[name])
    (tmp_path / "plain").write_text("\n".join(TEXTS))
    ours, plain = (local.read(tmp_path / file, SPEC, BYTES) for file in (name, "plain"))
    assert np.array_equal(ours.assigned(STREAM, range(99)), plain.assigned(STREAM, range(99)))


@pytest.mark.parametrize(
    ("name", "raw", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"content": "a"}\n', "has no 'text', but content: set data.column"),
        ("a.jsonl", b'{"text": [1]}\n', "holds list, not text"),
        ("a.parquet", COPIES["clean.parquet"][:-9], "not Parquet"),
    ],
    ids=range(4),
)
def test_a_broken_file_is_named(tmp_path, name, raw, cause):
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(ConfigError, match=f"{name}: .*{cause}"):
        local.read(tmp_path, SPEC, BYTES)


def test_kept_tokens_serve_until_they_rot_or_the_data_changes(tmp_path):
    (data := tmp_path / "a.jsonl").write_bytes(lines(TEXTS))
    expected, cache = local.read(data, SPEC, BYTES).digest, tmp_path / "cache"

    def digest(tokenizer=BYTES):
        return local.cached(data, SPEC, tokenizer, cache, expected).digest

    assert digest() == digest(tokenizer=None) == expected
    next(cache.iterdir()).write_bytes(b"rot")
    assert digest() == expected
    data.write_bytes(lines(TEXTS[1:]))
    assert digest() != expected and len(list(cache.iterdir())) == 1


class Folder:
    """A source in memory."""

    def __init__(self, files):
        self.contents = files

    def files(self):
        return [groups.File(name, len(raw), "") for name, raw in self.contents.items()]

    def read(self, name, start, size):
        return self.contents[name][start : start + size]


@pytest.mark.parametrize("size", [20, 50, 333, 10**6])
def test_the_groups_of_a_json_lines_file_hold_each_row_once(monkeypatch, size):
    monkeypatch.setattr(groups, "JSON_GROUP_BYTES", size)
    monkeypatch.setattr(groups, "_OVERHANG", 3)
    source = Folder({"a.jsonl": COPIES["windows.JSONL"].rstrip()})
    (file,) = source.files()
    reader = TextGroups(source, [file], "text")
    assert [text for n in range(reader.count(file)) for text in reader.texts(file, n)] == TEXTS


def rows_of(batch):
    return {row.tobytes() for row in batch}


def test_evidence_is_assigned_data_and_decoys_and_held_out_rows_are_not(tmp_path):
    source = Folder({name: path.read_bytes() for name, path in fineweb(tmp_path).items()})
    # Shorter rows may hold only common words, and so be equal by chance.
    corpus = RemoteCorpus(source, REMOTE.model_copy(update={"sequence_length": 64}), BYTES, 10**6)
    assigned, decoys = corpus.evidence([(STREAM, 40)], 24, "seed")
    trained = rows_of(corpus.assigned(STREAM, range(40)))
    assert len(decoys) == len(rows_of(assigned)) >= 20 and len(trained) == 40
    assert rows_of(assigned) <= trained and not rows_of(decoys) & trained
    assert not rows_of(corpus.held_out) & rows_of(corpus.assigned(STREAM, range(3000)))


def test_a_broken_group_is_never_assigned():
    files = {f"sample/10BT/{n}.jsonl": lines(f"{n} {text}" for text in TEXTS) for n in range(12)}
    files["sample/10BT/3.jsonl"] += b'{"text": "cut sh'
    files["sample/10BT/noise.parquet"] = random.Random(0).randbytes(20_000)
    corpus = RemoteCorpus(Folder(files), REMOTE, BYTES, 10**6)
    text = corpus.assigned(STREAM, range(4000)).astype(np.uint8).tobytes()
    assert b"\n3 l" not in text and sum(f"\n{n} l".encode() in text for n in range(12)) >= 7
    with pytest.raises(ConfigError, match="has no 'content'"):
        spec = REMOTE.model_copy(update={"column": "content", "include": ("*.jsonl",)})
        RemoteCorpus(Folder(files), spec, BYTES, 10**6)


def test_an_outage_changes_no_assignment(tmp_path):
    source = Folder({name: path.read_bytes() for name, path in fineweb(tmp_path).items()})
    expected = RemoteCorpus(Folder(source.contents), REMOTE, BYTES, 1).assigned(STREAM, range(1))
    corpus = RemoteCorpus(source, REMOTE, BYTES, 1)

    def fail(*_):
        raise Unavailable("the Hub is down")

    source.read = fail
    with pytest.raises(Unavailable, match="the Hub is down"):
        corpus.assigned(STREAM, range(1))
    del source.read
    assert np.array_equal(corpus.assigned(STREAM, range(1)), expected)


async def test_a_sample_costs_one_group_and_the_next_is_fetched_ahead(devnet, tmp_path):
    files, requests = fineweb(tmp_path, groups=40), []

    class Counted(DataSet):
        def read(self, name, start, size):
            requests.append(size)
            return super().read(name, start, size)

    def use(hub):
        commit = push_data_set(hub, "o/d", files)
        push_data_set(hub, "o/d", dict.fromkeys(files, files["README.md"]))  # After the pin.
        miner = RemoteCorpus(Counted(hub, "o/d", commit), REMOTE, BYTES, 300_000)
        first = miner.assigned(STREAM, range(32))
        assert sum(requests) < sum(path.stat().st_size for path in files.values()) / 5
        miner._visits[STREAM, 1].result()
        far = miner.assigned(STREAM, range(10**9, 10**9 + 1))
        miner.assigned(STREAM, range(2000))
        assert 0 < miner.cached_bytes <= 300_000

        validator = RemoteCorpus(Counted(hub, "o/d", commit), REMOTE, BYTES, 300_000)
        assert validator.digest == miner.digest and len(first) == 32
        assert np.array_equal(validator.assigned(STREAM, range(10**9 - 1, 10**9 + 1))[1:], far)
        assert len(validator.evidence([(STREAM, 10**6)], 48, "seed")[0]) == 48
        assert len(validator._visits) <= 2 * PROBED_GROUPS

    async with devnet() as (address, tokens):
        await asyncio.to_thread(use, HubClient(address, tokens.host))
