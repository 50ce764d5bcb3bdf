"""Refuses config keys that no family reads, and by which other code would compute something else.

Configs carry many stray keys that change nothing, so those that matter are listed. RoPE's parameters are few, so there
any unknown one is refused. A key that transformers declares for a family is that family's to read or refuse.
"""

from typing import Any

from warmstate.runtime.models.families.config import UnsupportedConfig
from warmstate.runtime.protocol.values import Json

# Read by vLLM, or by the code in a model's repository. Each of the first changes nothing at 1.
MULTIPLIERS = """
    attention_multiplier embedding_multiplier lm_head_multiplier logit_scale logits_scaling residual_multiplier
    scale_emb
""".split()  # noqa: SIM905
FEATURES = """
    alibi attention_chunk_size attention_sinks attn_logit_softcapping clip_qkv dual_chunk_attention_config
    final_logit_softcapping no_rope_layer_interval no_rope_layers norm_head parallel_attn query_pre_attn_scalar
    scale_depth swiglu_limit use_alibi use_parallel_residual use_sliding_window
""".split()  # noqa: SIM905

# transformers reads each of these for some type of RoPE, and passes over it for the others.
ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "long_factor", "short_factor", "mrope_section"),
}
# Published configs have these too. A tower checks `mrope_interleaved`, which changes nothing for text.
STRAY_ROPE_KEYS = {"mrope_interleaved", "finetuned", "name", "max_position_embeddings", "attn_factor"}
ROPE_DEFAULTS = {"extrapolation_factor": 1, "apply_yarn_scaling": True}


def refuse_unread_keys(config: Any, fields: Json) -> None:
    """Takes a transformers config, and the fields that it was made from."""
    unread = {key: value for key, value in fields.items() if not hasattr(type(config), key)}
    if fields.get("per_layer_config"):
        raise UnsupportedConfig("per_layer_config", "one config for all layers")
    for key, value in unread.items():
        if (key in FEATURES and value) or (key in MULTIPLIERS and value not in (None, 1)):
            raise _refusal(key, value)
    window = unread.get("sliding_window")
    if window and window < config.max_position_embeddings and fields.get("use_sliding_window") is not False:
        raise _refusal("sliding_window", window)


def refuse_unread_rope_keys(parameters: Json) -> None:
    for key in sorted(parameters.keys() - ROPE_KEYS - STRAY_ROPE_KEYS):
        if parameters[key] not in (None, ROPE_DEFAULTS.get(key, False)):
            raise _refusal(f"rope_parameters.{key}", parameters[key])


def _refusal(key: str, value: object) -> UnsupportedConfig:
    return UnsupportedConfig(
        f"{key}={value!r}", "this family without it; if it is stray, --hf-overrides can set it to null"
    )
