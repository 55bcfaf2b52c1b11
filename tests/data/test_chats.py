"""Chats go through the template, and only the assistant's turns are learned."""

import json

import numpy as np
import pytest
import transformers

from node.data.chats import Chat, chat_of
from node.data.masks import ids_of
from node.data.report import spans
from node.data.tokens import Tokenizer
from node.protocol.errors import ConfigError
from node.rehearsal import reference
from node.rehearsal.in_process import Rehearsal
from node.rehearsal.kinds import CHEATS
from tests.data.samples import (
    CHATML,
    END,
    START,
    chat,
    json_lines,
    learned,
    made_up_chats,
    parquet,
    pinned,
    save_chat_tokenizer,
    table,
)
from tests.support import STDLIB, key

CHATS = made_up_chats(200)
TURNS = chat("Où?", "Là-bas.", "Là-bas.", "Oui, là-bas.")


@pytest.fixture
def tokenizer(tmp_path):
    return save_chat_tokenizer(tmp_path / "tokenizer")


def test_each_answer_is_learned_with_its_stop_token_and_nothing_else(tokenizer):
    tokens = tokenizer.chat(Chat(TURNS), whole=False)
    assert learned(tokenizer, tokens) == [f"Là-bas.{END}", f"Oui, là-bas.{END}"]
    (whole,) = learned(tokenizer, tokenizer.chat(Chat(TURNS), whole=True))
    assert START + whole == tokenizer.template.render(Chat(TURNS))


@pytest.mark.downloads
def test_a_real_models_chat_has_the_tokens_that_transformers_gives(tmp_path):
    stock = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    stock.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, stock.eos_token_id)
    tokens = tokenizer.chat(Chat(TURNS), whole=False).astype(np.int32)
    assert ids_of(tokens).tolist() == stock.apply_chat_template(TURNS)["input_ids"]
    assert learned(tokenizer, tokens) == [f"Là-bas.{END}", f"Oui, là-bas.{END}"]


def test_a_template_that_drops_earlier_reasoning_still_gives_the_answers(tmp_path):
    last_only = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    tokenizer = save_chat_tokenizer(tmp_path, CHATML.replace("{{ m.content }}", last_only))
    turns = chat("a", "<think>hm</think>\nb", "c", "<think>so</think>\nd")
    found = learned(tokenizer, tokenizer.chat(Chat(turns), whole=False))
    assert found == [f"\nb{END}", f"<think>so</think>\nd{END}"]


def test_a_template_gives_the_same_tokens_on_every_day(tmp_path):
    tokenizer = save_chat_tokenizer(tmp_path, "{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert tokenizer.template.render(Chat(TURNS)).startswith("01 Jan 2025<")


def sharegpt(row):
    names = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in row]}


