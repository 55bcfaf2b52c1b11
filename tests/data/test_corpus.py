import codecs
import json

import numpy as np
import psutil
import pytest

from node.data import pinning
from node.data.corpus import Stream
from node.data.local import LocalCorpus
from node.data.token_file import TokenFile
from node.data.tokens import Tokenizer, byte_tokenizer
from node.protocol.errors import ConfigError
from node.protocol.spec import DataSpec

SPEC = DataSpec(sequence_length=8, held_out=20)
TEXT = "".join(f"línea {number}\n" for number in range(300))


@pytest.fixture
def read():
    def corpus(path):
        spec = SPEC.model_copy(update={"path": str(path)})
        return pinning.pin(spec, Tokenizer(None), None).corpus

    return corpus


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.rstrip().encode(),
        (TEXT + "\n  \n").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "no last newline", "blank lines at the end"],
)
def test_the_same_text_gives_the_same_samples_however_it_was_saved(read, tmp_path, raw):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "other").write_bytes(raw)
    assert read(tmp_path / "other").digest == read(tmp_path / "clean").digest


def test_a_folder_is_read_in_name_order_without_hidden_and_binary_files(read, tmp_path):
    (folder := tmp_path / "data" / "sub").mkdir(parents=True)
    for name, text in {"b.txt": TEXT, "a.txt": "first\n", ".hidden": "x", "c.bin": "\0"}.items():
        (folder / name).write_text(text)
    (tmp_path / "joined.json").write_text(json.dumps(["first\n", TEXT]))
    assert read(folder.parent).digest == read(tmp_path / "joined.json").digest


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (None, "does not exist"),
        (b" \n", "is empty"),
        (b"short", "too small"),
        (b"a\n\xe9\n", "line 2: not UTF-8"),
        (b"\0", "binary"),
    ],
)
def test_unusable_data_is_refused_with_the_cause(read, tmp_path, raw, cause):
    if raw:
        (tmp_path / "data").write_bytes(raw)
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path / "data")


def test_held_out_sequences_are_never_trained_on():
    corpus = LocalCorpus.of_rows(np.arange(900).reshape(-1, 9), 20)
    trained, held = set(corpus.batch(range(len(corpus)))[:, 0]), set(corpus.held_out[:, 0])
    assert (len(trained), len(held), trained & held) == (80, 20, set())


def test_an_assignment_depends_on_the_run_the_hotkey_the_block_and_the_counter():
    corpus = LocalCorpus.of_rows(np.arange(900_000).reshape(-1, 9), 20)
    inputs = [
        ("r", "h", "b", 0),
        ("R", "h", "b", 0),
        ("r", "H", "b", 0),
        ("r", "h", "B", 0),
        ("r", "h", "b", 1),
    ]
    found = {corpus.assigned(Stream(*names), range(n, n + 1))[0, 0] for *names, n in inputs * 2}
    assert len(found) == 5


def test_sequences_from_all_over_a_file_of_tokens_leave_none_of_it_in_memory(tmp_path):
    np.arange(16 << 20, dtype="<u4").tofile(tmp_path / "tokens")
    with (tmp_path / "tokens").open("rb") as file:
        tokens = TokenFile.of(file).tokens
    (corpus := LocalCorpus(tokens, 7, "")).batch([0])
    before = psutil.Process().memory_info().shared
    batch = corpus.batch(range(0, 2 << 20, 1024))
    assert batch[-1].tolist() == list(range(2047 * 8192 + 1, 2047 * 8192 + 9))
    assert psutil.Process().memory_info().shared - before < 4 << 20


def test_the_published_tokenizer_gives_byte_tokens():
    text = "".join(map(chr, range(600))) + "日本語 🙂"
    ids = byte_tokenizer().encode(text).ids
    assert ids == list(Tokenizer(None).encode([text])[0]) and byte_tokenizer().decode(ids) == text
