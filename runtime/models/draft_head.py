"""Qwen's multi-token prediction (MTP) head: one attention layer that guesses the model's next hidden state.

Its input at position j is token j with the model's hidden state at j - 1, and it keeps that row's
KV at j. The slot keeps the last hidden state. So a prefix's bytes depend on that prefix alone, and
are saved, moved and restored with the model's own. Position 0 has no such input, and is not attended to.

In a model with several residual streams, the hidden state is all of them, before they are mixed for the output head.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from warmstate.kernels.params import Conv, ConvDims, KernelCase, MatmulDims, Norm, Weight
from warmstate.runtime.models.mixers.attention import Attention, AttentionSpec
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, Mixer, MixerSpec
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.residual import PlainSpec, Reader, Residual, ResidualSpec, StreamsSpec
from warmstate.runtime.protocol.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader
    from warmstate.runtime.models.parallel.collectives import Collectives

PREFIX = "mtp."
LAYER = f"{PREFIX}layers.0"
LAST_HIDDEN = "last_hidden"  # the field of a slot


class Join(Protocol):
    def __call__(self, kernels: Kernels, embedded: Tensor, previous: Tensor) -> Residual:
        """Starts the head's residual, from the tokens' normed embeddings and the hidden states before them."""


@dataclass(frozen=True)
class DraftHeadSpec:
    attention: AttentionSpec
    mlp: MixerSpec

    @classmethod
    def like(cls, attention: AttentionSpec, mlp: MixerSpec, **others: Any) -> Self:
        """Describes a head whose layer is as the model's own."""
        dims = replace(attention.dims, skips_first_key=True)
        return cls(replace(attention, dims=dims, field_name="draft_kv", stores_alone=True), mlp, **others)

    @property
    def residual(self) -> ResidualSpec:
        return PlainSpec(self.attention.hidden)

    @property
    def parameters(self) -> int:
        layer = self.attention.parameters(False) + self.mlp.parameters(False)
        return 2 * self.attention.hidden**2 + layer + 3 * self.residual.reader_parameters

    def sliced(self, shard: Shard) -> Self:
        """Splits the layer. Every shard has all of the join and of the last hidden state, which saves a collective."""
        return replace(self, attention=self.attention.sliced(shard), mlp=self.mlp.sliced(shard))

    def cache_fields(self) -> list[CacheField]:
        return [CacheField(LAST_HIDDEN, "slot", (1, self.residual.width)), *self.attention.cache_fields()]

    def kernel_cases(self) -> list[KernelCase]:
        return [
            KernelCase("causal_conv", ConvDims(self.residual.width, 2, silu=False)),
            *self._join_cases(),
            *self.attention.kernel_cases(),
            *self.mlp.kernel_cases(),
        ]

    def build(self, load: Loader) -> DraftHead:
        """Reads every tensor of the head. One that is missing, misshapen or left over is a `StartupError`."""
        head = DraftHead(
            load.collectives,
            Conv(load.constant([1, 0])[:, None].repeat(1, self.residual.width)),
            load.norm(f"{PREFIX}pre_fc_norm_embedding", self.attention.hidden),
            self._join(load, load.norm(f"{PREFIX}pre_fc_norm_hidden", self.residual.width)),
            self.attention.build(load, f"{LAYER}.self_attn", 0),
            self.mlp.build(load, f"{LAYER}.mlp", 0),
            *self._readers(load),
        )
        if unknown := load.source.discard(PREFIX):
            raise StartupError(f"it has {len(unknown)} unknown tensors, such as {unknown[0]}")
        return head

    def _join_cases(self) -> list[KernelCase]:
        hidden = self.attention.hidden
        return [KernelCase("concat", hidden), KernelCase("matmul", MatmulDims(2 * hidden))]

    def _join(self, load: Loader, hidden_norm: Norm) -> Join:
        hidden = self.attention.hidden
        return PlainJoin(hidden_norm, load.weight(f"{PREFIX}fc", hidden, 2 * hidden))

    def _readers(self, load: Loader) -> tuple[Reader, Reader, Reader, Reader]:
        read = partial(self.residual.reader, load)
        attention, mlp = read(f"{LAYER}.input_layernorm"), read(f"{LAYER}.post_attention_layernorm")
        return attention, mlp, read(f"{PREFIX}norm"), read(None)


