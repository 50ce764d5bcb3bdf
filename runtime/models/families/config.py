"""Reads the config keys that many families share. A config is a transformers one, with its defaults filled in."""

import math
from typing import Any

from warmstate.kernels.params import AttentionDims, RecurrenceDims
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.mamba2 import Mamba2Spec
from warmstate.runtime.models.spec import BlockSpec

ATTENTION, LINEAR, SLIDING = "full_attention", "linear_attention", "sliding_attention"
LEGACY_LAYER_TYPES = {"attention": ATTENTION, "mamba": LINEAR}


class UnsupportedConfig(Exception):
    """A known family, in a variant that we do not run."""

    def __init__(self, found: str, served: str) -> None:
        super().__init__(f"{found} is not supported (we run {served})")


def require(config: Any, **wanted: object) -> None:
    """Refuses a config in which one of these keys is set to another value."""
    for key, value in wanted.items():
        found = getattr(config, key, None)
        if found is not None and found != value:
            raise UnsupportedConfig(f"{key}={found!r}", f"{key}={value!r}")


def require_causal(config: Any, architectures: list[str] | None) -> None:
    """Refuses an encoder or a classifier, which may share its model type and its tensors with a language model."""
    require(config, is_causal=True, use_bidirectional_attention=False)
    names = architectures or config.architectures
    if names and not any(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in names):
        raise UnsupportedConfig(f"architectures={names!r}", "causal language models")


def layer_types(config: Any, *others: str) -> list[str]:
    """Gives each layer's type, which must be attention or one of `others`."""
    types = getattr(config, "layer_types", None) or [ATTENTION] * config.num_hidden_layers
    types = [LEGACY_LAYER_TYPES.get(name, name) for name in types]
    allowed = [ATTENTION, *others]
    for name in types:
        if name not in allowed:
            raise UnsupportedConfig(f"a {name} layer", " and ".join(allowed))
    if ATTENTION not in types:
        raise UnsupportedConfig("a model with no attention layer", "models with at least one")
    return types


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def rotary_dim(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    return int(head_dim(config) * rope.get("partial_rotary_factor", 1))


def require_whole_rope(config: Any) -> None:
    """For the families in which transformers ignores a `partial_rotary_factor`, and other servers obey it."""
    if rotary_dim(config) != head_dim(config):
        factor = config.rope_parameters["partial_rotary_factor"]
        raise UnsupportedConfig(f"partial_rotary_factor={factor!r}", "this family with RoPE on all of a head")


def attention_dims(config: Any, rope: bool = True, qk_norm: bool = False, output_gate: bool = False) -> AttentionDims:
    require(config, attention_bias=False)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    require_groups("attention heads", heads, kv_heads)
    return AttentionDims(heads, kv_heads, head_dim(config), rotary_dim(config) if rope else 0, qk_norm, output_gate)


def gated_delta_dims(config: Any) -> RecurrenceDims:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    require_groups("value heads", value_heads, key_heads)
    return RecurrenceDims(key_heads, value_heads, config.linear_key_head_dim, config.linear_value_head_dim)


def mamba2(config: Any) -> Mamba2Spec:
    """Reads the keys that Granite and Falcon-H1 have."""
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


def require_groups(what: str, heads: int, groups: int) -> None:
    if heads % groups:
        raise UnsupportedConfig(f"sharing {heads} {what} among {groups} groups", "equal groups")


def pre_norm_layer(depth: int, mixer: MixerSpec, mixer_name: str, mlp: MixerSpec) -> list[BlockSpec]:
    """Gives the two blocks of a layer with Llama's tensor names."""
    at = f"model.layers.{depth}"
    return [
        BlockSpec(mixer, f"{at}.{mixer_name}", f"{at}.input_layernorm"),
        BlockSpec(mlp, f"{at}.mlp", f"{at}.post_attention_layernorm"),
    ]
