"""Qwen4's attention, in which an indexer picks the groups of tokens that each query reads.

`kernels/reference/sparse.py` describes its state.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from warmstate.kernels.params import OPEN_GROUP_ROOM, Groups, IndexerDims, KernelCase, Norm, SparseDims, Weight
from warmstate.runtime.models.mixers.attention import Attention, AttentionSpec
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader


@dataclass(frozen=True)
class SparseAttentionSpec(AttentionSpec):
    """Every shard runs the whole indexer, so they pick the same groups without a collective."""

    indexer: IndexerDims = field(kw_only=True)

    def __post_init__(self) -> None:
        indexer = self.indexer
        if indexer.budget % indexer.group_size or indexer.head_dim % indexer.group_size:
            raise ValueError(
                f"indexer_compress_ratio ({indexer.group_size}) must divide indexer_budget ({indexer.budget}) "
                f"and indexer_head_dim ({indexer.head_dim})"
            )

    @property
    def index_size(self) -> int:
        """The width of the indexer's queries and its one key."""
        return (self.indexer.heads + 1) * self.indexer.head_dim

    def cache_fields(self) -> list[CacheField]:
        width = self.indexer.head_dim
        return [
            *super().cache_fields(),
            CacheField(f"{self.field_name}_index", "token", (width,), group_size=self.indexer.group_size),
            CacheField(f"{self.field_name}_open_group", "slot", (width + OPEN_GROUP_ROOM,), float32=True),
        ]

    def kernel_cases(self) -> list[KernelCase]:
        dims = SparseDims(self.dims, self.indexer)
        own = [KernelCase(kernel, dims) for kernel in ("pool_and_store", "pick_groups", "sparse_attention")]
        return [case for case in super().kernel_cases() if case.kernel != "attention"] + own

    def parameters(self, active: bool) -> int:
        return super().parameters(active) + self.hidden * self.index_size

    def attention_flops(self, context: int) -> int:
        indexer = self.indexer
        scoring = 2 * indexer.heads * indexer.head_dim * (context // indexer.group_size)
        return scoring + super().attention_flops(min(context, indexer.budget))

    def kv_values_read(self, context: int, queries: int) -> int:
        """All of the index is read, and of the KV at most what each query picks."""
        unpicked = max(0, context - queries * self.indexer.budget)
        return super().kv_values_read(context, queries) - 2 * self.kv_size * unpicked

    def build(self, load: Loader, at: str, index: int) -> SparseAttention:
        q_norm, k_norm = (load.norm(f"{at}.indexer.{part}_layernorm", self.indexer.head_dim) for part in "qk")
        projection = load.matrix(f"{at}.indexer.index_qk_proj", self.index_size, self.hidden)
        return SparseAttention(
            **vars(super().build(load, at, index)),
            index_proj=load.pack([projection], sensitive=True),
            index_norms=(q_norm, k_norm),
            groups=SparseDims(self.dims, self.indexer).groups,
        )


@dataclass(kw_only=True)
class SparseAttention(Attention):
    index_proj: Weight  # q, then k
    index_norms: tuple[Norm, Norm]
    groups: Groups

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        """A draft head runs this only on guesses, which must leave its slot as `store` wrote it.

        So a group that several guesses close is pooled without the earlier ones, until the model has run them.
        """
        q, gate = self.project(kernels, x, self._own(cache), batch)
        index_q = self._store_index(kernels, x, cache, batch, advances=not self.skips_first_key)
        picks = kernels.pick_groups(index_q, self.groups, self._own(cache, "_index"), batch)
        y = kernels.sparse_attention(q, gate, self.scale, self._own(cache), picks, self.groups, batch, self.kv_scales)
        return kernels.matmul(y, self.out_proj)

    def store(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> None:
        self._store_index(kernels, x, cache, batch, advances=True)
        super().store(kernels, x, cache, batch)

    def _store_index(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch, advances: bool) -> Tensor:
        inputs = kernels.matmul(x, self.index_proj), self.index_norms, self.rotary, self.groups
        state = self._own(cache, "_index"), self._own(cache, "_open_group")
        return batch.run_logged(partial(kernels.pool_and_store, *inputs, *state, batch, advances))

    def _own(self, cache: CacheTensors, suffix: str = "") -> Tensor:
        return cache[self.field_name + suffix][self.index]