@dataclass(frozen=True)
class StreamsHeadSpec(DraftHeadSpec):
    streams: StreamsSpec = field(kw_only=True)

    @property
    def residual(self) -> ResidualSpec:
        return self.streams

    def _join_cases(self) -> list[KernelCase]:
        return [KernelCase("add_rms_norm", self.attention.hidden), KernelCase("add", self.streams.width)]

    def _join(self, load: Loader, hidden_norm: Norm) -> Join:
        hidden = self.attention.hidden
        products = (load.weight(f"{PREFIX}fc_{name}", hidden, hidden) for name in ("embedding", "hidden"))
        return StreamsJoin(self.streams.dims.count, hidden_norm, *products)

    def _readers(self, load: Loader) -> tuple[Reader, Reader, Reader, Reader]:
        read = partial(self.streams.reader, load)
        attention, mlp = read(f"{LAYER}.attn_hyper_connection"), read(f"{LAYER}.mlp_hyper_connection")
        return attention, mlp, read(None), self.streams.last_reader(load, f"{PREFIX}hyper_connection_mixer")


@dataclass
class PlainJoin:
    hidden_norm: Norm
    fc: Weight

    def __call__(self, kernels: Kernels, embedded: Tensor, previous: Tensor) -> Residual:
        both = kernels.concat(embedded, kernels.add_rms_norm(previous, None, self.hidden_norm))
        return Residual(kernels.matmul(both, self.fc))


@dataclass
class StreamsJoin:
    count: int
    hidden_norm: Norm
    fc_embedding: Weight
    fc_hidden: Weight  # for each stream

    def __call__(self, kernels: Kernels, embedded: Tensor, previous: Tensor) -> Residual:
        each = kernels.write_streams(previous, self.count, None, self.hidden_norm).view(-1, embedded.shape[1])
        streams = kernels.matmul(each, self.fc_hidden).view(previous.shape)
        return Residual(streams, kernels.spread_streams(kernels.matmul(embedded, self.fc_embedding), self.count))


@dataclass
class DraftHead:
    collectives: Collectives
    delay: Conv  # gives each token the input before it; its window is the slot's last hidden state
    embedding_norm: Norm
    join: Join
    attention: Attention
    mlp: Mixer
    read_for_attention: Reader
    read_for_mlp: Reader
    read_hidden: Reader
    read_out: Reader  # from a hidden state to the output head's input

    @property
    def width(self) -> int:
        """Of a hidden state."""
        return self.delay.weight.shape[1]

    def follow(self, kernels: Kernels, embedded: Tensor, hidden: Tensor, cache: CacheTensors, batch: Batch) -> None:
        """Keeps the head's KV and the slots' last hidden states up with a forward of the model."""
        window = cache[LAST_HIDDEN][0]
        previous = batch.run_logged(partial(kernels.causal_conv, hidden, self.delay, window, batch, silu=False))
        residual = self._start(kernels, embedded, previous)
        self.attention.store(kernels, self.read_for_attention(kernels, residual), cache, batch)

    def guess(self, kernels: Kernels, embedded: Tensor, previous: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        """Guesses the tokens' hidden states. The KV that it writes is overwritten when the model runs them."""
        residual = self._start(kernels, embedded, previous)
        for read, mixer in (self.read_for_attention, self.attention), (self.read_for_mlp, self.mlp):
            residual.delta = self.collectives.all_reduce(kernels, mixer(kernels, read(kernels, residual), cache, batch))
        return self.read_hidden(kernels, residual)

    def _start(self, kernels: Kernels, embedded: Tensor, previous: Tensor) -> Residual:
        return self.join(kernels, kernels.add_rms_norm(embedded, None, self.embedding_norm), previous)
