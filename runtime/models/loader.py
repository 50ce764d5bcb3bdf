"""Reads one worker's shard of each tensor, and packs it for the back end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from warmstate.kernels.checks.selfcheck import FormatCheck
from warmstate.kernels.formats.matrix import Matrix, can_split_inputs, round_to_fp8, slice_inputs
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import FP8
from warmstate.kernels.params import (
    UNSCALED,
    Activation,
    Conv,
    GatedNorm,
    KvScales,
    Norm,
    Rope,
    RopeTable,
    Rotary,
    Weight,
)
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.parallel.collectives import ALONE, Collectives, GatheredGatedNorm, GatheredNorm
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.source import WeightSource


class Loader:
    """What mixers read their tensors with. `at` is a module's name, without ".weight"."""

    def __init__(
        self,
        source: WeightSource,
        kernels: Kernels,
        warn: Callable[[str], object],
        collectives: Collectives = ALONE,
        norm_eps: float = 0.0,
        norm_offset: float = 0.0,
        ropes: Mapping[Rope, RopeTable] | None = None,
        rotary_axes: Callable[[int], Sequence[int]] | None = None,  # gives `Rotary.axes` for so many frequencies
    ) -> None:
        self.source = source
        self.collectives = collectives
        self.shard = collectives.shard
        self.norm_eps = norm_eps
        self.spares_gates = kernels.quantization in ("int4", "fp8")
        self._norm_offset = norm_offset
        self._kernels = kernels
        self._formats = FormatCheck(kernels, warn)
        self._rotaries: dict[Rope | None, Rotary] = {}
        for rope, (frequencies, scale) in (ropes or {}).items():
            axes = rotary_axes(len(frequencies)) if rotary_axes else [0] * len(frequencies)
            self._rotaries[rope] = Rotary(self.constant(frequencies), self.constant(axes).int(), scale)

    def rotary(self, rope: Rope | None) -> Rotary | None:
        return self._rotaries.get(rope)

    def matrix(self, at: str, outputs: int, inputs: int) -> Matrix:
        return self.source.matrix(f"{at}.weight", outputs, inputs)

    def table(self, at: str, width: int) -> Table:
        return Table(self.source.mapped(at, width))

    def joined(self, modules: Sequence[str], outputs: int, inputs: int) -> Matrix:
        """Reads matrices of one shape, and puts them one above another."""
        return Matrix.join([self.matrix(at, outputs, inputs) for at in modules])

    def fused(self, names: Sequence[str], experts: int, outputs: int, inputs: int) -> Matrix:
        """Reads tensors that each hold an equal share of every expert's outputs."""
        return Matrix.join([self.source.matrix(name, experts, outputs // len(names), inputs) for name in names])

    def stacked(self, read: Callable[[Self, str], Matrix], at: str, count: int) -> Matrix:
        """Reads a matrix from each of the numbered experts under `at`."""
        return Matrix.stack([read(self, f"{at}.{expert}") for expert in range(count)])

    def weight(self, at: str, outputs: int, inputs: int) -> Weight:
        return self.pack([self.matrix(at, outputs, inputs)])

    def row_parallel(self, at: str, outputs: int, inputs: int) -> Weight:
        """Reads the weight for this shard's inputs. The shards' products add up to the whole one."""
        return self.pack([self.own_inputs(self.matrix(at, outputs, inputs))])

    def own_inputs(self, matrix: Matrix) -> Matrix:
        if not can_split_inputs(matrix, self.shard.count):
            raise StartupError(f"{self.shard.count} shards would cut through blocks of the quantised weights")
        return slice_inputs(matrix, self.shard.index, self.shard.count)

    def own_outputs(self, matrix: Matrix, sizes: Sequence[int] = (), shard: Shard | None = None) -> Matrix:
        """Gives this shard's outputs: of the whole, or of each of the projections of these sizes that it holds."""
        shard = shard or self.shard
        if shard.count == 1:
            return matrix
        parts = matrix.split(sizes) if sizes else [matrix]
        return Matrix.join([part.rows(shard.slice(part.shape[-2])) for part in parts])

    def own(self, channels: Tensor, shard: Shard | None = None) -> Tensor:
        """Gives this shard's run of a small tensor's first dimension."""
        return channels[(shard or self.shard).slice(len(channels))].clone()

    def pack(
        self, parts: Sequence[Matrix], activation: Activation = Activation.NONE, sensitive: bool = False
    ) -> Weight:
        """Joins matrices into one weight in the back end's layout. A `sensitive` one never becomes int4 or FP8."""
        matrix = Matrix.join(parts)
        if self._kernels.quantization == "fp8" and not sensitive:
            matrix = round_to_fp8(matrix, self._kernels.device)
        return self._kernels.pack(self._formats.usable(matrix, activation), activation, sensitive)

    def pack_gates(self, parts: Sequence[Matrix]) -> Weight:
        """Packs a recurrence's gates, which int4 and FP8 leave wide: an error in a decay grows with every token."""
        return self.pack_unrounded(parts) if self.spares_gates else self.pack(parts)

    def pack_unrounded(self, parts: Sequence[Matrix]) -> Weight:
        return self._kernels.pack_unrounded(self._formats.usable(Matrix.join(parts), Activation.NONE))

    def pack_by_head(self, matrix: Matrix, rows: int, transposed: bool = False) -> Weight:
        """Packs each run of so many rows as one head's matrix. It is widened, since its scales do not transpose."""
        heads = matrix.widened().unflatten(0, (-1, rows))
        return self.pack([Matrix(heads.mT.contiguous() if transposed else heads)], sensitive=True)

    def pack_coarse(self, matrix: Matrix) -> Weight | None:
        return self._kernels.pack_coarse(matrix)

    def vector(self, name: str, *shape: int) -> Tensor:
        """Reads a small tensor to the device, in float32."""
        return self._place(self.source.tensor(name, *shape))

    def constant(self, values: Sequence[float]) -> Tensor:
        return self._place(torch.tensor(values))

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values).to(self._kernels.device)

    def norm(self, at: str, width: int) -> Norm:
        return Norm(self.vector(f"{at}.weight", width) + self._norm_offset, self.norm_eps)

    def gathered_norm(self, at: str, width: int, shard: Shard) -> GatheredNorm:
        """Reads a norm across all heads. Shards may repeat heads: all equally often, so the mean square is the same."""
        weight, eps = self.norm(at, width)
        return GatheredNorm(self.collectives, Norm(self.own(weight, shard).repeat(self.shard.count), eps))

    def gated_norm(self, norm: GatedNorm) -> GatedNorm | GatheredGatedNorm:
        """Gives this shard's groups of a norm, or a gathered norm if a group spans several shards."""
        if self.shard.size(len(norm.weight)) % norm.group_size:
            return GatheredGatedNorm(self.collectives, norm)
        return norm._replace(weight=self.own(norm.weight))

    def kv_scales(self, at: str) -> KvScales:
        return self.source.kv_scales(at) if self._kernels.kv_dtype == FP8 else UNSCALED

    def decay(self, at: str, heads: int) -> Tensor:
        """Reads `Recurrence.decay` for this shard's heads."""
        rate = -self.vector(f"{at}.A_log", heads).exp()
        return torch.stack([self.own(rate), self.own(self.vector(f"{at}.dt_bias", heads))])

    def conv(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Conv:
        """Joins runs of channels, each stored as [channels, 1, conv_kernel]."""
        weight = torch.cat(list(weights))[:, 0].T.contiguous()
        return Conv(weight, torch.cat(list(biases)) if biases else None)

    def _place(self, small: Tensor) -> Tensor:
        return small.to(self._kernels.device, torch.float32, copy=True).contiguous()
