"""Qwen3.5, dense and MoE: Gated DeltaNet layers between layers of gated attention."""

from collections.abc import Callable
from typing import Any

import numpy as np

from warmstate.runtime.models.draft_head import DraftHeadSpec
from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    ATTENTION,
    LINEAR,
    attention_dims,
    gated_delta_dims,
    layer_types,
    pre_norm_layer,
    require,
)
from warmstate.runtime.models.families.qwen3 import dense_mlp, gguf_moe_config
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.gated_delta import GatedDeltaSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names, Order, Piece, stacked

GGUF_INPUTS = {  # the projections that each of a linear layer's stored matrices holds
    "attn_qkv": ["qkv"],
    "attn_gate": ["z"],
    "attn_qkv_gate": ["qkv", "z"],
    "ssm_beta": ["b"],
    "ssm_alpha": ["a"],
    "ssm_beta_alpha": ["b", "a"],
}


def describe(config: Any) -> Dims:
    return describe_hybrid(config, GatedDeltaSpec, lambda depth: dense_mlp(config))


def describe_moe(config: Any) -> Dims:
    return describe_hybrid(config, GatedDeltaSpec, lambda depth: experts(config))


def experts(config: Any) -> MoeSpec:
    hidden = config.hidden_size
    return MoeSpec(
        hidden,
        config.num_experts,
        config.num_experts_per_tok,
        expert=MlpSpec(hidden, config.moe_intermediate_size),
        renormalize=getattr(config, "norm_topk_prob", True),
        shared=MlpSpec(hidden, config.shared_expert_intermediate_size),
        shared_gate_name="shared_expert_gate",
    )


def describe_hybrid(config: Any, linear_spec: type[GatedDeltaSpec], mlp_at: Callable[[int], MixerSpec]) -> Dims:
    require(config, hidden_act="silu", mlp_bias=False, attn_output_gate=True)
    if getattr(config, "output_gate_type", None) != "silu":
        require(config, output_gate_type="swish")
    hidden, eps = config.hidden_size, config.rms_norm_eps
    attention = AttentionSpec(hidden, attention_dims(config, qk_norm=True, output_gate=True))
    linear = linear_spec(hidden, gated_delta_dims(config), config.linear_conv_kernel_dim, eps)
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, LINEAR)):
        if layer_type == LINEAR:
            blocks += pre_norm_layer(depth, linear, "linear_attn", mlp_at(depth))
        else:
            blocks += pre_norm_layer(depth, attention, "self_attn", mlp_at(depth))
    head = DraftHeadSpec.like(attention, mlp=blocks[-1].mixer)
    return Dims(config.vocab_size, hidden, tuple(blocks), eps, norm_offset=1.0, possible_head=head)


def gguf_config(keys: Keys) -> Json:
    interval, value_heads = keys.get("full_attention_interval", 4), keys["ssm.time_step_rank"]
    recurrent = keys.get("attention.recurrent_layers") or [(depth + 1) % interval for depth in range(keys.layers)]
    if isinstance(keys.get("attention.head_count_kv"), list):  # in Ollama's files
        recurrent = [not heads for heads in keys.by_layer("attention.head_count_kv")]
    return (gguf_moe_config(keys) if keys.get("expert_count") else gguf.dense_config(keys)) | {
        "layer_types": [LINEAR if is_recurrent else ATTENTION for is_recurrent in recurrent[: keys.layers]],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys["ssm.inner_size"] // value_heads,
        "mtp_num_hidden_layers": keys.get("nextn_predict_layers", 0),
    }


def gguf_linear(config: Json, tiled: bool = True) -> Names:
    """transformers keeps a key head's value heads together. A `tiled` file has every key head's first, and so on."""

    def value_order(width: int) -> Order:
        places = np.arange(config["linear_num_value_heads"] * width)
        return places.reshape(-1, key_heads, width).swapaxes(0, 1).flatten() if tiled else places

    at, key_heads = "linear_attn", config["linear_num_key_heads"]
    heads, values = value_order(1), value_order(config["linear_value_head_dim"])
    qk_size = 2 * key_heads * config["linear_key_head_dim"]
    rows = {"qkv": np.concatenate([np.arange(qk_size), qk_size + values]), "z": values, "b": heads, "a": heads}
    return {
        **{key: stacked({f"{at}.in_proj_{part}": rows[part] for part in parts}) for key, parts in GGUF_INPUTS.items()},
        "ssm_conv1d": Piece(f"{at}.conv1d", rows["qkv"]),
        "ssm_a": gguf.a_log(f"{at}.A_log", heads),
        **dict.fromkeys(["ssm_dt.bias", "ssm_dt"], Piece(f"{at}.dt_bias", columns=heads)),  # the second is Ollama's
        "ssm_norm": f"{at}.norm",
        "ssm_out": Piece(f"{at}.out_proj", columns=values),
    }


def gguf_layer(config: Json, depth: int, linear: Callable[[Json], Names] = gguf_linear) -> Names:
    is_linear = depth < config["num_hidden_layers"] and config["layer_types"][depth] == LINEAR
    return {
        **gguf.centred(gguf.NORMS | gguf.QK_NORMS),
        **(linear(config) if is_linear else gguf.attention(config, gated=True)),
        **gguf.mlp(),
        **gguf.experts(),
        **gguf.mlp("mlp.shared_expert", "_shexp"),
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }


def gguf_draft_head(config: Json) -> Names:
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    return {
        **gguf.centred({f"nextn.{key}": f"mtp.{name}" for key, name in norms.items()}),
        "nextn.eh_proj": "mtp.fc",
        "nextn.embed_tokens": [],  # these two are copies of the model's own
        "nextn.shared_head_head": [],
    }


GGUF_OUTSIDE = {**gguf.OUTSIDE, **gguf.centred({"output_norm": "model.norm"})}
OLLAMA_EXTRAS = ("v.", "mm.", "mtp.")  # its files hold the tower and the draft head too, in layouts of their own
GGUF = [
    Architecture(name, model_type, gguf_config, gguf_layer, GGUF_OUTSIDE, gguf_draft_head, OLLAMA_EXTRAS)
    for name, model_type in (("qwen35", "qwen3_5_text"), ("qwen35moe", "qwen3_5_moe_text"))
]
