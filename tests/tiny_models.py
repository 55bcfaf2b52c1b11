"""Tiny models of several architectures, and runs and exports that are made of them."""

import numpy as np
import torch
import transformers

from node.exchange.state import State
from node.protocol.head import Head
from node.protocol.spec import LoraSpec, ModelSpec
from node.rehearsal import reference
from node.results import export
from node.runs.genesis import create
from node.store import checkpoint
from node.training import fresh
from tests.support import key

TOKENS = torch.arange(60, 100)[None]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
}
CONFIGS = {
    "llama": LLAMA,
    "gpt2": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2},
    "gemma2": LLAMA | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 8},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 3},
}


def save_model(folder, config=LLAMA, vocab_size=256, **changes):
    """A pretrained model with the byte tokenizer, as stock transformers writes it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        **config | changes, vocab_size=vocab_size, bos_token_id=None, eos_token_id=None
    )
    (module := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    fresh.load_tokenizer(ModelSpec(config={})).save_pretrained(folder)
    return module.eval()


def start_run(folder, modules=None, data=None, shard_mb=2000, **model):
    """Makes `folder`/genesis. With `modules`, it is a LoRA run."""
    (folder / "genesis").mkdir(parents=True)
    (folder / "text.txt").write_text("".join(f"Line {n} of the text.\n" for n in range(600)))
    sizes = {"held_out": 2, "sequence_length": 32}
    recipe = reference.recipe(data or folder / "text.txt", [key("v").hotkey], 1, 0, data=sizes)
    lora = None if modules is None else LoraSpec(rank=2, alpha=4, modules=tuple(modules))
    named = {name: value if name == "config" else str(value) for name, value in model.items()}
    changes = {"model": ModelSpec(**named), "lora": lora, "shard_mb": shard_mb}
    return create(recipe.model_copy(update=changes), "a/b", folder / "genesis")


def finish_run(folder, made, weights=None, dtype="float32"):
    """Makes `folder`/checkpoint and `folder`/export, by default with every weight moved."""
    if weights is None:
        noise = np.random.default_rng(0).normal(0, 0.1, made.state.layout.size)
        weights = made.state.weights + noise.astype(np.float32)
    made.model.set_weights(weights)
    last, state = folder / "checkpoint", State.at_rest(made.state.layout, weights)
    checkpoint.write_state(last, folder / "genesis", Head(made.run), state)
    base = folder / "genesis/base" if made.run.spec.lora else last
    export.write_model(made.run, last, base, folder / "export", dtype)
    return folder / "export"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def logits(module):
    return module.eval()(input_ids=TOKENS, use_cache=False).logits.float()


def assert_same_logits(one, other):
    torch.testing.assert_close(logits(one), logits(other), atol=1e-4, rtol=0)
