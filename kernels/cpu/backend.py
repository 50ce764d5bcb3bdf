"""The native kernels behind the common interface. Activations are always float32."""

import struct
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from warmstate.kernels.cpu import _native
from warmstate.kernels.cpu.memory import Heap, Recycler
from warmstate.kernels.interface import Batch, Draw, Experts, Matrix, Norm, Rotary, Weight
from warmstate.kernels.reference import Kernels

T = TypeVar("T")
GROUP = 64  # as in csrc/formats.h
MAX_TAPS = 8  # as in csrc/linear_state.h


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return list(_native.instruction_sets())


class CpuKernels(Kernels):
    graph_sizes = tuple(range(1, 33))

    def __init__(self, dtype: torch.dtype, threads: int, int8: bool = False, isa: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        isa = isa or instruction_sets()[0]
        self.name = f"cpu ({isa})"
        self.int8 = int8
        self._bits = 8 if int8 else 8 * dtype.itemsize
        self._lanes, ops = _native.instruction_sets()[isa]
        self._ops = {name: (address, struct.Struct(f"q{format}")) for name, (address, format) in ops.items()}
        self._weights = Heap()
        self._activations, self._recorded_activations = Recycler(), Recycler()
        self._recording: list[bytes] | None = None
        _native.set_threads(threads)

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        """A recording is one native program, which runs without returning to Python."""
        eager, self._activations, self._recording = self._activations, self._recorded_activations, []
        try:
            result = run()
            program = b"".join(self._recording)
        finally:
            self._activations, self._recording = eager, None

        def replay(_keeps_inputs_alive: object = run) -> T:
            _native.run(program)
            return result

        return replay

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        values = matrix.widened().to(self.dtype).contiguous()
        *experts, rows, inputs = values.shape
        count, outputs, panel = experts[0] if experts else 1, rows // (1 + gated), 2 * self._lanes
        group_bytes = panel * (GROUP + 2 if self._bits == 8 else GROUP * self._bits // 8)
        data = self._weights.take(count * -(-rows // panel) * -(-inputs // GROUP) * group_bytes).view(count, -1)
        self._call("pack", data, self._bits, values, _is_bf16(values), count, outputs, inputs, gated)
        return Weight(data, outputs, inputs, gated)

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        y = self._activations.empty(len(token_ids), weight.inputs)
        self._call("embed", y, token_ids, len(y), weight.data, self._bits, weight.inputs)
        return y

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        y = self._activations.empty(len(x), weight.outputs)
        shape = weight.outputs, weight.inputs, weight.gated
        self._call("linear", y, x, x.stride(0), len(x), weight.data, self._bits, *shape)
        return y

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        y = self._activations.empty(*x.shape)
        gate_up, down, top_k, renormalize = experts
        weights = gate_up.data, down.data, self._bits, len(down.data), down.outputs, down.inputs
        self._call("experts", y, x, router_logits, shared, len(x), *weights, top_k, renormalize)
        return y

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        y = self._activations.empty(*residual.shape)
        self._call("add_rms_norm", y, residual, delta, *y.shape, *norm)
        return y

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        y = self._activations.empty(*x.shape)
        self._call("gated_rms_norm", y, x, gate, gate.stride(0), *y.shape, norm.weight, len(norm.weight), norm.eps)
        return y

    def causal_conv(self, x: Tensor, taps: Tensor, state: Tensor, batch: Batch) -> Tensor:
        _require_whole_vectors("conv channels", x.shape[1])
        if len(taps) > MAX_TAPS:
            raise NotImplementedError(f"a conv of more than {MAX_TAPS} taps")
        y = self._activations.empty(*x.shape)
        slots = state, _is_bf16(state), state.stride(0), *_state_rows(batch)
        self._call("causal_conv", y, x, x.stride(0), x.shape[1], taps, len(taps), *slots)
        return y

    def gated_delta(self, qkv: Tensor, ba: Tensor, decay: Tensor, state: Tensor, batch: Batch) -> Tensor:
        _, heads, key_width, value_width = state.shape
        _require_whole_vectors("value width", value_width)
        y = self._activations.empty(len(qkv), heads * value_width)
        key_heads = (qkv.shape[1] - y.shape[1]) // (2 * key_width)
        slots = state, state.stride(0), key_heads, heads, key_width, value_width, *_state_rows(batch)
        self._call("gated_delta", y, qkv, qkv.stride(0), ba, ba.stride(0), decay, *slots)
        return y

    def rotate_and_store(
        self, qkv: Tensor, norms: tuple[Norm, Norm] | None, rotary: Rotary, kv: Tensor, batch: Batch
    ) -> Tensor:
        kv_heads, width = kv.shape[2], kv.shape[4]
        heads = qkv.shape[1] // width - 2 * kv_heads
        q = self._activations.empty(len(qkv), heads * width)
        norming = (norms[0].weight, *norms[1]) if norms else (None, None, 0.0)
        rotation = rotary.frequencies, len(rotary.frequencies), rotary.scale
        places = *_pages(kv), batch.positions, batch.kv_places
        self._call("rotate_and_store", q, qkv, qkv.stride(0), len(q), heads, *norming, *rotation, *places)
        return q

    def attention(self, q: Tensor, gate: Tensor | None, kv: Tensor, batch: Batch) -> Tensor:
        y = self._activations.empty(*q.shape)
        gating = gate, 0 if gate is None else gate.stride(0)
        rows = batch.num_rows, batch.query_starts, batch.context_lengths, batch.pages, batch.page_starts
        self._call("attention", y, q, *gating, q.shape[1] // kv.shape[4], *_pages(kv), *rows)
        return y

    def copy_slots(self, conv: Tensor, ssm: Tensor, pairs: list[tuple[int, int]]) -> None:
        for state in (conv, ssm):
            layers = len(state), state.stride(0) * state.itemsize, state[0, 0].nbytes
            for source, target in pairs:
                self._call("copy_rows", state[0, target], state[0, source], *layers)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        tokens = torch.empty(len(draws), dtype=torch.int64)
        table = torch.tensor(draws, dtype=torch.float64)
        self._call("sample", tokens, logits, logits.stride(0), logits.shape[1], table, len(draws))
        return tokens

    def _call(self, op: str, *arguments: Tensor | float | None) -> None:
        address, layout = self._ops[op]
        call = layout.pack(address, *(a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments))
        if self._recording is None:
            _native.run(call)
        else:
            self._recording.append(call)


def _is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16


def _require_whole_vectors(what: str, size: int) -> None:
    if size % 16:
        raise NotImplementedError(f"{what} of {size}, which is not a multiple of 16")


def _state_rows(batch: Batch) -> tuple[Tensor | int, ...]:
    return batch.num_rows, batch.query_starts, batch.slots, batch.has_initial_state


def _pages(kv: Tensor) -> tuple[Tensor | int, ...]:
    _require_whole_vectors("a head width", kv.shape[4])
    return kv, _is_bf16(kv), kv.stride(0), *kv.shape[2:]
