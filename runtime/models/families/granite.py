"""Granite 4.0, dense and MoE: Mamba-2 and attention, with four multipliers."""

import math
from typing import Any

from warmstate.runtime.models.families.config import LINEAR, attention_dims, layer_types, require, require_groups
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.mamba2 import Mamba2Spec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec
from warmstate.runtime.models.spec import BlockSpec, Dims

RENAMES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.router.layer.", "block_sparse_moe.router."),
)


def describe(config: Any) -> Dims:
    require(config, hidden_act="silu", mamba_proj_bias=False, normalization_function="rmsnorm")
    dims = attention_dims(config, rope=config.position_embedding_type == "rope")
    attention = AttentionSpec(config.hidden_size, dims, scale=float(config.attention_multiplier))
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, LINEAR)):
        at = f"model.layers.{depth}"
        if layer_type == LINEAR:
            blocks.append(BlockSpec(_mamba(config), f"{at}.mamba", f"{at}.input_layernorm"))
        else:
            blocks.append(BlockSpec(attention, f"{at}.self_attn", f"{at}.input_layernorm"))
        blocks.append(_feed_forward(config, at))
    return Dims(
        config.vocab_size,
        config.hidden_size,
        tuple(blocks),
        config.rms_norm_eps,
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
        renames=RENAMES,
    )


def _mamba(config: Any) -> Mamba2Spec:
    require_groups("Mamba heads", config.mamba_n_heads, config.mamba_n_groups)
    min_dt, max_dt = getattr(config, "time_step_limit", None) or (0, math.inf)
    return Mamba2Spec(
        config.hidden_size,
        groups=config.mamba_n_groups,
        heads=config.mamba_n_heads,
        state_size=config.mamba_d_state,
        head_dim=config.mamba_d_head,
        conv_kernel=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        dt_limit=(float(min_dt), float(max_dt)),
    )


def _feed_forward(config: Any, at: str) -> BlockSpec:
    hidden, norm = config.hidden_size, f"{at}.post_attention_layernorm"
    shared = MlpSpec(hidden, config.shared_intermediate_size, up_names=("input_linear",), down_name="output_linear")
    if not config.num_local_experts:
        return BlockSpec(shared, f"{at}.shared_mlp", norm)
    moe = MoeSpec(
        hidden,
        config.num_local_experts,
        config.num_experts_per_tok,
        expert=MlpSpec(hidden, config.intermediate_size),
        shared=shared if config.shared_intermediate_size else None,
        router_name="block_sparse_moe.router",
        experts_name="block_sparse_moe.experts",
        shared_name="shared_mlp",
    )
    return BlockSpec(moe, at, norm)
