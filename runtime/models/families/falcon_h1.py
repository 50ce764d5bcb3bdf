"""Falcon-H1: Mamba-2 beside attention in every layer, with fourteen multipliers.

No multiplier goes into a matrix, which may be quantised and may have adapters. Those inside a SiLU go into the block's
norm, and the others make up for that in the conv, the gated norm, the scores and the sums. Only dt's needs a kernel.
"""

import math
from dataclasses import replace
from typing import Any

from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    UnsupportedConfig,
    attention_dims,
    mamba2,
    require,
    require_whole_rope,
)
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.mamba2 import Mamba2Spec, Multipliers, NormPlace
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.side_by_side import SideBySideSpec
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names

SINGLE_MULTIPLIERS = ("embedding", "lm_head", "attention_in", "key", "attention_out", "ssm_in", "ssm_out")
MULTIPLIER_COUNTS = {f"{name}_multiplier": 1 for name in SINGLE_MULTIPLIERS}
MULTIPLIER_COUNTS |= {"ssm_multipliers": 5, "mlp_multipliers": 2}


def describe(config: Any) -> Dims:
    require(config, hidden_act="silu", mlp_bias=False, mamba_proj_bias=False, projectors_bias=False)
    require(config, mamba_use_mlp=True, attn_layer_indices=None)
    require_whole_rope(config)
    _require_positive_multipliers(config)
    hidden = config.hidden_size
    mlp_input, down = config.mlp_multipliers
    mixer_input, residual_scale = config.ssm_in_multiplier * config.ssm_multipliers[0], down / mlp_input
    projected = config.attention_in_multiplier / mixer_input  # what q, k and v still lack
    dims, keys = attention_dims(config), projected * config.key_multiplier
    attention = AttentionSpec(hidden, dims, scale=projected * dims.head_dim**-0.5, kv_multipliers=(keys, projected))
    mamba = _mamba(config, config.ssm_out_multiplier / residual_scale)
    attention_out = config.attention_out_multiplier / residual_scale
    mixer = SideBySideSpec(hidden, mamba, attention, ("mamba", "self_attn"), attention_out)
    mlp = MlpSpec(hidden, config.intermediate_size)
    blocks = []
    for at in (f"model.layers.{depth}" for depth in range(config.num_hidden_layers)):
        blocks.append(BlockSpec(mixer, at, f"{at}.input_layernorm", input_scale=mixer_input))
        blocks.append(BlockSpec(mlp, f"{at}.feed_forward", f"{at}.pre_ff_layernorm", input_scale=mlp_input))
    return Dims(
        config.vocab_size,
        hidden,
        tuple(blocks),
        config.rms_norm_eps,
        final_norm="model.final_layernorm",
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=residual_scale,
        logit_scale=float(config.lm_head_multiplier),
    )


def _mamba(config: Any, output_scale: float) -> Mamba2Spec:
    z, x, b, c, dt = config.ssm_multipliers
    norm: NormPlace = "before gate" if config.mamba_norm_before_gate else "after gate"
    return replace(
        mamba2(config),
        norm=norm if config.mamba_rms_norm else None,
        multipliers=Multipliers(x / z, b / z, c / z, dt / z, output_scale),
    )


def _require_positive_multipliers(config: Any) -> None:
    for key, count in MULTIPLIER_COUNTS.items():
        found = getattr(config, key)
        values = found if isinstance(found, list) else [found]
        if len(values) != count or not all(value and 0 < value < math.inf for value in values):
            raise UnsupportedConfig(f"{key}={found!r}", f"{count} positive number{'s' * (count > 1)}")


def _gguf_config(keys: Keys) -> Json:
    """A file has the multipliers in its matrices, so those of the config stay at 1."""
    return {
        **gguf.dense_config(keys),
        **gguf.mamba2_config(keys),
        "mamba_d_ssm": keys["ssm.inner_size"],
        "mamba_rms_norm": bool(keys.shape(0, "ssm_norm.weight")),
        "mamba_norm_before_gate": False,  # the file does not say, and llama.cpp always gates first
    }


def _gguf_layer(config: Json, depth: int) -> Names:
    return {
        "attn_norm": "input_layernorm",
        "ffn_norm": "pre_ff_layernorm.weight",  # it is stored with no suffix
        **gguf.mamba2("mamba"),
        **gguf.attention(config),
        **gguf.mlp("feed_forward"),
    }


_GGUF_OUTSIDE = gguf.OUTSIDE | {"output_norm": "model.final_layernorm"}
GGUF = [Architecture("falcon-h1", "falcon_h1", _gguf_config, _gguf_layer, _GGUF_OUTSIDE)]
