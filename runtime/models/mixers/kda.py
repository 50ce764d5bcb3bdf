"""Kimi Delta Attention (KDA): the gated delta rule with a decay for each key channel, and a sigmoid output gate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import (
    Conv,
    ConvDims,
    GatedNorm,
    GatedNormDims,
    KernelCase,
    MatmulDims,
    Recurrence,
    RecurrenceDims,
    Weight,
)
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, MixerSpec
from warmstate.runtime.models.mixers.recurrent import RecurrentLayer, recurrent_fields
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader


@dataclass(frozen=True)
class KdaSpec(MixerSpec):
    hidden: int
    heads: int
    head_dim: int
    conv_kernel: int
    low_rank: bool = False  # Kimi's layout: the decay and the output gate each pass through `head_dim` numbers
    floor: float = 0.0  # `Recurrence`'s

    @property
    def size(self) -> int:
        return self.heads * self.head_dim

    @property
    def dims(self) -> RecurrenceDims:
        heads, width = self.heads, self.head_dim
        return RecurrenceDims(heads, heads, width, width, channel_decay=True, floor=self.floor)

    def sliced(self, shard: Shard) -> Self:
        return replace(self, heads=shard.size(self.heads))

    def cache_fields(self) -> list[CacheField]:
        return recurrent_fields(self.dims, self.conv_kernel)

    def kernel_cases(self) -> list[KernelCase]:
        cases = [
            KernelCase("causal_conv", ConvDims(3 * self.size, self.conv_kernel)),
            KernelCase("recurrence", self.dims),
            KernelCase("gated_rms_norm", GatedNormDims(self.size, self.head_dim, sigmoid=True)),
            KernelCase("matmul", MatmulDims(self.size)),
        ]
        return [*cases, KernelCase("matmul", MatmulDims(self.head_dim))] if self.low_rank else cases

    def parameters(self, active: bool) -> int:
        gate = self.head_dim * (self.hidden + self.size) if self.low_rank else self.hidden * self.size
        return self.hidden * (4 * self.size + self.heads) + 2 * gate

    def build(self, load: Loader, at: str, index: int) -> KdaLayer:
        def own(name: str, outputs: int = self.size, inputs: int = self.hidden) -> Matrix:
            return load.own_outputs(load.matrix(f"{at}.{name}_proj", outputs, inputs))

        if self.low_rank:
            f, g = (load.matrix(f"{at}.{name}_a_proj", self.head_dim, self.hidden) for name in "fg")
            f_b, g_b = (own(f"{name}_b", inputs=self.head_dim) for name in "fg")
            expansions = load.pack_gates([f_b]), load.pack([g_b])
        else:
            f, g, expansions = own("f"), own("g"), None
        norm, eps = load.norm(f"{at}.o_norm", self.head_dim)
        return KdaLayer(
            index=index,
            in_proj=load.pack([*map(own, "qkv"), g]),
            gates_proj=load.pack_gates([f, own("b", self.heads)]),
            conv=self._conv(load, at),
            rule=Recurrence(self._decay(load, at), floor=self.floor),
            norm=load.gated_norm(GatedNorm(norm.repeat(self.heads), eps, self.head_dim, False, sigmoid=True)),
            out_proj=load.row_parallel(f"{at}.o_proj", self.hidden, self.size),
            expansions=expansions,
        )

    def _conv(self, load: Loader, at: str) -> Conv:
        """Published files have a conv each for q, k and v."""
        if f"{at}.conv1d.weight" in load.source:
            parts = list(load.vector(f"{at}.conv1d.weight", 3 * self.size, 1, self.conv_kernel).chunk(3))
        else:
            parts = [load.vector(f"{at}.{part}_conv1d.weight", self.size, 1, self.conv_kernel) for part in "qkv"]
        return load.conv(list(map(load.own, parts)))

    def _decay(self, load: Loader, at: str) -> Tensor:
        import torch

        shape = (1, 1, self.heads, 1) if self.low_rank else (self.heads,)
        rate = -load.vector(f"{at}.A_log", *shape).exp().repeat_interleave(self.head_dim)
        return torch.stack([load.own(rate), load.own(load.vector(f"{at}.dt_bias", self.size))])


@dataclass(kw_only=True)
class KdaLayer(RecurrentLayer):
    gates_proj: Weight  # the key channels' gates, then beta's logits
    expansions: tuple[Weight, Weight] | None  # from the low-rank forms of those gates and of z

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        qkv, z = kernels.matmul(x, self.in_proj).tensor_split([self.conv.weight.shape[1]], dim=1)
        channels, gates = kernels.matmul(x, self.gates_proj).tensor_split([z.shape[1]], dim=1)
        if self.expansions:
            channels, z = map(kernels.matmul, (channels, z), self.expansions)
        return self.mix(kernels, cache, batch, qkv, z, gates, channels)
