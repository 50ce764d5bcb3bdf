"""What every mixer has: a spec, which is known from the config, and the layer that the spec builds."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, Self

from warmstate.kernels.params import KernelCase, Rope
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader

Scope = Literal["slot", "token"]
CacheTensors = Mapping[str, "Tensor"]  # views of the arena by field name: [layers, slots or pages, ...]


class Mixer(Protocol):
    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        """Gives this shard's part of what the block adds to the residual. It must not change `x`."""


@dataclass(frozen=True)
class CacheField:
    """A tensor that one layer keeps for each slot, or for each token.

    In a page, a token field has the block's tokens as its last dimension but one.
    """

    name: str
    scope: Scope
    shape: tuple[int, ...]
    float32: bool = False  # otherwise it has the model's dtype
    group_size: int = 1  # a token field has one entry for so many tokens

    def nbytes(self, itemsize: int) -> int:
        return math.prod(self.shape) * (4 if self.float32 else itemsize) // self.group_size


class MixerSpec(ABC):
    """Describes the part of a block that has weights: attention, a recurrent layer, an MLP or experts."""

    def cache_fields(self) -> list[CacheField]:
        """Lists what the layer keeps between steps, in the order of its bytes."""
        return []

    @abstractmethod
    def sliced(self, shard: Shard) -> Self:
        """Gives the sizes of one shard of the layer. Raises ValueError if they do not divide."""

    @abstractmethod
    def kernel_cases(self) -> list[KernelCase]:
        """Lists the kernels that it runs, for the self-check."""

    @abstractmethod
    def parameters(self, active: bool) -> int:
        """Counts the weights in its matrices, routers aside: those that one token uses, or all."""

    @abstractmethod
    def build(self, load: Loader, at: str, index: int) -> Mixer:
        """Reads the loader's shard of the tensors under the prefix `at`. The shards' outputs add up to the layer's.

        `index` is the layer's place in its cache fields.
        """

    @property
    def query_size(self) -> int:
        """The width of the queries that attend to cached keys."""
        return 0

    def attention_flops(self, context: int) -> int:
        """Counts the arithmetic of one token's attention to so many before it."""
        return 4 * self.query_size * context

    def kv_values_read(self, context: int, queries: int) -> int:
        """Counts the values that a run of queries reads from the pages of a context."""
        return context * sum(field.nbytes(1) for field in self.cache_fields() if field.scope == "token")

    @property
    def rope(self) -> Rope | None:
        return None
