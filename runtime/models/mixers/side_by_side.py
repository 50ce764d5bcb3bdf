"""Two mixers that read one input. Their outputs are added in each shard, so the block needs one all-reduce."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import KernelCase, Rope
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, Mixer, MixerSpec
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader


@dataclass(frozen=True)
class SideBySideSpec(MixerSpec):
    """The two must have no cache field in common, and at most one RoPE between them."""

    hidden: int
    first: MixerSpec
    second: MixerSpec
    names: tuple[str, str]  # of their modules
    second_scale: float = 1.0  # of its output

    @property
    def query_size(self) -> int:
        return self.first.query_size + self.second.query_size

    @property
    def rope(self) -> Rope | None:
        return self.first.rope or self.second.rope

    def sliced(self, shard: Shard) -> Self:
        return replace(self, first=self.first.sliced(shard), second=self.second.sliced(shard))

    def cache_fields(self) -> list[CacheField]:
        return self.first.cache_fields() + self.second.cache_fields()

    def kernel_cases(self) -> list[KernelCase]:
        return [*self.first.kernel_cases(), *self.second.kernel_cases(), KernelCase("add", self.hidden)]

    def parameters(self, active: bool) -> int:
        return self.first.parameters(active) + self.second.parameters(active)

    def build(self, load: Loader, at: str, index: int) -> SideBySide:
        first, second = (f"{at}.{name}" for name in self.names)
        mixers = self.first.build(load, first, index), self.second.build(load, second, index)
        return SideBySide(*mixers, self.second_scale)


@dataclass
class SideBySide:
    first: Mixer
    second: Mixer
    second_scale: float

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        y = self.first(kernels, x, cache, batch)
        kernels.add(y, self.second(kernels, x, cache, batch), self.second_scale)
        return y
