"""Seeded runs of every kernel at a model's shapes: for the self-check, tests and timings."""

import statistics
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmstate.kernels.checks.inputs import Inputs, random_matrix
from warmstate.kernels.formats import GGUF_BLOCKS, Format
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import Batch
from warmstate.kernels.params import (
    OPEN_GROUP_ROOM,
    RECENT_TOKENS,
    AttentionDims,
    Conv,
    ConvDims,
    ExpertDims,
    Experts,
    GatedNorm,
    GatedNormDims,
    Gelu,
    HeadMatmulDims,
    KernelCase,
    KvScales,
    LatentDims,
    LayerNorm,
    MatmulDims,
    NgramDims,
    NgramGate,
    NgramHash,
    PatchDims,
    Recurrence,
    RecurrenceDims,
    Routing,
    SparseDims,
    StreamDims,
    WindowDims,
)
from warmstate.kernels.reference import Kernels, sparse
from warmstate.kernels.sampling import NO_EDIT, Draw, Edit

Run = Callable[[], Sequence[Tensor]]  # runs a kernel; returns its output and what it changed

MAX_EXPERT_WEIGHTS = 1 << 22  # a case leaves out experts, to keep each of its matrices below this
KV_SCALES = KvScales(0.75, 1.5)
DRAWS = [
    Draw(temperature=0, top_k=0, top_p=1, min_p=0, key=0),
    Draw(temperature=1, top_k=0, top_p=1, min_p=0, key=977),
    Draw(temperature=0.7, top_k=20, top_p=0.8, min_p=0, key=1954),
    Draw(temperature=1.3, top_k=0, top_p=0.9, min_p=0, key=2931),
    Draw(temperature=1, top_k=0, top_p=1, min_p=0.05, key=3908),
]
DECODE, PREFILL = ((1024, 1),), ((1024, 256),)  # the batches that are timed
TIMED_RUNS = 9
MATMUL_OUTPUTS = 2048  # of a matrix that is timed


def matmul(inputs: Inputs, dims: MatmulDims) -> Run:
    x = inputs.columns(dims.inputs)
    weight = inputs.weight(inputs.outputs, dims.inputs, activation=dims.activation, limited=dims.limited)
    if dims.adapted:
        weight = inputs.adapted(weight)
    return lambda: [inputs.kernels.matmul(x, weight)]


def matmul_by_head(inputs: Inputs, dims: HeadMatmulDims) -> Run:
    x, weight = inputs.columns(dims.heads * dims.inputs), inputs.weight(dims.heads, dims.outputs, dims.inputs)
    if dims.adapted:
        weight = inputs.adapted(weight, dims.heads)
    return lambda: [inputs.kernels.matmul_by_head(x, weight)]


def embed(inputs: Inputs, width: int) -> Run:
    table = inputs.weight(inputs.outputs, width)
    return lambda: [inputs.kernels.embed(inputs.batch.token_ids, table, 1.5)]


