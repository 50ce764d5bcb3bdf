"""The GGUF keys and tensor names that many families share."""

import numpy as np

from warmstate.runtime.models.families.config import ATTENTION, LINEAR
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import EMBEDDING, HEAD, Keys, Names, Order, Piece, stacked

YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
OUTSIDE = {"token_embd": "model.embed_tokens", "output": "lm_head", "output_norm": "model.norm"}
NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}


def sizes(keys: Keys) -> Json:
    hidden, heads = keys["embedding_length"], keys.widest("attention.head_count")
    return {
        "vocab_size": keys.file.tensors[EMBEDDING].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.widest("attention.head_count_kv") if keys.get("attention.head_count_kv") else heads,
        "head_dim": keys.get("attention.key_length", hidden // heads),
    }


def decoder_config(keys: Keys, eps_name: str = "rms_norm_eps") -> Json:
    """Gives what a config with Llama's keys has apart from its MLP."""
    config = sizes(keys)
    return config | {
        eps_name: keys["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": keys["context_length"],
        "rope_parameters": _rope(keys, config["head_dim"]),
        "tie_word_embeddings": HEAD not in keys.file.tensors,
    }


def layer_types(keys: Keys, recurrent: str = LINEAR) -> list[str]:
    """A layer that has no KV heads is recurrent."""
    return [ATTENTION if heads else recurrent for heads in keys.by_layer("attention.head_count_kv")]


def has_conv_bias(keys: Keys) -> bool:
    return any(keys.shape(depth, "ssm_conv1d.bias") for depth in range(keys.layers))


def mamba2_config(keys: Keys) -> Json:
    """Has the keys of Granite and Falcon-H1."""
    heads = keys["ssm.time_step_rank"]
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": keys["ssm.inner_size"] // heads,
        "mamba_n_groups": keys["ssm.group_count"],
        "mamba_d_state": keys["ssm.state_size"],
        "mamba_d_conv": keys["ssm.conv_kernel"],
        "mamba_conv_bias": has_conv_bias(keys),
    }


def dense_config(keys: Keys) -> Json:
    if keys.get("expert_count"):
        raise StartupError(f"{keys.file.path} is a {keys.file.architecture} model with experts, which is not supported")
    return decoder_config(keys) | {"intermediate_size": keys.widest("feed_forward_length")}


def _rope(keys: Keys, head_dim: int) -> Json:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    width = keys.get("rope.dimension_count", head_dim)
    if width != head_dim or keys.get("ssm.conv_kernel"):  # a hybrid's default may not be 1
        rope["partial_rotary_factor"] = width / head_dim
    scaling = keys.get("rope.scaling.type", "none")
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": keys.get("rope.scaling.factor", 1.0)}
    if scaling == "yarn":
        stored = {ours: keys.get(f"rope.scaling.{key}") for key, ours in YARN_KEYS.items()}
        rope |= {name: value for name, value in stored.items() if value is not None}
    return rope


def attention(
    config: Json, at: str = "self_attn", out: str = "o_proj", gated: bool = False, paired: bool = False
) -> Names:
    """Names the projections, which a file may have apart or joined.

    `gated`: each head's queries are followed by its gate.
    `paired`: q and k have the channels that RoPE turns together as neighbours, and not in a head's two halves.
    """

    def rows(heads: int, is_paired: bool) -> Order:
        order = np.arange(heads * config["head_dim"])
        return order.reshape(heads, -1, 2).swapaxes(1, 2).flatten() if is_paired else order

    heads, kv_heads = config["num_attention_heads"] * (1 + gated), config["num_key_value_heads"]
    orders = {"q": rows(heads, paired), "k": rows(kv_heads, paired), "v": rows(kv_heads, False)}
    apart = {f"attn_{part}": Piece(f"{at}.{part}_proj", order) for part, order in orders.items()}
    joined = stacked({f"{at}.{part}_proj": order for part, order in orders.items()})
    return {**apart, "attn_qkv": joined, "attn_output": f"{at}.{out}"}


def mlp(at: str = "mlp", suffix: str = "", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Names:
    """A shared expert has the suffix "_shexp"."""
    return {f"ffn_{part}{suffix}": f"{at}.{name}" for part, name in zip(("gate", "up", "down"), names, strict=True)}


def experts(at: str = "mlp", router: str = "gate") -> Names:
    parts = ("gate", "up", "gate_up", "down")
    matrices = {f"ffn_{part}_exps.weight": f"{at}.experts.{part}_proj" for part in parts}
    return {**matrices, "ffn_gate_inp": f"{at}.{router}"}


def mamba2(at: str) -> Names:
    return {
        "ssm_in": f"{at}.in_proj",
        "ssm_conv1d": f"{at}.conv1d",
        "ssm_conv1d.bias": f"{at}.conv1d.bias",
        "ssm_a": a_log(f"{at}.A_log"),
        "ssm_d": f"{at}.D",
        "ssm_dt.bias": f"{at}.dt_bias",
        "ssm_norm": f"{at}.norm",
        "ssm_out": f"{at}.out_proj",
    }


def centred(names: dict[str, str]) -> Names:
    """Names norms that scale by 1 + weight. A file has the 1 added."""
    return {key: Piece(name, restore=lambda weight: weight - 1) for key, name in names.items()}


def a_log(name: str, order: Order | None = None) -> Piece:
    """A file has -exp(A_log)."""
    return Piece(name, columns=order, restore=lambda rate: (-rate).log())
