"""The forward pass, the same for every model and back end.

Only kernels and views appear here. Any other tensor operation would be missing from a replay.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from warmstate.kernels.interface import Batch, Experts, Norm, Rotary, Weight
from warmstate.kernels.reference import Kernels


class CacheTensors(NamedTuple):
    """Views of the arena. Each starts with the layers of its kind."""

    kv: Tensor  # [layers, pages, 2, heads, block, width]
    conv: Tensor  # [layers, slots, taps - 1, channels]
    ssm: Tensor  # [layers, slots * checkpoint_stride, heads, key width, value width]


class Mixer(Protocol):
    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor: ...


class FeedForward(Protocol):
    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor: ...


@dataclass
class Attention:
    index: int  # among the attention layers
    project: Weight  # q, k, v, then any gate
    qkv_width: int
    norms: tuple[Norm, Norm] | None
    rotary: Rotary
    out: Weight

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        qkv, gate = kernels.linear(x, self.project).tensor_split([self.qkv_width], dim=1)
        kv = cache.kv[self.index]
        q = kernels.rotate_and_store(qkv, self.norms, self.rotary, kv, batch)
        return kernels.linear(kernels.attention(q, gate if gate.numel() else None, kv, batch), self.out)


@dataclass
class GatedDeltaNet:
    index: int  # among the linear layers
    project: Weight  # q, k, v, then the output gate z
    project_ba: Weight  # apart, because FP8 releases keep it wide
    taps: Tensor
    decay: Tensor
    norm: Norm
    out: Weight

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        qkv, z = kernels.linear(x, self.project).tensor_split([self.taps.shape[1]], dim=1)
        ba = kernels.linear(x, self.project_ba)
        qkv = kernels.causal_conv(qkv, self.taps, cache.conv[self.index], batch)
        mixed = kernels.gated_delta(qkv, ba, self.decay, cache.ssm[self.index], batch)
        return kernels.linear(kernels.gated_rms_norm(mixed, z, self.norm), self.out)


@dataclass
class Mlp:
    gate_up: Weight
    down: Weight

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.linear(kernels.linear(x, self.gate_up), self.down)


@dataclass
class MixtureOfExperts:
    router: Weight  # a logit for each expert, then the shared expert's
    experts: Experts
    shared: Mlp

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.experts(x, kernels.linear(x, self.router), self.experts, self.shared(kernels, x))


class Layer(NamedTuple):
    mixer_norm: Norm
    mixer: Mixer
    feed_norm: Norm
    feed: FeedForward


@dataclass
class Decoder:
    kernels: Kernels
    embedding: Weight
    head: Weight
    layers: list[Layer]
    norm: Norm

    def forward(self, cache: CacheTensors, batch: Batch) -> Tensor:
        """Every token's final hidden state. Overwrites the rows' slots and appends to their pages."""
        kernels = self.kernels
        residual, delta = kernels.embed(batch.token_ids, self.embedding), None
        for layer in self.layers:
            delta = layer.mixer(kernels, kernels.add_rms_norm(residual, delta, layer.mixer_norm), cache, batch)
            delta = layer.feed(kernels, kernels.add_rms_norm(residual, delta, layer.feed_norm))
        return kernels.add_rms_norm(residual, delta, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head).float()
