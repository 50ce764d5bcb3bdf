"""LFM3: gated short convolutions between layers of full and of sliding attention, with norms on both sides."""

from dataclasses import replace
from typing import Any

from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    ATTENTION,
    SLIDING,
    UnsupportedConfig,
    attention_dims,
    layer_types,
    require,
)
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.short_conv import ShortConvSpec
from warmstate.runtime.models.mixers.sliding_attention import SlidingAttentionSpec
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names

RENAMES = (("self_attn.gate_proj.", "self_attn.g_proj."),)


def describe(config: Any) -> Dims:
    require(config, conv_bias=False)
    _refuse_ambiguous_rope(config)
    hidden = config.hidden_size
    mlp = MlpSpec(hidden, config.intermediate_size, up_names=("w1", "w3"), down_name="w2")
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, "conv", SLIDING)):
        at, name = f"model.layers.{depth}", "conv" if layer_type == "conv" else "self_attn"
        for mixer, module, role in (_operator(config, layer_type), name, "operator"), (mlp, "feed_forward", "ffn"):
            post_norm = f"{at}.post_{role}_norm" if config.use_sandwich_norm else None
            blocks.append(BlockSpec(mixer, f"{at}.{module}", f"{at}.{role}_norm", post_norm))
    final_norm = "model.embedding_norm"
    return Dims(config.vocab_size, hidden, tuple(blocks), config.norm_eps, final_norm=final_norm, renames=RENAMES)


def _operator(config: Any, layer_type: str) -> MixerSpec:
    hidden = config.hidden_size
    if layer_type == "conv":
        return ShortConvSpec(hidden, channels=hidden, conv_kernel=config.conv_L_cache)
    dims = attention_dims(config, qk_norm=True)
    dims = replace(dims, rotary_dim=dims.head_dim, head_gate=config.use_attention_gate)
    attention = AttentionSpec(hidden, dims, layer_type=layer_type)
    if layer_type == ATTENTION:
        return attention
    if (config.sliding_window or 0) < 1:
        raise UnsupportedConfig(f"a {SLIDING} layer with sliding_window={config.sliding_window}", "positive windows")
    return SlidingAttentionSpec(attention, config.sliding_window)


def _refuse_ambiguous_rope(config: Any) -> None:
    """Under the type "default", transformers ignores a partial factor, and llama.cpp's converter obeys it."""
    for rope in filter(None, map(config.rope_parameters.get, (ATTENTION, SLIDING))):
        if rope["rope_type"] == "default" and rope.get("partial_rotary_factor", 1) != 1:
            served = "rope_type 'proportional', as llama.cpp does, or no factor, as transformers does: set one"
            raise UnsupportedConfig("rope_type 'default' with a partial_rotary_factor", f"{served} in --hf-overrides")


def _gguf_config(keys: Keys) -> Json:
    config = gguf.decoder_config(keys, "norm_eps")
    kinds = zip(gguf.layer_types(keys, "conv"), keys.by_layer("attention.sliding_window_pattern"), strict=True)
    sliding_rope = {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]}
    return config | {
        "layer_types": [SLIDING if is_sliding else kind for kind, is_sliding in kinds],
        "rope_parameters": {ATTENTION: config["rope_parameters"], SLIDING: sliding_rope},
        "sliding_window": keys["attention.sliding_window"],
        "conv_L_cache": keys["shortconv.l_cache"],
        "intermediate_size": keys["feed_forward_length"],
        "use_sandwich_norm": bool(keys.shape(0, "post_attention_norm.weight")),
        "use_attention_gate": any(keys.shape(depth, "attn_gate.weight") for depth in range(keys.layers)),
    }


def _gguf_layer(config: Json, depth: int) -> Names:
    return {
        "attn_norm": "operator_norm",
        "post_attention_norm": "post_operator_norm",
        "ffn_norm": "ffn_norm",
        "post_ffw_norm": "post_ffn_norm",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
        **gguf.attention(config),
        **gguf.QK_NORMS,
        "attn_gate": "self_attn.g_proj",
        **gguf.mlp("feed_forward", names=("w1", "w3", "w2")),
    }


GGUF = [Architecture("lfm3", "lfm3", _gguf_config, _gguf_layer, gguf.OUTSIDE | {"output_norm": "model.embedding_norm"})]
