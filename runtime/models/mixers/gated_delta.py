"""Gated DeltaNet."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import (
    ConvDims,
    GatedNorm,
    GatedNormDims,
    KernelCase,
    MatmulDims,
    Recurrence,
    RecurrenceDims,
)
from warmstate.runtime.models.mixers.interface import CacheField, MixerSpec
from warmstate.runtime.models.mixers.recurrent import RecurrentLayer, recurrent_fields
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.runtime.models.loader import Loader


@dataclass(frozen=True)
class GatedDeltaSpec(MixerSpec):
    """Reads Qwen3.5's layout. A family with another overrides `projections` or `conv_weight`."""

    hidden: int
    dims: RecurrenceDims
    conv_kernel: int
    norm_eps: float
    beta_scale: float = 1.0
    sigmoid_gate: bool = False  # the output's gate goes through a sigmoid, and not SiLU
    norm_name: str = "norm"
    out_name: str = "out_proj"

    @property
    def qkv_sizes(self) -> list[int]:
        return [self.dims.key_size, self.dims.key_size, self.dims.value_size]

    def sliced(self, shard: Shard) -> Self:
        """A shard takes whole key heads, with their value heads."""
        key_heads, value_heads = shard.size(self.dims.key_heads), shard.size(self.dims.value_heads)
        return replace(self, dims=replace(self.dims, key_heads=key_heads, value_heads=value_heads))

    def cache_fields(self) -> list[CacheField]:
        return recurrent_fields(self.dims, self.conv_kernel)

    def kernel_cases(self) -> list[KernelCase]:
        norm = GatedNormDims(self.dims.value_size, self.dims.value_dim, sigmoid=self.sigmoid_gate)
        return [
            KernelCase("causal_conv", ConvDims(self.dims.qkv_size, self.conv_kernel)),
            KernelCase("recurrence", self.dims),
            KernelCase("gated_rms_norm", norm),
            KernelCase("matmul", MatmulDims(self.dims.value_size)),
        ]

    def parameters(self, active: bool) -> int:
        dims = self.dims
        return self.hidden * (dims.qkv_size + 2 * dims.value_size + 2 * dims.value_heads)

    def build(self, load: Loader, at: str, index: int) -> RecurrentLayer:
        dims = self.dims
        *qkvz, b, a = self.projections(load, at)
        norm_weight = load.vector(f"{at}.{self.norm_name}.weight", dims.value_dim).repeat(dims.value_heads)
        norm = GatedNorm(norm_weight, self.norm_eps, dims.value_dim, gate_first=False, sigmoid=self.sigmoid_gate)
        return RecurrentLayer(
            index=index,
            in_proj=load.pack(qkvz),
            gates_proj=load.pack_gates([b, a]),  # apart, because FP8 releases keep it wide
            conv=load.conv([load.own(part) for part in self.conv_weight(load, at).split(self.qkv_sizes)]),
            rule=Recurrence(load.decay(at, dims.value_heads), beta_scale=self.beta_scale),
            norm=load.gated_norm(norm),
            out_proj=load.row_parallel(f"{at}.{self.out_name}", self.hidden, dims.value_size),
        )

    def projections(self, load: Loader, at: str) -> list[Matrix]:
        """Reads this shard's input matrices, in the order q, k, v, z, b, a. The first four may be joined."""
        dims = self.dims
        sizes = {"qkv": dims.qkv_size, "z": dims.value_size, "b": dims.value_heads, "a": dims.value_heads}
        qkv, *others = (load.matrix(f"{at}.in_proj_{name}", size, self.hidden) for name, size in sizes.items())
        return [load.own_outputs(qkv, self.qkv_sizes), *map(load.own_outputs, others)]

    def conv_weight(self, load: Loader, at: str) -> Tensor:
        """Reads the conv of all shards' q, k and v."""
        return load.vector(f"{at}.conv1d.weight", self.dims.qkv_size, 1, self.conv_kernel)
