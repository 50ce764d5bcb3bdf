"""Kimi Linear's and Ling's config keys. The tests that all families share have their answers and their states."""

import shutil

import pytest

from benchmarks.synthetic import write_model
from support.models import LING, completion_error, edit_config, token_ids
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


def test_ling_with_its_other_settings_matches_transformers(tmp_path):
    config = LING | {"kda_safe_gate": False, "q_lora_rank": None, "norm_topk_prob": False, "num_shared_experts": 2}
    del config["partial_rotary_factor"]
    llm = LLM(
        write_model(tmp_path, config | {"rope_scaling": YARN}),
        device="cpu",
        dtype="float32",
        cache_memory="8MiB",
        max_model_len=256,
    )
    [reply] = llm.generate([token_ids(90)], SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True))
    assert completion_error(tmp_path, reply) < 2e-4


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
