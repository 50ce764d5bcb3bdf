"""Llama: attention and a SwiGLU MLP in every layer."""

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
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Names


def describe(config: Any) -> Dims:
    require(config, hidden_act="silu", mlp_bias=False)
    require_whole_rope(config)
    attention = AttentionSpec(config.hidden_size, attention_dims(config))
    mlp = MlpSpec(config.hidden_size, config.intermediate_size)
    blocks = []
    for depth in range(len(layer_types(config))):
        blocks += pre_norm_layer(depth, attention, "self_attn", mlp)
    return Dims(config.vocab_size, config.hidden_size, tuple(blocks), config.rms_norm_eps)


def _gguf_layer(config: Json, depth: int) -> Names:
    return {**gguf.NORMS, **gguf.attention(config, paired=True), **gguf.mlp()}


GGUF = [Architecture("llama", "llama", gguf.dense_config, _gguf_layer, gguf.OUTSIDE)]
