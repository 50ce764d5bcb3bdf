"""N-gram embeddings: the hashes, and the gates on what they pick. The table itself is read by the host."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda.norms import inverse_rms
from warmstate.kernels.interface import Batch
from warmstate.kernels.params import RECENT_TOKENS, NgramGate, NgramHash


def run_hash(launch: Callable[..., None], hash: NgramHash, recent: Tensor, batch: Batch) -> Tensor:
    heads = len(hash.sizes)
    picked = batch.token_ids.new_zeros(len(batch.token_ids), heads)
    rows = batch.query_starts, batch.slots, batch.has_initial_state, batch.kept_lengths, batch.snapshot_slots
    launch(
        hash_ngrams,
        (batch.num_rows,),
        *(picked, batch.token_ids, *hash, recent, recent.stride(0), *rows),
        NGRAM_SIZE=len(hash.multipliers),
        HEADS=heads,
        BLOCK=triton.next_power_of_2(heads),
        RECENT=RECENT_TOKENS,
        TOKENS=32,
    )
    return picked


def run_gate(launch: Callable[..., None], x: Tensor, keys_and_value: Tensor, gate: NgramGate) -> tuple[Tensor, Tensor]:
    y, normed, width = torch.empty_like(x), torch.empty_like(x), keys_and_value.shape[1] - x.shape[1]
    tensors = y, normed, x, keys_and_value, *gate
    launch(
        gate_ngrams, (len(x), x.shape[1] // width), *tensors, width, BLOCK=triton.next_power_of_2(width), num_warps=8
    )
    return y, normed


@triton.jit
def _token(
    ids: tl.tensor, recent: tl.tensor, at: tl.tensor, length: tl.tensor, warm: tl.tensor, eos: tl.tensor,
    RECENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the row's tokens at these times. Negative ones come from its slot, or are EOS when cold."""
    is_past = (at < 0) & (at >= -RECENT * warm)
    fresh = tl.load(ids + at, mask=(at >= 0) & (at < length), other=0)
    past = tl.load(recent + RECENT + at, mask=is_past, other=0).to(tl.int32)
    return tl.where(at >= 0, fresh, tl.where(is_past, past, eos))


@triton.jit(do_not_specialize=["eos"])
def hash_ngrams(
    picked: tl.tensor, token_ids: tl.tensor, multipliers: tl.tensor, sizes: tl.tensor, offsets: tl.tensor,
    eos: tl.tensor, states: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, kept_lengths: tl.tensor, snapshot_slots: tl.tensor, NGRAM_SIZE: tl.constexpr,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, RECENT: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows."""
    row = tl.program_id(0)
    start = tl.load(starts + row)
    length = tl.load(starts + row + 1) - start
    if length == 0:
        return
    ids, warm = token_ids + start, tl.load(has_initial_state + row)
    recent = states + tl.load(slots + row).to(tl.int64) * slot_stride
    head, place = tl.arange(0, BLOCK)[None, :], tl.arange(0, RECENT)[None, :]
    size = tl.load(sizes + head, mask=head < HEADS, other=1)
    offset = tl.load(offsets + head, mask=head < HEADS, other=0)
    for first in range(0, length, TOKENS):
        at = first + tl.arange(0, TOKENS)[:, None]
        own = tl.load(ids + at, mask=at < length, other=0).to(tl.int64) * tl.load(multipliers)
        hashes, has_ended = tl.broadcast_to(own, (TOKENS, BLOCK)), at < 0
        for back in tl.static_range(1, NGRAM_SIZE):
            earlier = _token(ids, recent, at - back, length, warm, eos, RECENT)
            has_ended |= earlier == eos
            term = tl.where(has_ended, eos, earlier).to(tl.int64) * tl.load(multipliers + back)
            hashes ^= tl.where(head >= (back - 1) * (HEADS // (NGRAM_SIZE - 1)), term, 0)
        rest = hashes % size
        rows = offset + tl.where(rest < 0, rest + size, rest)
        tl.store(picked + (start + at) * HEADS + head, rows.to(tl.int32), mask=(at < length) & (head < HEADS))
        snapshot_slot = tl.load(snapshot_slots + start + at, mask=at < length, other=-1).to(tl.int64)
        window = _token(ids, recent, at + 1 - RECENT + place, length, warm, eos, RECENT)
        tl.store(states + snapshot_slot * slot_stride + place, window.to(tl.float32), mask=snapshot_slot >= 0)

    kept_length = tl.load(kept_lengths + row)
    if kept_length > 0:
        last = _token(ids, recent, kept_length - RECENT + place, length, warm, eos, RECENT)
        tl.debug_barrier()  # every thread has read the old tokens
        tl.store(recent + place, last.to(tl.float32))


@triton.jit
def gate_ngrams(
    y: tl.tensor, normed: tl.tensor, x: tl.tensor, keys_and_value: tl.tensor, score_weight: tl.tensor,
    conv_weight: tl.tensor, eps: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, streams."""
    token, streams, column = tl.program_id(0).to(tl.int64), tl.num_programs(1), tl.arange(0, BLOCK)
    inside, within = column < width, tl.program_id(1) * width + column
    at, projected = token * streams * width + within, keys_and_value + token * (streams + 1) * width
    query = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    key = tl.load(projected + within, mask=inside, other=0).to(tl.float32)
    score = tl.sum(query * key * tl.load(score_weight + within, mask=inside, other=0))
    score *= inverse_rms(query, width, eps) * inverse_rms(key, width, eps) * tl.rsqrt(width * 1.0)
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
    gated = gate * tl.load(projected + streams * width + column, mask=inside, other=0).to(tl.float32)
    tl.store(y + at, gated, mask=inside)
    weight = tl.load(conv_weight + within, mask=inside, other=0)
    tl.store(normed + at, gated * inverse_rms(gated, width, eps) * weight, mask=inside)
