"""LFM2, dense and MoE: gated short convolutions between layers of attention."""

from collections.abc import Callable
from typing import Any

from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import attention_dims, layer_types, require, require_whole_rope
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec, SigmoidScores
from warmstate.runtime.models.mixers.short_conv import ShortConvSpec
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names


def describe(config: Any) -> Dims:
    return _describe(config, lambda depth: _mlp(config, _adjusted_size(config)))


def describe_moe(config: Any) -> Dims:
    bias_name = "expert_bias" if config.use_expert_bias else None
    moe = MoeSpec(
        config.hidden_size,
        config.num_experts,
        config.num_experts_per_tok,
        expert=_mlp(config, config.moe_intermediate_size),
        renormalize=config.norm_topk_prob,
        sigmoid=SigmoidScores(bias_name, float(config.routed_scaling_factor), eps=1e-6),
    )
    dense = _mlp(config, config.intermediate_size)
    return _describe(config, lambda depth: dense if depth < config.num_dense_layers else moe)


def _describe(config: Any, mlp_at: Callable[[int], MixerSpec]) -> Dims:
    require(config, conv_bias=False, block_use_swiglu=True)
    if hasattr(config, "theta"):  # an older name, which transformers no longer reads
        require(config, theta=config.rope_parameters["rope_theta"])
    require_whole_rope(config)
    hidden = config.hidden_size
    dims = attention_dims(config, qk_norm=True)
    attention = AttentionSpec(hidden, dims, norm_names=("q_layernorm", "k_layernorm"), out_name="out_proj")
    conv = ShortConvSpec(hidden, channels=hidden, conv_kernel=config.conv_L_cache)
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, "conv")):
        at = f"model.layers.{depth}"
        if layer_type == "conv":
            blocks.append(BlockSpec(conv, f"{at}.conv", f"{at}.operator_norm"))
        else:
            blocks.append(BlockSpec(attention, f"{at}.self_attn", f"{at}.operator_norm"))
        blocks.append(BlockSpec(mlp_at(depth), f"{at}.feed_forward", f"{at}.ffn_norm"))
    return Dims(config.vocab_size, hidden, tuple(blocks), config.norm_eps, final_norm="model.embedding_norm")


def _mlp(config: Any, intermediate_size: int) -> MlpSpec:
    return MlpSpec(config.hidden_size, intermediate_size, up_names=("w1", "w3"), down_name="w2")


def _adjusted_size(config: Any) -> int:
    """Gives the dense MLP's width, which a config may state as it would be without a gate."""
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    size = int(2 * size / 3)
    if config.block_ffn_dim_multiplier is None:
        return size
    size = int(config.block_ffn_dim_multiplier * size)
    return int(size + -size % config.block_multiple_of)


def _gguf_config(keys: Keys) -> Json:
    config = gguf.decoder_config(keys, "norm_eps") | {
        "layer_types": gguf.layer_types(keys, "conv"),
        "conv_L_cache": keys["shortconv.l_cache"],
        "intermediate_size": keys["feed_forward_length"],
    }
    if keys.get("attention.sliding_window"):
        config["layer_types"] = [kind.replace("full", "sliding") for kind in config["layer_types"]]
    if not keys.get("expert_count"):
        return config | {"block_auto_adjust_ff_dim": False}
    return config | {
        "num_dense_layers": keys["leading_dense_block_count"],
        "num_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "use_expert_bias": bool(keys.shape(keys.layers - 1, "exp_probs_b.bias")),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": True,  # the file does not say, and llama.cpp always does it
    }


def _gguf_layer(config: Json, depth: int) -> Names:
    return {
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
        **gguf.attention(config, out="out_proj"),
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        **gguf.mlp("feed_forward", names=("w1", "w3", "w2")),
        **gguf.experts("feed_forward"),
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }


_GGUF_OUTSIDE = gguf.OUTSIDE | dict.fromkeys(["token_embd_norm", "output_norm"], "model.embedding_norm")
GGUF = [
    Architecture("lfm2", "lfm2", _gguf_config, _gguf_layer, _GGUF_OUTSIDE),
    Architecture("lfm2moe", "lfm2_moe", _gguf_config, _gguf_layer, _GGUF_OUTSIDE),
]
