"""The sizes and variants at which a model runs each kernel. No torch."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple


class Activation(IntEnum):
    """What follows a matmul. The values are those of csrc/matmul.h."""

    NONE = 0
    SWIGLU = 1  # the matrix holds a gate's rows and then as many more: silu(gate) * up
    RELU2 = 2

    @property
    def rows_per_output(self) -> int:
        return 2 if self is Activation.SWIGLU else 1


class KernelCase(NamedTuple):
    """A kernel's name, and the dims that its function in `cases/` takes."""

    kernel: str
    dims: Any


@dataclass(frozen=True)
class MatmulDims:
    inputs: int
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class AttentionDims:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int  # 0 for no RoPE
    qk_norm: bool = False  # of each head
    output_gate: bool = False
    skips_first_key: bool = False


@dataclass(frozen=True)
class ConvDims:
    channels: int
    conv_kernel: int
    bias: bool = False
    gated: bool = False
    silu: bool = True  # of an ungated conv

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.conv_kernel - 1, self.channels


@dataclass(frozen=True)
class RecurrenceDims:
    """In Mamba-2's words, key heads are groups and `key_dim` is the state size."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool = True

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim


@dataclass(frozen=True)
class GatedNormDims:
    width: int
    group_size: int
    gate_first: bool = False


@dataclass(frozen=True)
class ExpertDims:
    num_experts: int
    top_k: int
    hidden: int
    intermediate_size: int
    activation: Activation = Activation.SWIGLU
    renormalize: bool = True
    sigmoid: bool = False  # scores are sigmoids, and not a softmax
    shared: bool = False
    shared_gate: bool = False
