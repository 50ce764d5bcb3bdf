"""Kimi Linear: KDA, latent attention without RoPE, and experts that are routed by sigmoid."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from warmstate.kernels.params import ExpertGroups, LatentDims
from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    LINEAR,
    UnsupportedConfig,
    layer_types,
    pre_norm_layer,
    require,
)
from warmstate.runtime.models.mixers.kda import KdaSpec
from warmstate.runtime.models.mixers.latent_attention import LatentAttentionSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec, SigmoidScores
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names, stacked

FORGET_GATE = (".forget_gate.", ".")  # a module that only transformers has
RENAMES = (
    FORGET_GATE,
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)
LINEAR_KEYS = {"full_attn_layers", "kda_layers", "head_dim", "num_heads", "short_conv_kernel_size"}
SIGMOID = 2  # as a GGUF file's `expert_gating_func`


def describe(config: Any) -> Dims:
    # Only the model's own code reads these. Kimi K3 has the same model type, and sets most of them otherwise.
    require(config, mla_use_nope=True, mla_use_output_gate=False, moe_router_activation_func="sigmoid")
    require(config, moe_layer_freq=1, attn_res_block_size=None, routed_expert_hidden_size=None)
    for key in sorted(getattr(config, "linear_attn_config", {}).keys() - LINEAR_KEYS):
        if value := config.linear_attn_config[key]:
            raise UnsupportedConfig(f"linear_attn_config.{key}={value!r}", "KDA without it")
    hidden = config.hidden_size
    kda = KdaSpec(hidden, config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim, low_rank=True)
    blocks = hybrid_blocks(config, kda, latent_attention(config), lambda depth: experts(config))
    return Dims(config.vocab_size, hidden, blocks, config.rms_norm_eps, renames=RENAMES)


def hybrid_blocks(
    config: Any, kda: KdaSpec, attention: LatentAttentionSpec, experts_at: Callable[[int], MoeSpec]
) -> tuple[BlockSpec, ...]:
    require(config, hidden_act="silu", attention_bias=False)
    dense, blocks = MlpSpec(config.hidden_size, config.intermediate_size), []
    for depth, layer_type in enumerate(layer_types(config, LINEAR)):
        mlp = experts_at(depth) if config.mlp_layer_types[depth] == "sparse" else dense
        blocks += pre_norm_layer(depth, kda if layer_type == LINEAR else attention, "self_attn", mlp)
    return tuple(blocks)


def latent_attention(config: Any, rope: bool = False, gated: bool = False) -> LatentAttentionSpec:
    dims = LatentDims(config.num_attention_heads, config.kv_lora_rank, config.qk_rope_head_dim, rope, gated)
    return LatentAttentionSpec(config.hidden_size, dims, config.qk_nope_head_dim, config.v_head_dim, config.q_lora_rank)


def experts(config: Any, limit: float = math.inf, shared_limit: float = math.inf) -> MoeSpec:
    require(config, scoring_func="sigmoid", score_function="sigmoid", topk_method="noaux_tc")
    hidden, width, shared = config.hidden_size, config.moe_intermediate_size, config.n_shared_experts
    scale = float(config.routed_scaling_factor)
    return MoeSpec(
        hidden,
        config.num_local_experts,
        config.num_experts_per_tok,
        expert=MlpSpec(hidden, width, limit=limit),
        renormalize=config.norm_topk_prob,
        sigmoid=SigmoidScores("gate.e_score_correction_bias", scale, eps=1e-20, groups=_groups(config)),
        shared=MlpSpec(hidden, shared * width, limit=shared_limit) if shared else None,
        shared_name="shared_experts",
    )


def _groups(config: Any) -> ExpertGroups:
    total, chosen = config.n_group, config.topk_group
    count, top_k = config.num_local_experts, config.num_experts_per_tok
    if not 0 < chosen <= total or count % total or count < 2 * total or chosen * (count // total) < top_k:
        found = f"choosing {top_k} of {count} experts with n_group={total} and topk_group={chosen}"
        raise UnsupportedConfig(found, "equal groups of at least two, with enough experts in the chosen ones")
    if chosen < total:
        require(config, use_grouped_topk=True)
    return ExpertGroups(total, chosen)


def gguf_config(keys: Keys) -> Json:
    """Gives what Ling's config has too."""
    config = gguf.decoder_config(keys)
    shared_dim, dense = keys["rope.dimension_count"], keys["leading_dense_block_count"]
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": keys["kda.head_dim"],
        "layer_types": gguf.layer_types(keys),
        "mlp_layer_types": ["dense" if depth < dense else "sparse" for depth in range(keys.layers)],
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": shared_dim,
        "qk_nope_head_dim": keys["attention.key_length_mla"] - shared_dim,
        "v_head_dim": keys["attention.value_length_mla"],
        "intermediate_size": keys.widest("feed_forward_length"),
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "num_local_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "n_shared_experts": keys["expert_shared_count"],
        "n_group": keys.get("expert_group_count", 1),
        "topk_group": keys.get("expert_group_used_count", 1),
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "routed_scaling_factor": keys["expert_weights_scale"],
        "scoring_func": "sigmoid" if keys.get("expert_gating_func", SIGMOID) == SIGMOID else "softmax",
    }


def gguf_names(config: Json) -> Names:
    """Names the tensors that Ling has too, in layers of both kinds."""
    names = {f"attn_{part}": f"{part}_proj" for part in ("q", "k", "v", "q_a", "q_b", "k_b", "v_b", "kv_b")}
    names |= {f"attn_{part}_norm": f"{part}_layernorm" for part in ("q_a", "kv_a")}
    names |= {"attn_kv_a_mqa": "kv_a_proj_with_mqa", "attn_output": "o_proj"}
    names |= {f"ssm_conv1d_{part}": f"{part}_conv1d" for part in "qkv"}
    names |= {"ssm_beta": "b_proj", "ssm_dt.bias": "dt_bias", "ssm_norm": "o_norm"}
    rows = np.arange(config["num_attention_heads"] * config["head_dim"])
    return {
        **gguf.NORMS,
        **{key: f"self_attn.{name}" for key, name in names.items()},
        "attn_qkv": stacked({f"self_attn.{part}_proj": rows for part in "qkv"}),
        **gguf.mlp(),
        **gguf.experts(),
        **gguf.mlp("mlp.shared_experts", "_shexp"),
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }


def _gguf_config(keys: Keys) -> Json:
    config = gguf_config(keys)
    del config["rope_parameters"]
    linear = {"linear_head_dim": config["head_dim"], "linear_num_heads": config["num_attention_heads"]}
    return config | linear | {"linear_conv_kernel_dim": keys["ssm.conv_kernel"]}


def _gguf_layer(config: Json, depth: int) -> Names:
    gates = {f"ssm_{name}": f"self_attn.{name}_proj" for name in ("f_a", "f_b", "g_a", "g_b")}
    return {**gguf_names(config), **gates, "ssm_a": gguf.a_log("self_attn.A_log")}


GGUF = [Architecture("kimi-linear", "kimi_linear", _gguf_config, _gguf_layer, gguf.OUTSIDE)]
