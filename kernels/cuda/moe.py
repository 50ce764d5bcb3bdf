"""A mixture of experts: choosing them, queueing tokens for each, and mixing the results."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda import deltas, matmul, tiles
from warmstate.kernels.cuda.common import Launch, or_unread
from warmstate.kernels.cuda.weights import StoredWeight
from warmstate.kernels.params import Experts, Weight


def run(
    launch: Launch, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None, prefers_grouped_mm: bool
) -> Tensor:
    """Sorts the choices into tiles on the device, with no size that the host must wait for."""
    up, down, routing = experts
    count, rows = len(down.data), len(x) * routing.top_k
    tile = tiles.for_experts(rows / count, x.dtype)
    is_plain = not any(isinstance(weight, StoredWeight) or weight.active_deltas for weight in (up, down))
    is_grouped = is_plain and prefers_grouped_mm
    height = 1 if is_grouped else tile.rows
    most = rows + 1 if is_grouped else rows // height + min(count, rows)  # grouped_mm asks for a row past the last
    shares = x.new_empty(rows, dtype=torch.float32)
    chosen, places, tile_experts = (x.new_empty(size, dtype=torch.int32) for size in (rows, rows, most))
    counts, tile_rows = chosen.new_zeros(count), chosen.new_full((most * height,), 0 if is_grouped else rows)
    launch(
        choose_experts,
        (len(x),),
        *(shares, chosen, places, counts, router_logits),
        *(or_unread(routing.bias, shares), routing.scale, routing.eps),
        EXPERTS=count,
        LOGITS=router_logits.shape[1],
        TOP_K=routing.top_k,
        SIGMOID=routing.bias is not None,
        RENORMALIZE=routing.renormalize,
        GROUPS=routing.groups.total,
        CHOSEN_GROUPS=routing.groups.chosen,
        BLOCK=triton.next_power_of_2(count),
        PICKS=triton.next_power_of_2(routing.top_k),
    )
    queues = tile_experts, tile_rows, chosen, places, counts, rows, height
    launch(fill_tiles, (triton.cdiv(rows, 16),), *queues, EXPERTS=count, BLOCK=triton.next_power_of_2(count), SPAN=16)

    def multiply(inputs: Tensor, weight: Weight) -> Tensor:
        if not weight.active_deltas:
            return matmul.multiply(launch, inputs, weight, rows, tile, (tile_experts, tile_rows))
        bare = matmul.multiply(launch, inputs, deltas.bare(weight), rows, tile, (tile_experts, tile_rows))
        return deltas.finish(launch, bare, inputs, weight, chosen, routing.top_k)

    if is_grouped:
        results, ends = x.index_select(0, tile_rows // routing.top_k), counts.cumsum(0, dtype=torch.int32)
        for weight in up, down:
            results = matmul.apply_activation(launch, F.grouped_mm(results, weight.data.mT, offs=ends), weight)
    else:
        results = multiply(multiply(x, up), down)
    y = x.new_empty(x.shape)
    launch(
        mix_experts,
        (len(x), triton.cdiv(x.shape[1], 512)),
        *(y, results, places, int(is_grouped), shares, or_unread(shared, y), router_logits, x.shape[1]),
        EXPERTS=count,
        TOP_K=routing.top_k,
        SHARED=shared is not None,
        SHARED_GATE=router_logits.shape[1] > count,
        BLOCK=512,
    )
    return y


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives -inf to all experts but those of the groups whose two highest ranks have the highest sums."""
    sums = tl.full((BLOCK,), -float("inf"), tl.float32)  # for each expert, its group's
    for own in range(GROUPS):
        members = tl.where(group == own, ranks, -float("inf"))
        best, first = tl.max(members, 0, return_indices=True)
        second = tl.max(tl.where(tl.arange(0, BLOCK) == first, -float("inf"), members))
        sums = tl.where(group == own, best + second, sums)
    kept = tl.full((BLOCK,), -float("inf"), tl.float32)
    for _ in range(CHOSEN):
        is_best = group == tl.min(tl.where(sums == tl.max(sums), group, GROUPS))
        kept, sums = tl.where(is_best, ranks, kept), tl.where(is_best, -float("inf"), sums)
    return kept


