"""The dense MLP."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import Activation, KernelCase, MatmulDims, Weight
from warmstate.runtime.models.mixers.interface import CacheTensors, MixerSpec
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader


@dataclass(frozen=True)
class MlpSpec(MixerSpec):
    hidden: int
    intermediate_size: int
    activation: Activation = Activation.SWIGLU
    up_names: tuple[str, ...] = ("gate_proj", "up_proj")  # equal parts of the first matrix
    down_name: str = "down_proj"
    limit: float = math.inf  # of SwiGLU's factors

    @property
    def up_rows(self) -> int:
        return self.activation.rows_per_output * self.intermediate_size

    @property
    def is_limited(self) -> bool:
        return self.limit < math.inf

    def sliced(self, shard: Shard) -> Self:
        return replace(self, intermediate_size=shard.size(self.intermediate_size))

    def kernel_cases(self) -> list[KernelCase]:
        return [
            KernelCase("matmul", MatmulDims(self.hidden, self.activation, limited=self.is_limited)),
            KernelCase("matmul", MatmulDims(self.intermediate_size)),
        ]

    def parameters(self, active: bool) -> int:
        return self.hidden * (self.up_rows + self.intermediate_size)

    def build(self, load: Loader, at: str, index: int) -> Mlp:
        return Mlp(self.pack_up(load, self.up_matrix(load, at)), load.pack([self.down_matrix(load, at)]))

    def pack_up(self, load: Loader, matrix: Matrix) -> Weight:
        up = load.pack([matrix], self.activation)
        return replace(up, limit=self.limit) if self.is_limited else up

    def up_matrix(self, load: Loader, at: str) -> Matrix:
        rows = self.up_rows // len(self.up_names)
        whole = load.joined([f"{at}.{name}" for name in self.up_names], rows, self.hidden)
        return self.own_up(load, whole)

    def own_up(self, load: Loader, whole: Matrix) -> Matrix:
        """Gives this shard's rows of the first matrix: its gates, if there are any, and their ups."""
        return load.own_outputs(whole, [self.intermediate_size] * self.activation.rows_per_output)

    def down_matrix(self, load: Loader, at: str) -> Matrix:
        return load.own_inputs(load.matrix(f"{at}.{self.down_name}", self.hidden, self.intermediate_size))


@dataclass
class Mlp:
    up: Weight
    down: Weight

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        return kernels.matmul(kernels.matmul(x, self.up), self.down)
