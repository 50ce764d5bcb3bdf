"""Ling 3: Kimi Linear with a bounded decay, RoPE and a gate in its attention, and limits on its experts' SwiGLU."""

import math
from dataclasses import replace
from typing import Any

from warmstate.runtime.models.families import gguf, kimi_linear
from warmstate.runtime.models.families.config import UnsupportedConfig, require
from warmstate.runtime.models.mixers.kda import KdaSpec
from warmstate.runtime.models.mixers.latent_attention import LatentAttentionSpec
from warmstate.runtime.models.mixers.moe import MoeSpec
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names, Piece

ARCHITECTURES = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")  # Ling 2.5 has the same model type
RENAMES = (
    kimi_linear.FORGET_GATE,
    ("word_embeddings", "embed_tokens"),
    (".attention.", ".self_attn."),
    ("self_attn.dense.", "self_attn.o_proj."),
    ("expert_bias", "e_score_correction_bias"),
)
LIMITS = {"swiglu_clamp_exp": "expert_swiglu_limit_list", "swiglu_clamp_shexp": "share_expert_swiglu_limit_list"}


def mend_config(config: Json) -> Json:
    """Changes what transformers would refuse or misread in a published config.

    The bound may be a whole number. `partial_rotary_factor` is a share of KDA's head, and RoPE turns all of its own.
    """

    def without_factor(fields: Json) -> Json:
        return {key: value for key, value in fields.items() if key != "partial_rotary_factor"}

    mended = without_factor(config)
    mended |= {key: without_factor(config[key]) for key in ("rope_scaling", "rope_parameters") if config.get(key)}
    if "kda_lower_bound" in config:
        mended["kda_lower_bound"] = float(config["kda_lower_bound"] or 0)
    return mended


def describe(config: Any) -> Dims:
    def experts_at(depth: int) -> MoeSpec:
        return kimi_linear.experts(config, *(_limit(config, key, depth) for key in LIMITS.values()))

    _require_ling_3(config)
    hidden, floor = config.hidden_size, config.kda_lower_bound if config.kda_safe_gate else 0.0
    if config.kda_safe_gate and not floor < 0:
        raise UnsupportedConfig(f"kda_safe_gate with kda_lower_bound={floor}", "bounds below 0")
    kda = KdaSpec(hidden, config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim, floor=floor)
    blocks = kimi_linear.hybrid_blocks(config, kda, _attention(config), experts_at)
    mtp = tuple(f"model.layers.{config.num_hidden_layers + extra}." for extra in range(config.num_mtp_layers))
    return Dims(config.vocab_size, hidden, blocks, config.rms_norm_eps, renames=RENAMES, unused=mtp)


def _require_ling_3(config: Any) -> None:
    """Checks the keys that only the model's own code reads."""
    if config.architectures and set(ARCHITECTURES).isdisjoint(config.architectures):
        raise UnsupportedConfig(f"architectures={config.architectures!r}", ARCHITECTURES[0])
    require(config, use_bias=False, use_qkv_bias=False, mlp_bias=False, norm_softmax=False)
    require(config, use_nGPT=False, value_norm=False, up_proj_norm=False, scale_router_input=False)
    require(config, no_kda_lora=True, use_kda_lora=False, linear_silu=True, group_norm_size=1)
    require(config, full_attention_type="mla", gated_attention_proj_granularity_type="head_wise")
    require(config, use_mla_nope=False, rope_interleave=True, rotary_dim=config.qk_rope_head_dim)
    require(config, moe_router_enable_expert_bias=True)
    require(config, moe_shared_expert_intermediate_size=config.moe_intermediate_size)
    if getattr(config, "num_kv_heads_for_linear_attn", 0):
        require(config, num_kv_heads_for_linear_attn=config.num_attention_heads)


def _attention(config: Any) -> LatentAttentionSpec:
    """As in DeepSeek's models, scaled RoPE may sharpen all of a score."""
    attention, rope = kimi_linear.latent_attention(config, rope=True, gated=True), config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return attention
    sharpness = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return replace(attention, scale=sharpness**2 * config.qk_head_dim**-0.5)


def _limit(config: Any, key: str, depth: int) -> float:
    limit = getattr(config, key)[depth] or math.inf
    if not limit > 0:
        raise UnsupportedConfig(f"a limit of {limit} in {key}", "limits above 0, and 0 for none")
    return float(limit)


def _gguf_config(keys: Keys) -> Json:
    limits = {ours: keys.by_layer(key) for key, ours in LIMITS.items() if keys.get(key)}
    own = {
        "short_conv_kernel_size": keys["ssm.conv_kernel"],
        "kda_safe_gate": keys.get("kda.safe_gate", True),
        "kda_lower_bound": keys["kda.gate_lower_bound"],
        "moe_shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }
    return kimi_linear.gguf_config(keys) | own | limits


def _gguf_layer(config: Json, depth: int) -> Names:
    gates = {"ssm_f_a": "self_attn.f_proj", "ssm_g_a": "self_attn.g_proj", "attn_gate": "self_attn.g_proj"}
    a_log = Piece("self_attn.A_log", restore=lambda rate: rate.log())  # unlike other files' rates, it has no minus
    return {**kimi_linear.gguf_names(config), **gates, "ssm_a": a_log}


GGUF = [Architecture("bailingmoe3", "bailing_hybrid", _gguf_config, _gguf_layer, gguf.OUTSIDE)]
