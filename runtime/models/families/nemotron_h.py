"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention without RoPE, an MLP or experts."""

from typing import Any

from warmstate.kernels.params import Activation
from warmstate.runtime.models.families import gguf
from warmstate.runtime.models.families.config import (
    ATTENTION,
    LINEAR,
    attention_dims,
    layer_types,
    require,
    require_groups,
)
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.mamba2 import Mamba2Spec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.mixers.moe import MoeSpec, SigmoidScores
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import HEAD, Architecture, Keys, Names


def describe(config: Any) -> Dims:
    require(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None)
    require(config, mlp_bias=False, use_bias=False, mamba_proj_bias=False)
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, LINEAR, "mlp", "moe")):
        at = f"model.layers.{depth}"
        blocks.append(BlockSpec(_mixer(config, layer_type), f"{at}.mixer", f"{at}.norm"))
    return Dims(
        config.vocab_size,
        config.hidden_size,
        tuple(blocks),
        config.layer_norm_epsilon,
        embedding="model.embeddings",
        final_norm="model.norm_f",
        renames=(("backbone.", "model."),),
    )


def _mixer(config: Any, layer_type: str) -> MixerSpec:
    if layer_type == ATTENTION:
        return AttentionSpec(config.hidden_size, attention_dims(config, rope=False))
    if layer_type == LINEAR:
        return _mamba(config)
    if layer_type == "moe":
        return _moe(config)
    return _mlp(config.hidden_size, config.intermediate_size)


def _mamba(config: Any) -> Mamba2Spec:
    require_groups("Mamba heads", config.mamba_num_heads, config.n_groups)
    min_dt, max_dt = config.time_step_limit
    return Mamba2Spec(
        config.hidden_size,
        groups=config.n_groups,
        heads=config.mamba_num_heads,
        state_size=config.ssm_state_size,
        head_dim=config.mamba_head_dim,
        conv_kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        dt_limit=(float(min_dt), float(max_dt)),
    )


def _moe(config: Any) -> MoeSpec:
    require(config, topk_group=config.n_group)  # experts are chosen from every group
    hidden, latent = config.hidden_size, config.moe_latent_size
    return MoeSpec(
        hidden,
        config.n_routed_experts,
        config.num_experts_per_tok,
        expert=_mlp(latent or hidden, config.moe_intermediate_size),
        renormalize=config.norm_topk_prob,
        sigmoid=SigmoidScores("gate.e_score_correction_bias", float(config.routed_scaling_factor), eps=1e-20),
        shared=_mlp(hidden, config.moe_shared_expert_intermediate_size),
        shared_name="shared_experts",
        latent_names=("fc1_latent_proj", "fc2_latent_proj") if latent else None,
    )


def _mlp(hidden: int, intermediate_size: int) -> MlpSpec:
    return MlpSpec(hidden, intermediate_size, Activation.RELU2, up_names=("up_proj",))


def _gguf_config(keys: Keys) -> Json:
    """The tensors tell the layers apart. In a model with experts, the keys do not describe a plain MLP."""
    marks = {"ssm_in.weight": LINEAR, "attn_output.weight": ATTENTION, "ffn_gate_inp.weight": "moe"}
    depths, heads = range(keys.layers), keys["ssm.time_step_rank"]
    types = [next((kind for name, kind in marks.items() if keys.shape(depth, name)), "mlp") for depth in depths]
    config = gguf.sizes(keys) | {
        "layers_block_type": types,
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon") or keys["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": keys["context_length"],
        "tie_word_embeddings": HEAD not in keys.file.tensors,
        "mamba_num_heads": heads,
        "mamba_head_dim": keys["ssm.inner_size"] // heads,
        "n_groups": keys["ssm.group_count"],
        "ssm_state_size": keys["ssm.state_size"],
        "conv_kernel": keys["ssm.conv_kernel"],
        "use_conv_bias": gguf.has_conv_bias(keys),
    }
    if up := max(keys.shape(depth, "ffn_up.weight") for depth in depths):
        config["intermediate_size"] = up[0]
    return config | (_gguf_experts(keys) if "moe" in types else {})


def _gguf_experts(keys: Keys) -> Json:
    if isinstance(keys["expert_used_count"], list):
        raise StartupError(f"{keys.file.path} has experts that differ by layer, which is not supported")
    return {
        "n_routed_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "moe_shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"],
        "moe_latent_size": keys.get("moe_latent_size"),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "n_group": keys.get("expert_group_count", 1),
        "topk_group": keys.get("expert_group_used_count", 1),
    }


def _gguf_layer(config: Json, depth: int) -> Names:
    return {
        "attn_norm": "norm",
        **gguf.mamba2("mixer"),
        **gguf.attention(config, "mixer", paired=True),
        **gguf.mlp("mixer"),
        **gguf.experts("mixer"),
        **gguf.mlp("mixer.shared_experts", "_shexp"),
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    }


_GGUF_OUTSIDE = gguf.OUTSIDE | {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
GGUF = [
    Architecture(name, "nemotron_h", _gguf_config, _gguf_layer, _GGUF_OUTSIDE)
    for name in ("nemotron_h", "nemotron_h_moe")
]
