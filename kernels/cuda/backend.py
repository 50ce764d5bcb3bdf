"""The Triton kernels behind the common interface. Plain products and sampling stay with PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from warmstate.kernels.cuda import attention, linear_state, norms, products
from warmstate.kernels.cuda.chunked import MIN_CHUNKED_TOKENS, ChunkedPrefill, load_chunked_rule
from warmstate.kernels.interface import Batch, Experts, Matrix, Norm, Rotary, Weight
from warmstate.kernels.reference import Kernels

T = TypeVar("T")
BUSY_PROGRAMS = 512  # enough to fill a large GPU
MAX_SPLITS = 32


class CudaKernels(Kernels):
    name = "cuda"
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, *range(16, 129, 16), *range(160, 257, 32))

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """On a CPU device the kernels must be interpreted."""
        super().__init__(device, dtype)
        on_gpu = device.type == "cuda"
        self.activation_dtype = dtype
        self.keeps_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= (9, 0)
        self.chunked_rule = load_chunked_rule() if on_gpu and dtype != torch.float32 else None
        self._prefill: ChunkedPrefill | None = None
        self._graph_pool = torch.cuda.graph_pool_handle() if on_gpu else None

    def use_stand_by(self, kernel: str) -> str | None:
        if kernel != "gated_delta" or not self.chunked_rule:
            return None
        self.chunked_rule = None
        return "the recurrent kernel for prefill"

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        if self._graph_pool is None:
            return run
        run()  # compiles, and lets cuBLAS set up, outside the recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
            result = run()

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        kernel[grid](*arguments, **constants)

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        if matrix.scales is None or not self.keeps_fp8:
            return super().pack(matrix, gated)
        values, scales = (part.to(self.device, copy=True).contiguous() for part in (matrix.values, matrix.scales))
        return Weight(values, values.shape[-2] // (1 + gated), values.shape[-1], gated, scales)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if weight.scales is not None:
            return self._product(x, weight, len(x), 16 if len(x) <= 32 else 64)
        y = F.linear(x, weight.data)
        if not weight.gated:
            return y
        out = x.new_empty(len(x), weight.outputs)
        self.launch(norms.silu_mul, (len(x), cdiv(weight.outputs, 1024)), out, y, weight.outputs, BLOCK=1024)
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        """Sorts the choices into tiles on the device, with no size that the host must wait for."""
        count, top_k, rows = len(experts.down.data), experts.top_k, len(x) * experts.top_k
        height = 16 if rows <= 16 * count else 64
        tiles = rows // height + min(count, rows)
        shares = x.new_empty(rows, dtype=torch.float32)
        chosen, places, tile_experts = (x.new_empty(size, dtype=torch.int32) for size in (rows, rows, tiles))
        counts, tile_rows = chosen.new_zeros(count), chosen.new_full((tiles * height,), rows)
        sizes = {"EXPERTS": count, "BLOCK": padded(count)}
        choice = {"TOP_K": top_k, "RENORMALIZE": experts.renormalize, "PICKS": padded(top_k)}
        self.launch(
            products.choose_experts, (len(x),), shares, chosen, places, counts, router_logits, **sizes, **choice
        )
        queues = tile_experts, tile_rows, chosen, places, counts, rows
        self.launch(products.fill_tiles, (cdiv(rows, 16),), *queues, ROWS=height, SPAN=16, **sizes)

        inner = self._product(x, experts.gate_up, rows, height, (tile_experts, tile_rows))
        results = self._product(inner, experts.down, rows, height, (tile_experts, tile_rows))
        y, grid = torch.empty_like(shared), (len(x), cdiv(x.shape[1], 512))
        parts = results, shares, shared, router_logits, x.shape[1]
        self.launch(products.mix_experts, grid, y, *parts, EXPERTS=count, TOP_K=top_k, BLOCK=512)
        return y

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        y, width = torch.empty_like(residual), residual.shape[1]
        inputs = residual, residual if delta is None else delta, *norm, width
        self.launch(norms.add_rms_norm, (len(y),), y, *inputs, ADD=delta is not None, BLOCK=padded(width), num_warps=8)
        return y

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        y, width = torch.empty_like(x), len(norm.weight)
        grid = len(x), x.shape[1] // width
        self.launch(
            norms.gated_rms_norm, grid, y, x, gate, gate.stride(0), *norm, width, BLOCK=padded(width), num_warps=1
        )
        return y

    def causal_conv(self, x: Tensor, taps: Tensor, state: Tensor, batch: Batch) -> Tensor:
        y, longest, kept = x.new_empty(x.shape), max(batch.query_lengths), padded(len(taps) - 1)
        tokens = 1 if longest == 1 else max(32, kept)
        grid = batch.num_rows, cdiv(x.shape[1], 128), cdiv(longest, tokens)
        arguments = y, x, x.stride(0), taps, *_slots(state, batch), x.shape[1]
        self.launch(linear_state.causal_conv, grid, *arguments, TAPS=len(taps), KEPT=kept, TOKENS=tokens, CHANNELS=128)
        return y

    def gated_delta(self, qkv: Tensor, ba: Tensor, decay: Tensor, state: Tensor, batch: Batch) -> Tensor:
        _, heads, key_width, value_width = state.shape
        y, longest = qkv.new_empty(len(qkv), heads * value_width), 1 << 30
        if self.chunked_rule and max(batch.query_lengths) >= MIN_CHUNKED_TOKENS:
            if self._prefill is None or self._prefill.batch is not batch:
                self._prefill = ChunkedPrefill(self.chunked_rule, batch)
            self._prefill(y, qkv, ba, decay, state)
            longest = MIN_CHUNKED_TOKENS - 1
        self.launch(
            linear_state.gated_delta,
            (batch.num_rows, heads, cdiv(value_width, 32)),
            *(y, qkv, qkv.stride(0), ba, ba.stride(0), decay, *_slots(state, batch), longest),
            KEY_HEADS=(qkv.shape[1] - y.shape[1]) // (2 * key_width),
            HEADS=heads,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            KEYS=padded(key_width),
            COLUMNS=32,
        )
        return y

    def rotate_and_store(
        self, qkv: Tensor, norms: tuple[Norm, Norm] | None, rotary: Rotary, kv: Tensor, batch: Batch
    ) -> Tensor:
        shape = _head_shape(qkv.shape[1] // kv.shape[4] - 2 * kv.shape[2], kv)
        q = qkv.new_empty(len(qkv), shape["HEADS"] * kv.shape[4])
        norming = (norms[0].weight, *norms[1]) if norms else (rotary.frequencies, rotary.frequencies, 0.0)
        arguments = q, qkv, qkv.stride(0), *norming, *rotary, kv, kv.stride(0), batch.positions, batch.kv_places
        grid = len(qkv), qkv.shape[1] // kv.shape[4]
        self.launch(
            attention.rotate_and_store, grid, *arguments, PAIRS=len(rotary.frequencies), NORM=bool(norms), **shape
        )
        return q

    def attention(self, q: Tensor, gate: Tensor | None, kv: Tensor, batch: Batch) -> Tensor:
        """The splits depend on the rows and not on their lengths, so a recorded launch suits any context."""
        kv_heads, width = kv.shape[2], kv.shape[4]
        heads, y = q.shape[1] // width, torch.empty_like(q)
        group, longest = heads // kv_heads, max(batch.query_lengths)
        queries = 16 if longest * group <= 16 or q.dtype == torch.float32 else 64
        programs = kv_heads * sum(cdiv(length * group, queries) for length in batch.query_lengths)
        splits = min(padded(cdiv(BUSY_PROGRAMS, programs)), MAX_SPLITS)
        parts = len(q) * heads * splits * (splits > 1)
        partials = [q.new_empty(max(1, parts * size), dtype=torch.float32) for size in (width, 1)]
        gating = (q, 0) if gate is None else (gate, gate.stride(0))
        rows = batch.query_starts, batch.context_lengths, batch.page_starts, batch.pages
        shape, options = _head_shape(heads, kv), {"GATED": gate is not None, "SPLITS": splits}
        self.launch(
            attention.attend,
            (cdiv(longest * group, queries), batch.num_rows, kv_heads * splits),
            *(y, *partials, q, *gating, kv, kv.stride(0), *rows, width**-0.5),
            **(
                shape
                | options
                | {"QUERIES": queries, "KEYS": 32, "num_warps": 4 if queries == 16 else 8, "num_stages": 2}
            ),
        )
        if splits > 1:
            self.launch(
                attention.merge_splits,
                (len(q), heads),
                y,
                *partials,
                *gating,
                WIDTH=width,
                BLOCK=shape["BLOCK"],
                **options,
            )
        return y

    def copy_slots(self, conv: Tensor, ssm: Tensor, pairs: list[tuple[int, int]]) -> None:
        table = torch.tensor(pairs).to(self.device, non_blocking=True)
        states = [part for state in (conv, ssm) for part in (state, *state.stride()[:2], state[0, 0].numel())]
        grid = cdiv(max(conv[0, 0].numel(), ssm[0, 0].numel()), 4096), len(conv), len(pairs)
        self.launch(linear_state.copy_slots, grid, table, *states, BLOCK=4096)

    def _product(
        self, x: Tensor, weight: Weight, rows: int, height: int, tiles: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        y, columns = x.new_empty(rows, weight.outputs), 32 if height == 16 else 64
        self.launch(
            products.product,
            (len(tiles[0]) if tiles else cdiv(rows, height), cdiv(weight.outputs, columns)),
            *(y, x, x.stride(0), rows, weight.data, x if weight.scales is None else weight.scales, *(tiles or (x, x))),
            OUTPUTS=weight.outputs,
            INPUTS=weight.inputs,
            GATED=int(weight.gated),
            FP8=weight.scales is not None,
            GROUPED=tiles is not None,
            ROWS_PER_INPUT=rows // len(x),
            ROWS=height,
            COLUMNS=columns,
            DEPTH=128 if height == 16 else 64,
        )
        return y


def _slots(state: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    return state, state.stride(0), batch.query_starts, batch.slots, batch.has_initial_state


def _head_shape(heads: int, kv: Tensor) -> dict[str, int]:
    _, _, kv_heads, page, width = kv.shape
    return {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, "PAGE": page, "BLOCK": max(16, padded(width))}