QUESTIONS = [{"q": r["messages"][0]["content"], "a": r["messages"][1]["content"]} for r in CHATS]
COPIES = {
    "sharegpt.json": (json.dumps([sharegpt(row["messages"]) for row in CHATS]).encode(), {}),
    "chats.parquet": (parquet(CHATS), {}),
    "cells.csv": (table([{"messages": json.dumps(row["messages"])} for row in CHATS]), {}),
    "questions.csv": (
        table([*QUESTIONS, {"q": " ", "a": "Unasked"}]),
        {"prompt": "q", "column": "a"},
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_every_shape_of_chat_gives_the_same_tokens(tmp_path, tokenizer, name):
    raw, settings = COPIES[name]
    (tmp_path / name).write_bytes(raw)
    (clean := tmp_path / "clean.jsonl").write_bytes(json_lines(CHATS))
    ours = pinned(tokenizer, path=str(tmp_path / name), **settings)
    assert ours.spec.digest == pinned(tokenizer, path=str(clean)).spec.digest


def test_packing_keeps_each_answer_once_and_behind_its_question(tmp_path, tokenizer):
    unanswered = {"messages": chat("Anyone?")}
    (file := tmp_path / "a.jsonl").write_bytes(
        json_lines([*(chats := made_up_chats(400)), unanswered])
    )
    (source,) = pinned(tokenizer, path=str(file), sequence_length=160).sources
    rows = [*source.corpus.held_out, *source.corpus.batch(range(len(source.corpus)))]
    pairs = []
    for row in rows:
        parts = list(spans(row, tokenizer))
        for question, answer in zip(parts[::2], parts[1::2], strict=True):
            pairs.append((question.text.split("user\n")[1].split(END)[0], answer.text))
    assert sorted(pairs) == sorted(
        (q["content"], a["content"] + END) for q, a in (row["messages"] for row in chats)
    )
    assert source.tally.targets == sum(int((row[1:] >= 0).sum()) for row in rows)
    assert source.tally.skipped_rows == {"a chat without an answer": 1}
    assert source.tally.tokens > 0.75 * 160 * len(rows)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "narrator", "content": "a"}], "message 1 has the role 'narrator'"),
        ([{"role": "user", "text": "a"}], "message 1 has no 'content'"),
        (chat("a", [{"type": "image"}]), "message 2 has content that is not text"),
        ("hello", "not a JSON list"),
    ],
)
def test_a_broken_chat_is_named_with_its_line(tmp_path, messages, cause):
    (file := tmp_path / "a.jsonl").write_bytes(json_lines([CHATS[0], {"messages": messages}]))
    with pytest.raises(ConfigError, match=f"line 2: .*{cause}"):
        pinned(path=str(file))


def test_a_chat_that_the_template_refuses_is_named_with_its_line(tmp_path):
    tokenizer = save_chat_tokenizer(tmp_path / "t", "{{ raise_exception('roles must alternate') }}")
    (file := tmp_path / "a.jsonl").write_bytes(json_lines(CHATS))
    with pytest.raises(ConfigError, match=r"a\.jsonl: line 1: .*roles must alternate"):
        pinned(tokenizer, path=str(file))


def test_content_in_parts_is_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert chat_of(chat(parts)).messages == chat("ab")


@pytest.mark.parametrize("book_weight", [0, 1], ids=["chats", "chats and a book"])
def test_the_proof_holds_for_chats(tmp_path, tokenizer, book_weight):
    (file := tmp_path / "chats.jsonl").write_bytes(json_lines(made_up_chats(1500)))
    sources = [
        {"path": str(file)},
        {"path": str(STDLIB / "typing.py"), "name": "book", "weight": book_weight},
    ]
    small = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    recipe = reference.recipe(
        *(file, [key("v").hotkey], 30, 0),
        model={"config": reference.MODEL | small, "tokenizer": str(tmp_path / "tokenizer")},
        data={"path": None, "sources": sources, "held_out": 8, "sequence_length": 64},
        training={"inner_steps": 4, "batch_size": 6, "warmup_steps": 0},
        scoring={"samples": 24},
    )
    (tmp_path / "run").mkdir()
    game = Rehearsal(recipe, tmp_path / "run", seed=0)
    game.join("a")
    game.join("b")
    game.join("cheat", CHEATS["wrong-data"])
    records = [*(game.play() for _ in range(4)), game.close()]
    paid = np.sum([[entry.verdict.credit for entry in r.entries] for r in records], axis=0)
    assert min(paid[:2]) > 0.9 * 4 * 24 * 64 and paid[2] == 0

    first, last = game.run.spec.genesis.source_losses, records[-1].source_losses
    assert first["chats"] == pytest.approx(np.log(259) * 1e6, rel=0.02)  # Of the answers alone.
    assert last["chats"] < first["chats"] - 500_000
    mean = np.average([last["chats"], last["book"]], weights=[1, book_weight])
    assert records[-1].loss == round(mean)
    stops = json.loads((tmp_path / "run" / "generation_config.json").read_text())["eos_token_id"]
    assert stops == [256, 258]
