"""Checkpoints and exports give the same tokens and logits under the real transformers 4.57."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from node.data.tokens import byte_tokenizer
from tests.stored.reopening import muster, unpack
from tests.tiny_models import CONFIGS, LLAMA, finish_run, save_model, start_run

VERSION_4 = Path(__file__).parents[2] / ".venv/transformers4"
SEEN = """
import torch, transformers

def seen(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = tokenizer("Grüße,  12 <tool> times!\\n", return_tensors="pt")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    return {
        "inputs": {name: value.tolist() for name, value in inputs.items()},
        "chat": tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"],
        "special": sorted(tokenizer.all_special_ids),
        "stops": model.generation_config.eos_token_id,
        "generated": model.generate(**inputs, max_new_tokens=2).tolist(),
        "logits": model(**inputs).logits[0, -4:].tolist(),
    }
"""
UNDER_4 = """
import json, sys
assert transformers.__version__ == "4.57.6"
print(json.dumps([seen(folder) for folder in sys.argv[1:]]))
"""
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
FRESH = [
    LLAMA | {"rope_parameters": YARN, "tie_word_embeddings": True},
    CONFIGS["mixtral"],
    LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 4},
    CONFIGS["gemma2"]
    | {"model_type": "gemma3_text", "rope_theta": 500.0, "rope_local_base_freq": 5.0}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 50}
    | {k: v for k, v in LLAMA.items() if k not in ("model_type", "num_key_value_heads")},
]


def save_tokenizer(folder):
    """It has a list of extra tokens, begins a text with one, and puts a space before it."""
    inner = byte_tokenizer()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token="<s>",
        eos_token="<|endoftext|>",
        add_bos_token=True,
        extra_special_tokens=["<tool>"],
    ).save_pretrained(folder)


def test_both_versions_read_the_same_from_checkpoints_and_exports(tmp_path):
    if not VERSION_4.is_dir():
        pytest.skip("needs transformers 4, which .ci/run installs")
    folders = []
    for config in FRESH:
        run = tmp_path / config["model_type"]
        folders += [finish_run(run, start_run(run, config=config)), run / "checkpoint"]

    save_model(base := tmp_path / "base", CONFIGS["mixtral"], 258, tie_word_embeddings=True)
    save_tokenizer(base)
    made = start_run(run := tmp_path / "lora", ["w1", "w3", "lm_head"], pretrained=base)
    folders.append(finish_run(run, made))
    for name in "release_1/lora", "release_2/thin":
        node = unpack(name, tmp_path / name) / "nodes/0"
        muster("export", node, "--out", out := node.parent / "export")
        folders.append(out)

    command = [sys.executable, "-c", SEEN + UNDER_4, *folders]
    environment = os.environ | {"PYTHONPATH": str(VERSION_4)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    exec(SEEN, here := {})
    for folder, old in zip(folders, json.loads(done.stdout), strict=True):
        new = here["seen"](folder)
        logits = (torch.tensor(each.pop("logits")) for each in (old, new))
        torch.testing.assert_close(*logits, atol=1e-4, rtol=0, msg=str(folder))
        assert old == new, folder
