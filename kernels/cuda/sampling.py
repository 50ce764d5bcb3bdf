"""Penalties, masks and sampling for a whole batch, with no sort and no scratch memory."""

import struct
from array import array

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from warmstate.kernels.sampling import Edit

INFINITY = tl.constexpr(float("inf"))
MAX_DRAFTS = tl.constexpr(16)
# Where a row's data starts; its numbers of counts, biases and mask words; its drafts' place and number; its penalties.
HEADER = struct.Struct("6i3f")
HEADER_WORDS = tl.constexpr(HEADER.size // 4)


def pack_edits(edits: list[Edit]) -> NDArray[np.int32]:
    """Lays out every row's header, and then every row's data, so that they reach the device in one copy."""
    headers: list[bytes] = []
    data: list[bytes | array[int] | array[float]] = []
    start = len(edits) * HEADER.size // 4
    for counts, presence, frequency, repetition, drafts, biases, mask in edits:
        words = len(mask) // 4 if mask else 0
        sizes = len(counts) // 2, len(biases), words
        headers.append(HEADER.pack(start, *sizes, drafts.start, len(drafts), presence, frequency, repetition))
        data.append(counts)
        if biases:
            data += array("i", biases), array("f", biases.values())
        if mask:
            data.append(mask)
        start += len(counts) + 2 * len(biases) + words
    return np.frombuffer(bytearray().join([*headers, *data]), np.int32)


@triton.jit
def _load_float(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def _penalize(at: tl.tensor, count: tl.tensor, mask: tl.tensor, header: tl.tensor) -> None:
    presence, frequency, repetition = _load_float(header + 6), _load_float(header + 7), _load_float(header + 8)
    x = tl.load(at, mask=mask, other=0)
    x = tl.where(x > 0, x / repetition, x * repetition)
    tl.store(at, x - (tl.where(count > 0, presence, 0) + frequency * count), mask=mask)


@triton.jit
def edit_logits(
    logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, edits: tl.tensor, token_ids: tl.tensor,
    ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows. `edits` comes from `pack_edits`."""
    row, header = logits + tl.program_id(0).to(tl.int64) * stride, edits + tl.program_id(0) * HEADER_WORDS
    num_counts, num_biases, num_words = tl.load(header + 1), tl.load(header + 2), tl.load(header + 3)
    counts = edits + tl.load(header)
    biases = counts + 2 * num_counts
    words = biases + 2 * num_biases

    draft = tl.arange(0, MAX_DRAFTS)
    drafts = tl.load(token_ids + tl.load(header + 4) + draft, mask=draft < tl.load(header + 5), other=-1)
    times_listed = tl.zeros((MAX_DRAFTS,), tl.int32)
    for base in range(0, num_counts, ENTRIES):
        entry = base + tl.arange(0, ENTRIES)
        is_entry = entry < num_counts
        token = tl.load(counts + 2 * entry, mask=is_entry, other=-2)
        is_drafted = (token[:, None] == drafts[None, :]).to(tl.int32)
        count = tl.load(counts + 2 * entry + 1, mask=is_entry, other=0) + tl.sum(is_drafted, 1)
        _penalize(row + token, count, is_entry, header)
        times_listed += tl.sum(is_drafted, 0)
    # A drafted token that is not listed is penalised once, at its first place.
    is_same = drafts[:, None] == drafts[None, :]
    is_first = tl.min(tl.where(is_same, draft[None, :], MAX_DRAFTS), 1) == draft
    _penalize(row + drafts, tl.sum(is_same.to(tl.int32), 1), is_first & (drafts >= 0) & (times_listed == 0), header)

    tl.debug_barrier()
    for base in range(0, num_biases, ENTRIES):
        entry = base + tl.arange(0, ENTRIES)
        is_entry = entry < num_biases
        at = row + tl.load(biases + entry, mask=is_entry, other=0)
        bias = tl.load(biases + num_biases + entry, mask=is_entry, other=0).to(tl.float32, bitcast=True)
        tl.store(at, tl.load(at, mask=is_entry, other=0) + bias, mask=is_entry)

    tl.debug_barrier()
    for base in range(0, tl.where(num_words > 0, vocab, 0), BLOCK):
        column = base + tl.arange(0, BLOCK)
        word = tl.load(words + column // 32, mask=column // 32 < num_words, other=0)
        tl.store(row + column, -INFINITY, mask=(column < vocab) & ((word >> column % 32) & 1 == 0))


@triton.jit
def _logits(row: tl.tensor, token: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    x = tl.load(row + token, mask=token < vocab, other=-INFINITY)
    return tl.where(x == x, x, -INFINITY)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Gives exponential noise. The smallest values decide the race, and there a logarithm would round badly."""
    u = (_mix(_mix(token.to(tl.uint32)) ^ key).to(tl.float32) + 0.5) * 2.0**-32
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))


@triton.jit
def _winner(scores: tl.tensor, tokens: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores), tokens, vocab - 1))


