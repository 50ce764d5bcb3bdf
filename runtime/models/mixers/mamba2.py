"""Mamba-2. Its C, B and x are the recurrence's q, k and v, and are put in that order at load."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from warmstate.kernels.params import (
    Conv,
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

    from warmstate.runtime.models.loader import Loader

NormPlace = Literal["before gate", "after gate"]


class Multipliers(NamedTuple):
    """Of the parts of the input projection, and of the layer's output."""

    x: float = 1.0
    b: float = 1.0
    c: float = 1.0
    dt: float = 1.0
    output: float = 1.0


NO_MULTIPLIERS = Multipliers()


@dataclass(frozen=True)
class Mamba2Spec(MixerSpec):
    hidden: int
    groups: int
    heads: int
    state_size: int
    head_dim: int
    conv_kernel: int
    conv_bias: bool
    dt_limit: tuple[float, float]
    norm: NormPlace | None = "after gate"
    multipliers: Multipliers = NO_MULTIPLIERS

    @property
    def dims(self) -> RecurrenceDims:
        return RecurrenceDims(self.groups, self.heads, self.state_size, self.head_dim, delta_rule=False)

    @property
    def norm_dims(self) -> GatedNormDims:
        width = self.dims.value_size
        if not self.norm:
            return GatedNormDims(width, self.head_dim, normalizes=False)
        return GatedNormDims(width, width // self.groups, gate_first=self.norm == "after gate")

    def sliced(self, shard: Shard) -> Self:
        """A shard takes whole heads. Shards that outnumber the groups repeat their group's B and C."""
        return replace(self, groups=shard.among(self.groups).size(self.groups), heads=shard.size(self.heads))

    def cache_fields(self) -> list[CacheField]:
        return recurrent_fields(self.dims, self.conv_kernel)

    def kernel_cases(self) -> list[KernelCase]:
        dims = self.dims
        return [
            KernelCase("causal_conv", ConvDims(dims.qkv_size, self.conv_kernel, self.conv_bias)),
            KernelCase("recurrence", dims),
            KernelCase("gated_rms_norm", self.norm_dims),
            KernelCase("matmul", MatmulDims(dims.value_size)),
            *([KernelCase("scale", self.heads)] if self.multipliers.dt != 1 else []),
        ]

    def parameters(self, active: bool) -> int:
        return self.hidden * (self.dims.qkv_size + 2 * self.dims.value_size + self.heads)

    def build(self, load: Loader, at: str, index: int) -> RecurrentLayer:
        width, key_size = self.dims.value_size, self.dims.key_size
        sizes = [width, width, key_size, key_size, self.heads]
        z, x, b, c, dt = load.matrix(f"{at}.in_proj", sum(sizes), self.hidden).split(sizes)
        z, x, dt = map(load.own_outputs, (z, x, dt))
        b, c = (load.own_outputs(matrix, shard=load.shard.among(self.groups)) for matrix in (b, c))
        skip = load.own(load.vector(f"{at}.D", self.heads))
        return RecurrentLayer(
            index=index,
            in_proj=load.pack([c, b, x, z] if load.spares_gates else [c, b, x, z, dt]),
            gates_proj=load.pack_gates([dt]) if load.spares_gates else None,
            conv=self._conv(load, f"{at}.conv1d"),
            rule=Recurrence(load.decay(at, self.heads), skip, dt_limit=self.dt_limit),
            norm=load.gated_norm(self._gated_norm(load, f"{at}.norm")),
            out_proj=load.row_parallel(f"{at}.out_proj", self.hidden, width),
            gates_scale=self.multipliers.dt,
        )

    def _gated_norm(self, load: Loader, at: str) -> GatedNorm:
        dims = self.norm_dims
        weight = load.norm(at, dims.width).weight if self.norm else load.constant([1.0] * dims.width)
        weight *= self.multipliers.output
        return GatedNorm(weight, load.norm_eps, dims.group_size, dims.gate_first, normalizes=dims.normalizes)

    def _conv(self, load: Loader, at: str) -> Conv:
        dims, group_shard = self.dims, load.shard.among(self.groups)

        def own_channels(name: str, *shape: int) -> list[Tensor]:
            whole = load.vector(f"{at}.{name}", dims.qkv_size, *shape)
            x, b, c = whole.split([dims.value_size, dims.key_size, dims.key_size])
            return [load.own(c, group_shard), load.own(b, group_shard), load.own(x)]

        c, b, x = own_channels("weight", 1, self.conv_kernel)
        weights = c * self.multipliers.c, b * self.multipliers.b, x * self.multipliers.x
        return load.conv(weights, own_channels("bias") if self.conv_bias else ())
