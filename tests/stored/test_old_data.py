"""Data that today's readers would cut otherwise than protocol 1 did."""

import numpy as np
import pytest

from node.data.corpus import digest_tokens
from node.data.masks import ids_of
from node.data.opening import DataAccess
from node.data.tokens import Tokenizer
from node.old_formats.data import to_measure_on
from tests.support import make_run

LINES = "".join(f"{number},row number {number}\n" for number in range(200))


def reopened(path, learned):
    """`learned` is the text of which protocol 1 made its tokens."""
    spec = make_run(data={"path": None, "sequence_length": 16, "held_out": 8}).spec
    pins = {"data": digest_tokens(np.frombuffer(learned.encode(), np.uint8))}
    spec = spec.model_copy(update={"protocol": 1, "genesis": spec.genesis.model_copy(update=pins)})
    corpus, same = to_measure_on(spec, Tokenizer(None), DataAccess(path, None))
    return [Tokenizer(None).decode(ids_of(row)) for row in corpus.held_out], same


@pytest.mark.parametrize("header", ["id,text\n", "id,body\n"])
def test_a_table_that_was_learned_as_plain_text_is_measured_as_such(tmp_path, header):
    (table := tmp_path / "rows.csv").write_text(header + LINES.replace("\n", "\n\n"))
    held_out, same = reopened(table, header + LINES)
    assert same and len(held_out) == 8 and all(text in header + LINES for text in held_out)


def test_a_folder_whose_readme_is_now_passed_over_is_said_to_give_other_tokens(tmp_path):
    (tmp_path / "README.md").write_text("About\n")
    (tmp_path / "rows.txt").write_text(LINES)
    held_out, same = reopened(tmp_path, "About\n" + LINES)
    assert not same and len(held_out) == 8
