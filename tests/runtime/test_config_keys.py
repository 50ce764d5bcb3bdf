"""A config key that would change the forward is read, or refused by name. One that would not is let be."""

import ast
import inspect
import json
import re
import sys
from pathlib import Path

import pytest
import transformers
from transformers import AutoConfig, PreTrainedConfig

from warmstate.runtime.models.configs import read_spec
from warmstate.runtime.models.families import FAMILIES
from warmstate.runtime.models.families.config import UnsupportedConfig
from warmstate.runtime.models.unread_keys import FEATURES, MULTIPLIERS, ROPE_KEYS
from warmstate.runtime.models.vision.describing import WITH_TOWERS, from_configs
from warmstate.runtime.protocol.errors import StartupError

# transformers' models read these, and we need not.
HARMLESS = {
    *("attention_dropout", "pad_token_id", "router_aux_loss_coef", "initializer_range"),  # for training
    *("_attn_implementation", "chunk_size", "mamba_chunk_size", "use_mamba_kernels", "num_logits_to_keep"),  # how
    *("num_hidden_layers", "get_text_config", "_rope_type_labels"),  # a config checks the first against its layer types
    "video_token_id",  # we take no video
}
HASHING = {"seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"}  # their results are among the weights
HARMLESS_IN = {
    # For a new model's weights.
    "nemotron_h": {"time_step_min", "time_step_max"},
    "olmo_hybrid": {"linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max", "linear_dt_init_floor"},
    # The config fixes these, or checks them against keys that we read. Latent attention has keys for each head.
    "bailing_hybrid": {"head_dim", "limit_after_act", "num_key_value_heads"},
    "falcon_h1": {"layer_types", "mamba_d_ssm", "mamba_expand"},
    "granitemoehybrid": {"mamba_expand"},
    "kimi_linear": {"num_key_value_heads"},
    "qwen3": {"sliding_window"},  # for sliding layers, which are refused
    "qwen4": {"indexer_kv_heads"},
    "qwen4_exp": {"indexer_kv_heads", *HASHING},
    "qwen4_moe": {"indexer_kv_heads", *HASHING},
}
NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 1}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# What transformers' defaults need, to have every kind of layer.
COMPLETE = {
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "rope",
    },
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen3_next": {"mlp_only_layers": [0]},
    "qwen4_exp": NGRAMS | INDEXER,
    "qwen4_moe": NGRAMS,
}


def describe(tmp_path, family, **changes):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | COMPLETE.get(family, {}) | changes))
    return read_spec(tmp_path / "config.json", family)


def modeling_source(family):
    return (Path(transformers.__file__).parent / "models" / family / f"modeling_{family}.py").read_text()


def keys_in(node):
    """The attributes that this code reads from anything named config, other than to fill a new model's weights."""
    if isinstance(node, ast.FunctionDef) and node.name == "_init_weights":
        return
    if isinstance(node, ast.Attribute) and is_config(node.value):
        yield node.attr
    if (
        isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("getattr", "hasattr")
        and is_config(node.args[0])
    ):
        yield getattr(node.args[1], "value", ast.unparse(node))
    for child in ast.iter_child_nodes(node):
        yield from keys_in(child)


def is_config(node):
    return getattr(node, "id", getattr(node, "attr", "")).endswith("config")


@pytest.fixture
def our_reads(monkeypatch):
    """Collects the attributes that our own code reads from configs, under each of their names."""
    keys, getattribute = set(), PreTrainedConfig.__getattribute__

    def spy(config, key):
        if sys._getframe(1).f_globals["__name__"].startswith("warmstate."):
            keys.add(key)
            keys.update(*(names for names in type(config).attribute_map.items() if key in names))
        return getattribute(config, key)

    monkeypatch.setattr(PreTrainedConfig, "__getattribute__", spy)
    return keys


