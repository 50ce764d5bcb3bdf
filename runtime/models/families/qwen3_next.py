"""Qwen3-Next: Qwen3.5's MoE, with the linear layers' projections fused and grouped by key head."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from warmstate.runtime.models.families import qwen3_5
from warmstate.runtime.models.families.qwen3 import dense_mlp, has_experts
from warmstate.runtime.models.mixers.gated_delta import GatedDeltaSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Names, Piece, interleaved

if TYPE_CHECKING:
    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.runtime.models.loader import Loader


class GroupedDeltaSpec(GatedDeltaSpec):
    def projections(self, load: Loader, at: str) -> list[Matrix]:
        if f"{at}.in_proj_qkv.weight" in load.source:  # GGUF files have them apart
            return super().projections(load, at)
        dims = self.dims
        group = dims.value_heads // dims.key_heads
        qkvz = load.own_outputs(load.matrix(f"{at}.in_proj_qkvz", dims.qkv_size + dims.value_size, self.hidden))
        ba = load.own_outputs(load.matrix(f"{at}.in_proj_ba", 2 * dims.value_heads, self.hidden))
        return qkvz.split([dims.key_dim] * 2 + [group * dims.value_dim] * 2) + ba.split([group] * 2)


def describe(config: Any) -> Dims:
    def mlp_at(depth: int) -> MixerSpec:
        return qwen3_5.experts(config) if has_experts(config, depth) else dense_mlp(config)

    return qwen3_5.describe_hybrid(config, GroupedDeltaSpec, mlp_at)


def _gguf_linear(config: Json) -> Names:
    at, key_heads, key_dim = "linear_attn.in_proj", config["linear_num_key_heads"], config["linear_key_head_dim"]
    group = config["linear_num_value_heads"] // key_heads
    b, a = interleaved(key_heads, [group] * 2)
    *qkv, z = interleaved(key_heads, [key_dim] * 2 + [group * config["linear_value_head_dim"]] * 2)
    return {
        **qwen3_5.gguf_linear(config, tiled=False),
        "ssm_ba": [Piece(f"{at}_b", b), Piece(f"{at}_a", a)],
        "ssm_in": [Piece(f"{at}_qkv", np.concatenate(qkv)), Piece(f"{at}_z", z)],  # in the earliest files
    }


_gguf_layer = partial(qwen3_5.gguf_layer, linear=_gguf_linear)
GGUF = [replace(qwen3_5.GGUF[0], name="qwen3next", model_type="qwen3_next", layer=_gguf_layer)]
