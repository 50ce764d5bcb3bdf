"""Grouped-query attention over KV pages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import AttentionDims, KernelCase, KvScales, MatmulDims, Norm, Rope, Rotary, Weight
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, MixerSpec
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader
    from warmstate.runtime.models.parallel.collectives import GatheredNorm


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    hidden: int
    dims: AttentionDims
    scale: float | None = None  # of the scores; the default is head_dim ** -0.5
    full_qk_norm: bool = False  # one norm across all heads
    norm_names: tuple[str, str] = ("q_norm", "k_norm")
    out_name: str = "o_proj"
    field_name: str = "kv"
    kv_multipliers: tuple[float, float] = (1.0, 1.0)  # of the keys and the values, as they are stored
    layer_type: str | None = None  # if the config has a RoPE for each
    stores_alone: bool = False  # it also keeps the KV of tokens that it does not run

    @property
    def query_size(self) -> int:
        return self.dims.heads * self.dims.head_dim

    @property
    def kv_size(self) -> int:
        return self.dims.kv_heads * self.dims.head_dim

    @property
    def rope(self) -> Rope | None:
        return Rope(self.dims.rotary_dim, self.layer_type) if self.dims.rotary_dim else None

    def sliced(self, shard: Shard) -> Self:
        heads, kv_heads = self.dims.heads, self.dims.kv_heads
        dims = replace(self.dims, heads=shard.size(heads), kv_heads=shard.among(kv_heads).size(kv_heads))
        return replace(self, dims=dims)

    def cache_fields(self) -> list[CacheField]:
        return [CacheField(self.field_name, "token", (2, self.dims.kv_heads, self.dims.head_dim))]

    def kernel_cases(self) -> list[KernelCase]:
        cases = [KernelCase("rotate_and_store", self.dims), KernelCase("attention", self.dims)]
        cases.append(KernelCase("matmul", MatmulDims(self.query_size)))
        if self.full_qk_norm:
            cases += [KernelCase("rms_norm", self.query_size), KernelCase("rms_norm", self.kv_size)]
        if self.stores_alone:
            cases.append(KernelCase("rotate_and_store", replace(self.dims, heads=0)))
        return cases

    def parameters(self, active: bool) -> int:
        return self.hidden * (2 * self.query_size + 2 * self.kv_size + self.dims.gate_size)

    def build(self, load: Loader, at: str, index: int) -> Attention:
        dims, own, kv_shard = self.dims, self.sliced(load.shard), load.shard.among(self.dims.kv_heads)
        parts = 2 if dims.output_gate else 1  # each head's queries are followed by its gate
        queries = load.own_outputs(load.matrix(f"{at}.q_proj", parts * self.query_size, self.hidden))
        q, *gate = queries.split([dims.head_dim] * parts)
        if dims.head_gate:
            gate = [load.own_outputs(load.matrix(f"{at}.g_proj", dims.heads, self.hidden))]
        k = load.own_outputs(load.matrix(f"{at}.k_proj", self.kv_size, self.hidden), shard=kv_shard)
        v = load.own_outputs(load.matrix(f"{at}.v_proj", self.kv_size, self.hidden), shard=kv_shard)
        q_norm, k_norm = (f"{at}.{name}" for name in self.norm_names)
        full_norms = head_norms = None
        if self.full_qk_norm:
            full_norms = (
                load.gathered_norm(q_norm, self.query_size, load.shard),
                load.gathered_norm(k_norm, self.kv_size, kv_shard),
            )
        if dims.qk_norm:
            head_norms = load.norm(q_norm, dims.head_dim), load.norm(k_norm, dims.head_dim)
        kv_scales, (k_multiplier, v_multiplier) = load.kv_scales(at), self.kv_multipliers
        return Attention(
            field_name=self.field_name,
            index=index,
            in_proj=load.pack([q, k, v, *gate]),
            kv_proj=load.pack([k, v]) if self.stores_alone else None,
            query_size=own.query_size,
            kv_size=own.kv_size,
            full_norms=full_norms,
            head_norms=head_norms,
            rotary=load.rotary(self.rope),
            scale=dims.head_dim**-0.5 if self.scale is None else self.scale,
            kv_scales=kv_scales,
            store_scales=KvScales(kv_scales.k / k_multiplier, kv_scales.v / v_multiplier),
            skips_first_key=dims.skips_first_key,
            out_proj=load.row_parallel(f"{at}.{self.out_name}", self.hidden, self.query_size),
        )


@dataclass
class Attention:
    field_name: str
    index: int
    in_proj: Weight  # q, k, v, then any gate
    kv_proj: Weight | None  # for `store`
    query_size: int
    kv_size: int
    full_norms: tuple[GatheredNorm, GatheredNorm] | None
    head_norms: tuple[Norm, Norm] | None
    rotary: Rotary | None
    scale: float
    kv_scales: KvScales
    store_scales: KvScales  # the same, with any multipliers folded in
    skips_first_key: bool
    out_proj: Weight

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        kv = cache[self.field_name][self.index]
        q, gate = self.project(kernels, x, kv, batch)
        y = kernels.attention(q, gate, self.scale, kv, batch, self.skips_first_key, self.kv_scales)
        return kernels.matmul(y, self.out_proj)

    def store(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> None:
        """Writes the tokens' keys and values to their pages, and spends nothing on queries."""
        assert self.kv_proj and not self.full_norms
        kv, projected = cache[self.field_name][self.index], kernels.matmul(x, self.kv_proj)
        kernels.rotate_and_store(projected, self.head_norms, self.rotary, kv, batch, self.store_scales)

    def project(self, kernels: Kernels, x: Tensor, kv: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Writes the tokens' keys and values to these pages. Returns their queries and any gate."""
        projected = kernels.matmul(x, self.in_proj)
        qkv, gate = projected.tensor_split([self.query_size + 2 * self.kv_size], dim=1)
        if self.full_norms:
            q, k, _ = qkv.tensor_split([self.query_size, self.query_size + self.kv_size], dim=1)
            q_norm, k_norm = self.full_norms
            q_norm(kernels, q)
            k_norm(kernels, k)
        q = kernels.rotate_and_store(qkv, self.head_norms, self.rotary, kv, batch, self.store_scales)
        return q, gate if gate.numel() else None
