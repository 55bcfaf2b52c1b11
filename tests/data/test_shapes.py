"""Every field of OpenAI's, ShareGPT's and Alpaca's rows means what its format says, in any file."""

import gzip
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node.data.chats import chat_of
from node.data.reading import read
from node.data.tally import Tally
from node.data.tokens import Tokenizer
from node.data.units import units_of
from node.protocol.errors import ConfigError
from node.protocol.spec import Origin
from tests.data.samples import chat, json_lines, learned, parquet, table, texts_of

BYTES, EOT = Tokenizer(None), "<|endoftext|>"
TOOL = {"name": "tide", "description": "Finds it", "parameters": {"type": "object"}}
CALL = {"name": "tide", "arguments": {"port": 7}}
WRITTEN_CALL = f"<tool_call>{json.dumps(CALL)}</tool_call>"
AS_STRING = CALL | {"arguments": json.dumps(CALL["arguments"])}
TOOL_CHAT = (
    f"Tools:\n{json.dumps([{'type': 'function', 'function': TOOL}])}\n\nSystem:\nBe kind.\n\n"
    f"User:\nWhen?\n\nAssistant:\n{WRITTEN_CALL}{EOT}\n\nTool:\n6\n\nAssistant:\nAt six.{EOT}\n\n"
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def formats(rows):
    """The same rows as each kind of file. A table's cell holds a list or an object as JSON."""
    cells = [
        {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
        for row in rows
    ]
    return {
        "a.jsonl": json_lines(rows),
        "a.json": json.dumps(rows, indent=1).encode("utf-16"),
        "a.csv": table(cells).decode().encode("utf-8-sig"),
        "a.tsv.gz": gzip.compress(table(cells, delimiter="\t")),
        "a.parquet": parquet(rows),
        "cells.parquet": parquet(cells),
    }


def tokens_in(folder, name, raw, tally=None, **origin):
    (file := folder / name).write_bytes(raw)
    parts = read(file, Origin(**origin), tally := tally or Tally())
    return [unit.tokens.astype("i4") for unit in units_of(parts, BYTES, 4096, False, tally)]


ROWS = {
    "OpenAI's tools": (
        {
            "messages": [
                said("developer", "Be kind."),
                said("user", "When?", name="ann"),
                said("assistant", None, tool_calls=[{"id": "1", "function": AS_STRING}]),
                said("tool", "6", tool_call_id="1"),
                said("assistant", "At six."),
            ],
            "tools": [{"type": "function", "function": TOOL}],
            "parallel_tool_calls": False,
        },
        TOOL_CHAT,
        [WRITTEN_CALL, "At six."],
    ),
    "OpenAI's older functions": (
        {
            "messages": [
                said("system", "Be kind."),
                said("user", "When?"),
                {"role": "assistant", "function_call": AS_STRING},
                said("function", "6", name="tide"),
                said("assistant", "At six."),
            ],
            "functions": [TOOL],
        },
        TOOL_CHAT,
        [WRITTEN_CALL, "At six."],
    ),
    "ShareGPT's tools": (
        {
            "conversations": [
                {"from": "human", "value": "When?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "6"},
                {"from": "gpt", "value": "At six."},
            ],
            "system": "Be kind.",
            "tools": json.dumps([TOOL]),
        },
        TOOL_CHAT,
        [WRITTEN_CALL, "At six."],
    ),
    "OpenAI's weights and refusals": (
        {
            "messages": [
                *chat("a"),
                said("assistant", "Wrong.", weight=0),
                *chat("b"),
                said("assistant", None, refusal="No.", weight=1),
            ]
        },
        f"User:\na\n\nAssistant:\nWrong.{EOT}\n\nUser:\nb\n\nAssistant:\nNo.{EOT}\n\n",
        ["No."],
    ),
    "OpenAI's parts": (
        {
            "messages": chat(
                [{"type": "text", "text": "a"}], [{"type": "refusal", "refusal": "No."}]
            )
        },
        f"User:\na\n\nAssistant:\nNo.{EOT}\n\n",
        ["No."],
    ),
    "a prompt and a completion": (
        {"prompt": "6 times 7?", "completion": 42},
        f"User:\n6 times 7?\n\nAssistant:\n42{EOT}\n\n",
        ["42"],
    ),
    "a prompt and a completion of messages": (
        {"prompt": chat("a", "b", "c"), "completion": [said("assistant", "d")]},
        f"User:\na\n\nAssistant:\nb{EOT}\n\nUser:\nc\n\nAssistant:\nd{EOT}\n\n",
        ["d"],
    ),
    "Alpaca": (
        {
            "instruction": "Add.",
            "input": "1, 2",
            "output": "3",
            "system": "S",
            "history": [["a", "b"]],
        },
        f"System:\nS\n\nUser:\na\n\nAssistant:\nb{EOT}\n\n"
        f"User:\nAdd.\n1, 2\n\nAssistant:\n3{EOT}\n\n",
        ["b", "3"],
    ),
    "Alpaca with empty cells, and as a text too": (
        {"instruction": "", "input": "1, 2", "output": "3", "system": None, "text": "### 3"},
        f"User:\n1, 2\n\nAssistant:\n3{EOT}\n\n",
        ["3"],
    ),
}


@pytest.mark.parametrize("shape", ROWS)
def test_a_row_gives_the_same_right_chat_from_every_format(tmp_path, shape):
    row, text, answers = ROWS[shape]
    for name, raw in formats([row]).items():
        (tokens,) = tokens_in(tmp_path, name, raw)
        assert texts_of([tokens]) == [text], name
        assert learned(BYTES, tokens) == [answer + EOT for answer in answers], name


def test_parquet_adds_no_key_that_only_other_rows_calls_and_tools_have(tmp_path):
    rows = [
        {
            "messages": [
                *chat("a"),
                said("assistant", "", tool_calls=[CALL | {"arguments": {key: 1}}]),
            ],
            "tools": [{"name": "tide", "parameters": {"properties": {key: {"type": "integer"}}}}],
        }
        for key in ("port", "day")
    ]
    found = [texts_of(tokens_in(tmp_path, *file)) for file in formats(rows).items()]
    assert found == found[:1] * len(found) and "null" not in str(found)


@pytest.mark.parametrize("result", [["a", "b"], {"text": "a", "score": 3}, [{"text": "a"}], [], 6])
def test_a_tools_result_may_be_any_json(result):
    assert chat_of([said("tool", result)]).messages[0]["content"] == json.dumps(result)


def test_a_column_that_is_named_wins_over_a_chat(tmp_path):
    raw = json_lines([{"instruction": "a", "output": "b", "text": "c"}])
    assert texts_of(tokens_in(tmp_path, "a.jsonl", raw, column="text")) == [f"c{EOT}"]


def test_another_tables_input_column_is_not_taken_for_alpacas(tmp_path):
    raw = table([{"q": "a", "a": "b", "input": "private"}])
    found = tokens_in(tmp_path, "a.csv", raw, tally := Tally(), prompt="q", column="a")
    assert "private" not in texts_of(found)[0] and tally.unused_columns == {"input"}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"instruction": " ", "input": "", "output": "b"}, "an answer without a question"),
        ({"instruction": float("nan"), "output": "b"}, "an answer without a question"),
        ({"system": "S", "messages": chat(None, "b")}, "an answer without a question"),
        ({"messages": [*chat("a"), said("assistant", "b", weight=0)]}, "a chat without an answer"),
        ({"prompt": "a", "completion": "b", "label": False}, "a chat without an answer"),
        ({"messages": chat("a", "b"), "kto_tag": False}, "a chat without an answer"),
    ],
)
def test_a_row_with_nothing_right_to_learn_is_skipped_and_counted(tmp_path, row, reason):
    raw = json_lines([row, {"messages": chat("c", "d")}])
    assert len(tokens_in(tmp_path, "a.jsonl", raw, tally := Tally())) == 1
    assert tally.skipped_rows == {reason: 1}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"messages": chat([{"type": "image_url", "image_url": {}}], "b")},
            "content that is not text",
        ),
        ({"messages": chat("<image>", "b"), "images": ["a.png"]}, "it has images"),
        ({"messages": [said("assistant", "b", weight=0.5)]}, "the weight 0.5"),
        (
            {"messages": [said("assistant", "", function_call=CALL | {"arguments": "{"})]},
            "arguments",
        ),
        ({"messages": [said("assistant", "", tool_calls=[{"custom": {}}])]}, "a function's name"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "its history"),
    ],
)
def test_what_cannot_be_learned_rightly_is_refused(tmp_path, row, cause):
    with pytest.raises(ConfigError, match=f"line 1: .*{cause}"):
        tokens_in(tmp_path, "a.jsonl", json_lines([row]))