@triton.jit
def choose_experts(
    shares: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor, logits: tl.tensor, bias: tl.tensor,
    scale: tl.tensor, eps: tl.tensor, EXPERTS: tl.constexpr, LOGITS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. Each choice takes the next place in its expert's queue."""
    token, expert, pick = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, PICKS)
    exists = expert < EXPERTS
    x = tl.load(logits + token * LOGITS + expert, mask=exists, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
        ranks = scores + tl.load(bias + expert, mask=exists, other=0)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
        ranks = x
    # Even NaN must choose real experts.
    ranks = tl.where(exists, tl.where(ranks > -1e30, ranks, -1e30), -float("inf"))
    if CHOSEN_GROUPS < GROUPS:
        ranks = _in_best_groups(ranks, expert // (EXPERTS // GROUPS), GROUPS, CHOSEN_GROUPS, BLOCK)
    picked, picked_scores = tl.zeros((PICKS,), tl.int32), tl.zeros((PICKS,), tl.float32)
    for i in tl.static_range(TOP_K):
        best = tl.argmax(ranks, 0)
        picked = tl.where(pick == i, best, picked)
        picked_scores = tl.where(pick == i, tl.sum(tl.where(expert == best, scores, 0)), picked_scores)
        ranks = tl.where(expert == best, -float("inf"), ranks)
    if RENORMALIZE:
        picked_scores /= tl.sum(picked_scores) + eps
    at, real = token * TOP_K + pick, pick < TOP_K
    tl.store(shares + at, picked_scores * scale, mask=real)
    tl.store(chosen + at, picked, mask=real)
    tl.store(places + at, tl.atomic_add(counts + picked, 1, mask=real), mask=real)


@triton.jit(do_not_specialize=["rows", "height"])
def fill_tiles(
    tile_experts: tl.tensor, tile_rows: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, height: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: spans of choices. Lays the queues end to end, each padded to whole tiles. `places` follow."""
    row, expert = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.arange(0, BLOCK)
    own = tl.load(chosen + row, mask=row < rows, other=0)
    tiles = tl.cdiv(tl.load(counts + expert, mask=expert < EXPERTS, other=0), height)
    before = tl.sum(tl.where(expert[None, :] < own[:, None], tiles[None, :], 0), 1)
    at = before * height + tl.load(places + row, mask=row < rows, other=0)
    tl.debug_barrier()  # every thread has read its place in the queue
    tl.store(places + row, at, mask=row < rows)
    tl.store(tile_rows + at, row, mask=row < rows)
    tl.store(tile_experts + at // height, own, mask=row < rows)


@triton.jit(do_not_specialize=["is_sorted"])
def mix_experts(
    y: tl.tensor, results: tl.tensor, places: tl.tensor, is_sorted: tl.tensor, shares: tl.tensor, shared: tl.tensor,
    logits: tl.tensor, width: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks. Results are in the order of the choices, or if `is_sorted` at their `places`."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if SHARED:
        total += tl.load(shared + token * width + column, mask=column < width, other=0).to(tl.float32)
    if SHARED_GATE:
        total *= tl.sigmoid(tl.load(logits + token * (EXPERTS + 1) + EXPERTS).to(tl.float32))
    for i in tl.static_range(TOP_K):
        choice = token * TOP_K + i
        place = tl.where(is_sorted != 0, tl.load(places + choice), choice)
        result = tl.load(results + place * width + column, mask=column < width, other=0)
        total += tl.load(shares + choice) * result.to(tl.float32)
    tl.store(y + token * width + column, total, mask=column < width)