def experts(inputs: Inputs, dims: ExpertDims) -> Run:
    count = dims.num_experts
    if count * dims.hidden * dims.intermediate_size > MAX_EXPERT_WEIGHTS:
        count = min(count, max(2, -(-(dims.top_k + 3) // dims.groups.chosen)) * dims.groups.total)
    up = inputs.weight(count, dims.intermediate_size, dims.hidden, activation=dims.activation, limited=dims.limited)
    down = inputs.weight(count, dims.hidden, dims.intermediate_size)
    if dims.adapted:
        up, down = inputs.adapted(up, count), inputs.adapted(down, count)
    x = inputs.contiguous(dims.hidden)
    shared = inputs.contiguous(dims.hidden) / 8 if dims.shared else None
    logits = inputs.contiguous(count + 1 if dims.shared_gate else count)
    logits.copy_((logits.argsort(-1) - count).clamp(min=-64) / 4)  # no ties at the top, where back ends may differ
    routing = Routing(dims.top_k, dims.renormalize)
    if dims.sigmoid:
        routing = routing._replace(bias=inputs.parameter(count) / 4, scale=2.5, eps=1e-2, groups=dims.groups)
    return lambda: [inputs.kernels.experts(x, logits, Experts(up, down, routing), shared)]


def add(inputs: Inputs, width: int) -> Run:
    x, delta = inputs.contiguous(width), inputs.contiguous(width)

    def run() -> list[Tensor]:
        inputs.kernels.add(x, delta, 0.7)
        return [x]

    return run


def scale(inputs: Inputs, width: int) -> Run:
    x = inputs.contiguous(width + 4)

    def run() -> list[Tensor]:
        inputs.kernels.scale(x[:, :width], 0.7)
        return [x]

    return run


def concat(inputs: Inputs, width: int) -> Run:
    left, right = inputs.contiguous(width), inputs.contiguous(width)
    return lambda: [inputs.kernels.concat(left, right)]


def rms_norm(inputs: Inputs, width: int) -> Run:
    x, norm = 3 * inputs.columns(width + 16), inputs.norm(width)

    def run() -> list[Tensor]:
        inputs.kernels.rms_norm(x[:, :width], norm)
        return [x]

    return run


def add_rms_norm(inputs: Inputs, width: int) -> Run:
    residual, delta, norm = inputs.contiguous(width), inputs.contiguous(width), inputs.norm(width)
    kernel = inputs.kernels.add_rms_norm
    return lambda: [kernel(residual, None, norm), kernel(residual, delta, norm, 0.7), residual]


def spread_streams(inputs: Inputs, dims: StreamDims) -> Run:
    x = inputs.contiguous(dims.hidden)
    return lambda: [inputs.kernels.spread_streams(x, dims.count)]


def write_streams(inputs: Inputs, dims: StreamDims) -> Run:
    streams, norm = inputs.contiguous(dims.count * dims.hidden), inputs.norm(dims.count * dims.hidden)
    write = inputs.contiguous(dims.hidden), inputs.columns(dims.rank + dims.count)[:, dims.rank :]
    variants = (None, norm), (write, norm), (write, None)
    return lambda: [inputs.kernels.write_streams(streams, dims.count, *variant) for variant in variants]


def mix_streams(inputs: Inputs, dims: StreamDims) -> Run:
    streams, logits = inputs.contiguous(dims.count * dims.hidden), inputs.contiguous(dims.count * dims.hidden)
    return lambda: [inputs.kernels.mix_streams(streams, logits, dims.count)]


def silu(inputs: Inputs, width: int) -> Run:
    x = inputs.contiguous(width + 4)

    def run() -> list[Tensor]:
        inputs.kernels.silu(x[:, :width])
        return [x]

    return run


def gated_rms_norm(inputs: Inputs, dims: GatedNormDims) -> Run:
    x, gate = inputs.contiguous(dims.width), inputs.columns(dims.width)
    norm = GatedNorm(*inputs.norm(dims.width), dims.group_size, dims.gate_first, dims.sigmoid, dims.normalizes)
    return lambda: [inputs.kernels.gated_rms_norm(x, gate, norm)]


def rotate_and_store(inputs: Inputs, dims: AttentionDims) -> Run:
    qkv = inputs.columns((dims.heads + 2 * dims.kv_heads) * dims.head_dim)
    kv = inputs.pages(dims.kv_heads, dims.head_dim)
    norms = (inputs.norm(dims.head_dim), inputs.norm(dims.head_dim)) if dims.qk_norm else None
    rotary, batch = inputs.rotation(dims.rotary_dim)
    return lambda: [inputs.kernels.rotate_and_store(qkv, norms, rotary, kv, batch, KV_SCALES), kv]


def attention(inputs: Inputs, dims: AttentionDims) -> Run:
    q = inputs.contiguous(dims.heads * dims.head_dim)
    gate = inputs.columns(dims.gate_size) if dims.gate_size else None
    kv = inputs.pages(dims.kv_heads, dims.head_dim)
    scale = 0.8 * dims.head_dim**-0.5
    return lambda: [inputs.kernels.attention(q, gate, scale, kv, inputs.batch, dims.skips_first_key, KV_SCALES)]


def window_attention(inputs: Inputs, dims: WindowDims) -> Run:
    """Its keys come through `rotate_and_store`, since pages of this type and size may be that kernel's only ones."""
    kernels, own = inputs.kernels, dims.attention
    qkv = inputs.columns((own.heads + 2 * own.kv_heads) * own.head_dim)
    gate = inputs.columns(own.gate_size) if own.gate_size else None
    norms = (inputs.norm(own.head_dim), inputs.norm(own.head_dim)) if own.qk_norm else None
    (rotary, batch), rings = inputs.rotation(own.rotary_dim), inputs.slots(dims.state_shape, kernels.dtype)
    fresh, in_order = kernels.fresh_pages(rings, batch)
    q = kernels.rotate_and_store(qkv, norms, rotary, fresh.fill_(torch.nan), in_order)
    return lambda: [kernels.window_attention(q, gate, 0.8 * own.head_dim**-0.5, fresh, rings, batch)]


def advance_windows(inputs: Inputs, dims: WindowDims) -> Run:
    rings = inputs.slots(dims.state_shape, inputs.kernels.dtype)
    fresh, _ = inputs.kernels.fresh_pages(rings, inputs.batch)
    fresh.copy_(inputs.normal(*fresh.shape))
    return lambda: [inputs.kernels.advance_windows(fresh, rings, inputs.batch)]


def causal_conv(inputs: Inputs, dims: ConvDims) -> Run:
    x = inputs.columns(dims.channels)
    gates = (inputs.columns(dims.channels), inputs.columns(dims.channels)) if dims.gated else None
    bias = inputs.parameter(dims.channels) if dims.bias else None
    conv = Conv(inputs.parameter(dims.conv_kernel, dims.channels), bias)
    state = inputs.slots(dims.state_shape, inputs.kernels.dtype)
    return lambda: [inputs.kernels.causal_conv(x, conv, state, inputs.batch, gates, dims.silu), state]


def recurrence(inputs: Inputs, dims: RecurrenceDims) -> Run:
    heads = dims.value_heads
    qkv = inputs.contiguous(dims.qkv_size)
    if dims.channel_decay:
        return _kda(inputs, dims, qkv)
    decay = torch.stack([-torch.logspace(-3, 0, heads), inputs.normal(heads)]).to(inputs.kernels.device)
    if dims.delta_rule:
        gates, rule = inputs.columns(2 * heads), Recurrence(decay, beta_scale=1.5)
    else:
        gates, rule = inputs.columns(heads), Recurrence(decay, 8 * inputs.parameter(heads), dt_limit=(0.2, 1.5))
    state = inputs.slots(dims.state_shape, torch.float32)
    return lambda: [inputs.kernels.recurrence(qkv, gates, rule, state, inputs.batch), state]


def _kda(inputs: Inputs, dims: RecurrenceDims, qkv: Tensor) -> Run:
    """In each head, some channels keep nearly all and others forget at once."""
    size = dims.value_heads * dims.key_dim
    rates = -torch.logspace(-3, 1.5, dims.key_dim).repeat(dims.value_heads)
    decay = torch.stack([rates, inputs.normal(size) - 2]).to(inputs.kernels.device)
    gates, channels = inputs.columns(dims.value_heads), inputs.columns(size)
    rule, state = Recurrence(decay, floor=dims.floor), inputs.slots(dims.state_shape, torch.float32)
    return lambda: [inputs.kernels.recurrence(qkv, gates, rule, state, inputs.batch, channels), state]


def hash_ngrams(inputs: Inputs, dims: NgramDims) -> Run:
    """The tokens are of a few large ids, EOS among them. Some products overflow."""
    device, spacing = inputs.kernels.device, 30011
    multipliers = torch.tensor([(23703573157769 << 2 * place) + 1 for place in range(dims.ngram_size)])
    sizes = 20_000_003 + 20 * torch.arange(dims.heads)
    hash = NgramHash(multipliers.to(device), sizes.to(device), (sizes.cumsum(0) - sizes).to(device), 3 * spacing)
    recent = inputs.slots((RECENT_TOKENS,), torch.float32).mul_(3).abs_().round_().mul_(spacing)
    batch = replace(inputs.batch, token_ids=inputs.batch.token_ids % 5 * spacing)
    return lambda: [inputs.kernels.hash_ngrams(hash, recent, batch), recent]


def read_rows(inputs: Inputs, dims: NgramDims) -> Run:
    width = dims.embed_dim // dims.heads
    formats = [Format.DENSE, Format.FP8, *(format for format, block in GGUF_BLOCKS.items() if not width % block.inputs)]
    matrices = [random_matrix(format, (23, width), torch.Generator().manual_seed(0)) for format in formats]
    matrices[1] = Matrix.fp8(matrices[1].parts[0].values, torch.tensor(0.75))
    matrices += [Matrix(inputs.normal(23, width).to(dtype)) for dtype in (torch.float16, torch.float32)]
    tables = [Table(Matrix.join(matrix.split([7, 1, 15])[::-1])) for matrix in matrices]
    picked = torch.arange(len(inputs.batch.token_ids) * dims.heads, dtype=torch.int32).view(-1, dims.heads) * 5 % 23
    picked = picked.to(inputs.kernels.device)
    return lambda: [inputs.kernels.read_rows(table, picked) for table in tables]


def gate_ngrams(inputs: Inputs, dims: NgramDims) -> Run:
    x, keys_and_value = inputs.contiguous(dims.all_streams), inputs.contiguous(dims.all_streams + dims.hidden)
    gate = NgramGate(inputs.norm(dims.all_streams).weight, *inputs.norm(dims.all_streams))
    return lambda: inputs.kernels.gate_ngrams(x, keys_and_value, gate)


def layer_norm(inputs: Inputs, width: int) -> Run:
    x, norm = 1 + inputs.contiguous(width), LayerNorm(inputs.parameter(width), inputs.parameter(width), 1e-6)
    return lambda: [inputs.kernels.layer_norm(x, norm)]


def add_bias(inputs: Inputs, width: int) -> Run:
    outputs, bias = {gelu: inputs.contiguous(width) for gelu in Gelu}, inputs.parameter(width)

    def run() -> list[Tensor]:
        for gelu, x in outputs.items():
            inputs.kernels.add_bias(x, bias, gelu)
        return list(outputs.values())

    return run


def rotate_patches(inputs: Inputs, dims: PatchDims) -> Run:
    qkv = inputs.contiguous(3 * dims.heads * dims.head_dim)
    turns = inputs.parameter(len(qkv), 2, dims.head_dim // 2)
    by_head = qkv.new_zeros(3, dims.heads, len(qkv) + 8, dims.head_dim)

    def run() -> list[Tensor]:
        inputs.kernels.rotate_patches(qkv, turns, by_head[:, :, 4:-4])
        return [by_head]

    return run


def attend_patches(inputs: Inputs, dims: PatchDims) -> Run:
    queries = len(inputs.batch.token_ids)
    q, k, v = inputs.parameter(3, dims.heads, 4 * (queries + 1), dims.head_dim).to(inputs.kernels.activation_dtype)
    return lambda: [inputs.kernels.attend_patches(q[:, 4 : 4 + queries], k, v)]


def store_latents(inputs: Inputs, dims: LatentDims) -> Run:
    compressed, q_shared = inputs.columns(dims.width), inputs.columns(dims.heads * dims.shared_dim)
    kv, norm = inputs.pages(1, dims.width)[:, 0, 0], inputs.norm(dims.rank)
    rotary, batch = inputs.rotation(dims.shared_dim if dims.rope else 0)

    def run() -> list[Tensor]:
        inputs.kernels.store_latents(compressed, q_shared, norm, rotary, kv, batch, KV_SCALES.k)
        return [q_shared, kv]

    return run


def latent_attention(inputs: Inputs, dims: LatentDims) -> Run:
    q, q_shared = inputs.contiguous(dims.heads * dims.rank), inputs.columns(dims.heads * dims.shared_dim)
    gate = inputs.columns(dims.heads) if dims.output_gate else None
    kv, scale = inputs.pages(1, dims.width)[:, 0, 0], 0.8 * dims.width**-0.5
    return lambda: [inputs.kernels.latent_attention(q, q_shared, gate, scale, kv, inputs.batch, KV_SCALES.k)]


def pool_and_store(inputs: Inputs, dims: SparseDims) -> Run:
    width, groups = dims.indexer.head_dim, inputs.groups(dims)[0]
    qk, norms = inputs.contiguous((dims.indexer.heads + 1) * width), (inputs.norm(width), inputs.norm(width))
    rotary, batch = inputs.rotation(dims.attention.rotary_dim)
    keys, state = inputs.index_keys(width, groups), inputs.slots((width + OPEN_GROUP_ROOM,), torch.float32)
    state[:, width:].round_()
    kernel = partial(inputs.kernels.pool_and_store, qk, norms, rotary, groups, keys, state, batch)
    return lambda: [kernel(advances=False), state.clone(), kernel(), keys, state]


def pick_groups(inputs: Inputs, dims: SparseDims) -> Run:
    width, all_groups = dims.indexer.head_dim, inputs.groups(dims)
    q, keys = inputs.contiguous(dims.indexer.heads * width).round(), inputs.index_keys(width, all_groups[0])
    return lambda: [inputs.kernels.pick_groups(q, groups, keys, inputs.batch) for groups in all_groups]


def sparse_attention(inputs: Inputs, dims: SparseDims) -> Run:
    width, kernels = dims.attention.head_dim, inputs.kernels
    q, kv = inputs.contiguous(dims.attention.heads * width), inputs.pages(dims.attention.kv_heads, width)
    gate = inputs.columns(q.shape[1]) if dims.attention.output_gate else None
    on_host, choices = Batch.of(inputs.rows, inputs.block_size, torch.device("cpu")), []
    for groups in inputs.groups(dims):
        keys = inputs.normal(len(kv), inputs.block_size // groups.size, 4)
        choices.append((sparse.pick(inputs.normal(len(q), 16), groups, keys, on_host).to(kernels.device), groups))
    scale = 0.8 * width**-0.5
    return lambda: [kernels.sparse_attention(q, gate, scale, kv, *own, inputs.batch, KV_SCALES) for own in choices]


def copy_slots(inputs: Inputs, shape: tuple[int, ...]) -> Run:
    dtypes = torch.float32, inputs.kernels.dtype
    states = [inputs.parameter(4, 2, *shape).to(dtype).transpose(0, 1) for dtype in dtypes]

    def run() -> list[Tensor]:
        for state in states:
            inputs.kernels.copy_slots(state, [(2, 0), (2, 3)])
        return states

    return run


def edit_logits(inputs: Inputs, vocab: int) -> Run:
    counts = array("i", [number for token in range(0, min(vocab, 900), 3) for number in (token, token % 4)])
    drafts = torch.tensor([1, 6, 7, 6, 7, 7, 8], dtype=torch.int32).to(inputs.kernels.device)
    edits = [
        Edit(counts, 1.5, 0.25, 1.3),
        NO_EDIT,
        Edit(counts, -0.5, 0.5, 0.8, range(1, 6), biases={6: 2.0, vocab - 1: -3.0}),
        Edit(presence_penalty=1, drafts=range(2, 4), mask=bytes(byte % 251 for byte in range(vocab // 32 * 4))),
        Edit(biases={0: -torch.inf}, mask=bytes([3, 0, 0, 128])),
    ]
    logits = 3 * inputs.parameter(len(edits), vocab)

    def run() -> list[Tensor]:
        inputs.kernels.edit_logits(logits, edits, drafts)
        return [logits.isinf(), logits.nan_to_num(neginf=0)]

    return run


def sample(inputs: Inputs, vocab: int) -> Run:
    logits = 3 * inputs.parameter(len(DRAWS), vocab)
    return lambda: [inputs.kernels.sample(logits, DRAWS)]


CASES: dict[str, Callable[[Inputs, Any], Run]] = {
    "matmul": matmul,
    "matmul_by_head": matmul_by_head,
    "embed": embed,
    "experts": experts,
    "add": add,
    "scale": scale,
    "concat": concat,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "spread_streams": spread_streams,
    "write_streams": write_streams,
    "mix_streams": mix_streams,
    "silu": silu,
    "gated_rms_norm": gated_rms_norm,
    "rotate_and_store": rotate_and_store,
    "attention": attention,
    "window_attention": window_attention,
    "advance_windows": advance_windows,
    "causal_conv": causal_conv,
    "recurrence": recurrence,
    "hash_ngrams": hash_ngrams,
    "read_rows": read_rows,
    "gate_ngrams": gate_ngrams,
    "layer_norm": layer_norm,
    "add_bias": add_bias,
    "rotate_patches": rotate_patches,
    "attend_patches": attend_patches,
    "store_latents": store_latents,
    "latent_attention": latent_attention,
    "pool_and_store": pool_and_store,
    "pick_groups": pick_groups,
    "sparse_attention": sparse_attention,
    "copy_slots": copy_slots,
    "edit_logits": edit_logits,
    "sample": sample,
}


def prepare(kernels: Kernels, case: KernelCase, **options: Any) -> Run:
    """Makes a case's inputs, and returns the function that runs it. The options are those of `Inputs`."""
    return CASES[case.kernel](Inputs(kernels, **options), case.dims)


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Times `run`. The first run, which may compile, is not counted."""
    samples = []
    for _ in range(1 + TIMED_RUNS):
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples[1:])


def kernel_seconds(kernels: Kernels, name: str, cases: Sequence[KernelCase], rows: Sequence[tuple[int, int]]) -> float:
    """Times one run of each of a kernel's cases, with their data in cache and their launches included."""
    runs = [prepare(kernels, case, rows=rows, outputs=MATMUL_OUTPUTS) for case in cases if case.kernel == name]
    return sum(median_seconds(run, kernels.device) for run in runs)
