"""Small data files, and a tokenizer with a chat template, for the tests of data."""

import csv
import io
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import transformers

from node.data.groups import File
from node.data.masks import ids_of, is_first
from node.data.opening import DataAccess
from node.data.pinning import pin
from node.data.report import spans
from node.data.tokens import Tokenizer, byte_tokenizer
from node.protocol.spec import DataSpec
from tests.support import STDLIB

START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = [word for word in (STDLIB / "argparse.py").read_text().split() if word.isalpha()]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows, **dialect):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def parquet(rows, group=7):
    out = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, group)
    return out.getvalue().to_pybytes()


def chat(*turns):
    """The user speaks first."""
    roles = ("user", "assistant") * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def made_up_chats(count, words=3):
    draws = random.Random(0)
    return [
        {"messages": chat(*(" ".join(draws.choices(WORDS, k=k)) for k in (2, words)))}
        for _ in range(count)
    ]


def all_bytes():
    """The byte tokenizer of releases 1 and 2, in which 255 is a byte like any other."""
    whole = json.loads(byte_tokenizer().to_str().replace("<|endoftext|>", "ÿ"))
    return tokenizers.Tokenizer.from_str(json.dumps(whole | {"added_tokens": []}))


def save_chat_tokenizer(folder, template=CHATML, more=()):
    """Bytes, then <|endoftext|> as 256, and the two tokens that open and end a turn."""
    stock = transformers.PreTrainedTokenizerFast(tokenizer_object=all_bytes())
    stock.add_special_tokens({"eos_token": "<|endoftext|>"})
    stock.add_tokens([START, END, *more], special_tokens=True)
    stock.chat_template = template
    stock.save_pretrained(folder)
    return Tokenizer(folder, stock.eos_token_id)


def pinned(tokenizer=None, hub=None, **settings):
    spec = DataSpec(**{"sequence_length": 16, "held_out": 8} | settings)
    return pin(spec, tokenizer or Tokenizer(None), DataAccess(None, lambda *_: hub))


def learned(tokenizer, tokens):
    return [span.text for span in spans(tokens.astype(np.int32), tokenizer) if span.learned]


def documents_of(batch):
    """The stretches of a batch that see only themselves, without the gaps."""
    parts = (part for row in batch for part in np.split(row, np.flatnonzero(is_first(row))))
    return [part for part in parts if (part[1:] >= 0).any()]


def texts_of(batch, tokenizer=None):
    tokenizer = tokenizer or Tokenizer(None)
    return [tokenizer.decode(ids_of(part).tolist()) for part in documents_of(batch)]


def trained(corpus):
    return corpus.batch(range(len(corpus)))


class Repo:
    """A data set on the Hub, in memory, which notes each range that is read."""

    def __init__(self, files):
        self.contents, self.reads = files, []

    def commit(self):
        return "c" * 40

    def files(self):
        return [File(name, len(raw), "") for name, raw in self.contents.items()]

    def read(self, name, start, size):
        self.reads.append((name, start, size))
        return self.contents[name][start : start + size]
