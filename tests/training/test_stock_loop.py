"""muster's tokens, masks, loss and gradients are those of a plain transformers loop.

That loop takes one document or chat at a time, and uses none of muster's code.
"""

import numpy as np
import pytest
import torch
import transformers

from node.data.corpus import as_batch
from node.data.masks import as_document, count_targets, ids_of
from node.protocol.errors import ConfigError
from node.protocol.spec import LoraSpec
from node.training import losses
from node.training.attention import PARTED_BY_POSITIONS
from node.training.model import LanguageModel, with_adapters
from node.training.stock_loss import require_stock_loss
from tests.data.samples import (
    WORDS,
    documents_of,
    json_lines,
    made_up_chats,
    pinned,
    save_chat_tokenizer,
    trained,
)

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 259}
USUAL = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
USUAL |= {"initializer_range": 0.3, "pad_token_id": None, "bos_token_id": 256, "eos_token_id": 256}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": USUAL,
    "gpt2": SMALL | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    "gemma2": USUAL | {"sliding_window": 8, "attn_logit_softcapping": 1.0},
    "qwen2": USUAL,
    "mixtral": USUAL | ROUTED | {"num_local_experts": 4},
}


def built(name, settings, lora=False):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    module = transformers.AutoModelForCausalLM.from_config(config)
    if lora:
        module = with_adapters(module, LoraSpec(rank=2, modules=["q_proj"] * (name == "mixtral")))
        for parameter in (each for each in module.parameters() if each.requires_grad):
            parameter.data.normal_(0, 0.05)
    return module


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Some of muster's rows, and the same documents as transformers alone makes them."""
    folder = tmp_path_factory.mktemp("rows")
    tokenizer = save_chat_tokenizer(folder / "tokenizer", TEMPLATE)
    stock = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    chats = made_up_chats(150)
    texts = [f"{n}\n\n" + " ".join(WORDS[n : n + 1 + n % 9]) for n in range(150)]
    mixed = (row for pair in zip(chats, texts, strict=True) for row in pair)
    (file := folder / "rows.jsonl").write_bytes(json_lines(mixed))
    corpus = pinned(tokenizer, path=str(file), sequence_length=160).corpus
    labels = {}
    for text in texts:
        ids = (*stock(text).input_ids, stock.eos_token_id)
        labels[ids] = list(ids)
    for row in chats:
        found = stock.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
        ids = tuple(found["input_ids"])
        labels[ids] = np.where(found["assistant_masks"], ids, -100).tolist()
    ours = documents_of(np.concatenate([corpus.held_out, trained(corpus)]))
    assert {tuple(ids_of(each)): each[1:].clip(-1).tolist() for each in ours} == {
        ids: [max(-1, label) for label in own[1:]] for ids, own in labels.items()
    }
    batch = next(b for at in range(60) if (b := corpus.batch(range(at, at + 3)))[:, -1].max() < 0)
    return batch, [(ids := tuple(ids_of(each)), labels[ids]) for each in documents_of(batch)]


def plain_loop(module, documents):
    counts = [sum(label >= 0 for label in labels[1:]) for _, labels in documents]
    total = 0.0
    for (ids, labels), count in zip(documents, counts, strict=True):
        loss = module(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        (loss * count / sum(counts)).backward()
        total += loss.item() * count / sum(counts)
    return total


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_and_the_gradients_are_the_plain_loops(rows, monkeypatch, name, tied, lora):
    (batch, documents), settings = rows, CONFIGS[name] | {"tie_word_embeddings": tied}
    assert len(documents) > 2 * len(batch)
    stock = built(name, settings | {"attn_implementation": "eager"}, lora).train()
    expected = plain_loop(stock, documents)
    for logits_at_once in (1 << 25, 259 * 64):
        monkeypatch.setattr(losses, "CHUNK_LOGITS", logits_at_once)
        model = LanguageModel(built(name, settings, lora).train())
        (loss := model.total_loss(batch) / count_targets(batch)).backward()
        assert loss.item() == pytest.approx(expected, rel=1e-5)
        for ours, theirs in zip(model.module.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-5, rtol=1e-3)


OTHERS = {
    "bloom": SMALL,
    "opt": SMALL | {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 259, "state_size": 4},
}
EXPERTS = ROUTED | {"num_experts": 4, "num_local_experts": 4, "moe_intermediate_size": 16}


@pytest.mark.parametrize("name", [*PARTED_BY_POSITIONS, *OTHERS])
def test_no_architecture_lets_a_document_see_another(name):
    settings = OTHERS.get(name) or CONFIGS.get(name) or USUAL | (EXPERTS if "moe" in name else {})
    model = LanguageModel(built(name, settings))
    parts = np.split(np.random.default_rng(0).integers(255, size=40, dtype=np.uint32), [7, 20, 31])
    batch = as_batch(np.concatenate(list(map(as_document, parts)))).reshape(2, 20)
    alone = [model.losses(as_batch(part)[None])[0] for part in parts]
    expected = [[*alone[at], 0, *alone[at + 1]] for at in (0, 2)]
    np.testing.assert_allclose(model.losses(batch), expected, atol=1e-4)
    require_stock_loss(model)


def test_a_loss_term_that_muster_lacks_is_refused():
    hybrid = {"mamba_n_heads": 4, "mamba_d_state": 4, "attn_layer_indices": [1]}
    model = LanguageModel(built("bamba", USUAL | hybrid | {"z_loss_coefficient": 0.001}))
    with pytest.raises(ConfigError, match="set z_loss_coefficient to 0"):
        require_stock_loss(model)
