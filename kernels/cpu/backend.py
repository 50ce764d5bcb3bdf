"""The native kernels behind the common interface. Activations are always float32."""

import ctypes
import logging
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from warmstate.kernels.cpu import _native
from warmstate.kernels.cpu.allocator import trim
from warmstate.kernels.cpu.memory import Recycler
from warmstate.kernels.cpu.packing import BFLOAT16, FLOAT32, INT8, PackedWeight, Packer, Precision
from warmstate.kernels.deltas import Deltas
from warmstate.kernels.formats import Format, Quantization
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import Batch
from warmstate.kernels.params import (
    UNSCALED,
    Activation,
    Conv,
    Experts,
    GatedNorm,
    Gelu,
    Groups,
    KvScales,
    LayerNorm,
    NgramGate,
    NgramHash,
    Norm,
    Recurrence,
    RecurrenceDims,
    Rotary,
    Weight,
)
from warmstate.kernels.reference import CaptureError, Kernels
from warmstate.kernels.sampling import Draw, draw_table

log = logging.getLogger(__name__)

T = TypeVar("T")
REFINED_PANELS = 256  # of the output matrix, for each draft
MAX_CONV_KERNEL, DECAY_ROOM = 16, 16  # as in csrc/linear_state.h
ROW_TYPES = (  # of tables, as in csrc/ngrams.h. Rows of other types are whole blocks of 256, as no published ones are
    *(torch.float32, torch.float16, torch.bfloat16, Format.FP8),
    *(Format.Q4_0, Format.Q4_1, Format.Q5_0, Format.Q5_1, Format.Q8_0, Format.IQ4_NL),
)
ANY_POSITION = 1 << 31
AMX_FORMATS = Format.Q4_K, Format.Q8_0, Format.FP8  # with dense weights, they reach each kind of product there

_alive = weakref.WeakSet[Kernels]()  # they share the process's one pool of threads


def instruction_sets() -> list[str]:
    """Names those that this CPU can run, fastest first."""
    return [name for name in _native.instruction_sets() if name != "amx" or _may_use_amx()]


def _may_use_amx() -> bool:
    try:
        return _native.enable_amx()
    except OSError as error:
        log.info("this CPU's AMX is not used: the system refused it (%s). It needs Linux 5.16", error.strerror)
        return False


