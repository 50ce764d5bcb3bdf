"""What Gated DeltaNet, KDA and Mamba-2 share: a conv, the recurrence, and a gated norm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from warmstate.kernels.params import Conv, ConvDims, GatedNorm, Recurrence, RecurrenceDims, Weight
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.parallel.collectives import GatheredGatedNorm


def recurrent_fields(dims: RecurrenceDims, conv_kernel: int) -> list[CacheField]:
    """Lists the ssm state and the conv window, in the order that disk format 1 has them."""
    return [
        CacheField("ssm", "slot", dims.state_shape, float32=True),
        CacheField("conv", "slot", ConvDims(dims.qkv_size, conv_kernel).state_shape),
    ]


@dataclass
class RecurrentLayer:
    index: int
    in_proj: Weight  # q, k, v, the output gate z, then the recurrence's gates unless they are apart
    gates_proj: Weight | None
    conv: Conv
    rule: Recurrence
    norm: GatedNorm | GatheredGatedNorm
    out_proj: Weight
    gates_scale: float = 1.0

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        qkv_size, value_size = self.conv.weight.shape[1], self.out_proj.inputs
        projected = kernels.matmul(x, self.in_proj)
        qkv, z, gates = projected.tensor_split([qkv_size, qkv_size + value_size], dim=1)
        if self.gates_proj:
            gates = kernels.matmul(x, self.gates_proj)
        if self.gates_scale != 1:
            kernels.scale(gates, self.gates_scale)
        return self.mix(kernels, cache, batch, qkv, z, gates)

    def mix(
        self,
        kernels: Kernels,
        cache: CacheTensors,
        batch: Batch,
        qkv: Tensor,
        z: Tensor,
        gates: Tensor,
        channels: Tensor | None = None,
    ) -> Tensor:
        """Runs all that follows the input projections."""
        window, state = cache["conv"][self.index], cache["ssm"][self.index]
        qkv = batch.run_logged(partial(kernels.causal_conv, qkv, self.conv, window, batch))
        y = batch.run_logged(partial(kernels.recurrence, qkv, gates, self.rule, state, batch, channels))
        y = kernels.gated_rms_norm(y, z, self.norm) if isinstance(self.norm, GatedNorm) else self.norm(kernels, y, z)
        return kernels.matmul(y, self.out_proj)
