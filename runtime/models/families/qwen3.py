"""Qwen3, dense and MoE: Llama with a norm on each head's queries and keys."""

from collections.abc import Callable
from typing import Any

from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    attention_dims,
    layer_types,
    pre_norm_layer,
    require,
    require_whole_rope,
)
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names


def describe(config: Any) -> Dims:
    return _describe(config, lambda depth: dense_mlp(config))


def describe_moe(config: Any) -> Dims:
    require(config, sliding_window=None)
    expert = MlpSpec(config.hidden_size, config.moe_intermediate_size)
    moe = MoeSpec(config.hidden_size, config.num_experts, config.num_experts_per_tok, expert, config.norm_topk_prob)
    return _describe(config, lambda depth: moe if has_experts(config, depth) else dense_mlp(config))


def dense_mlp(config: Any) -> MlpSpec:
    return MlpSpec(config.hidden_size, config.intermediate_size)


def has_experts(config: Any, depth: int) -> bool:
    if not config.num_experts or depth in (config.mlp_only_layers or ()):
        return False
    return bool((depth + 1) % config.decoder_sparse_step == 0)


def _describe(config: Any, mlp_at: Callable[[int], MixerSpec]) -> Dims:
    require(config, hidden_act="silu", mlp_bias=False)
    require_whole_rope(config)
    attention = AttentionSpec(config.hidden_size, attention_dims(config, qk_norm=True))
    blocks = []
    for depth in range(len(layer_types(config))):
        blocks += pre_norm_layer(depth, attention, "self_attn", mlp_at(depth))
    return Dims(config.vocab_size, config.hidden_size, tuple(blocks), config.rms_norm_eps)


def gguf_moe_config(keys: Keys) -> Json:
    config = gguf.decoder_config(keys) | {
        "num_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "norm_topk_prob": True,  # the file does not say, and llama.cpp always does it
    }
    if shared := keys.get("expert_shared_feed_forward_length"):
        config["shared_expert_intermediate_size"] = shared
    return config


def _gguf_layer(config: Json, depth: int) -> Names:
    return {**gguf.NORMS, **gguf.QK_NORMS, **gguf.attention(config), **gguf.mlp(), **gguf.experts()}


GGUF = [
    Architecture("qwen3", "qwen3", gguf.dense_config, _gguf_layer, gguf.OUTSIDE),
    Architecture("qwen3moe", "qwen3_moe", gguf_moe_config, _gguf_layer, gguf.OUTSIDE),
]
