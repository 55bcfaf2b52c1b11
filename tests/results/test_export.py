"""The export is the model that was trained, and a chat model stops."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from node.data.tokens import byte_tokenizer
from node.protocol.errors import ConfigError, Malformed
from node.protocol.run import Run
from node.publishing.archive import read_genesis
from node.results import description
from node.runs.genesis import describe_anew
from node.store import checkpoint
from node.store.weights import PARTS
from node.training import plain
from tests.data.samples import all_bytes, json_lines, made_up_chats
from tests.stored.reopening import unpack
from tests.support import in_process
from tests.tiny_models import (
    CONFIGS,
    LLAMA,
    assert_same_logits,
    finish_run,
    load,
    logits,
    save_model,
    start_run,
)

ADAPTED = {
    "llama": ["q_proj", "lm_head"],
    "gpt2": ["c_attn", "wte", "lm_head"],
    "gemma2": ["v_proj", "embed_tokens"],
    "qwen2": ["down_proj"],
    "mixtral": ["q_proj", "w1", "w2", "w3", "gate", "lm_head"],
}
QUESTION = [{"role": "user", "content": "Hi"}]
ANSWER = [{"role": "assistant", "content": "Yes"}]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_export_has_the_trained_models_logits(tmp_path, name, tied, lora):
    saved = save_model(tmp_path / "model", CONFIGS[name], tie_word_embeddings=tied)
    made = start_run(tmp_path, ADAPTED[name] if lora else None, pretrained=tmp_path / "model")
    assert_same_logits(made.model.module, saved)
    exported, last = load(finish_run(tmp_path, made)), tmp_path / "checkpoint"
    assert (logits(exported) - logits(saved)).abs().max() > 0.01
    assert_same_logits(exported, made.model.module)
    assert_same_logits(
        exported, peft.PeftModel.from_pretrained(saved, last) if lora else load(last)
    )
    assert exported.config.tie_word_embeddings == (tied and (not lora or name == "qwen2"))


def test_adapters_on_a_tied_head_start_the_next_run(tmp_path):
    save_model(tmp_path / "model", tie_word_embeddings=True)
    first = start_run(tmp_path, ["lm_head"], pretrained=tmp_path / "model")
    finish_run(tmp_path, first)
    (tmp_path / "genesis/base").rename(tmp_path / "checkpoint/base")
    second = start_run(tmp_path / "next", pretrained=tmp_path / "checkpoint")
    assert_same_logits(second.model.module, first.model.module)


def test_a_merge_that_changes_the_model_is_refused(tmp_path, monkeypatch):
    save_model(tmp_path / "model")
    made = start_run(tmp_path, ["q_proj"], pretrained=tmp_path / "model")
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(ConfigError, match="merging the adapters gives another model"):
        finish_run(tmp_path, made)


@pytest.mark.parametrize("dtype", plain.TOLERANCES)
def test_an_export_that_is_another_model_fails_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, dtype
):
    start_run(tmp_path, config=LLAMA)
    command = "export", tmp_path / "genesis", "--dtype", dtype, "--out"
    assert in_process(capsys, *command, tmp_path / "good")[0] == 0
    assert load(tmp_path / "good").dtype == getattr(torch, dtype)

    def lose_a_setting(config):
        return config | {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}

    monkeypatch.setattr(description, "with_old_keys", lose_a_setting)
    status, _, said = in_process(capsys, *command, tmp_path / "outs/bad")
    assert status and "the written model is not the trained one" in said
    assert not any((tmp_path / "outs").iterdir())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_a_mixture_of_experts_is_no_failure(tmp_path, dtype):
    made = start_run(tmp_path, config=CONFIGS["mixtral"])
    exported = load(finish_run(tmp_path, made, dtype=dtype))
    expected = made.model.module.to(exported.dtype).state_dict()
    torch.testing.assert_close(exported.state_dict(), expected, atol=0, rtol=0)


def test_activations_that_float16_cannot_hold_are_refused(tmp_path):
    made = start_run(tmp_path, config=LLAMA)
    weights = made.state.weights.copy()
    for name, view in made.state.layout.views(weights).items():
        view *= 200 if ".0.mlp." in name else 1
    with pytest.raises(ConfigError, match="overflow in float16"):
        finish_run(tmp_path, made, weights, "float16")


def test_experts_are_stored_under_their_usual_names_and_the_run_pins_how_they_join(tmp_path):
    config = CONFIGS["mixtral"] | {"hidden_size": 64, "intermediate_size": 512}
    saved = save_model(tmp_path / "model", config)
    made = start_run(tmp_path, shard_mb=1, pretrained=tmp_path / "model")
    genesis, files = tmp_path / "genesis", made.run.spec.genesis.weights
    stored = {name: t for file in files for name, t in load_file(genesis / file).items()}
    np.testing.assert_equal(stored, load_file(tmp_path / "model/model.safetensors"))
    assert len(files) > 1 and read_genesis(genesis, made.run.id)[1].digest == made.state.digest
    assert_same_logits(load(genesis), saved)

    # With two experts swapped in both the names and the table, nodes would read the same state.
    def swap(text):
        return text.replace("s.0.w", "s.x.w").replace("s.1.w", "s.0.w").replace("s.x.w", "s.1.w")

    for file in (genesis / name for name in files):
        with safe_open(file, "numpy") as opened:
            notes = opened.metadata()
        tensors = {swap(name): tensor for name, tensor in load_file(file).items()}
        save_file(tensors, file, notes | {PARTS: swap(notes[PARTS])})
    with pytest.raises(Malformed, match="does not hold the run's tensors"):
        read_genesis(genesis, made.run.id)
    save_file({}, genesis / files[1])
    with pytest.raises(Malformed, match="does not hold the parts"):
        read_genesis(genesis, made.run.id)


def save_tokenizer(folder, template, **named):
    """Bytes, and then <end>, <call> and <next> as 256, 257 and 258."""
    stock = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **named)
    stock.add_tokens(["<end>", "<call>", "<next>"], special_tokens=True)
    stock.chat_template = template
    stock.save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize(("own_template", "end"), [(False, 255), (True, 256)])
def test_a_model_that_got_chats_only_after_genesis_stops(tmp_path, own_template, end):
    template = "{% for m in messages %}{{ m.content }}<end>\n{% endfor %}"
    folder = save_tokenizer(tmp_path / "tokenizer", template, eos_token="<|endoftext|>")
    made = start_run(tmp_path, config=LLAMA, tokenizer=folder if own_template else "bytes")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "genesis")
    chat = stock.apply_chat_template(QUESTION + ANSWER, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(made.model.module.parameters(), 0.02)
    for _ in range(60):
        made.model.module(chat, labels=chat).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for folder in finish_run(tmp_path, made, made.model.weights()), tmp_path / "checkpoint":
        stock = transformers.AutoTokenizer.from_pretrained(folder)
        asked = stock.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
        said = load(folder).generate(**asked)[0, asked.input_ids.shape[1] :]
        assert said.tolist() == [*b"Yes", end]


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("{{ m.content }}<end>\n<next>", [255, 256]),
        (
            "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<call>"
            "{% else %}{{ m.content }} <end>{% endif %}",
            [255, 256, 257],
        ),
        ("{{ raise_exception('No') }}", 255),
    ],
)
def test_the_tokens_that_end_an_answer_or_a_call_are_stop_tokens(tmp_path, turn, stops):
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    folder = save_tokenizer(tmp_path / "tokenizer", template, eos_token="<|endoftext|>")
    start_run(tmp_path, config=LLAMA, tokenizer=folder)
    assert load(tmp_path / "genesis").generation_config.eos_token_id == stops


def test_chats_need_a_tokenizer_with_an_end_token(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", None)
    (chats := tmp_path / "chats.jsonl").write_bytes(json_lines(made_up_chats(300, 1)))
    with pytest.raises(ConfigError, match="the tokenizer has no eos_token"):
        start_run(tmp_path, data=chats, config=LLAMA, tokenizer=folder)
    start_run(tmp_path / "text", config=LLAMA, tokenizer=folder)


def test_a_tokenizer_that_transformers_would_change_beside_the_model_is_refused(tmp_path):
    whole = json.loads(byte_tokenizer().to_str())
    whole["model"]["vocab"]["12"], whole["model"]["merges"] = 256, [["1", "2"]]
    (file := tmp_path / "merging.json").write_text(json.dumps(whole))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(file)).save_pretrained(tmp_path / "t")
    with pytest.raises(ConfigError, match="as a Qwen2Tokenizer"):
        start_run(tmp_path, config=CONFIGS["qwen2"], tokenizer=tmp_path / "t")


def test_a_run_from_a_model_with_the_earlier_byte_tokenizer_gets_the_end_token(tmp_path):
    save_model(model := tmp_path / "model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=all_bytes()).save_pretrained(model)
    assert start_run(tmp_path, pretrained=model).run.spec.genesis.separator == 255


@pytest.mark.parametrize("name", ["release_1/2bit", "release_2/lora"])
def test_an_earlier_runs_description_becomes_what_genesis_writes(tmp_path, name):
    old = unpack(name, tmp_path) / "nodes/0/genesis"
    run = checkpoint.read_run(old)
    pinned = describe_anew(old, run.spec.genesis)
    assert describe_anew(old, pinned) == pinned and pinned.separator == 255
    assert {"generation_config.json", "chat_template.jinja"} < pinned.files.keys()
    new = Run(run.spec.model_copy(update={"genesis": pinned}), run.id, run.raw)
    checkpoint.check_pinned(old, new)
    checkpoint.check_base(old, new)

    start_run(today := tmp_path / "today", config=LLAMA)
    for file in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        assert (old / file).read_text() == (today / "genesis" / file).read_text()
    assert transformers.GenerationConfig.from_pretrained(old).eos_token_id == 255
