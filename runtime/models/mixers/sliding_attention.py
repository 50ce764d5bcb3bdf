"""Attention to the last few tokens. Their keys and values are state, in a ring in the slot, and there are no pages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import UNSCALED, KernelCase, Rope, WindowDims
from warmstate.runtime.models.mixers.attention import Attention, AttentionSpec
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, MixerSpec
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader

RING = "window"  # the field of a slot


@dataclass(frozen=True)
class SlidingAttentionSpec(MixerSpec):
    attention: AttentionSpec  # its weights and heads
    window: int  # the tokens that a query sees, with its own

    @property
    def dims(self) -> WindowDims:
        return WindowDims(self.attention.dims, self.window)

    @property
    def query_size(self) -> int:
        return self.attention.query_size

    @property
    def rope(self) -> Rope | None:
        return self.attention.rope

    def sliced(self, shard: Shard) -> Self:
        return replace(self, attention=self.attention.sliced(shard))

    def cache_fields(self) -> list[CacheField]:
        return [CacheField(RING, "slot", self.dims.state_shape)]

    def kernel_cases(self) -> list[KernelCase]:
        cases = [case for case in self.attention.kernel_cases() if case.kernel != "attention"]
        return [*cases, KernelCase("window_attention", self.dims), KernelCase("advance_windows", self.dims)]

    def parameters(self, active: bool) -> int:
        return self.attention.parameters(active)

    def attention_flops(self, context: int) -> int:
        return super().attention_flops(min(context, self.window))

    def build(self, load: Loader, at: str, index: int) -> SlidingAttention:
        return SlidingAttention(replace(self.attention.build(load, at, index), store_scales=UNSCALED))


@dataclass
class SlidingAttention:
    layer: Attention

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        layer = self.layer
        rings = cache[RING][layer.index]
        fresh, in_order = kernels.fresh_pages(rings, batch)
        q, gate = layer.project(kernels, x, fresh, in_order)
        y = kernels.window_attention(q, gate, layer.scale, fresh, rings, batch)
        batch.run_logged(partial(kernels.advance_windows, fresh, rings, batch))
        return kernels.matmul(y, layer.out_proj)
