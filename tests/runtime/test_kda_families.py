"""Kimi Linear's and Ling's config keys and GGUF files. The tests that all families share have the rest."""

import shutil

import gguf
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from benchmarks.synthetic import make_config, write_model
from support.gguf_files import tokenizer_keys, write_file
from support.models import KIMI, LING, completion_error, edit_config, rename, token_ids
from warmstate import LLM, SamplingParams
from warmstate.runtime.models.configs import read_spec
from warmstate.runtime.protocol.errors import StartupError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 0.8}


@pytest.fixture
def read(model, tmp_path):
    def read(name, **changes):
        shutil.copy(model(name) / "config.json", tmp_path)
        return read_spec(edit_config(tmp_path, **changes) / "config.json", name)

    return read


def error_of(model, folder):
    llm = LLM(model, device="cpu", dtype="float32", cache_memory="8MiB", max_model_len=256)
    [reply] = llm.generate([token_ids(90)], SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True))
    return completion_error(folder, reply)


def gguf_tensors(folder, config):
    """Does what llama.cpp's converter does, with its table of Kimi's names."""
    table, is_kimi = gguf.get_tensor_name_map(gguf.MODEL_ARCH.KIMI_LINEAR, 5), config.model_type == "kimi_linear"
    renames = [("dt_bias", "dt_proj.bias"), ("expert_bias", "e_score_correction_bias"), ("ion_bias", "ion.bias")]
    renames += [(".attention.", ".self_attn."), (".dense.", ".o_proj."), ("word_embeddings", "embed_tokens")]
    tensors = {name: t.float() for name, t in rename(load_file(folder / "model.safetensors"), *renames).items()}
    for name, tensor in tensors.items():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if ".experts.0." in name:
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(own := name.split(".")[-2], own.removesuffix("_proj"))
            each = [tensors[name.replace("experts.0", f"experts.{i}")] for i in range(config.num_experts)]
            yield f"{block}.ffn_{part}_exps.weight", torch.stack(each)
        elif "enorm" in name:
            yield f"{block}.nextn.enorm.weight", tensor
        elif "kv_b_proj" in name:
            keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).chunk(2, dim=1)
            yield from [(f"{block}.attn_k_b.weight", keys.mT), (f"{block}.attn_v_b.weight", values)]
        elif name.endswith("A_log"):
            yield f"{block}.ssm_a", -tensor.exp() if is_kimi else tensor.exp()[:, None]
        elif name.endswith((".f_proj.weight", ".g_proj.weight")):
            stored = "attn_gate" if len(tensor) == config.num_attention_heads else f"ssm_{name.split('.')[-2][0]}_a"
            yield f"{block}.{stored}.weight", tensor
        elif ".experts." not in name:
            yield table.get_name(name, try_suffixes=(".weight", ".bias")), tensor[None] if "conv1d" in name else tensor


def gguf_keys(config):
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [int(kind == "full_attention") for kind in config.layer_types],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "kda.head_dim": config.linear_head_dim,
        "leading_dense_block_count": 1,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_used_count": config.topk_group,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": config.routed_scaling_factor,
    }
    if config.model_type == "kimi_linear":
        return keys
    return keys | {
        "block_count": config.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "rope.freq_base": float(config.rope_theta),
        "kda.gate_lower_bound": config.kda_lower_bound,
        "expert_group_count": config.n_group,
        "swiglu_clamp_exp": [*map(float, config.swiglu_limits), 0.0],
        "swiglu_clamp_shexp": [*map(float, config.swiglu_limits_shared), 0.0],
    }


@pytest.mark.parametrize(("name", "architecture"), [("kimi", "kimi-linear"), ("ling", "bailingmoe3")])
def test_a_gguf_file_matches_transformers(model, tmp_path, monkeypatch, name, architecture):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    folder, config = model(name), make_config(KIMI if name == "kimi" else LING)
    keys = {f"{architecture}.{key}": value for key, value in gguf_keys(config).items()} | tokenizer_keys(folder)
    tensors = {name: tensor.contiguous().numpy() for name, tensor in gguf_tensors(folder, config)}
    assert error_of(write_file(tmp_path / "model.gguf", architecture, keys, tensors), folder) < 2e-4


def test_ling_with_its_other_settings_matches_transformers(tmp_path):
    config = LING | {"kda_safe_gate": False, "q_lora_rank": None, "norm_topk_prob": False, "num_shared_experts": 2}
    del config["partial_rotary_factor"]
    assert error_of(write_model(tmp_path, config | {"rope_scaling": YARN}), tmp_path) < 2e-4


def test_lings_published_keys_are_read_where_transformers_fails_on_them(read):
    assert read("ling", kda_lower_bound=-4).dims == read("ling").dims
    [rope] = read("ling", rope_scaling=YARN).ropes.values()
    assert len(rope.frequencies) == LING["qk_rope_head_dim"] // 2


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("kimi", "mla_use_nope", False),
        ("kimi", "mla_use_output_gate", True),
        ("kimi", "attn_res_block_size", 12),
        ("kimi", "moe_router_activation_func", "softmax"),
        ("kimi", "moe_layer_freq", 2),
        ("kimi", "hidden_act", "situ"),
        ("kimi", "linear_attn_config", {"gate_lower_bound": -5.0}),
        ("ling", "architectures", ["BailingMoeV2_5ForCausalLM"]),
        ("ling", "use_nGPT", True),
        ("ling", "use_mla_nope", True),
        ("ling", "rope_interleave", False),
        ("ling", "no_kda_lora", False),
        ("ling", "num_kv_heads_for_linear_attn", 2),
        ("ling", "gated_attention_proj_granularity_type", "element_wise"),
        ("ling", "score_function", "softmax"),
        ("ling", "kda_lower_bound", None),
        ("ling", "n_group", 5),
        ("ling", "topk_group", 0),
        ("ling", "expert_swiglu_limit_list", [0, 0, 0, -1]),
    ],
)
def test_a_key_that_we_cannot_honour_is_refused_by_name(read, name, key, value):
    with pytest.raises(StartupError, match=rf"\b{key}\b.* is not supported"):
        read(name, **{key: value})