@triton.jit
def _top_k_floor(
    row: tl.tensor, vocab: tl.tensor, k: tl.tensor, low: tl.tensor, lane_tops: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives a floor that the k largest logits and their ties reach, and no other. It is at least `low`.

    The k-th largest of the lanes' tops is such a floor or a little below, so the search takes few passes.
    """
    high = tl.max(lane_tops)
    step = high - low
    for _ in range(24):
        step /= 2
        low += tl.where(tl.sum((lane_tops >= low + step).to(tl.int32)) >= k, step, 0)
    pivot, share = low, tl.full((), 1 / 4096, tl.float32)
    while low < high:
        counts = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), INFINITY, tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
        for base in range(0, vocab, BLOCK):
            x = _logits(row, base + tl.arange(0, BLOCK), vocab)
            counts += (x >= pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= pivot, x, INFINITY))
            below = tl.maximum(below, tl.where(x >= pivot, -INFINITY, x))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count > k, high, tl.max(below))
        pivot = low + share * (high - low)
        pivot = tl.where(pivot > low, pivot, high)
        share = tl.minimum(8 * share, 0.5)
    return low


@triton.jit
def sample(
    tokens: tl.tensor, logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, draws: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows. `draws` is a table of `Draw`s.

    Top-p needs no cut-off. If the race's winner is in the nucleus it is the nucleus's winner too, and
    otherwise the race is run again among the tokens that are likelier than it.
    """
    row, draw = logits + tl.program_id(0).to(tl.int64) * stride, draws + 5 * tl.program_id(0)
    temperature, top_k = tl.load(draw).to(tl.float32), tl.load(draw + 1).to(tl.int32)
    top_p, min_p = tl.load(draw + 2).to(tl.float32), tl.load(draw + 3).to(tl.float32)
    key, lane = tl.load(draw + 4).to(tl.int64).to(tl.uint32), tl.arange(0, BLOCK)
    tops, leaders = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for base in range(0, vocab, BLOCK):
        x = _logits(row, base + lane, vocab)
        leaders = tl.where(x > tops, base + lane, leaders)
        tops = tl.maximum(tops, x)
    best, token = tl.max(tops), _winner(tops, leaders, vocab)

    is_racing = (temperature > 0) & (tl.abs(best) < INFINITY)
    floor = best + temperature * tl.log(tl.maximum(min_p, 1e-37))
    if is_racing & (top_k > 0):
        floor = _top_k_floor(row, vocab, top_k, floor, tops, BLOCK)
    rejected, total = tl.full((), -INFINITY, tl.float32), tl.full((), 0, tl.float32)
    while is_racing:
        scores, masses = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        winners = tl.zeros((BLOCK,), tl.int32)
        for base in range(0, vocab, BLOCK):
            x = _logits(row, base + lane, vocab)
            weight = tl.where((x >= floor) & (x > rejected), tl.exp((x - best) / temperature), 0)
            score = weight / _noise(base + lane, key)
            winners = tl.where(score > scores, base + lane, winners)
            scores = tl.maximum(scores, score)
            masses += weight
        token = tl.where(tl.max(scores) > 0, _winner(scores, winners, vocab), token)
        total = tl.maximum(total, tl.sum(masses))  # that of the first race

        chosen, likelier = tl.load(row + token), tl.zeros((BLOCK,), tl.float32)
        for base in range(0, tl.where(top_p < 1, vocab, 0), BLOCK):
            x = _logits(row, base + lane, vocab)
            likelier += tl.where(x > chosen, tl.exp((x - best) / temperature), 0)
        is_racing = (tl.sum(likelier) >= top_p * total) & (chosen < best) & (chosen > rejected)
        rejected = chosen
    tl.store(tokens + tl.program_id(0), token)
