"""The Triton kernels behind the common interface. Plain matmuls and sampling stay with PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from warmstate.kernels.cuda import attention, linear_state, matmul, norms
from warmstate.kernels.cuda.chunked import MIN_CHUNKED_TOKENS, ChunkedPrefill, load_chunked_rule
from warmstate.kernels.cuda.weights import Run, StoredWeight, Uploader
from warmstate.kernels.dims import Activation
from warmstate.kernels.formats import Format, Quantization
from warmstate.kernels.interface import Batch
from warmstate.kernels.matrix import Matrix
from warmstate.kernels.params import Conv, Experts, GatedNorm, Norm, Recurrence, Rotary, Weight
from warmstate.kernels.reference import Kernels

T = TypeVar("T")
BUSY_PROGRAMS = 512  # enough to fill a large GPU
MAX_SPLITS = 32


class CudaKernels(Kernels):
    name = "cuda"
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, *range(16, 129, 16), *range(160, 257, 32))

    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None) -> None:
        """On a CPU device the kernels must be interpreted."""
        super().__init__(device, dtype, quantization)
        on_gpu = device.type == "cuda"
        self.activation_dtype = dtype
        self.keeps_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= (9, 0)
        self.chunked_rule = load_chunked_rule() if on_gpu and dtype != torch.float32 else None
        self._prefill: ChunkedPrefill | None = None
        self._graph_pool = torch.cuda.graph_pool_handle() if on_gpu else None

    def use_stand_by(self, kernel: str) -> str | None:
        if kernel != "recurrence" or not self.chunked_rule:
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

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, sensitive: bool = False) -> Weight:
        """Dense weights go to cuBLAS, as FP8 does where it cannot be kept. The rest stay at about their size."""
        wide = {Format.DENSE} if self.keeps_fp8 else {Format.DENSE, Format.FP8}
        int4_group = self._int4_group(sensitive)
        if not int4_group and all(part.format in wide for part in matrix.parts):
            return super().pack(matrix, activation, sensitive)
        uploader = Uploader(self.device, self.dtype, self.keeps_fp8, int4_group)
        runs = [uploader.run(run) for run in matrix.runs()]
        *_, rows, inputs = matrix.shape
        return StoredWeight(runs[0].stored.values, rows // activation.rows_per_output, inputs, activation, runs)

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1.0) -> Tensor:
        if not isinstance(weight, StoredWeight):
            return super().embed(token_ids, weight, scale)
        y, first = token_ids.new_empty(len(token_ids), weight.inputs, dtype=self.dtype), 0
        for run in weight.runs:
            grid, tensors = (len(y), cdiv(weight.inputs, 1024)), (tuple(run.stored), run.levels, run.columns)
            sizes = {"FIRST": first, "OUTPUTS": run.rows, "INPUTS": weight.inputs, "DEPTH": 1024}
            self.launch(matmul.embed, grid, y, token_ids, scale, *tensors, **sizes, **run.constants)
            first += run.rows
        return y

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, StoredWeight):
            return self._tiled_matmul(x, weight, len(x), 16 if len(x) <= 32 else 64)
        return self._activate(F.linear(x, weight.data), weight)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        """Sorts the choices into tiles on the device, with no size that the host must wait for."""
        up, down, routing = experts
        count, rows = len(down.data), len(x) * routing.top_k
        height = 16 if rows <= 16 * count else 64
        tiles = rows // height + min(count, rows)
        shares = x.new_empty(rows, dtype=torch.float32)
        chosen, places, tile_experts = (x.new_empty(size, dtype=torch.int32) for size in (rows, rows, tiles))
        counts, tile_rows = chosen.new_zeros(count), chosen.new_full((tiles * height,), rows)
        self.launch(
            matmul.choose_experts,
            (len(x),),
            *(shares, chosen, places, counts, router_logits),
            *(_or(routing.bias, shares), routing.scale, routing.eps),
            EXPERTS=count,
            LOGITS=router_logits.shape[1],
            TOP_K=routing.top_k,
            SIGMOID=routing.bias is not None,
            RENORMALIZE=routing.renormalize,
            BLOCK=padded(count),
            PICKS=padded(routing.top_k),
        )
        queues = tile_experts, tile_rows, chosen, places, counts, rows
        sizes = {"EXPERTS": count, "ROWS": height, "BLOCK": padded(count), "SPAN": 16}
        self.launch(matmul.fill_tiles, (cdiv(rows, 16),), *queues, **sizes)

        intermediate = self._tiled_matmul(x, up, rows, height, (tile_experts, tile_rows))
        results = self._tiled_matmul(intermediate, down, rows, height, (tile_experts, tile_rows))
        y = x.new_empty(x.shape)
        self.launch(
            matmul.mix_experts,
            (len(x), cdiv(x.shape[1], 512)),
            *(y, results, shares, _or(shared, y), router_logits, x.shape[1]),
            EXPERTS=count,
            TOP_K=routing.top_k,
            SHARED=shared is not None,
            SHARED_GATE=router_logits.shape[1] > count,
            BLOCK=512,
        )
        return y

    def add(self, x: Tensor, delta: Tensor, scale: float = 1.0) -> None:
        grid = len(x), cdiv(x.shape[1], 1024)
        self.launch(norms.add, grid, x, delta, scale, x.shape[1], BLOCK=1024)

    def rms_norm(self, x: Tensor, norm: Norm) -> None:
        width = x.shape[1]
        self.launch(norms.rms_norm, (len(x),), x, x.stride(0), *norm, width, BLOCK=padded(width), num_warps=8)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        y, width = torch.empty_like(residual), residual.shape[1]
        inputs = residual, _or(delta, residual), scale, *norm, width
        self.launch(norms.add_rms_norm, (len(y),), y, *inputs, ADD=delta is not None, BLOCK=padded(width), num_warps=8)
        return y

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        y, block = torch.empty_like(x), padded(norm.group_size)
        self.launch(
            norms.gated_rms_norm,
            (len(x), x.shape[1] // norm.group_size),
            *(y, x, gate, gate.stride(0), norm.weight, norm.eps, norm.group_size),
            GATE_FIRST=norm.gate_first,
            BLOCK=block,
            num_warps=min(max(block // 256, 1), 8),
        )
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
        y, longest = x.new_empty(x.shape), batch.max_query_length
        kept = padded(len(conv.weight) - 1)
        tokens = 1 if longest == 1 else max(32, kept)
        self.launch(
            linear_state.causal_conv,
            (batch.num_rows, cdiv(x.shape[1], 128), cdiv(longest, tokens)),
            *(y, x, *(gates or (x, x)), x.stride(0), conv.weight, _or(conv.bias, conv.weight)),
            *(*_slots(state, batch), x.shape[1]),
            CONV_KERNEL=len(conv.weight),
            BIAS=conv.bias is not None,
            GATED=gates is not None,
            SILU=silu,
            KEPT=kept,
            TOKENS=tokens,
            CHANNELS=128,
        )
        return y

    def recurrence(self, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch) -> Tensor:
        _, heads, key_dim, value_dim = state.shape
        y, longest = qkv.new_empty(len(qkv), heads * value_dim), 1 << 30
        can_chunk = rule.skip is None  # the chunked kernel knows only the delta rule
        if self.chunked_rule and can_chunk and batch.max_query_length >= MIN_CHUNKED_TOKENS:
            if self._prefill is None or self._prefill.batch is not batch:
                self._prefill = ChunkedPrefill(self.chunked_rule, batch)
            self._prefill(y, qkv, gates, rule, state)
            longest = MIN_CHUNKED_TOKENS - 1
        self.launch(
            linear_state.recurrence,
            (batch.num_rows, heads, cdiv(value_dim, 32)),
            *(y, qkv, qkv.stride(0), gates, gates.stride(0)),
            *(rule.decay, _or(rule.skip, rule.decay), rule.beta_scale, *rule.dt_limit),
            *(*_slots(state, batch), longest),
            DELTA_RULE=rule.skip is None,
            KEY_HEADS=(qkv.shape[1] - y.shape[1]) // (2 * key_dim),
            HEADS=heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            KEYS=padded(key_dim),
            COLUMNS=32,
        )
        return y

    def rotate_and_store(
        self, qkv: Tensor, norms: tuple[Norm, Norm] | None, rotary: Rotary | None, kv: Tensor, batch: Batch
    ) -> Tensor:
        all_heads = qkv.shape[1] // kv.shape[4]
        heads = all_heads - 2 * kv.shape[2]
        q = qkv.new_empty(len(qkv), heads * kv.shape[4])
        norming = (norms[0].weight, *norms[1]) if norms else (qkv, qkv, 0.0)
        self.launch(
            attention.rotate_and_store,
            (len(qkv), all_heads),
            *(q, qkv, qkv.stride(0), *norming, *(rotary or (qkv, 1.0))),
            *(kv, kv.stride(0), batch.positions, batch.kv_places),
            PAIRS=len(rotary.frequencies) if rotary else 0,
            NORM=norms is not None,
            **_head_shape(heads, kv),
        )
        return q

    def attention(
        self, q: Tensor, gate: Tensor | None, scale: float, kv: Tensor, batch: Batch, skips_first_key: bool = False
    ) -> Tensor:
        """Splits the context by the number of rows and not by their lengths, so a recorded launch suits any."""
        kv_heads, head_dim = kv.shape[2], kv.shape[4]
        heads, y = q.shape[1] // head_dim, torch.empty_like(q)
        group, longest = heads // kv_heads, batch.max_query_length
        queries = 16 if longest * group <= 16 or q.dtype == torch.float32 else 64
        programs = kv_heads * max(batch.num_rows, cdiv(len(q) * group, queries))
        splits = min(padded(cdiv(BUSY_PROGRAMS, programs)), MAX_SPLITS)
        parts = len(q) * heads * splits if splits > 1 else 1
        partials = [q.new_empty(parts * size, dtype=torch.float32) for size in (head_dim, 1)]
        gating = (q, 0) if gate is None else (gate, gate.stride(0))
        rows = batch.query_starts, batch.context_lengths, batch.page_starts, batch.pages
        shape, options = _head_shape(heads, kv), {"GATED": gate is not None, "SPLITS": splits}
        self.launch(
            attention.attend,
            (cdiv(longest * group, queries), batch.num_rows, kv_heads * splits),
            *(y, *partials, q, *gating, kv, kv.stride(0), *rows, scale),
            **shape,
            **options,
            SKIPS_FIRST_KEY=skips_first_key,
            QUERIES=queries,
            KEYS=32,
            num_warps=4 if queries == 16 else 8,
            num_stages=2,
        )
        if splits > 1:
            sizes = {"WIDTH": head_dim, "BLOCK": shape["BLOCK"]}
            self.launch(attention.merge_splits, (len(q), heads), y, *partials, *gating, **sizes, **options)
        return y

    def copy_slots(self, state: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
        table = torch.tensor(pairs).to(self.device, non_blocking=True)
        size = state[0, 0].numel()
        grid = cdiv(size, 4096), len(state), len(pairs)
        self.launch(linear_state.copy_slots, grid, table, state, *state.stride()[:2], size, BLOCK=4096)

    def _activate(self, y: Tensor, weight: Weight) -> Tensor:
        if weight.activation is Activation.NONE:
            return y
        out = y.new_empty(len(y), weight.outputs)
        grid = len(y), cdiv(weight.outputs, 1024)
        gated = weight.activation is Activation.SWIGLU
        self.launch(matmul.activate, grid, out, y, weight.outputs, GATED=gated, BLOCK=1024)
        return out

    def _tiled_matmul(
        self, x: Tensor, weight: Weight, rows: int, height: int, tiles: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Applies the activation inside the product, unless the weight has several formats."""
        runs = weight.runs if isinstance(weight, StoredWeight) else [Run.dense(weight.data)]
        if len(runs) == 1:
            y = x.new_empty(rows, weight.outputs)
            self._multiply(y, x, runs[0], weight.activation, height, tiles)
            return y
        widths = [run.rows for run in runs]
        y = x.new_empty(rows, sum(widths))
        for run, own in zip(runs, y.split(widths, dim=1), strict=True):
            self._multiply(own, x, run, Activation.NONE, height, tiles)
        return self._activate(y, weight)

    def _multiply(
        self, y: Tensor, x: Tensor, run: Run, activation: Activation, height: int, tiles: tuple[Tensor, Tensor] | None
    ) -> None:
        (rows, outputs), width = y.shape, 32 if height == 16 else 64
        expert_columns = run.columns
        if run.columns is not None and run.columns.dim() == 1:
            x, expert_columns = x.index_select(1, run.columns), None
        self.launch(
            matmul.tiled_matmul,
            (len(tiles[0]) if tiles else cdiv(rows, height), cdiv(outputs, width)),
            *(y, y.stride(0), x, x.stride(0), rows),
            *(tuple(run.stored), run.levels, expert_columns, *(tiles or (None, None))),
            OUTPUTS=outputs,
            INPUTS=x.shape[1],
            GATED=int(activation is Activation.SWIGLU),
            RELU2=activation is Activation.RELU2,
            ROWS_PER_INPUT=rows // len(x),
            ROWS=height,
            COLUMNS=width,
            DEPTH=128 if height == 16 else 64,
            **run.constants,
        )


def _or(tensor: Tensor | None, unread: Tensor) -> Tensor:
    """Fills an optional pointer. A constant tells the kernel not to read the stand-in."""
    return unread if tensor is None else tensor


def _slots(state: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    rows = batch.query_starts, batch.slots, batch.has_initial_state, batch.kept_lengths
    return state, state.stride(0), *rows, batch.snapshot_slots


def _head_shape(heads: int, kv: Tensor) -> dict[str, int]:
    _, _, kv_heads, page, width = kv.shape
    return {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, "PAGE": page, "BLOCK": max(16, padded(width))}
