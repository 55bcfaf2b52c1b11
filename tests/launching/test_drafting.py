"""The spec that `muster launch` writes, and the mistakes that it names before anything starts."""

import gzip
import json
from dataclasses import replace

import pyarrow.parquet
import pytest
import tomli_w

from node.config.files import load_recipe
from node.data.recognizing import readings_of
from node.launching import lengths
from node.launching.attendance import Attendance
from node.launching.drafting import write_spec
from node.launching.home import Home, Order
from node.protocol.errors import ConfigError
from node.protocol.spec import Origin
from tests.data.samples import json_lines, made_up_chats, table
from tests.support import in_process, key
from tests.tiny_models import LLAMA, save_model

ROWS = [{"Question": f"What is {n} and {n}?", "Answer": f"It is {2 * n}."} for n in range(200)]
PAIR = {"prompt": "question", "column": "answer"}
SMOL = LLAMA | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49_152}


@pytest.mark.parametrize(
    ("name", "raw", "expected"),
    [
        ("a.csv", table(ROWS), PAIR),
        ("a.csv", "Answers\n\nid;QUESTION;answer \n1;Why?;So.\n".encode("utf-16"), PAIR),
        ("a.tsv.gz", gzip.compress(b"question\tanswer\ttext\nWhy?\tSo.\tBoth\n", mtime=0), PAIR),
        ("a.jsonl", json_lines(ROWS), PAIR),
        ("a.json", json.dumps({"version": 1, "data": ROWS}).encode(), PAIR),
        ("a.csv", b"prompt,response\nWhy?,So.\n", {"prompt": "prompt", "column": "response"}),
        ("a.csv", b"instruction,input,output\nAdd.,1 1,2\n", {}),
        ("a.jsonl", json_lines(made_up_chats(2)), {}),
        ("a.csv", b"text,answer\nSome words.,yes\n", {}),
        ("a.csv", b"id,body\n1,Some words.\n", {"column": "body"}),
        ("a.txt", b"question,answer\n", {}),
    ],
)
def test_a_tables_shape_is_told_by_its_column_names(tmp_path, name, raw, expected):
    (tmp_path / name).write_bytes(raw)
    assert readings_of(tmp_path / name, Origin()) == readings_of(tmp_path, Origin()) == [expected]


@pytest.fixture
def draft(tmp_path, monkeypatch):
    """Returns the spec that was written, and what was said of it."""
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "base")
    (tmp_path / "faq.csv").write_bytes(table(ROWS))

    def written(spec=None, memory=10**10, **options):
        machine = lengths.Machine(memory, False, False, 2)
        monkeypatch.setattr(lengths, "this_machine", lambda _: machine)
        order = replace(Order(tmp_path / "run", "base", (tmp_path / "faq.csv",)), **options)
        if spec is not None:
            (file := tmp_path / "own.toml").write_text(tomli_w.dumps(spec))
            order = replace(order, spec=file)
        Home(order.folder).claim()
        write_spec(order, key("owner").hotkey, "cpu", (said := []).append)
        return load_recipe(Home(order.folder).spec), "\n".join(said)

    return written


def test_a_table_of_questions_needs_no_setting(draft):
    spec, said = draft()
    assert "a table of questions and answers" in said and "learned 'It is " in said
    assert (spec.owner, spec.is_private, spec.lora) == (key("owner").hotkey, True, None)
    assert spec.training.optimizer == "adamw" and not spec.scoring.test_work
    assert "cut into parts" not in said and "Warning" not in said
    longer, _ = draft(rounds=100)
    assert longer.rounds == 100 and longer.training.inner_steps == spec.training.inner_steps


def test_every_key_that_the_owner_sets_holds(draft):
    own = {
        "rounds": 3,
        "lora": {"rank": 2},
        "data": {"sequence_length": 96, "prompt": "Answer", "column": "Question"},
        "training": {"learning_rate": 1e-5, "min_batch_size": 11, "overlap_steps": 40},
        "exchange": {"outer_momentum": 0.5},
        "scoring": {"trusted": [key("friend").hotkey]},
    }
    spec, said = draft(own)
    found = spec.model_dump(mode="json")
    found["data"] |= found["data"]["sources"][0]
    for name, value in own.items():
        assert value.items() <= found[name].items() if name != "rounds" else found[name] == value
    assert spec.scoring.test_work and "learned 'What is " in said


def test_lora_is_chosen_only_where_the_whole_model_would_not_fit(draft, tmp_path):
    """Only the config is read, so the folder's weights need not be these."""
    (tmp_path / "base/config.json").write_text(json.dumps(SMOL))
    whole, _ = draft(memory=8 * 10**9)
    adapted, said = draft(memory=3 * 10**9)
    assert not whole.lora and "down_proj" in adapted.lora.modules and "would not fit" in said
    assert (adapted.training.learning_rate, whole.training.learning_rate) == (1.5e-3, 1.4e-4)
    assert adapted.exchange.piece_size < whole.exchange.piece_size
    with pytest.raises(ConfigError, match=r"even with LoRA, and the machine has 1\.0 GB"):
        draft(memory=10**9)
    fresh, _ = draft(model="base/config.json")
    assert fresh.training.optimizer == "muon" and fresh.model.pretrained is None


def test_a_folder_of_several_shapes_is_read_whole_and_without_the_runs_own_files(draft, tmp_path):
    (tmp_path / "chats.jsonl").write_bytes(json_lines(made_up_chats(100)))
    (tmp_path / "notes.txt").write_text("".join(f"Note {n}.\n" for n in range(300)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:9]), tmp_path / "more.parquet")
    spec, said = draft({}, data=(tmp_path,))
    assert "2 files: chats.jsonl, notes.txt" in said and "2 files: faq.csv, more.parquet" in said
    assert len({source.weight for source in spec.data.sources}) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data faq.csv", "with --model"),
        ("--model base", "with --data"),
        ("--model base --data absent.csv", "absent.csv does not exist"),
        ("--model ./absent --data faq.csv", "neither a folder nor a repo"),
        ("--model base --data odd.csv", "Frage, Antwort: set data.column, and for questions"),
        ("--model base --data faq.csv --spec own.toml", "did you mean training.learning_rate"),
        ("--model base --data faq.csv --dir taken", "would overwrite"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(draft, tmp_path, capsys, arguments, cause):
    (tmp_path / "odd.csv").write_text("Frage,Antwort\nWarum?,Darum.\n")
    (tmp_path / "own.toml").write_text("[training]\nlearningrate = 1\n")
    (tmp_path / "taken/model").mkdir(parents=True)
    status, _, error = in_process(capsys, "launch", *arguments.split())
    assert status == 78 and cause in error and not list(tmp_path.glob("*/devnet"))


def test_the_chain_waits_for_the_owner_always_and_for_a_partner_a_while():
    now = [0]
    gate = Attendance(60, lambda: now[0])
    gate.expect([], newcomers=2)
    gate.is_held = False

    def goes_on(at, *connected):
        now[0] = at
        gate.note(connected)
        return gate.may_make_block()

    assert not goes_on(1, "", "a") and goes_on(61, "", "a")  # The second has not come in time.
    assert goes_on(70, "", "a", "b") and not goes_on(80, "", "b") and not goes_on(139, "", "b")
    assert gate.missed == {"a"} and goes_on(141, "", "b")
    assert not goes_on(150, "b") and not goes_on(9999, "b")
    gate.dismiss()
    assert goes_on(9999, "b")
