"""Which ways a card has for each of a model's jobs, and the inputs on which they are checked and timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.checks.cases import prepare
from warmstate.kernels.checks.inputs import MIXED
from warmstate.kernels.cuda import tiles
from warmstate.kernels.cuda.choice import Contest
from warmstate.kernels.cuda.ways import TIMED_ROWS, Job, Way
from warmstate.kernels.cuda.weights import StoredWeight
from warmstate.kernels.formats import FP8_BLOCK
from warmstate.kernels.interface import FP8
from warmstate.kernels.params import AttentionDims, ExpertDims, Experts, KernelCase, RecurrenceDims, Routing, Weight
from warmstate.kernels.reference import Kernels

CHUNKED = (*MIXED, (40, 150))  # two long rows, one of them warm, among short ones
FLASHED = ((0, 300), (21, 2), (600, 270), (35, 19))
SUFFIX, PREFILL = ((1024, 512),), ((6144, 2048),)  # the batches that are timed
MAX_GROUPS = 1023  # of grouped_mm


class Means(NamedTuple):
    """What a back end has to work with."""

    capability: tuple[int, int]
    has_fla: bool
    weights: list[Weight]  # one of each kind in the model


def contests(
    kernels: Kernels, means: Means, cases: Sequence[KernelCase], heads: tuple[Weight, Weight] | None
) -> Iterator[Contest]:
    for weight in means.weights:
        if isinstance(weight, StoredWeight) and weight.data.dim() == 2:
            yield from _products(kernels, means, weight)
    if heads:
        yield from _draft_logits(kernels, *heads)
    if kernels.dtype == torch.float32:  # the other ways are made for tensor cores
        return
    for case in cases:
        if case.kernel in vars(kernels):  # the reference has replaced it
            continue
        if case.kernel == "experts":
            yield from _experts(kernels, means, case.dims)
        elif case.kernel == "recurrence":
            yield from _recurrence(kernels, means, case)
        elif case.kernel == "attention":
            yield from _attention(kernels, case)


def _products(kernels: Kernels, means: Means, weight: StoredWeight) -> Iterator[Contest]:
    def results(x: Tensor, side: Kernels) -> list[Tensor]:
        if side is kernels:
            return [kernels.matmul(x, weight)]
        # The format's check has compared `embed` with the file's weights, and it is far quicker than widening those.
        wide = kernels.embed(torch.arange(weight.rows, dtype=torch.int32, device=x.device), weight)
        return [side.matmul(x, Weight(wide, weight.outputs, weight.inputs, weight.activation))]

    for most, rows in TIMED_ROWS.items():
        ways = [Way.PLAIN, Way.SPLIT if most <= tiles.MAX_SPLIT_ROWS else Way.WIDENED]
        if kernels.dtype != torch.float32 and _has_scaled_mm(means, weight):
            ways.append(Way.SCALED_MM)
        run = partial(results, _normal(kernels, rows, weight.inputs))
        yield _on_fixed_inputs(kernels, Job.product("matmul", weight.kind, rows), ways, run, most)


def _has_scaled_mm(means: Means, weight: StoredWeight) -> bool:
    """Scales for each row need Ada or later. Scales for each block need Hopper itself, and cuBLAS 12.9."""
    run, *others = weight.runs
    if others or run.stored.values.dtype != FP8 or run.columns is not None:
        return False
    cuda = tuple(map(int, (torch.version.cuda or "12.9").split(".")))
    has_blocks = means.capability[0] == 9 and cuda >= (12, 9)
    return (run.has_row_scales or has_blocks) and not weight.inputs % FP8_BLOCK and not weight.rows % 16


def _draft_logits(kernels: Kernels, head: Weight, coarse: Weight) -> Iterator[Contest]:
    def results(x: Tensor, side: Kernels) -> list[Tensor]:
        logits = kernels.likely_logits(x, head, coarse) if side is kernels else kernels.matmul(x, head)
        return [logits.amax(1)]

    for most, rows in TIMED_ROWS.items():
        if most <= max(kernels.graph_sizes, default=min(TIMED_ROWS)):  # as many as can have drafts
            job = Job.likely_logits(head, rows)
            run = partial(results, _normal(kernels, rows, head.inputs))
            yield _on_fixed_inputs(kernels, job, [Way.PLAIN, Way.COARSE], run, most)._replace(is_captured=False)


def _experts(kernels: Kernels, means: Means, dims: ExpertDims) -> Iterator[Contest]:
    """grouped_mm takes only dense weights. On other cards than these it is a loop that waits for the device."""
    count, hidden, inner = dims.num_experts, dims.hidden, dims.intermediate_size
    dense = {(*w.data.shape, w.activation): w for w in means.weights if not isinstance(w, StoredWeight)}
    up = dense.get((count, inner * dims.activation.rows_per_output, hidden, dims.activation))
    down = dense.get((count, hidden, inner, 0))
    if not up or not down or means.capability[0] not in (9, 10) or count > MAX_GROUPS or hidden % 8 or inner % 8:
        return
    experts = Experts(up, down, Routing(dims.top_k, dims.renormalize))

    def results(x: Tensor, logits: Tensor, side: Kernels) -> list[Tensor]:
        return [side.experts(x, logits, experts, None)]

    for most, rows in TIMED_ROWS.items():
        ranks = _normal(kernels, rows, count).argsort(-1) - count  # no ties at the top, where back ends may differ
        run = partial(results, _normal(kernels, rows, hidden), (ranks.clamp(min=-64) / 4).to(kernels.dtype))
        job = Job.product("experts", tuple(up.data.shape), rows)
        yield _on_fixed_inputs(kernels, job, [Way.PLAIN, Way.GROUPED_MM], run, most)


def _recurrence(kernels: Kernels, means: Means, case: KernelCase) -> Iterator[Contest]:
    dims: RecurrenceDims = case.dims
    for is_eager, rows in (False, SUFFIX), (True, PREFILL):
        ways = [Way.PLAIN, Way.CHUNKS]
        if is_eager and dims.delta_rule and not dims.channel_decay and means.has_fla:
            ways.append(Way.FLA)
        results = partial(_case_results, case, rows=CHUNKED, snapshots=True, is_captured=not is_eager)
        timed = partial(prepare, kernels, case, rows=rows, is_captured=not is_eager)
        yield Contest(Job.recurrence(dims, is_eager), ways, results, timed, not is_eager)


def _attention(kernels: Kernels, case: KernelCase) -> Iterator[Contest]:
    dims: AttentionDims = case.dims
    if not dims.skips_first_key and dims.head_dim <= 256 and not dims.head_dim % 8:
        job = Job.attention(dims.heads, dims.kv_heads, dims.head_dim)
        timed = partial(prepare, kernels, case, rows=PREFILL)
        yield Contest(job, [Way.PLAIN, Way.FLASH], partial(_case_results, case, rows=FLASHED), timed, is_captured=False)


def _case_results(case: KernelCase, side: Kernels, **options: Any) -> Sequence[Tensor]:
    return prepare(side, case, **options)()


def _on_fixed_inputs(
    kernels: Kernels, job: Job, ways: list[Way], run: Callable[[Kernels], list[Tensor]], most_rows: int
) -> Contest:
    return Contest(job, ways, run, lambda: partial(run, kernels), most_rows <= max(kernels.mixed_graph_sizes))


def _normal(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(kernels.device, kernels.dtype)
