"""How blocks read from the residual and write to it: one plain stream, or Qwen4's several gated ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from warmstate.kernels.params import KernelCase, MatmulDims, Norm, StreamDims, Weight

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader


@dataclass
class Residual:
    """That of one forward. A block writes by setting `delta`, which the next read adds in the same pass."""

    values: Tensor
    delta: Tensor | None = None
    gates: Tensor | None = None  # logits of how much of `delta` each stream takes. Without them it is as wide as all


class Reader(Protocol):
    def __call__(self, kernels: Kernels, residual: Residual) -> Tensor:
        """Adds the last block's output to the residual, and gives the next block's input."""


class ResidualSpec(ABC):
    """`at` names a reader's tensors. A block that has none reads the whole residual as it is, and adds to all of it."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Of the residual, for one token."""

    @abstractmethod
    def start(self, kernels: Kernels, embedded: Tensor) -> Residual: ...

    @abstractmethod
    def reader(self, load: Loader, at: str | None, scale: float = 1.0) -> Reader:
        """Builds a block's, whose normed input is times `scale`. Every shard has all of it."""

    @abstractmethod
    def last_reader(self, load: Loader, at: str) -> Reader:
        """Builds the output head's."""

    @abstractmethod
    def for_draft_head(self, residual: Residual, last_read: Tensor) -> Tensor:
        """Gives what a draft head takes as the model's hidden state."""

    @abstractmethod
    def kernel_cases(self, is_read_whole: bool) -> list[KernelCase]:
        """Lists the kernels of a reader that has no tensors, or of one that has."""

    @property
    def reader_parameters(self) -> int:
        """The weights in the matrices of one reader."""
        return 0


@dataclass(frozen=True)
class PlainSpec(ResidualSpec):
    hidden: int
    delta_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def width(self) -> int:
        return self.hidden

    def start(self, kernels: Kernels, embedded: Tensor) -> Residual:
        return Residual(embedded)

    def reader(self, load: Loader, at: str | None, scale: float = 1.0) -> Reader:
        norm = load.norm(at, self.hidden) if at else None
        if norm:
            norm.weight.mul_(scale)
        return PlainReader(norm, self.delta_scale)

    def last_reader(self, load: Loader, at: str) -> Reader:
        """Takes the scale of the logits: the head is linear, and may share its weights with the embedding."""
        return self.reader(load, at, self.logit_scale)

    def for_draft_head(self, residual: Residual, last_read: Tensor) -> Tensor:
        return last_read

    def kernel_cases(self, is_read_whole: bool) -> list[KernelCase]:
        return [KernelCase("add" if is_read_whole else "add_rms_norm", self.hidden)]


@dataclass
class PlainReader:
    norm: Norm | None
    delta_scale: float

    def __call__(self, kernels: Kernels, residual: Residual) -> Tensor:
        if self.norm:
            return kernels.add_rms_norm(residual.values, residual.delta, self.norm, self.delta_scale)
        if residual.delta is not None:
            kernels.add(residual.values, residual.delta, self.delta_scale)
        return residual.values


@dataclass(frozen=True)
class StreamsSpec(ResidualSpec):
    """A block reads a gated mean of the normed streams, and writes to each with a weight between 0 and 2."""

    dims: StreamDims

    @property
    def width(self) -> int:
        return self.dims.count * self.dims.hidden

    @property
    def reader_parameters(self) -> int:
        return self.width * (2 * self.dims.rank + self.dims.count)

    def start(self, kernels: Kernels, embedded: Tensor) -> Residual:
        return Residual(kernels.spread_streams(embedded, self.dims.count))

    def reader(self, load: Loader, at: str | None, scale: float = 1.0) -> Reader:
        assert scale == 1, "the gates come from the norm too, so no scale can be folded into it"
        return self._gated_reader(load, at, writes=True) if at else AllStreamsReader(self.dims.count)

    def last_reader(self, load: Loader, at: str) -> Reader:
        return self._gated_reader(load, at, writes=False)

    def for_draft_head(self, residual: Residual, last_read: Tensor) -> Tensor:
        return residual.values

    def kernel_cases(self, is_read_whole: bool) -> list[KernelCase]:
        if is_read_whole:
            return [KernelCase("add", self.width)]
        cases = [KernelCase(name, self.dims) for name in ("spread_streams", "write_streams", "mix_streams")]
        products = [KernelCase("matmul", MatmulDims(inputs)) for inputs in (self.width, self.dims.rank)]
        return [*cases, *products, KernelCase("silu", self.dims.rank)]

    def _gated_reader(self, load: Loader, at: str, writes: bool) -> GatedReader:
        count, rank = self.dims.count, self.dims.rank
        norm = load.norm(f"{at}.hc_norm", self.width)
        norm.weight.div_(count)  # the model divides both products of the normed streams by this, and their sum too
        down = [load.matrix(f"{at}.input_mix_weight_down", rank, self.width)]
        if writes:
            down.append(load.matrix(f"{at}.block_inject_weight", count, self.width))
        up = load.matrix(f"{at}.input_mix_weight_up", self.width, rank)
        return GatedReader(count, rank, norm, load.pack(down, sensitive=True), load.pack([up], sensitive=True))


@dataclass
class GatedReader:
    count: int
    rank: int
    norm: Norm
    down: Weight  # the low-rank input of `up`, then the gates of the block's write
    up: Weight

    def __call__(self, kernels: Kernels, residual: Residual) -> Tensor:
        normed = _write(kernels, residual, self.count, self.norm)
        low, residual.gates = kernels.matmul(normed, self.down).tensor_split([self.rank], dim=1)
        kernels.silu(low)
        return kernels.mix_streams(normed, kernels.matmul(low, self.up), self.count)


@dataclass
class AllStreamsReader:
    count: int

    def __call__(self, kernels: Kernels, residual: Residual) -> Tensor:
        streams = _write(kernels, residual, self.count, None)
        residual.gates = None
        return streams


def _write(kernels: Kernels, residual: Residual, count: int, norm: Norm | None) -> Tensor:
    if residual.delta is not None and residual.gates is not None:
        return kernels.write_streams(residual.values, count, (residual.delta, residual.gates), norm)
    if residual.delta is not None:
        kernels.add(residual.values, residual.delta)
    return kernels.write_streams(residual.values, count, None, norm) if norm else residual.values
