"""A text is learned as it is written, and framed as the tokenizer frames a prompt."""

import pytest
import tokenizers
import transformers

from node.data import passages as cutting
from node.data.corpus import Stream
from node.data.masks import ids_of
from node.data.passages import passages
from node.data.tokens import Tokenizer
from tests.data.samples import WORDS, Repo, documents_of, json_lines, pinned, texts_of, trained

CODE = "# Title {}\n\nFirst.  \n \n\n\tdef f():\n\n        pass"


def saved(folder, frame="$A"):
    """Like Llama 2's, it puts a space before every text."""
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    made.normalizer = tokenizers.normalizers.Sequence(steps)
    special = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=special)
    made.train_from_iterator([*WORDS, *CODE, *"0123456789"], trainer)
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single=frame, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    stock = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token="<s>", eos_token="</s>"
    )
    stock.save_pretrained(folder)
    return stock, Tokenizer(folder, stock.eos_token_id)


def ids(tokenizer, text):
    found = (tokens for _, tokens in tokenizer.tokens(passages([text])))
    return [token for tokens in found for token in ids_of(tokens.astype("i4")).tolist()]


def test_blank_lines_and_spaces_are_kept(tmp_path):
    texts = [CODE.format(number) for number in range(200)]
    (file := tmp_path / "a.jsonl").write_bytes(json_lines({"text": text} for text in texts))
    corpus = pinned(path=str(file), sequence_length=64).corpus
    found = texts_of(corpus.held_out) + texts_of(trained(corpus))
    assert sorted(found) == sorted(f"{text}<|endoftext|>" for text in texts)


def test_a_long_text_loses_no_target_and_learns_none_twice(tmp_path):
    (file := tmp_path / "a.txt").write_text(text := "".join(f"\n{n}\n" for n in range(3000)))
    corpus = pinned(path=str(file)).corpus
    parts = documents_of(corpus.held_out) + documents_of(trained(corpus))
    assert sorted(t for part in parts for t in part[1:]) == sorted(text.encode()[1:] + b"\xff")


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "<s> $A </s>"])
def test_a_document_begins_as_a_prompt_does_and_ends_once(tmp_path, frame):
    stock, tokenizer = saved(tmp_path, frame)
    expected = stock(CODE).input_ids + [2] * (not frame.endswith("</s>"))
    assert ids(tokenizer, CODE) == expected


def test_a_text_that_is_written_with_its_frame_gets_no_second_one(tmp_path):
    found = ids(saved(tmp_path, "<s> $A")[1], "<s>the name</s>")
    assert (found.count(1), found.count(2), found[0], found[-1]) == (1, 1, 1, 2)


def test_a_text_in_several_passages_has_the_tokens_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "PASSAGE_CHARACTERS", 100)
    stock, tokenizer = saved(tmp_path, "<s> $A")
    text = "\n\n".join(" ".join(WORDS[at : at + 7]) for at in range(0, 700, 7))
    assert len(list(passages([text]))) > 20
    assert ids(tokenizer, text) == [*stock(text).input_ids, 2]


def test_a_streamed_document_is_framed_too(tmp_path):
    stock, tokenizer = saved(tmp_path, "<s> $A")
    texts = [" ".join(WORDS[at : at + 3]) + "\n\nx" for at in range(2400)]
    files = {f"{n}.jsonl": json_lines({"text": t} for t in texts[n::12]) for n in range(12)}
    data = pinned(tokenizer, Repo(files), repo="o/d", sequence_length=48, group_sequences=4)
    rows = data.corpus.assigned(Stream("r", "h", "b"), range(20))
    inner = [tuple(ids_of(part)) for row in rows for part in documents_of([row])[1:-1]]
    assert len(inner) > 20 and set(inner) <= {(*stock(text).input_ids, 2) for text in texts}
