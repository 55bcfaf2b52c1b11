"""Nothing that is held out is trained on, and small data keeps nine tenths for training."""

import random
import re

import pytest

from node.data.corpus import Stream
from node.data.opening import DataAccess
from node.protocol.errors import ConfigError
from tests.data.samples import Repo, chat, json_lines, parquet, pinned, table, texts_of, trained
from tests.support import make_run


def text_rows(numbers, words=1):
    return [{"text": f"Code K{n}K. " * words} for n in numbers]


def chat_rows(numbers, words=1):
    return [{"messages": chat(f"Locker {n}?", f"Code K{n}K. " * words)} for n in numbers]


def codes(batch):
    return {int(found) for text in texts_of(batch) for found in re.findall(r"(?i)K(\d+)K", text)}


def division(path, **settings):
    corpus = pinned(path=str(path), **{"sequence_length": 64, "held_out": 512} | settings).corpus
    return codes(corpus.held_out), codes(trained(corpus))


@pytest.mark.parametrize("words", [1, 15], ids=["short", "over a sequence"])
@pytest.mark.parametrize("rows", [text_rows, chat_rows])
def test_no_copy_or_part_of_a_held_out_row_is_trained_on(tmp_path, rows, words):
    (tmp_path / "a.jsonl").write_bytes(raw := json_lines(rows(range(600), words)))
    (tmp_path / "b.jsonl").write_bytes(raw.replace(b"Code ", b"CODE  "))
    held_out, rest = division(tmp_path)
    assert 30 <= len(held_out) <= 60 and rest == set(range(600)) - held_out


def test_the_counts_leave_out_the_copies_that_are_dropped(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(json_lines(chat_rows(range(100, 700)) * 2))
    (source,) = pinned(path=str(file), sequence_length=64).sources
    kept = texts_of(source.corpus.held_out) + texts_of(trained(source.corpus))
    assert source.tally.documents == source.tally.chats == len(kept) == 1192
    assert source.tally.tokens == sum(len(text.replace("<|endoftext|>", "e")) for text in kept)
    assert source.tally.skipped_rows == {"a copy of what is held out": 8}


def test_a_second_copy_of_a_book_does_not_give_its_held_out_parts_away(tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"{n:15}\n" for n in range(2000)))
    (tmp_path / "copy.txt").write_text(" " + (tmp_path / "book.txt").read_text())
    corpus = pinned(path=str(tmp_path), held_out=50).corpus
    assert len(corpus.held_out) == 50 and len(corpus) == 1950
    assert not set(texts_of(corpus.held_out)) & set(texts_of(trained(corpus)))


@pytest.mark.parametrize("as_a_mix", [False, True])
def test_at_most_a_tenth_is_held_out(tmp_path, as_a_mix):
    (file := tmp_path / "a.jsonl").write_bytes(json_lines(chat_rows(range(600))))
    source = {"sources": [{"path": str(file)}]} if as_a_mix else {"path": str(file)}
    corpus = pinned(**source, sequence_length=128, held_out=512).sources[0].corpus
    assert 40 <= len(codes(corpus.held_out)) <= 60 and len(corpus) >= 9 * len(corpus.held_out)


def test_the_same_rows_are_held_out_in_any_order(tmp_path):
    rows = text_rows(range(1000, 2000))
    (tmp_path / "a.jsonl").write_bytes(json_lines(rows))
    (tmp_path / "b.jsonl").write_bytes(json_lines(random.Random(0).sample(rows, len(rows))))
    assert division(tmp_path / "a.jsonl", held_out=8) == division(tmp_path / "b.jsonl", held_out=8)


def test_a_few_rows_many_times_over_are_refused(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(json_lines(chat_rows(range(4)) * 100))
    with pytest.raises(ConfigError, match="only 4 different documents"):
        division(file)


@pytest.mark.parametrize(
    ("training", "other"),
    [
        ("train.jsonl", "test.jsonl"),
        ("data.jsonl", "validation.jsonl"),
        ("qa_train.jsonl", "qa_val.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/0.jsonl", "dev/0.jsonl"),
        ("train_sft.jsonl", "test_sft.jsonl"),
        ("train_test_split_train.jsonl", "train_test_split_test.jsonl"),
    ],
)
def test_the_publishers_splits_and_their_copies_are_not_trained_on(tmp_path, training, other):
    for name, numbers in ((training, range(600)), (other, range(500, 700))):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(json_lines(chat_rows(numbers)))
    held_out, rest = division(tmp_path)
    assert rest == set(range(500)) - held_out
    assert 699 in set.union(*division(tmp_path, include=[other]))


@pytest.mark.parametrize("name", ["blood-test.jsonl", "latest.jsonl", "test/a.py", "dev.md"])
def test_a_file_that_is_no_split_is_trained_on(tmp_path, name):
    (tmp_path / "notes.jsonl").write_bytes(json_lines(text_rows(range(600))))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('"Code K999K."\n')
    assert 999 in set.union(*division(tmp_path))


@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.parquet", parquet)])
def test_a_split_column_is_heeded(tmp_path, name, write):
    rows = [row | {"split": "train"} for row in text_rows(range(600))]
    rows += [row | {"split": "Test"} for row in text_rows(range(500, 700))]
    (tmp_path / name).write_bytes(write(rows))
    held_out, rest = division(tmp_path / name)
    assert rest == set(range(500)) - held_out


def test_folders_of_texts_can_be_splits_and_a_long_copy_is_found(tmp_path):
    for name, numbers in (("train", range(40)), ("test", range(30, 50))):
        (tmp_path / name).mkdir()
        for n in numbers:
            (tmp_path / name / f"{n}.md").write_text(f"Code K{n}K. " * 50 + " " * (name == "test"))
    assert division(tmp_path)[1] == set(range(30))


def test_a_test_file_that_breaks_off_is_refused(tmp_path):
    (tmp_path / "train.jsonl").write_bytes(json_lines(text_rows(range(600))))
    (tmp_path / "test.jsonl").write_bytes(json_lines([*text_rows([1]), {"text": 7}]))
    with pytest.raises(ConfigError, match=r"test\.jsonl: line 2"):
        division(tmp_path)


def test_no_source_trains_on_what_another_holds_out_on_any_node(tmp_path):
    tests = [row | {"split": "test"} for row in text_rows(range(2900, 3000))]
    (tmp_path / "small.jsonl").write_bytes(json_lines(text_rows(range(200)) + tests))
    (tmp_path / "large.csv").write_bytes(table(text_rows(range(3000))))
    owner = pinned(sources=[{"path": str(file)} for file in sorted(tmp_path.iterdir())])
    run = make_run(data={"path": None} | owner.spec.model_dump())
    corpus = DataAccess(tmp_path, None).for_run(run, tmp_path)
    rest = set.union(*(codes(trained(source.corpus)) for source in corpus.sources))
    assert corpus.digest == owner.corpus.digest
    assert rest == set(range(2900)) - codes(corpus.held_out)


def test_a_streamed_data_set_trains_on_neither_its_test_files_nor_copies():
    numbers = random.Random(0).sample([*range(1000, 4000)] * 2, 6000)
    files = {f"train-{n}.parquet": parquet(text_rows(numbers[n::20]), 100) for n in range(20)}
    files["test-0.parquet"] = parquet(text_rows(range(5000, 9000)), 100)
    corpus = pinned(hub=Repo(files), repo="o/d", held_out=32, group_sequences=32).corpus
    rest = codes(corpus.assigned(Stream("r", "h", "b"), range(8000)))
    assert len(rest) > 1500 and max(rest) < 5000
    assert codes(corpus.held_out) and not codes(corpus.held_out) & rest
