"""The sizes at which a model runs each kernel, and the parameters that it passes. This imports without torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.deltas import Deltas

# A slot keeps this many token ids for n-grams, as float32. Fewer would leave the fields after them misaligned.
RECENT_TOKENS = 16


class Activation(IntEnum):
    """What follows a matmul. The values are those of csrc/matmul.h."""

    NONE = 0
    SWIGLU = 1  # the matrix holds a gate's rows and then as many more: silu(gate) * up
    RELU2 = 2

    @property
    def rows_per_output(self) -> int:
        return 2 if self is Activation.SWIGLU else 1


class Gelu(IntEnum):
    """What follows a bias. The values are those of csrc/vision.h."""

    NONE = 0
    TANH = 1
    EXACT = 2


class KernelCase(NamedTuple):
    """A kernel's name, and the dims that its function in `checks/cases.py` takes."""

    kernel: str
    dims: Any


@dataclass(frozen=True)
class MatmulDims:
    inputs: int
    activation: Activation = Activation.NONE
    adapted: bool = False
    limited: bool = False  # whether the weight has a `limit`


@dataclass(frozen=True)
class AttentionDims:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int  # 0 for no RoPE
    qk_norm: bool = False  # of each head
    output_gate: bool = False
    skips_first_key: bool = False
    head_gate: bool = False  # an output gate with one logit for each head

    @property
    def gate_size(self) -> int:
        return self.heads * (self.head_dim if self.output_gate else self.head_gate)


@dataclass(frozen=True)
class WindowDims:
    attention: AttentionDims
    window: int

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        return 2, self.attention.kv_heads, self.window, self.attention.head_dim


@dataclass(frozen=True)
class IndexerDims:
    heads: int  # of queries, which share one key
    head_dim: int
    budget: int  # tokens that a query picks
    group_size: int  # tokens that share an index key


OPEN_GROUP_ROOM = 16  # floats after an open group's sum: its RoPE shifts, and zeros up to a cache line


class Groups(NamedTuple):
    """How sparse attention groups a sequence's tokens, and how many groups a query picks."""

    size: int
    top_k: int
    first: int  # the position at which they start: 1 with `skips_first_key`, else 0

    @property
    def first_to_choose(self) -> int:
        """The first position that has more whole groups than it may pick. Before it, attention is dense."""
        return (self.top_k + 1) * self.size + self.first - 1


