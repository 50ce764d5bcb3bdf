"""What is peculiar to LFM3 and Falcon-H1. The tests of every family have the rest."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file
from test_engine import EXACT, GREEDY, engine

from support.gguf_files import tokenizer_keys, write_file
from support.models import FALCON, completion_error, edit_config, rename, token_ids
from warmstate import StartupError
from warmstate.runtime.models.families.falcon_h1 import MULTIPLIER_COUNTS
from warmstate.runtime.models.opening import open_model

GGUF_NAMES = {"model.layers": "blk", "model.embed_tokens": "token_embd", "model.embedding_norm": "output_norm"}
GGUF_NAMES |= {"post_operator_norm": "post_attention_norm", "post_ffn": "post_ffw", "operator_norm": "attn_norm"}
GGUF_NAMES |= {"self_attn.o_proj": "attn_output", **{f"self_attn.{x}_proj": f"attn_{x}" for x in (*"qkv", "gate")}}
GGUF_NAMES |= {"self_attn.": "attn_", "conv.conv": "shortconv.conv", ".conv.in": ".shortconv.in"}
GGUF_NAMES |= {".conv.out": ".shortconv.out", "feed_forward.": "ffn_", "w1": "gate", "w3": "up", "w2": "down"}
GGUF_KEYS = {
    "block_count": 4,
    "context_length": 2048,
    "embedding_length": 96,
    "feed_forward_length": 160,
    "attention.head_count": 6,
    "attention.head_count_kv": [2, 0, 2, 2],
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": 21,
    "attention.sliding_window_pattern": [True, False, False, True],
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
    "shortconv.l_cache": 7,
}


def test_sliding_layers_have_no_pages(model):
    dims = open_model(str(model("lfm3"))).dims
    assert {field.name: layers for field, layers in dims.cache_fields("token").items()} == {"kv": 1}
    assert {field.name: layers for field, layers in dims.cache_fields("slot").items()} == {"window": 2, "conv": 1}


def test_a_partial_rope_that_engines_read_in_two_ways_is_refused_until_one_is_chosen(model, tmp_path):
    full = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    ropes = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 10000}}
    published = edit_config(shutil.copytree(model("lfm3"), tmp_path / "copy"), rope_parameters=ropes)
    with pytest.raises(StartupError, match=r"partial_rotary_factor.*'proportional'.*--hf-overrides"):
        open_model(str(published))
    chosen = {"rope_parameters": {"full_attention": {"rope_type": "proportional"}}}
    assert open_model(str(published), None, chosen).ropes == open_model(str(model("lfm3"))).ropes


@pytest.mark.parametrize("name", ["lfm3", "falcon"])
def test_fp8_pages_change_only_the_rounding_and_a_hit_no_bit(model, name):
    llm, prompt = engine(model(name), kv_cache_dtype="fp8"), token_ids(70)
    cold, warm = (llm.generate([prompt], GREEDY)[0] for _ in range(2))
    assert llm._engine.worker.info.warnings == [] and warm.cached_tokens and warm.logprobs == cold.logprobs
    assert EXACT < completion_error(model(name), cold) < 0.5


def test_no_multiplier_of_the_tested_falcon_can_stand_in_for_another():
    values = [FALCON[key] if count > 1 else [FALCON[key]] for key, count in MULTIPLIER_COUNTS.items()]
    assert len({value for own in values for value in own} - {1}) == 14


def write_lfm3_gguf(folder, source, changes):
    """As llama.cpp's converter writes it, in float32."""
    tensors = {name: t.float().squeeze().numpy() for name, t in load_file(source / "model.safetensors").items()}
    tensors = rename(tensors, *GGUF_NAMES.items()) | {"rope_freqs.weight": np.float32([1] * 8 + [1e30] * 8)}
    keys = {f"lfm3.{key}": value for key, value in (GGUF_KEYS | changes).items()} | tokenizer_keys(source)
    return write_file(folder / "model.gguf", "lfm3", keys, tensors)


def test_an_lfm3_gguf_file_matches_transformers_and_one_that_is_not_causal_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    [reply] = engine(write_lfm3_gguf(tmp_path, model("lfm3"), {})).generate([token_ids(50)], GREEDY)
    assert completion_error(model("lfm3"), reply) < EXACT
    with pytest.raises(StartupError, match="is_causal=False"):
        open_model(str(write_lfm3_gguf(tmp_path, model("lfm3"), {"attention.causal": False})))
