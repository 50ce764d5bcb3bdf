"""Attention for long rows of an eager step, through PyTorch's FlashAttention."""

import torch
import triton
import triton.language as tl

from warmstate.kernels.cuda import tiles
from warmstate.kernels.cuda.attention import Call
from warmstate.kernels.cuda.common import Launch, widen


def run(launch: Launch, call: Call) -> None:
    """Writes the results of the long rows, each from a copy of just its KV: a page's tail may hold NaN."""
    y, q, gate, kv, scale, v_scale, batch, _ = call
    _, _, kv_heads, page, width = kv.shape
    end = 0
    for index, row in enumerate(batch.rows):
        tokens = len(row.token_ids)
        own, length, end = slice(end, end + tokens), row.start + tokens, end + tokens
        if tokens < tiles.MIN_FLASH_TOKENS:
            continue
        copy = q.new_empty(triton.next_power_of_2(length), 2, kv_heads, width)  # of few sizes, for the allocator's sake
        launch(
            gather,
            (triton.cdiv(length, 16), 2 * kv_heads),
            *(copy, kv, kv.stride(0), batch.page_starts, batch.pages, index, length, v_scale),
            KV_HEADS=kv_heads,
            WIDTH=width,
            PAGE=page,
            KEYS=16,
            BLOCK=triton.next_power_of_2(width),
        )
        keys, values = copy[None, :length].permute(2, 0, 3, 1, 4)
        queries = q[None, own].unflatten(2, (-1, width)).transpose(1, 2)
        # Its mask ends at the last key, where that of scaled_dot_product_attention starts at the first.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        mixed = flash(queries, keys, values, is_causal=True, scale=scale)[0][0].transpose(0, 1).flatten(1)
        if gate is None:
            y[own] = mixed
        else:
            by_gate = tokens, gate.shape[1], -1  # a gate may be a whole head's
            torch.mul(mixed.reshape(by_gate), gate[own, :, None].sigmoid(), out=y[own].view(by_gate))


@triton.jit(do_not_specialize=["row", "length"])
def gather(
    y: tl.tensor, kv: tl.tensor, page_stride: tl.tensor, page_starts: tl.tensor, pages: tl.tensor, row: tl.tensor,
    length: tl.tensor, v_scale: tl.tensor, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of keys, the heads of k and v. Copies a row's KV to `y` [keys, 2, heads, width]."""
    key, head, column = tl.program_id(0) * KEYS + tl.arange(0, KEYS), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    held = (key < length)[:, None] & (column < WIDTH)
    page = tl.load(pages + tl.load(page_starts + row) + key // PAGE, mask=key < length, other=0).to(tl.int64)
    at = kv + (page * page_stride + (head * PAGE + key % PAGE) * WIDTH)[:, None] + column
    x = widen(tl.load(at, mask=held, other=0.0), tl.float32) * tl.where(head < KV_HEADS, 1.0, v_scale)
    tl.store(y + ((key.to(tl.int64) * (2 * KV_HEADS) + head) * WIDTH)[:, None] + column, x, mask=held)
