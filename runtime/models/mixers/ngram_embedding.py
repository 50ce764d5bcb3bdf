"""Qwen4's n-gram embeddings: hashes of the last few tokens pick rows of a vast table, which gates let into the streams.

The table is never copied. It stays in the model's files, and the system keeps the rows that are in use in memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from warmstate.kernels.params import (
    RECENT_TOKENS,
    Conv,
    ConvDims,
    KernelCase,
    MatmulDims,
    NgramDims,
    NgramGate,
    NgramHash,
    Weight,
)
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, MixerSpec
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.protocol.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.table import Table
    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader

TOKENS, WINDOW = "ngram_tokens", "ngram_conv"  # the fields of a slot


class HashConstants(NamedTuple):
    """The names are those of the tensors."""

    layer_multipliers: tuple[int, ...]
    ngram_heads_vocab_sizes: tuple[int, ...]
    ngram_heads_offsets: tuple[int, ...]


@dataclass(frozen=True)
class NgramEmbeddingSpec(MixerSpec):
    """Its layer takes all the residual streams, side by side and not normed, and gives what is added to each."""

    dims: NgramDims
    conv_kernel: int
    eos_token_id: int  # no n-gram reaches back past it
    constants: HashConstants | None = None  # of a file that does not have them as tensors

    def __post_init__(self) -> None:
        dims = self.dims
        if not 1 < dims.ngram_size <= RECENT_TOKENS + 1:
            raise ValueError(f"ngram_size is {dims.ngram_size}; supported: 2 to {RECENT_TOKENS + 1}")
        if dims.heads < 1 or dims.embed_dim % dims.heads:
            raise ValueError(f"ple_embed_dim is {dims.embed_dim}, which {dims.heads} n-gram heads cannot share")

    @property
    def conv_dims(self) -> ConvDims:
        """The conv is dilated by the n-grams' size. It runs as a plain one, with zeros between its taps."""
        return ConvDims(self.dims.all_streams, (self.conv_kernel - 1) * self.dims.ngram_size + 1)

    def sliced(self, shard: Shard) -> Self:
        """Each shard runs the whole layer: it is small, and the shards on a host share the table's pages."""
        return self

    def cache_fields(self) -> list[CacheField]:
        return [
            CacheField(TOKENS, "slot", (RECENT_TOKENS,), float32=True),
            CacheField(WINDOW, "slot", self.conv_dims.state_shape),
        ]

    def kernel_cases(self) -> list[KernelCase]:
        return [
            *(KernelCase(kernel, self.dims) for kernel in ("hash_ngrams", "read_rows", "gate_ngrams")),
            KernelCase("matmul", MatmulDims(self.dims.embed_dim)),
            KernelCase("causal_conv", self.conv_dims),
            KernelCase("add", self.dims.all_streams),
        ]

    def parameters(self, active: bool) -> int:
        return self.dims.embed_dim * (self.dims.all_streams + self.dims.hidden)

    def build(self, load: Loader, at: str, index: int) -> NgramEmbedding:
        dims, width = self.dims, self.dims.all_streams
        table = load.table(f"{at}.ple_embedding.ngram_embedding", dims.embed_dim // dims.heads)
        keys = load.matrix(f"{at}.key_proj", width, dims.embed_dim)
        values = load.matrix(f"{at}.value_proj", dims.hidden, dims.embed_dim)
        norms = (load.norm(f"{at}.norm_{name}", width).weight for name in ("query", "key", "conv"))
        taps = load.vector(f"{at}.conv1d.weight", width, 1, self.conv_kernel)
        dilated = taps.new_zeros(width, 1, self.conv_dims.conv_kernel)
        dilated[..., :: dims.ngram_size] = taps
        return NgramEmbedding(
            index=index,
            hash=self._hash(load, f"{at}.ple_embedding", table),
            table=table,
            in_proj=load.pack([keys, values]),
            gate=NgramGate(next(norms) * next(norms), next(norms), load.norm_eps),
            conv=load.conv([dilated]),
            shards=load.shard.count,
        )

    def _hash(self, load: Loader, at: str, table: Table) -> NgramHash:
        counts = self.dims.ngram_size, self.dims.heads, self.dims.heads
        names = zip(HashConstants._fields, counts, strict=True)
        constants = self.constants or [load.source.tensor(f"{at}.{name}", count).tolist() for name, count in names]
        if tuple(map(len, constants)) != counts or any(type(n) is not int for own in constants for n in own):
            raise StartupError(f"the hash constants of {at} are not runs of {list(counts)} integers")
        multipliers, sizes, offsets = constants
        for size, offset in zip(sizes, offsets, strict=True):
            if not 0 <= offset < offset + size <= min(table.rows, 1 << 31):
                raise StartupError(f"{at} hashes to rows {offset} to {offset + size}, of a table of {table.rows}")
        return NgramHash(load.integers(multipliers), load.integers(sizes), load.integers(offsets), self.eos_token_id)


@dataclass
class NgramEmbedding:
    index: int
    hash: NgramHash
    table: Table
    in_proj: Weight  # a key for each stream, then the value that they share
    gate: NgramGate
    conv: Conv
    shards: int

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        rows = batch.run_logged(partial(kernels.hash_ngrams, self.hash, cache[TOKENS][self.index], batch))
        keys_and_value = kernels.matmul(kernels.read_rows(self.table, rows), self.in_proj)
        y, normed = kernels.gate_ngrams(x, keys_and_value, self.gate)
        window = cache[WINDOW][self.index]
        kernels.add(y, batch.run_logged(partial(kernels.causal_conv, normed, self.conv, window, batch)))
        if self.shards > 1:
            kernels.add(y, y, 1 / self.shards - 1)  # leaves this shard's share of the sum
        return y
