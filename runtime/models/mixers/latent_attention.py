"""Multi-head latent attention (MLA), whose pages hold each token's compressed KV, once for all heads.

`kv_b_proj` would make each head's key and value from that latent. Here its key half multiplies the queries instead,
and its value half the mixed latents. Prompts and decodes both go this way, so chunks cannot change a bit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import HeadMatmulDims, KernelCase, LatentDims, MatmulDims, Norm, Rope, Rotary, Weight
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, MixerSpec
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader

FIELD = "latent_kv"
NORM_EPS = 1e-6  # of both low-rank norms, whatever the model's own


@dataclass(frozen=True)
class LatentAttentionSpec(MixerSpec):
    """Reads transformers' tensors. In place of `kv_b_proj`, a source may give its halves just as GGUF stores them:

    `k_b_proj.weight` [heads, rank, key_dim] and `v_b_proj.weight` [heads, value_dim, rank], which stay quantised.
    """

    hidden: int
    dims: LatentDims
    key_dim: int  # qk_nope_head_dim
    value_dim: int
    query_rank: int | None = None  # q_lora_rank
    scale: float | None = None  # of the scores; the default is (key_dim + shared_dim) ** -0.5

    @property
    def query_size(self) -> int:
        """The mean of the widths of attention's two products."""
        return self.dims.heads * (self.dims.rank + self.dims.shared_dim // 2)

    @property
    def rope(self) -> Rope | None:
        return Rope(self.dims.shared_dim) if self.dims.rope else None

    def sliced(self, shard: Shard) -> Self:
        """Every shard computes and keeps all the latents."""
        return replace(self, dims=replace(self.dims, heads=shard.size(self.dims.heads)))

    def cache_fields(self) -> list[CacheField]:
        return [CacheField(FIELD, "token", (self.dims.width,))]

    def kernel_cases(self) -> list[KernelCase]:
        heads, rank = self.dims.heads, self.dims.rank
        cases = [
            KernelCase("store_latents", self.dims),
            KernelCase("latent_attention", self.dims),
            KernelCase("matmul_by_head", HeadMatmulDims(heads, rank, self.key_dim)),
            KernelCase("matmul_by_head", HeadMatmulDims(heads, self.value_dim, rank)),
            KernelCase("matmul", MatmulDims(heads * self.value_dim)),
        ]
        if self.query_rank:
            cases += [KernelCase("rms_norm", self.query_rank), KernelCase("matmul", MatmulDims(self.query_rank))]
        return cases

    def parameters(self, active: bool) -> int:
        dims = self.dims
        queries = dims.heads * (self.key_dim + dims.shared_dim)
        count = self.query_rank * (self.hidden + queries) if self.query_rank else self.hidden * queries
        count += self.hidden * (dims.width + dims.heads * (self.value_dim + dims.output_gate))
        return count + dims.heads * (self.key_dim + self.value_dim) * dims.rank

    def build(self, load: Loader, at: str, index: int) -> LatentAttention:
        dims, heads = self.dims, load.shard.size(self.dims.heads)
        name, inputs = ("q_b_proj", self.query_rank) if self.query_rank else ("q_proj", self.hidden)
        all_queries = load.matrix(f"{at}.{name}", dims.heads * (self.key_dim + dims.shared_dim), inputs)
        q, q_shared = load.own_outputs(all_queries).split([self.key_dim, dims.shared_dim])
        queries, low_rank = [q, self._paired_by_halves(q_shared)], None
        if self.query_rank:
            low_rank = _norm(load, f"{at}.q_a_layernorm", self.query_rank), load.pack(queries)
            queries = [load.matrix(f"{at}.q_a_proj", self.query_rank, self.hidden)]
        compressed = load.matrix(f"{at}.kv_a_proj_with_mqa", dims.width, self.hidden)
        latent, shared = compressed.split([dims.rank, dims.shared_dim])
        gate = [load.own_outputs(load.matrix(f"{at}.g_proj", dims.heads, self.hidden))] if dims.output_gate else []
        key_proj, value_proj = self._halves(load, at)
        return LatentAttention(
            index=index,
            in_proj=load.pack([*queries, latent, self._paired_by_halves(shared), *gate]),
            sizes=(self.query_rank or heads * (self.key_dim + dims.shared_dim), dims.width, heads * dims.output_gate),
            low_rank=low_rank,
            query_sizes=(heads * self.key_dim, heads * dims.shared_dim),
            norm=_norm(load, f"{at}.kv_a_layernorm", dims.rank),
            rotary=load.rotary(self.rope),
            scale=(self.key_dim + dims.shared_dim) ** -0.5 if self.scale is None else self.scale,
            kv_scale=load.kv_scales(at).k,
            key_proj=key_proj,
            value_proj=value_proj,
            out_proj=load.row_parallel(f"{at}.o_proj", self.hidden, dims.heads * self.value_dim),
        )

    def _paired_by_halves(self, shared: Matrix) -> Matrix:
        """Moves RoPE's pairs from neighbouring rows to the two halves of each head. No score changes."""
        if not self.dims.rope:
            return shared
        import torch

        return shared.rows(torch.arange(shared.shape[-2]).view(-1, self.dims.shared_dim // 2, 2).mT.flatten())

    def _halves(self, load: Loader, at: str) -> tuple[Weight, Weight]:
        """Gives this shard's matrices from a query to the latent, and from the latent to a value."""
        heads, rank = self.dims.heads, self.dims.rank
        if f"{at}.k_b_proj.weight" in load.source:
            keys = load.fused([f"{at}.k_b_proj.weight"], heads, rank, self.key_dim)
            values = load.fused([f"{at}.v_b_proj.weight"], heads, self.value_dim, rank)
            own = load.shard.slice(heads)
            return load.pack([keys.expert(own)], sensitive=True), load.pack([values.expert(own)], sensitive=True)
        whole = load.matrix(f"{at}.kv_b_proj", heads * (self.key_dim + self.value_dim), rank)
        keys, values = load.own_outputs(whole).split([self.key_dim, self.value_dim])
        return load.pack_by_head(keys, self.key_dim, transposed=True), load.pack_by_head(values, self.value_dim)


def _norm(load: Loader, at: str, width: int) -> Norm:
    return load.norm(at, width)._replace(eps=NORM_EPS)


@dataclass
class LatentAttention:
    index: int
    in_proj: Weight
    sizes: tuple[int, int, int]  # of its parts: the queries or their low-rank form, the compressed KV, and any gate
    low_rank: tuple[Norm, Weight] | None  # from that form to the queries
    query_sizes: tuple[int, int]  # every head's part for its own key, and then every head's for the shared one
    norm: Norm
    rotary: Rotary | None
    scale: float
    kv_scale: float
    key_proj: Weight
    value_proj: Weight
    out_proj: Weight

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        queries, compressed, gate = kernels.matmul(x, self.in_proj).split_with_sizes(self.sizes, dim=1)
        if self.low_rank:
            norm, expand = self.low_rank
            kernels.rms_norm(queries, norm)
            queries = kernels.matmul(queries, expand)
        q, q_shared = queries.split_with_sizes(self.query_sizes, dim=1)
        kv = cache[FIELD][self.index]
        kernels.store_latents(compressed, q_shared, self.norm, self.rotary, kv, batch, self.kv_scale)
        q = kernels.matmul_by_head(q, self.key_proj)
        y = kernels.latent_attention(q, q_shared, gate if gate.numel() else None, self.scale, kv, batch, self.kv_scale)
        return kernels.matmul(kernels.matmul_by_head(y, self.value_proj), self.out_proj)
