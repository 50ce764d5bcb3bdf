"""The Triton kernels and the libraries' behind the common interface. Where both can do a job, `ways` says which does.

Triton compiles a variant for each set of constants. Here those depend only on the model and on a
batch's class of size, so the self-check meets every variant, and none is compiled during a request.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from warmstate.kernels.cuda import (
    attention,
    chunks,
    deltas,
    flash,
    gated_streams,
    latents,
    linear_state,
    matmul,
    moe,
    ngrams,
    norms,
    sampling,
    scaled_mm,
    sparse,
    tiles,
    windows,
)
from warmstate.kernels.cuda.choice import Chooser
from warmstate.kernels.cuda.chunked import MIN_CHUNKED_TOKENS, ChunkedPrefill, load_chunked_rule
from warmstate.kernels.cuda.common import or_unread
from warmstate.kernels.cuda.contests import Means, contests
from warmstate.kernels.cuda.graphs import GraphPool, device_seconds
from warmstate.kernels.cuda.ways import Job, Way, is_eager
from warmstate.kernels.cuda.weights import StoredWeight, Uploader
from warmstate.kernels.formats import FOUR_BIT_FORMATS, Format, Quantization
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.formats.quants import INT4_GROUP
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import FP8, Batch, to_device
from warmstate.kernels.params import (
    UNSCALED,
    Activation,
    Conv,
    Experts,
    GatedNorm,
    Groups,
    KernelCase,
    KvScales,
    NgramGate,
    NgramHash,
    Norm,
    Recurrence,
    RecurrenceDims,
    Rotary,
    Weight,
)
from warmstate.kernels.reference import Kernels
from warmstate.kernels.sampling import Draw, Edit, draw_table

T = TypeVar("T")
REFINED_TOKENS = 64  # of a draft's logits


class CudaKernels(Kernels):
    name = "cuda"
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, *range(16, 129, 16), *range(160, 257, 32))
    mixed_graph_sizes: tuple[int, ...] = (16, *range(32, 129, 32), *range(192, 513, 64), *range(640, 1025, 128))
    capturable_references = (
        "embed",
        "matmul",
        "add",
        "rms_norm",
        "add_rms_norm",
        "gated_rms_norm",
        "rotate_and_store",
        "write_streams",
        "mix_streams",
    )
    is_asynchronous = varies_by_size = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        capability: tuple[int, int] | None = None,
    ) -> None:
        """A device that is no GPU needs a `capability` to stand in for, and Triton's interpreter or a stub driver."""
        super().__init__(device, dtype, quantization)
        self.activation_dtype = dtype
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # for fla's kernels too. Triton 3.10's default is off
        self.capability = capability or torch.cuda.get_device_capability(device)
        self.ways: dict[Job, Way] = {}
        card = f"a stand-in for {capability}" if capability else torch.cuda.get_device_name(device)
        self.chooser = Chooser(self, self.ways, f"{card} {dtype}")
        self.weights = WeakValueDictionary[Hashable, Weight]()  # one of each kind in the model, to choose its ways on
        self._fp8_dtype = FP8 if self.capability >= (8, 9) else torch.uint8
        self._graphs = GraphPool()
        self._prefill: ChunkedPrefill | None = None
        self.chunked_rule = None
        if device.type == "cuda" and dtype != torch.float32:
            self.chunked_rule = load_chunked_rule(self.warnings.append)

    def choose(self, cases: Sequence[KernelCase], heads: tuple[Weight, Weight] | None, has_graphs: bool) -> None:
        means = Means(self.capability, self.chunked_rule is not None, list(self.weights.values()))
        for contest in contests(self, means, cases, heads):
            self.chooser.hold(contest, self.seconds, has_graphs)
        self._prefill, self.rounds_inputs = None, Way.SCALED_MM in self.ways.values()

    def seconds(self, run: Callable[[], object], is_captured: bool) -> float:
        return device_seconds(run, is_captured)

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        return self._graphs.capture(run)

    def release_model(self) -> None:
        self._graphs = GraphPool()  # a pool ends with its last graph
        torch.cuda.empty_cache()

    def call_host(self, function: Callable[[], object]) -> None:
        """Calls a function that waits for the device. A graph is cut in two around it."""
        self._graphs.call_host(function)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        kernel[grid](*arguments, **constants)

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, sensitive: bool = False) -> Weight:
        """Dense weights go to cuBLAS. The rest stay at about their size."""
        int4_group = self._int4_group(sensitive)
        if int4_group or any(part.format is not Format.DENSE for part in matrix.parts):
            weight: Weight = self._upload(matrix, activation, int4_group, sensitive)
        else:
            weight = super().pack(matrix, activation, sensitive)
        if not sensitive:
            self.weights.setdefault(
                (matrix.shape, activation, isinstance(weight, StoredWeight) and weight.kind), weight
            )
        return weight

    def pack_coarse(self, matrix: Matrix) -> Weight | None:
        """Four bits a weight, unless it has no more than that."""
        if matrix.shape[-1] % INT4_GROUP or all(part.format in FOUR_BIT_FORMATS for part in matrix.parts):
            return None
        return self._upload(matrix, Activation.NONE, INT4_GROUP, sensitive=True)

    def likely_logits(self, x: Tensor, head: Weight, coarse: Weight) -> Tensor:
        if self.ways.get(Job.likely_logits(head, len(x))) is Way.COARSE:
            return super().likely_logits(x, head, coarse)
        return self.matmul(x, head)

    def refine_logits(self, logits: Tensor, x: Tensor, weight: Weight) -> None:
        best = logits.topk(min(REFINED_TOKENS, logits.shape[1]), sorted=False).indices
        rows = self.embed(best.flatten().int(), weight).unflatten(0, best.shape)
        logits.scatter_(1, best, torch.bmm(rows, x[:, :, None])[:, :, 0])

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1.0) -> Tensor:
        if isinstance(weight, StoredWeight):
            return matmul.widen_weight(self.launch, weight, self.dtype, token_ids, scale)
        return super().embed(token_ids, weight, scale)

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        if weight.active_deltas:
            return deltas.finish(self.launch, self.matmul(x, deltas.bare(weight)), x, weight)
        if not isinstance(weight, StoredWeight):
            return matmul.apply_activation(self.launch, F.linear(x, weight.data), weight)
        tile = tiles.for_matmul(len(x), self.dtype)
        match self.ways.get(Job.product("matmul", weight.kind, len(x))):
            case Way.SPLIT:
                return matmul.multiply_split(self.launch, x, weight, tile)
            case Way.SCALED_MM:
                y = scaled_mm.multiply(self.launch, x, weight.runs[0])
            case Way.WIDENED:
                y = F.linear(x, matmul.widen_weight(self.launch, weight, self.dtype))
            case _:
                return matmul.multiply(self.launch, x, weight, len(x), tile)
        return matmul.apply_activation(self.launch, y, weight)

    def matmul_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        y = latents.multiply(self.launch, x, weight, tiles.for_matmul(len(x), self.dtype))
        if weight.active_deltas:
            heads = len(weight.data)
            owners = torch.arange(heads, dtype=torch.int32, device=x.device).repeat(len(x))
            deltas.finish(self.launch, y.view(-1, weight.outputs), x.reshape(-1, weight.inputs), weight, owners, heads)
        return y

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        way = self.ways.get(Job.product("experts", tuple(experts.up.data.shape), len(x)))
        return moe.run(self.launch, x, router_logits, experts, shared, prefers_grouped_mm=way is Way.GROUPED_MM)

    def add(self, x: Tensor, delta: Tensor, scale: float = 1.0) -> None:
        grid = len(x), cdiv(x.shape[1], 1024)
        self.launch(norms.add, grid, x, delta, float(scale), x.shape[1], BLOCK=1024)

    def rms_norm(self, x: Tensor, norm: Norm) -> None:
        width = x.shape[1]
        self.launch(norms.rms_norm, (len(x),), x, x.stride(0), *norm, width, BLOCK=padded(width), num_warps=8)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        y, width = torch.empty_like(residual), residual.shape[1]
        inputs = residual, or_unread(delta, residual), float(scale), *norm, width
        self.launch(norms.add_rms_norm, (len(y),), y, *inputs, ADD=delta is not None, BLOCK=padded(width), num_warps=8)
        return y

    def write_streams(
        self, streams: Tensor, count: int, write: tuple[Tensor, Tensor] | None, norm: Norm | None
    ) -> Tensor:
        y, width = torch.empty_like(streams) if norm else streams, streams.shape[1] // count
        delta, gates = write or (streams, streams)
        arguments = y, streams, delta, gates, gates.stride(0), *(norm or (streams, 0.0)), width
        constants = {"ADD": bool(write), "NORM": bool(norm), "BLOCK": padded(width)}
        self.launch(gated_streams.write_streams, (len(y), count), *arguments, **constants)
        return y

    def mix_streams(self, streams: Tensor, logits: Tensor, count: int) -> Tensor:
        width, block = streams.shape[1] // count, gated_streams.MIXED_COLUMNS
        y = streams.new_empty(len(streams), width)
        self.launch(
            gated_streams.mix_streams, (len(y), cdiv(width, block)), y, streams, logits, width, COUNT=count, BLOCK=block
        )
        return y

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        y, block = torch.empty_like(x), padded(norm.group_size)
        self.launch(
            norms.gated_rms_norm,
            (len(x), x.shape[1] // norm.group_size),
            *(y, x, gate, gate.stride(0), norm.weight, norm.eps, norm.group_size),
            GATE_FIRST=norm.gate_first,
            SIGMOID=norm.sigmoid,
            NORM=norm.normalizes,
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
        y, kept = x.new_empty(x.shape), padded(len(conv.weight) - 1)
        tokens = 1 if batch.max_query_length == 1 else max(16, kept)
        self.launch(
            linear_state.causal_conv,
            (batch.num_rows + (len(x) // tokens if tokens > 1 else 0), cdiv(x.shape[1], 128)),
            *(y, x, *(gates or (x, x)), x.stride(0), conv.weight, or_unread(conv.bias, conv.weight)),
            *(*_slots(state, batch), x.shape[1], batch.num_rows),
            CONV_KERNEL=len(conv.weight),
            BIAS=conv.bias is not None,
            GATED=gates is not None,
            SILU=silu,
            KEPT=kept,
            TOKENS=tokens,
            CHANNELS=128,
        )
        return y

    def recurrence(
        self, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch, channels: Tensor | None = None
    ) -> Tensor:
        """Long rows go by chunks, if that was chosen, and all others token by token."""
        dims = RecurrenceDims.of(qkv, state, rule, channels)
        gating = gates, gates.stride(0), channels, 0 if channels is None else channels.stride(0)
        decaying = *gating, rule.decay, rule.beta_scale, *rule.dt_limit, rule.floor
        y, way = qkv.new_empty(len(qkv), dims.value_size), Way.PLAIN
        if batch.max_query_length >= MIN_CHUNKED_TOKENS and batch.state_log is None:  # chunks cannot take drafts back
            way = self.ways.get(Job.recurrence(dims, is_eager(batch)), way)
        if way is Way.CHUNKS:
            chunks.run(self.launch, y, qkv, decaying, rule, state, batch, dims)
        elif way is Way.FLA:
            assert self.chunked_rule
            if self._prefill is None or self._prefill.batch is not batch:
                self._prefill = ChunkedPrefill(self.chunked_rule, batch)
            self._prefill(y, qkv, gates, rule, state)
        self.launch(
            linear_state.recurrence,
            (batch.num_rows, dims.value_heads, cdiv(dims.value_dim, 16)),
            *(y, qkv, qkv.stride(0), *decaying, or_unread(rule.skip, rule.decay)),
            *(*_slots(state, batch), tiles.ANY_LENGTH if way is Way.PLAIN else MIN_CHUNKED_TOKENS - 1),
            **linear_state.rule_shape(dims),
            VALUE_DIM=dims.value_dim,
            COLUMNS=16,
            num_warps=cdiv(padded(dims.key_dim), 64),
        )
        return y

    def hash_ngrams(self, hash: NgramHash, recent: Tensor, batch: Batch) -> Tensor:
        return ngrams.run_hash(self.launch, hash, recent, batch)

    def read_rows(self, table: Table, picked: Tensor) -> Tensor:
        """The host has the table, and only the device is sure to know the tokens, so here the host waits for it."""
        y = self.empty(len(picked), picked.shape[1] * table.width)
        self.call_host(lambda: y.copy_(self._host.read_rows(table, picked.cpu())))
        return y

    def gate_ngrams(self, x: Tensor, keys_and_value: Tensor, gate: NgramGate) -> tuple[Tensor, Tensor]:
        return ngrams.run_gate(self.launch, x, keys_and_value, gate)

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotary: Rotary | None,
        kv: Tensor,
        batch: Batch,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        all_heads = qkv.shape[1] // kv.shape[4]
        heads = all_heads - 2 * kv.shape[2]
        q = qkv.new_empty(len(qkv), heads * kv.shape[4])
        norming = (norms[0].weight, *norms[1]) if norms else (qkv, qkv, 0.0)
        self.launch(
            attention.rotate_and_store,
            (len(qkv), all_heads),
            *(q, qkv, qkv.stride(0), *norming, *(rotary or (qkv, qkv, 1.0))),
            *(kv.view(torch.uint8) if kv.dtype == FP8 else kv, kv.stride(0), batch.rotary_positions, batch.kv_places),
            *(1 / kv_scales.k, 1 / kv_scales.v),
            PAIRS=len(rotary.frequencies) if rotary else 0,
            NORM=norms is not None,
            **attention.head_shape(heads, kv),
        )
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
        call = attention.Call(torch.empty_like(q), q, gate, self._readable(kv), scale * kv_scales.k, kv_scales.v, batch)
        job, longest = Job.attention(q.shape[1] // kv.shape[4], kv.shape[2], kv.shape[4]), tiles.ANY_LENGTH
        if is_eager(batch) and not skips_first_key and self.ways.get(job) is Way.FLASH:
            flash.run(self.launch, call)
            longest = tiles.MIN_FLASH_TOKENS - 1
        for tile in tiles.for_attention(self.capability, self.dtype, kv.dtype == FP8):
            attention.run(self.launch, call, tile._replace(most_tokens=min(tile.most_tokens, longest)), skips_first_key)
        return call.y

    def window_attention(
        self, q: Tensor, gate: Tensor | None, scale: float, fresh: Tensor, rings: Tensor, batch: Batch
    ) -> Tensor:
        return windows.attend(self.launch, q, gate, scale, fresh, rings, batch)

    def advance_windows(self, fresh: Tensor, rings: Tensor, batch: Batch) -> Tensor:
        windows.advance(self.launch, fresh, rings, batch)
        return rings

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
        latents.store(self.launch, compressed, q_shared, norm, rotary, kv, batch, kv_scale)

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
        heads = (q.shape[1] + q_shared.shape[1]) // kv.shape[2]
        values = self._readable(kv)[:, None, None, :, : q.shape[1] // heads]
        call = attention.Call(torch.empty_like(q), q, gate, values, scale * kv_scale, kv_scale, batch, q_shared)
        for tile in tiles.for_latents(self.dtype):
            attention.run(self.launch, call, tile)
        return call.y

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
        keys = keys.view(torch.uint8) if keys.dtype == FP8 else keys
        return sparse.store_index(self.launch, qk, norms, rotary, groups, keys, open_groups, batch, advances)

    def pick_groups(self, q: Tensor, groups: Groups, keys: Tensor, batch: Batch) -> Tensor:
        return sparse.pick(self.launch, q, groups, self._readable(keys), batch)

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
        """In a step with prompts, rows within the budget take dense attention's tiles, which span many tokens."""
        y, longest_dense = torch.empty_like(q), 0
        if batch.max_query_length > tiles.MAX_SHORT_TOKENS:
            longest_dense, lengths = groups.first_to_choose, batch.context_lengths
            dense = replace(batch, rows=(), context_lengths=lengths * (lengths <= longest_dense))
            y = self.attention(q, gate, scale, kv, dense, bool(groups.first), kv_scales)
        call = attention.Call(y, q, gate, self._readable(kv), scale * kv_scales.k, kv_scales.v, batch)
        sparse.attend(self.launch, call, picks, groups, longest_dense)
        return y

    def copy_slots(self, state: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
        table, halves = to_device(np.array(pairs, np.int64), self.device), state.view(torch.int16)
        size = halves[0, 0].numel()
        grid = cdiv(size, 4096), len(halves), len(pairs)
        layer_stride = halves.stride(0) if len(halves) > 1 else 0  # a lone layer's may need 64 bits, and a variant
        self.launch(linear_state.copy_slots, grid, table, halves, layer_stride, halves.stride(1), size, BLOCK=4096)

    def edit_logits(self, logits: Tensor, edits: list[Edit], token_ids: Tensor) -> None:
        inputs = logits, logits.stride(0), logits.shape[1], to_device(sampling.pack_edits(edits), self.device)
        self.launch(sampling.edit_logits, (len(edits),), *inputs, token_ids, ENTRIES=256, BLOCK=4096, num_warps=8)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        tokens = logits.new_empty(len(draws), dtype=torch.int64)
        inputs = logits, logits.stride(0), logits.shape[1], to_device(draw_table(draws), self.device)
        self.launch(sampling.sample, (len(draws),), tokens, *inputs, BLOCK=4096, num_warps=16)
        return tokens

    def _readable(self, kv: Tensor) -> Tensor:
        return kv.view(self._fp8_dtype) if kv.dtype == FP8 else kv

    @cached_property
    def _host(self) -> Kernels:
        from warmstate.kernels.cpu.backend import CpuKernels  # a model without a table needs no native build

        return CpuKernels(torch.float32, torch.get_num_threads())

    def _upload(self, matrix: Matrix, activation: Activation, int4_group: int, sensitive: bool) -> StoredWeight:
        uploader = Uploader(self.device, self.dtype, self._fp8_dtype, int4_group)
        runs = [uploader.run(run) for run in matrix.runs()]
        *_, rows, inputs = matrix.shape
        kind = f"{inputs} inputs, {', '.join(map(str, runs))}, {activation.name}{', sensitive' if sensitive else ''}"
        return StoredWeight(runs[0].stored.values, rows // activation.rows_per_output, inputs, activation, runs, kind)


def _slots(state: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    rows = batch.query_starts, batch.slots, batch.has_initial_state, batch.kept_lengths
    return state, state.stride(0), *rows, batch.snapshot_slots