class SparseDims(NamedTuple):
    attention: AttentionDims
    indexer: IndexerDims

    @property
    def groups(self) -> Groups:
        size = self.indexer.group_size
        return Groups(size, self.indexer.budget // size, int(self.attention.skips_first_key))


@dataclass(frozen=True)
class LatentDims:
    """A token's page entry is its latent, which is every head's key and value, and then a part of the key alone."""

    heads: int
    rank: int  # the latent's width: kv_lora_rank
    shared_dim: int  # that part's width: qk_rope_head_dim
    rope: bool = False  # of that part, whose pairs are neighbours in the files
    output_gate: bool = False  # one for each head

    @property
    def width(self) -> int:
        return self.rank + self.shared_dim


@dataclass(frozen=True)
class HeadMatmulDims:
    heads: int
    outputs: int
    inputs: int
    adapted: bool = False


@dataclass(frozen=True)
class StreamDims:
    count: int
    hidden: int
    rank: int  # of the gates with which a block reads them


@dataclass(frozen=True)
class PatchDims:
    heads: int
    head_dim: int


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
    channel_decay: bool = False  # as in KDA: each key channel has a decay of its own
    floor: float = 0.0  # `Recurrence`'s

    @staticmethod
    def of(qkv: Tensor, state: Tensor, rule: Recurrence, channels: Tensor | None = None) -> RecurrenceDims:
        """Reads them off the arguments of `Kernels.recurrence`."""
        _, heads, key_dim, value_dim = state.shape
        key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
        return RecurrenceDims(key_heads, heads, key_dim, value_dim, rule.skip is None, channels is not None, rule.floor)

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
    sigmoid: bool = False
    normalizes: bool = True


class ExpertGroups(NamedTuple):
    """Equal runs of experts. A token chooses only from those whose two best experts have the highest sums."""

    total: int
    chosen: int


ONE_GROUP = ExpertGroups(1, 1)


@dataclass(frozen=True)
class NgramDims:
    hidden: int
    streams: int
    embed_dim: int  # of all heads' rows together
    ngram_size: int  # the longest; the shortest is 2
    heads_per_ngram: int

    @property
    def heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def all_streams(self) -> int:
        return self.streams * self.hidden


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
    adapted: bool = False
    limited: bool = False
    groups: ExpertGroups = ONE_GROUP


@dataclass(frozen=True)
class Weight:
    """A matrix in the layout of the back end that packed it."""

    data: Tensor
    outputs: int  # the width of the result
    inputs: int
    activation: Activation
    deltas: Deltas | None = field(default=None, kw_only=True)  # what adapters add to its products
    limit: float = field(default=math.inf, kw_only=True)  # SwiGLU clamps the size of both its factors to this

    @property
    def rows(self) -> int:
        """The width of a product before the activation."""
        return self.outputs * self.activation.rows_per_output

    @property
    def active_deltas(self) -> Deltas | None:
        """None unless some row of the next product has an adapter."""
        return self.deltas if self.deltas and self.deltas.selection.is_active else None


class Norm(NamedTuple):
    weight: Tensor  # float32, with any "1 +" folded in
    eps: float


class LayerNorm(NamedTuple):
    weight: Tensor  # float32, as the bias is
    bias: Tensor
    eps: float


class GatedNorm(NamedTuple):
    weight: Tensor  # float32, as wide as the input
    eps: float
    group_size: int
    gate_first: bool  # Mamba-2 gates and then normalises; Gated DeltaNet does the reverse
    sigmoid: bool = False  # the gate goes through a sigmoid, and not SiLU
    normalizes: bool = True  # if not, there are only the gate and the weight


class Rope(NamedTuple):
    """Which of a model's RoPEs a mixer has. Mixers that name the same one share its table."""

    width: int  # of the part of a head that is rotated
    layer_type: str | None = None  # its entry in the config's `rope_parameters`, if those go by layer type


class RopeTable(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the cosines and sines


class Rotary(NamedTuple):
    """Rotates the first `2 * len(frequencies)` dimensions of each head, paired by halves."""

    frequencies: Tensor  # float32
    axes: Tensor  # int32: which of a token's three positions each frequency follows
    scale: float


class KvScales(NamedTuple):
    """Pages hold keys and values divided by these, which fits them to the range of FP8."""

    k: float = 1.0
    v: float = 1.0


UNSCALED = KvScales()


class Conv(NamedTuple):
    weight: Tensor  # float32 [conv_kernel, channels]
    bias: Tensor | None = None


class Recurrence(NamedTuple):
    """Mamba-2 if there is a `skip`, and otherwise the gated delta rule.

    With x a gate plus its bias, the decay's log is rate * softplus(x), or with a `floor`, floor * sigmoid(-rate * x).
    """

    decay: Tensor  # float32 [2, heads or all their key channels]: the rate, which is -exp(A_log), then dt_bias
    skip: Tensor | None = None  # float32 [heads]: D
    beta_scale: float = 1.0
    dt_limit: tuple[float, float] = (0.0, math.inf)  # of a decay for each head
    floor: float = 0.0  # of a decay for each channel


class NgramHash(NamedTuple):
    """An n-gram's hash is the XOR of each token times its multiplier. A head takes it modulo its size."""

    multipliers: Tensor  # int64, as the next two are. The token's own comes first, then those of earlier ones
    sizes: Tensor  # by head, those of the shortest n-grams first
    offsets: Tensor  # where each head's rows begin in the table
    eos_token_id: int  # stands in for every token before the last one of its kind, and before the sequence


class NgramGate(NamedTuple):
    """The weights of RMS norms over each stream: float32, as wide as all streams."""

    score_weight: Tensor  # the query's times the key's
    conv_weight: Tensor
    eps: float


class Routing(NamedTuple):
    """How a token's experts are chosen and weighted.

    Without a `bias`, scores are a softmax. With one they are sigmoids, and experts are chosen
    by score plus bias, but weighted by score.
    """

    top_k: int
    renormalize: bool
    bias: Tensor | None = None
    scale: float = 1.0
    eps: float = 0.0  # added to the sum of sigmoids when renormalising
    groups: ExpertGroups = ONE_GROUP  # only with a `bias`


class Experts(NamedTuple):
    up: Weight
    down: Weight
    routing: Routing