TRICKY = st.sampled_from(
    [*"\n\r\t ,;|\"'\\{}[]é語🙂\u2028\x85", "\r\n", "\n\n", "null", "NaN", "```"]
)
TEXT = st.lists(TRICKY | st.sampled_from("abc12"), max_size=12).map("".join)
ROW_SHAPES = [
    st.fixed_dictionaries({"id": st.integers(0, 9), "text": TEXT}),
    st.fixed_dictionaries({"instruction": TEXT, "input": TEXT, "output": TEXT}),
    st.fixed_dictionaries(
        {"system": TEXT, "messages": st.tuples(TEXT, TEXT).map(lambda t: chat(*t))}
    ),
]


@settings(max_examples=150)
@given(st.one_of([st.lists(shape, min_size=1, max_size=4) for shape in ROW_SHAPES]))
def test_the_same_rows_give_the_same_tokens_in_every_format(rows):
    def outcome(folder, name, raw):
        try:
            return [each.tolist() for each in tokens_in(Path(folder), name, raw)]
        except ConfigError as error:
            assert "is empty" in str(error)
            return []

    with TemporaryDirectory() as folder:
        found = {name: outcome(folder, name, raw) for name, raw in formats(rows).items()}
    assert found == dict.fromkeys(found, found["a.jsonl"])
