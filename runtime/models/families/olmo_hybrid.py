"""Olmo Hybrid: pre-norm Gated DeltaNet layers between post-norm attention layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warmstate.runtime.models.families.config import (
    LINEAR,
    attention_dims,
    gated_delta_dims,
    layer_types,
    pre_norm_layer,
    require,
    require_whole_rope,
)
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.mixers.gated_delta import GatedDeltaSpec
from warmstate.runtime.models.mixers.mlp import MlpSpec
from warmstate.runtime.models.spec import BlockSpec, Dims

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.runtime.models.loader import Loader

RENAMES = (("attention_layer_norm", "input_layernorm"), ("feedforward_layer_norm", "post_attention_layernorm"))


class SeparateDeltaSpec(GatedDeltaSpec):
    """Has a matrix for each projection and, as published, a conv each for q, k and v."""

    def projections(self, load: Loader, at: str) -> list[Matrix]:
        dims = self.dims
        sizes = {"q": dims.key_size, "k": dims.key_size, "v": dims.value_size, "g": dims.value_size}
        sizes |= {"b": dims.value_heads, "a": dims.value_heads}
        return [load.own_outputs(load.matrix(f"{at}.{name}_proj", size, self.hidden)) for name, size in sizes.items()]

    def conv_weight(self, load: Loader, at: str) -> Tensor:
        import torch

        names = [f"{at}.{part}_conv1d.weight" for part in "qkv"]
        if names[0] not in load.source:
            return super().conv_weight(load, at)
        # transformers joins the three, and saves them again as equal thirds, whatever their real widths.
        sizes = [load.source.shape(name)[0] for name in names[:2]]
        sizes.append(self.dims.qkv_size - sum(sizes))
        return torch.cat(
            [load.vector(name, size, 1, self.conv_kernel) for name, size in zip(names, sizes, strict=True)]
        )


def has_null_rope(config: dict[str, Any]) -> bool:
    """Whether a config.json says that there is no RoPE with `"rope_parameters": null`.

    transformers' model reads it so, but its config class first replaces the null with a theta of 10,000.
    """
    is_null = config.get("rope_parameters", {}) is None and not config.get("rope_scaling")
    return config.get("model_type") == "olmo_hybrid" and is_null and "rope_theta" not in config


def describe(config: Any) -> Dims:
    require(config, hidden_act="silu")
    require_whole_rope(config)
    hidden = config.hidden_size
    has_rope = (config.rope_parameters or {}).get("rope_theta") is not None
    attention = AttentionSpec(hidden, attention_dims(config, rope=has_rope), full_qk_norm=True)
    linear = SeparateDeltaSpec(
        hidden,
        gated_delta_dims(config),
        config.linear_conv_kernel_dim,
        norm_eps=1e-5,  # whatever the config's is
        beta_scale=2.0 if config.linear_allow_neg_eigval else 1.0,
        norm_name="o_norm",
        out_name="o_proj",
    )
    mlp = MlpSpec(hidden, config.intermediate_size)
    blocks = []
    for depth, layer_type in enumerate(layer_types(config, LINEAR)):
        at = f"model.layers.{depth}"
        if layer_type == LINEAR:
            blocks += pre_norm_layer(depth, linear, "linear_attn", mlp)
        else:
            blocks.append(BlockSpec(attention, f"{at}.self_attn", post_norm=f"{at}.post_attention_layernorm"))
            blocks.append(BlockSpec(mlp, f"{at}.mlp", post_norm=f"{at}.post_feedforward_layernorm"))
    return Dims(config.vocab_size, hidden, tuple(blocks), config.rms_norm_eps, renames=RENAMES)
