"""The model that a run spec names is the one that is trained, or else it is refused."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from node.protocol.errors import ConfigError
from node.protocol.spec import ModelSpec
from node.store import checkpoint
from node.training import fresh, loading
from node.training.model import LanguageModel
from tests.tiny_models import (
    CONFIGS,
    LLAMA,
    assert_same_logits,
    finish_run,
    load,
    save_model,
    start_run,
)

UP = "model.layers.1.mlp.up_proj.weight"


def edit_tensors(file, edit):
    save_file(edit(load_file(file)), file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if name not in key}


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (
            lambda t: {f"_orig_mod.{name}": value for name, value in t.items()},
            {},
            r'missing.*lm_head.weight.*unexpected.*_orig_mod.lm_head.*no name has "_orig_mod."',
        ),
        (without(UP), {}, f"missing, and so would be random: {UP}"),
        (without("lm_head"), {}, "missing, and so would be random: lm_head.weight"),
        (dict, {"num_hidden_layers": 1}, "unexpected, and so would be dropped: model.layers.1"),
        (lambda t: t | {"score.weight": torch.ones(2, 16)}, {}, "dropped: score.weight"),
        (lambda t: t | {UP: torch.ones(8, 16)}, {}, rf"{UP} \(\[8, 16\], and not \[24, 16\]\)"),
        (dict, {"tie_word_embeddings": True}, "ties lm_head.weight to model.embed_tokens.weight"),
        (dict, {"quantization_config": {"quant_method": "unheard"}}, "quantization_config"),
        (lambda t: t | {UP: t[UP].to(torch.int8)}, {}, f"{UP} in quantized form"),
        (lambda t: t | {UP: t[UP] / 0}, {}, f"infinite or NaN values in {UP}"),
    ],
)
def test_weights_that_do_not_load_whole_are_refused_by_name(tmp_path, edit, settings, cause):
    save_model(model := tmp_path / "model")
    edit_tensors(model / "model.safetensors", edit)
    edit_json(model / "config.json", **settings)
    with pytest.raises(ConfigError, match=cause):
        start_run(tmp_path, pretrained=model)
    with pytest.raises(ConfigError, match=cause):
        LanguageModel.load(model, torch.device("cpu"))


def test_a_missing_or_cut_shard_is_named(tmp_path):
    save_model(tmp_path / "whole").save_pretrained(tmp_path, max_shard_size=20_000)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=shard.name):
        loading.pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(ConfigError, match=shard.name):
        loading.pretrained(tmp_path)


@pytest.mark.parametrize("part", ["experts.2.", "experts.2.w1"])
def test_a_missing_expert_is_named(tmp_path, part):
    save_model(tmp_path, CONFIGS["mixtral"])
    edit_tensors(tmp_path / "model.safetensors", without(f"1.block_sparse_moe.{part}"))
    with pytest.raises(ConfigError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        loading.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "leftovers"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_harmless_leftovers_and_a_repeated_tied_head_load(tmp_path, name, leftovers):
    saved = save_model(model := tmp_path / "model", CONFIGS[name], tie_word_embeddings=True)
    more = {each: torch.ones(4) for each in leftovers}
    more["lm_head.weight"] = saved.lm_head.weight.detach().clone()
    edit_tensors(model / "model.safetensors", lambda tensors: tensors | more)
    made = start_run(tmp_path, pretrained=model)
    assert_same_logits(made.model.module, saved)
    assert made.run.spec.genesis.parameters == saved.num_parameters()


def test_a_run_that_began_on_a_wrongly_tied_config_is_exported_untied(tmp_path):
    save_model(tmp_path / "model")
    made = start_run(tmp_path, pretrained=tmp_path / "model")
    edit_json(tmp_path / "genesis" / checkpoint.CONFIG, tie_word_embeddings=True)
    exported = load(finish_run(tmp_path, made))
    assert not exported.config.tie_word_embeddings
    assert_same_logits(exported, made.model.module)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"num_hiden_layers": 1}, "num_hiden_layers is no setting.*to num_hidden_layers"),
        (LLAMA | {"vocab_size": 256, "tie_embeddings": True}, "to tie_word_embeddings"),
        (LLAMA | {"sliding_window": 8}, "sliding_window is no setting of a llama model"),
        (LLAMA | {"rope_parameters": {"rope_thetta": 5.0}}, "rope_parameters.rope_thetta"),
        (CONFIGS["gpt2"] | {"intermediate_size": 8}, "intermediate_size is no setting of a gpt2"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(config, cause):
    with pytest.raises(ConfigError, match=cause):
        fresh.described(ModelSpec(config=config))


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"rope_theta": 5.0, "torch_dtype": "bfloat16", "architectures": ["Llama"]},
        CONFIGS["qwen2"] | {"head_dim": 4},
        {"model_type": "gpt2", "hidden_size": 16, "num_attention_heads": 2},
        {"model_type": "gpt_neox", "rotary_pct": 0.5},
    ],
)
def test_older_names_and_undeclared_settings_are_taken(config):
    assert fresh.described(ModelSpec(config=config))["vocab_size"] == 256


def test_an_encoder_is_refused(tmp_path):
    sizes = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    with pytest.raises(ConfigError, match="sees the tokens after the one that it predicts"):
        start_run(tmp_path, config=sizes | {"model_type": "bert"})


@pytest.mark.parametrize(("name", "known"), [("llama", "q_proj"), ("mixtral", "w2")])
def test_every_name_in_lora_modules_must_match(tmp_path, name, known):
    save_model(tmp_path / "model", CONFIGS[name])
    with pytest.raises(ConfigError, match="no layer named v_prj"):
        start_run(tmp_path, [known, "k_proj", "v_prj"], pretrained=tmp_path / "model")


def save_adapters(folder, config):
    save_model(folder / "model", tie_word_embeddings=True)
    adapted = peft.get_peft_model(load(folder / "model"), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "lora")
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [61, 62]},
        {"target_modules": ["q_proj"], "use_dora": True, "use_rslora": True},
    ],
    ids=str,
)
def test_adapters_from_elsewhere_on_a_tied_model_start_a_run_as_peft_runs_them(tmp_path, settings):
    adapted = save_adapters(tmp_path, peft.LoraConfig(r=2, **settings))
    assert_same_logits(start_run(tmp_path, pretrained=tmp_path / "lora").model.module, adapted)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (without("1.self_attn.q_proj.lora_B"), r"missing.*1\.self_attn\.q_proj\.lora_B"),
        (lambda t: {f"_orig_mod.{k}": v for k, v in t.items()}, r"missing.*q_proj\.lora_A"),
        (lambda t: t | {"base_model.model.v_head.weight": torch.ones(2)}, "unexpected.*v_head"),
        (lambda t: {k: v / 0 for k, v in t.items()}, "NaN values in .*lora_A"),
    ],
)
def test_adapters_that_do_not_load_whole_are_refused_by_name(tmp_path, edit, cause):
    save_adapters(tmp_path, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    edit_tensors(tmp_path / "lora/adapter_model.safetensors", edit)
    with pytest.raises(ConfigError, match=cause):
        start_run(tmp_path, pretrained=tmp_path / "lora")


def test_adapters_that_no_weights_can_stand_for_are_refused(tmp_path):
    save_adapters(tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ConfigError, match="cannot merge the adapters"):
        start_run(tmp_path, pretrained=tmp_path / "lora")