@pytest.mark.parametrize("family", FAMILIES)
def test_we_read_each_key_that_transformers_model_reads(tmp_path, our_reads, family):
    describe(tmp_path, family)
    if family in WITH_TOWERS:
        width = AutoConfig.for_model(family).text_config.hidden_size
        from_configs({"model_type": family, "vision_config": {"out_hidden_size": width}}, {})
    theirs = set(keys_in(ast.parse(modeling_source(family))))
    assert "hidden_size" in theirs
    assert theirs - our_reads - HARMLESS - HARMLESS_IN.get(family, set()) == set()


def test_we_know_each_key_that_transformers_reads_in_ropes_parameters():
    sources = [inspect.getsource(transformers.modeling_rope_utils), *map(modeling_source, FAMILIES)]
    theirs = set(re.findall(r'rope_parameters\w*(?:\[\w+\])?(?:\[|\.get\()"(\w+)"', "".join(sources)))
    assert "beta_fast" in theirs and theirs <= ROPE_KEYS


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_only_other_code_reads_is_refused_by_name(tmp_path, our_reads, family):
    describe(tmp_path, family)
    changes = {key: 2 for key in [*FEATURES, *MULTIPLIERS, "sliding_window"] if key not in our_reads}
    changes.pop("use_sliding_window")  # Qwen3's config makes layer types of it
    for key, value in (changes | {"per_layer_config": {"0": {"hidden_size": 8}}}).items():
        if family == "qwen3" and key == "sliding_window":  # that is off without use_sliding_window
            continue
        with pytest.raises(StartupError, match=key):
            describe(tmp_path, family, **{key: value})


@pytest.mark.parametrize("family", FAMILIES)
def test_stray_keys_that_change_nothing_are_let_be(tmp_path, family):
    strays = {"unsloth_version": "2026.1", "unsloth_fixed": True, "is_llama_config": True, "rope_interleaved": False}
    strays |= {"auto_map": {"AutoConfig": "own.Config"}, "use_sliding_window": False, "max_window_layers": 28}
    strays |= {"final_logit_softcapping": None, "logit_scale": 1.0, "pretraining_tp": 2, "per_layer_config": None}
    assert describe(tmp_path, family, **strays).dims == describe(tmp_path, family).dims


def test_a_partial_rope_is_refused_where_transformers_would_ignore_it(tmp_path):
    mended = {"bailing_hybrid", "lfm3"}  # their published configs mean something else by it
    for family in FAMILIES.keys() - mended:
        if describe(tmp_path, family).ropes and "partial_rotary_factor" not in modeling_source(family):
            with pytest.raises(StartupError, match="partial_rotary_factor"):
                describe(tmp_path, family, partial_rotary_factor=0.5)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"rope_scaling": YARN | {"alpha": 1000.0}}, "rope_parameters.alpha=1000.0"),
        ("qwen3_5", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3", {"rope_parameters": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen4", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_next", {"use_sliding_window": True}, "use_sliding_window"),
        ("lfm2", {"theta": 5.0}, "theta=5.0"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
    ],
)
def test_keys_of_rope_and_of_one_familys_published_configs(tmp_path, family, changes, named):
    with pytest.raises(StartupError, match=named):
        describe(tmp_path, family, **changes)


def test_what_is_off_or_was_overridden_is_no_fault(tmp_path):
    plain = describe(tmp_path, "llama", rope_scaling=YARN)
    strays = {"finetuned": True, "extrapolation_factor": 1.0, "alpha": None}
    off = {"sliding_window": 512, "use_sliding_window": False}
    assert describe(tmp_path, "llama", rope_scaling=YARN | strays, **off).ropes == plain.ropes
    with pytest.raises(StartupError, match="--hf-overrides can set it to null"):
        describe(tmp_path, "llama", sliding_window=512)
    assert read_spec(tmp_path / "config.json", "llama", {"sliding_window": None}).dims == plain.dims


def test_a_tower_needs_interleaved_positions():
    text = {"rope_parameters": {"rope_type": "default", "mrope_interleaved": False}, "hidden_size": 3584}
    with pytest.raises(UnsupportedConfig, match="mrope_interleaved"):
        from_configs({"model_type": "qwen3_5", "text_config": text}, {})
