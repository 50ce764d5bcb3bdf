"""Granite 4.0, dense and MoE: Mamba-2 and attention, with four multipliers."""

from typing import Any

from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    LINEAR,
    attention_dims,
    layer_types,
    mamba2,
    require,
    require_whole_rope,
)
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names

RENAMES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.router.layer.", "block_sparse_moe.router."),
)


def describe(config: Any) -> Dims:
    require(config, hidden_act="silu", mamba_proj_bias=False, normalization_function="rmsnorm")
    require_whole_rope(config)
    dims = attention_dims(config, rope=config.position_embedding_type == "rope")
    attention = AttentionSpec(config.hidden_size, dims, scale=float(config.attention_multiplier))
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, LINEAR)):
        at = f"model.layers.{depth}"
        if layer_type == LINEAR:
            blocks.append(BlockSpec(mamba2(config), f"{at}.mamba", f"{at}.input_layernorm"))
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


def _gguf_config(keys: Keys) -> Json:
    """The converter calls a model with no Mamba layer `granite` or `granitemoe`, as it does Granite 3."""
    config, types = gguf.decoder_config(keys), gguf.layer_types(keys)
    width, experts = keys["feed_forward_length"], keys.get("expert_count", 0)
    if LINEAR in types:
        config |= gguf.mamba2_config(keys) | {"mamba_expand": keys["ssm.inner_size"] // config["hidden_size"]}
    else:
        config["mamba_n_heads"] = 1  # transformers checks it all the same
    return config | {
        "layer_types": types,
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "intermediate_size": width,
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length", 0 if experts else width),
        "num_local_experts": experts,
        "num_experts_per_tok": keys["expert_used_count"] if experts else 0,
        "attention_multiplier": keys.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


def _gguf_layer(config: Json, depth: int) -> Names:
    suffix = "_shexp" if config["num_local_experts"] else ""
    return {
        **gguf.NORMS,
        **gguf.mamba2("mamba"),
        **gguf.attention(config, paired=True),
        **gguf.mlp("shared_mlp", suffix, ("input_linear", "input_linear", "output_linear")),
        **gguf.experts("block_sparse_moe", "router"),
    }


GGUF = [
    Architecture(name, "granitemoehybrid", _gguf_config, _gguf_layer, gguf.OUTSIDE)
    for name in ("granite", "granitemoe", "granitehybrid")
]
