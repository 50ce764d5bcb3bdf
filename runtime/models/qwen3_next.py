"""Qwen3-Next: Qwen3.5's MoE, with the linear layers' projections fused and grouped by key head."""

from warmstate.kernels.dims import LinearDims
from warmstate.kernels.interface import Matrix
from warmstate.runtime.models.qwen3_5 import Qwen35
from warmstate.runtime.models.tensors import ungroup


class Qwen3Next(Qwen35):
    def delta_projections(self, at: str, d: LinearDims) -> tuple[list[Matrix], list[Matrix]]:
        def parts(name: str, sizes: list[int]) -> list[Matrix]:
            return ungroup(self.matrix(f"{at}.in_proj_{name}", d.key_heads * sum(sizes), self.dims.hidden), sizes)

        group = d.value_heads // d.key_heads
        return parts("qkvz", [d.key_width] * 2 + [group * d.value_width] * 2), parts("ba", [group] * 2)