class CpuKernels(Kernels):
    graph_sizes = tuple(range(1, 33))
    embeds_gated = False

    def __init__(
        self, dtype: torch.dtype, threads: int, quantization: Quantization | None = None, isa: str | None = None
    ) -> None:
        super().__init__(torch.device("cpu"), dtype, quantization)
        self._threads = threads
        self._use(isa or instruction_sets()[0])
        self._unrounded = Precision(FLOAT32, float_inputs=True) if dtype == torch.float32 else Precision(BFLOAT16)
        self._activations, self._graph_activations = Recycler(), Recycler()
        self._graph: list[Any] | None = None  # during a capture: native calls as bytes, and Python functions
        _native.set_threads(threads)
        _alive.add(self)

    @classmethod
    def release_unused(cls) -> None:
        if not _alive:
            _native.set_threads(1)
        trim()

    def stand_bys(self, kernel: str) -> Iterator[str]:
        """Switches all kernels to each slower instruction set."""
        first, sets = self._isa, instruction_sets()
        for isa in sets[sets.index(first) + 1 :]:
            self._use(isa)
            yield self.name
        self._use(first)

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        """Captures the native calls as one program, which returns to Python only for `call_torch`."""
        eager, calls = self._activations, list[Any]()
        self._activations, self._graph = self._graph_activations, calls
        try:
            with torch.inference_mode(False), _OnlyViews():  # type: ignore[no-untyped-call]
                result = run()
        finally:
            self._activations, self._graph = eager, None
        stages = _stages(calls)

        def launch(_keeps_inputs_alive: object = run) -> T:
            for stage in stages:
                stage()
            return result

        return launch

    def release_model(self) -> None:
        self._packer.leave_heap()

    def call_torch(self, function: Callable[..., object], *tensors: Tensor) -> None:
        if self._graph is None:
            function(*tensors)
        else:
            self._graph.append(partial(function, *map(_by_address, tensors)))

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or torch.float32
        return self._activations.empty(rows, width * dtype.itemsize // 4).view(dtype)

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, sensitive: bool = False) -> Weight:
        """With a `quantization`, dense weights that are not rounded to int4 are rounded to int8."""
        precision = Precision(INT8, int4_group=self._int4_group(sensitive)) if self.quantization else self._unrounded
        return self._packer.pack(matrix, activation, precision)

    def pack_unrounded(self, matrix: Matrix) -> Weight:
        return self._packer.pack(matrix, Activation.NONE, self._unrounded)

    def pack_coarse(self, matrix: Matrix) -> Weight | None:
        return self._packer.pack_coarse(matrix)

    def refine_logits(self, logits: Tensor, x: Tensor, weight: Weight) -> None:
        self._call("refine_logits", logits, x, x.stride(0), len(x), _description(weight), REFINED_PANELS)

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1.0) -> Tensor:
        y = self._activations.empty(len(token_ids), weight.inputs)
        self._call("embed", y, token_ids, len(y), _description(weight), scale)
        return y

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        y = self._activations.empty(len(x), weight.outputs)
        arguments = y, x, x.stride(0), len(x), _description(weight), weight.limit
        if deltas := weight.active_deltas:
            self._call("adapted_matmul", *arguments, deltas.table, *self._selection(deltas), weight.rows)
        else:
            self._call("matmul", *arguments)
        return y

    def matmul_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        heads, deltas = len(weight.data), weight.active_deltas
        y = self._activations.empty(len(x), heads * weight.outputs)
        adapting = (deltas.table, *self._selection(deltas)) if deltas else (None, 0, None, False)
        self._call("matmul_by_head", y, x, x.stride(0), len(x), heads, _description(weight), *adapting)
        return y

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        y = self._activations.empty(*x.shape)
        up, down, routing = experts
        inputs = x, router_logits, router_logits.shape[1], shared, len(x)
        weights = _description(up), up.limit, _description(down), len(down.data)
        arguments = y, *inputs, *weights, *routing[:-1], *routing.groups
        if (deltas := up.active_deltas) and down.deltas:
            tables = deltas.table, down.deltas.table
            self._call("adapted_experts", *arguments, *tables, *self._selection(deltas), up.rows)
        else:
            self._call("experts", *arguments)
        return y

    def add(self, x: Tensor, delta: Tensor, scale: float = 1.0) -> None:
        self._call("add", x, delta, scale, *x.shape)

    def scale(self, x: Tensor, factor: float) -> None:
        self._call("scale_rows", x, x.stride(0), *x.shape, factor)

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        y = self._activations.empty(len(left), 2 * left.shape[1])
        self._call("concat", y, left, right, *left.shape)
        return y

    def rms_norm(self, x: Tensor, norm: Norm) -> None:
        self._call("rms_norm", x, x.stride(0), *x.shape, *norm)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        y = self._activations.empty(*residual.shape)
        self._call("add_rms_norm", y, residual, delta, scale, *y.shape, *norm)
        return y

    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        streams = self._activations.empty(len(x), count * x.shape[1])
        self._call("spread_streams", streams, x, len(x), count, x.shape[1])
        return streams

    def write_streams(
        self, streams: Tensor, count: int, write: tuple[Tensor, Tensor] | None, norm: Norm | None
    ) -> Tensor:
        y = self._activations.empty(*streams.shape) if norm else streams
        writing = (*write, write[1].stride(0)) if write else (None, None, 0)
        self._call("write_streams", y, streams, *writing, len(y), count, y.shape[1] // count, *(norm or (None, 0.0)))
        return y

    def mix_streams(self, streams: Tensor, logits: Tensor, count: int) -> Tensor:
        y = self._activations.empty(len(streams), streams.shape[1] // count)
        self._call("mix_streams", y, streams, logits, len(y), count, y.shape[1])
        return y

    def silu(self, x: Tensor) -> None:
        self._call("silu_rows", x, x.stride(0), *x.shape)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        y = self._activations.empty(*x.shape)
        self._call("gated_rms_norm", y, x, gate, gate.stride(0), *y.shape, *norm)
        return y

    def causal_conv(
        self,
        x: Tensor,
        conv: Conv,
        state: Tensor,
        batch: Batch,
        gates: tuple[Tensor, Tensor] | None = None,
        silu: bool = True,
    ) -> Tensor:
        _require_whole_vectors("conv channels", x.shape[1])
        if len(conv.weight) > MAX_CONV_KERNEL:
            raise NotImplementedError(f"a conv kernel wider than {MAX_CONV_KERNEL}")
        y = self._activations.empty(*x.shape)
        inputs = x, *(gates or (None, None)), x.stride(0), x.shape[1]
        slots = state, state.dtype == torch.bfloat16, state.stride(0)
        arguments = *inputs, *conv, silu, len(conv.weight), *slots, *_state_rows(batch), batch.snapshot_slots
        self._call("causal_conv", y, *arguments)
        batch.log_instead(partial(self._call, "causal_conv", None, *arguments))
        return y

    def recurrence(
        self, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch, channels: Tensor | None = None
    ) -> Tensor:
        _, heads, key_dim, value_dim = state.shape
        _require_whole_vectors("value width", value_dim)
        y = self._activations.empty(len(qkv), heads * value_dim)
        key_heads = RecurrenceDims.of(qkv, state, rule).key_heads
        room = DECAY_ROOM if channels is None else key_dim
        updates = self._activations.empty(len(qkv), heads * (value_dim + room)) if batch.state_log else None
        inputs = updates, qkv, qkv.stride(0)
        gating = gates, gates.stride(0), channels, 0 if channels is None else channels.stride(0)
        params = rule.decay, rule.skip, rule.beta_scale, *rule.dt_limit, rule.floor
        slots = key_heads, heads, key_dim, value_dim, state, state.stride(0), *_state_rows(batch)
        self._call("recurrence", y, *inputs, *gating, *params, *slots, batch.snapshot_slots)
        batch.log_instead(partial(self._call, "advance_states", *inputs, channels is not None, *slots))
        return y

    def hash_ngrams(self, hash: NgramHash, recent: Tensor, batch: Batch) -> Tensor:
        picked = self.empty(len(batch.token_ids), len(hash.sizes), torch.int32)
        inputs = batch.token_ids, len(picked), *hash, len(hash.multipliers), len(hash.sizes)
        self._call("hash_ngrams", picked, *inputs, recent, recent.stride(0), *_state_rows(batch), batch.snapshot_slots)
        return picked

    def read_rows(self, table: Table, picked: Tensor) -> Tensor:
        row_type = table.dtype if table.format is Format.DENSE else table.format
        if row_type not in ROW_TYPES:
            return super().read_rows(table, picked)
        y = self._activations.empty(len(picked), picked.shape[1] * table.width)
        parts = table.first_rows, table.addresses, len(table.addresses)
        layout = ROW_TYPES.index(row_type), table.width, table.row_bytes, table.scale
        self._call("read_rows", y, picked, picked.numel(), *parts, *layout)
        return y

    def gate_ngrams(self, x: Tensor, keys_and_value: Tensor, gate: NgramGate) -> tuple[Tensor, Tensor]:
        y, normed = self._activations.empty(*x.shape), self._activations.empty(*x.shape)
        width = keys_and_value.shape[1] - x.shape[1]
        self._call("gate_ngrams", y, normed, x, keys_and_value, len(x), x.shape[1] // width, width, *gate)
        return y, normed

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotary: Rotary | None,
        kv: Tensor,
        batch: Batch,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        kv_heads, head_dim = kv.shape[2], kv.shape[4]
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        q = self._activations.empty(len(qkv), heads * head_dim)
        norming = (norms[0].weight, *norms[1]) if norms else (None, None, 0.0)
        storing = *_pages(kv), batch.rotary_positions, batch.kv_places, 1 / kv_scales.k, 1 / kv_scales.v
        self._call("rotate_into_pages", q, qkv, qkv.stride(0), len(q), heads, *norming, *_rotation(rotary), *storing)
        return q

    def attention(
        self,
        q: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        batch: Batch,
        skips_first_key: bool = False,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        return self._attend(q, gate, scale, kv, batch, skips_first_key, kv_scales, ANY_POSITION)

    def pool_and_store(
        self,
        qk: Tensor,
        norms: tuple[Norm, Norm],
        rotary: Rotary | None,
        groups: Groups,
        keys: Tensor,
        open_groups: Tensor,
        batch: Batch,
        advances: bool = True,
    ) -> Tensor:
        q = self._activations.empty(len(qk), qk.shape[1] - keys.shape[2])
        inputs = qk, q.shape[1] // keys.shape[2], norms[0].weight, *norms[1], *_rotation(rotary)
        pages = groups.size, groups.first, *_index_pages(keys)
        slots = open_groups, open_groups.stride(0), advances, *_state_rows(batch), batch.snapshot_slots
        places = batch.positions, batch.rotary_positions, batch.kv_places
        self._call("pool_and_store", q, *inputs, *pages, *slots, *places)
        batch.log_instead(partial(self._call, "pool_and_store", None, *inputs, *pages, *slots, *places))
        return q

    def pick_groups(self, q: Tensor, groups: Groups, keys: Tensor, batch: Batch) -> Tensor:
        picks = self.empty(len(q), groups.top_k, torch.int32)
        heads = q.shape[1] // keys.shape[2]
        self._call("pick_groups", picks, q, heads, *groups, *_index_pages(keys), *_paged_rows(batch))
        return picks

    def sparse_attention(
        self,
        q: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        picks: Tensor,
        groups: Groups,
        batch: Batch,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        y = self._attend(q, gate, scale, kv, batch, bool(groups.first), kv_scales, groups.first_to_choose)
        inputs = q, *_gating(gate), scale * kv_scales.k, kv_scales.v, q.shape[1] // kv.shape[4]
        self._call("attend_to_picks", y, *inputs, *_pages(kv), picks, *groups, *_paged_rows(batch))
        return y

    def window_attention(
        self, q: Tensor, gate: Tensor | None, scale: float, fresh: Tensor, rings: Tensor, batch: Batch
    ) -> Tensor:
        y, heads = self._activations.empty(*q.shape), q.shape[1] // rings.shape[4]
        gating = *_gating(gate), _gates_whole_heads(q, gate)
        self._call("window_attention", y, q, *gating, scale, heads, *_windows(fresh, rings, batch))
        return y

    def advance_windows(self, fresh: Tensor, rings: Tensor, batch: Batch) -> Tensor:
        self._call("advance_windows", *_windows(fresh, rings, batch), batch.kept_lengths, batch.snapshot_slots)
        return rings

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        y = self._activations.empty(*x.shape)
        self._call("layer_norm", y, x, *x.shape, *norm)
        return y

    def add_bias(self, x: Tensor, bias: Tensor, gelu: Gelu) -> None:
        self._call("add_bias", x, *x.shape, bias, gelu)

    def rotate_patches(self, qkv: Tensor, turns: Tensor, by_head: Tensor) -> None:
        _, heads, patches, width = by_head.shape
        self._call("rotate_patches", by_head, by_head.stride(0) // heads, qkv, turns, patches, heads, width)

    def attend_patches(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, queries, width = q.shape
        y = self._activations.empty(queries, heads * width)
        self._call("attend_patches", y, q, k, v, k.stride(0), heads, queries, k.shape[1], width)
        return y

    def store_latents(
        self,
        compressed: Tensor,
        q_shared: Tensor,
        norm: Norm,
        rotary: Rotary | None,
        kv: Tensor,
        batch: Batch,
        kv_scale: float = 1.0,
    ) -> None:
        (tokens, width), rank = compressed.shape, len(norm.weight)
        _require_whole_vectors("a latent with its shared key", width)
        inputs = compressed, compressed.stride(0), tokens, q_shared, q_shared.stride(0)
        storing = kv, kv.itemsize, kv.stride(0), kv.shape[1], width, batch.rotary_positions, batch.kv_places
        heads = q_shared.shape[1] // (width - rank)
        self._call("store_latents", *inputs, heads, *norm, rank, *_rotation(rotary), *storing, 1 / kv_scale)

    def latent_attention(
        self,
        q: Tensor,
        q_shared: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        batch: Batch,
        kv_scale: float = 1.0,
    ) -> Tensor:
        y, heads = self._activations.empty(*q.shape), (q.shape[1] + q_shared.shape[1]) // kv.shape[2]
        rank, shared_dim = q.shape[1] // heads, q_shared.shape[1] // heads
        _require_whole_vectors("a shared key", shared_dim)
        pages, rows = _pages(kv[:, None, None, :, :rank]), _paged_rows(batch)
        arguments = y, q, *_gating(gate), scale * kv_scale, False, heads, *pages, *rows, ANY_POSITION, kv_scale
        self._call("attention", *arguments, True, q_shared, q_shared.stride(0), shared_dim)
        return y

    def copy_slots(self, state: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
        layers = len(state), state.stride(0) * state.itemsize, state[0, 0].nbytes
        for source, target in pairs:
            self._call("copy_rows", state[0, target], state[0, source], *layers)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        tokens = torch.empty(len(draws), dtype=torch.int64)
        table = torch.from_numpy(draw_table(draws))
        self._call("sample", tokens, logits, logits.stride(0), logits.shape[1], table, len(draws))
        return tokens

    def _count_up(self, count: int) -> Tensor:
        y = self.empty(1, count, torch.int32)[0]
        self._call("count_up", y, count)
        return y

    def _attend(
        self,
        q: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        batch: Batch,
        skips_first_key: bool,
        kv_scales: KvScales,
        limit: int,
    ) -> Tensor:
        """Gives dense attention's results for the tokens before position `limit`."""
        y, heads = self._activations.empty(*q.shape), q.shape[1] // kv.shape[4]
        inputs = q, *_gating(gate), scale * kv_scales.k, skips_first_key, heads, *_pages(kv), *_paged_rows(batch)
        self._call("attention", y, *inputs, limit, kv_scales.v, _gates_whole_heads(q, gate), None, 0, 0)
        return y

    def _use(self, isa: str) -> None:
        """Weights that were packed before may not fit the new set."""
        self._isa, self.name = isa, f"cpu ({isa})"
        self.checked_formats = AMX_FORMATS if isa == "amx" else ()
        lanes, ops = _native.instruction_sets()[isa]
        self._ops = {name: (address, struct.Struct(f"q{format}")) for name, (address, format) in ops.items()}
        self._packer = Packer(self._call, lanes, self._threads)

    def _selection(self, deltas: Deltas) -> tuple[Tensor | int, ...]:
        """Gives what csrc/deltas.h's `Deltas` has in common for all of a model's weights."""
        return deltas.table.stride(0), deltas.selection.places, self.dtype == torch.bfloat16

    def _call(self, op: str, *arguments: Tensor | float | None) -> None:
        address, layout = self._ops[op]
        call = layout.pack(address, *(a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments))
        if self._graph is None:
            _native.run(call)
        else:
            self._graph.append(call)


def _description(weight: Weight) -> Tensor:
    assert isinstance(weight, PackedWeight)
    return weight.description


def _require_whole_vectors(what: str, size: int) -> None:
    if size % 16:
        raise NotImplementedError(f"{what} of {size}, which is not a multiple of 16")


def _state_rows(batch: Batch) -> tuple[Tensor | int, ...]:
    return batch.num_rows, batch.query_starts, batch.slots, batch.has_initial_state, batch.kept_lengths


def _rotation(rotary: Rotary | None) -> tuple[Tensor | float | None, ...]:
    return (*rotary, len(rotary.frequencies)) if rotary else (None, None, 1.0, 0)


def _pages(kv: Tensor) -> tuple[Tensor | int, ...]:
    _require_whole_vectors("a head width", kv.shape[4])
    return kv, kv.itemsize, kv.stride(0), *kv.shape[2:]


def _windows(fresh: Tensor, rings: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    _require_whole_vectors("a head width", rings.shape[4])
    rows = batch.num_rows, batch.query_starts, batch.context_lengths, batch.slots, batch.has_initial_state
    return fresh, rings, rings.dtype == torch.bfloat16, rings.stride(0), *rings.shape[2:], *rows


def _gates_whole_heads(q: Tensor, gate: Tensor | None) -> bool:
    return gate is not None and gate.shape != q.shape


def _index_pages(keys: Tensor) -> tuple[Tensor | int, ...]:
    _require_whole_vectors("an index key", keys.shape[2])
    return keys, keys.itemsize, keys.stride(0), *keys.shape[1:]


def _paged_rows(batch: Batch) -> tuple[Tensor | int, ...]:
    return batch.num_rows, batch.query_starts, batch.context_lengths, batch.pages, batch.page_starts


def _gating(gate: Tensor | None) -> tuple[Tensor | None, int]:
    return gate, 0 if gate is None else gate.stride(0)


def _stages(calls: list[Any]) -> list[Callable[[], object]]:
    """Joins each run of native calls into one program. Python functions stay between the programs."""
    stages: list[Callable[[], object]] = []
    for is_native, run in groupby(calls, key=lambda call: isinstance(call, bytes)):
        own = list(run)
        stages += [partial(_native.run, b"".join(own))] if is_native else own
    return stages


class _OnlyViews(TorchDispatchMode):
    """Refuses every PyTorch operation but views.

    A graph holds only native calls. Anything else, such as a kernel inherited from the
    reference, would run once during the capture and be missing from every launch.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise CaptureError(f"the forward calls {func}, which is not a native kernel")
        return func(*args, **(kwargs or {}))


def _by_address(tensor: Tensor) -> Tensor:
    """Views a tensor without keeping it alive, as a native call does, so that later activations reuse its memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_byte * (span * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
