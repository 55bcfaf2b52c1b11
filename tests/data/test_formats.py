"""Files as people save them give the clean file's tokens, or a message that names the cause."""

import codecs
import gzip
import json
import tracemalloc

import pytest

from node.data.formats.columns import MAX_ROW_CHARACTERS
from node.data.passages import PASSAGE_CHARACTERS
from node.data.reading import read
from node.data.tally import Tally
from node.protocol.errors import ConfigError
from node.protocol.spec import Origin
from tests.data.samples import json_lines, parquet, pinned, table

TEXTS = [f'Línea {n}, with "quotes"; a\ttab\n\nand its second line' for n in range(40)]
ROWS = [{"id": n, "email": f"user{n}@example.org", "text": text} for n, text in enumerate(TEXTS)]
CSV = table(ROWS)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"
COPIES = {
    "clean.csv": CSV,
    "unix.csv": table(ROWS, lineterminator="\n"),
    "excel.CSV": codecs.BOM_UTF8 + table(ROWS, delimiter=";"),
    "hinted.csv": b"sep=;\r\n" + table(ROWS, delimiter=";"),
    "titled.csv": b"Notes of 2024,,\r\n,,\r\n" + CSV + b",,\r\n\r\n",
    "typed.csv": CSV.replace(b"id,email,text", b"Id,Email, Text ", 1),
    "joined.csv": table(ROWS[:9]) + table(ROWS[9:]),
    "copied.csv": b"```csv\n" + table([{"text": text} for text in TEXTS]) + b"```\n",
    "one-column.csv": table([{"text": text} for text in TEXTS]),
    "clean.tsv": table(ROWS, delimiter="\t"),
    "unicode.tsv": table(ROWS, delimiter="\t").decode().encode("utf-16"),
    "packed.csv.gz": gzip.compress(CSV),
    "unpacked-by-a-browser.csv.gz": CSV,
    "clean.jsonl": json_lines(ROWS),
    "windows.jsonl": codecs.BOM_UTF8 + json_lines(ROWS).replace(b"\n", b"\r\n\r\n"),
    "commas.jsonl": json_lines(ROWS).replace(b"}\n", b"},\n"),
    "pandas.json": json.dumps([row | {"score": float("nan")} for row in ROWS]).encode(),
    "big-endian.jsonl": codecs.BOM_UTF16_BE + json_lines(ROWS).decode().encode("utf-16-be"),
    "lines.json": json_lines(ROWS),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "packed.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "clean.parquet": parquet(ROWS),
    "packed.parquet.gz": gzip.compress(parquet(ROWS)),
    "plain.txt": "\n".join(TEXTS).encode(),
    "packed.txt.gz": gzip.compress("\r\n".join(TEXTS).encode()),
}


def texts_in(path, **settings):
    return [passage.text for passage in read(path, Origin(**settings), Tally())]


@pytest.mark.parametrize("name", COPIES)
def test_only_the_text_is_read_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(COPIES[name])
    expected = ["\n".join(TEXTS) + "\n"] if ".txt" in name else TEXTS
    assert texts_in(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "raw", "cause"),
    [
        ("a.csv", b"id,body\n1,x\n", "has no 'text', but id, body: set data.column"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2 has 3 cells, but the header has 2"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "row at line 2 is not readable"),
        ("a.csv", b"text,text\na,b\n", "2 columns are named 'text'"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "It\u2019s\n".encode("cp1252"), "line 1: not UTF-8"),
        ("a.jsonl", '{"text": "日本語"}'.encode("cp932"), "line 1: not UTF-8"),
        ("a.csv", "text\n中文\n".encode("gbk"), "line 2: not UTF-8"),
        ("a.csv", "text\na\n".encode("utf-16-le"), "NUL byte"),
        ("a.csv", "text\na\n".encode("utf-32"), "NUL byte"),
        ("a.csv", b"id,text\n1,a\0\n", "line 2 holds a NUL byte"),
        ("a.txt", CSV, "looks like CSV"),
        ("a.txt", json_lines(ROWS), "looks like JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "row at line 2 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no 'text'"),
        ("a.json", b'[{"text": "a"},', "in the middle of a list"),
        ("a.json", b'{"text": ' + b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"text": 7}\n', "holds int, not text"),
        ("a.jsonl.gz", gzip.compress(json_lines(ROWS), mtime=0)[:-30], "ended before"),
        ("a.parquet", parquet(ROWS)[:-9], "not Parquet"),
        ("a.txt", POINTER, "git lfs pull"),
        ("a.parquet", POINTER, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_rightly_is_named_with_the_cause(tmp_path, name, raw, cause):
    (tmp_path / "good.txt").write_text("Some text")
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(ConfigError, match=f"{name}: .*{cause}"):
        texts_in(tmp_path)


def test_every_file_of_a_folder_is_read_or_listed_with_the_reason(tmp_path):
    files = {
        "notes.csv": CSV + b'99,a@b.org,""\r\n',
        "README.md": b"# About\n",
        ".git/config": b"[core]\n",
        "sheet.xlsx": b"PK\3\4\0",
        "photo.jpg": b"\xff\xd8\0",
        "empty.txt": b"",
        "test/a.txt": b"Kept out\n",
    }
    for name, raw in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(raw)
    tally = pinned(path=str(tmp_path), exclude=["test"]).sources[0].tally
    assert (tally.files, tally.documents, +tally.skipped_rows) == (["notes.csv"], 40, {"empty": 1})
    assert tally.tokens == len("\n".join(TEXTS).encode()) + 1
    assert tally.unused_columns == {"id", "email"}
    assert tally.skipped_files == {
        ".git": "hidden",
        "README.md": "describes the data",
        "empty.txt": "holds nothing to learn",
        "photo.jpg": "binary, not text",
        "sheet.xlsx": "a spreadsheet: save it as CSV",
        "test/a.txt": "fits exclude",
    }


def test_a_long_line_reaches_the_tokenizer_in_short_parts(tmp_path):
    (file := tmp_path / "a.txt").write_text(line := "word " * 1_000_000)
    parts = [passage.text for passage in read(file, Origin(), Tally())]
    assert "".join(parts) == line + "\n" and max(map(len, parts)) <= 2 * PASSAGE_CHARACTERS


@pytest.mark.parametrize(
    ("name", "start"), [("a.txt", b""), ("a.jsonl", b'{"text": "'), ("a.csv", b"text\n")]
)
def test_a_small_archive_of_one_endless_line_is_refused_at_the_limit(tmp_path, name, start):
    (file := tmp_path / f"{name}.gz").write_bytes(
        gzip.compress(start) + gzip.compress(b"a" * 10**6) * 1000
    )
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=f"over the limit of {MAX_ROW_CHARACTERS:,}"):
            texts_in(file)
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json", "a.parquet"])
def test_ten_times_the_data_takes_no_more_memory(tmp_path, name):
    def peak(count):
        rows = [{"text": f"{number:04} " * 2000} for number in range(count)]
        raw = {
            "a.csv": table(rows),
            "a.json": json.dumps(rows).encode(),
            "a.parquet": parquet(rows, count),
        }
        (tmp_path / name).write_bytes(raw.get(name, (rows[0]["text"] + "\n").encode() * count))
        tracemalloc.start()
        try:
            pinned(path=str(tmp_path / name), sequence_length=512)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.2 * peak(200)
