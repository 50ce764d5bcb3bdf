"""Sliding windows in plain PyTorch, and the pages that hold a step's own keys and values.

A slot's ring is [2, KV heads, window, width]. It has position p at p % window, and zeros where no token has been, so
its bytes depend on the prefix alone. A step's tokens may outnumber the window, or be rejected. So they attend from
`fresh` pages, in which they lie in the batch's order, and move into the ring afterwards.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels.interface import NO_SNAPSHOT, Batch

FRESH_BLOCK = 16  # tokens in a page, as in csrc/windows.h


def attend(q: Tensor, scale: float, fresh: Tensor, rings: Tensor, batch: Batch) -> Tensor:
    window, width = rings.shape[-2:]
    out = torch.empty_like(q)
    for row, span, start, history in _histories(fresh, rings, batch):
        keys = torch.arange(start - window, start + span.stop - span.start, device=q.device)
        ages = batch.positions[span, None] - keys
        visible = (ages >= 0) & (ages < window) & (keys >= (0 if batch.has_initial_state[row] else start))
        k, v = history[:, None].to(q.dtype)
        queries = q[span].unflatten(1, (-1, width)).transpose(0, 1)[None]
        mixed = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale, enable_gqa=True)
        out[span] = mixed[0].transpose(0, 1).flatten(1)
    return out


def advance(fresh: Tensor, rings: Tensor, batch: Batch) -> None:
    window = rings.shape[-2]
    for row, span, start, history in _histories(fresh, rings, batch):
        own = int(batch.kept_lengths[row]), int(batch.slots[row])
        for done, slot in [own, *enumerate(batch.snapshot_slots[span].tolist(), start=1)]:
            if done and slot != NO_SNAPSHOT:
                rings[slot] = history[:, :, done : done + window].roll(start + done, dims=2)


def _histories(fresh: Tensor, rings: Tensor, batch: Batch) -> Iterator[tuple[int, slice, int, Tensor]]:
    """Gives each row that has tokens, their span, its first position, and its ring's KV and then its own in order."""
    new = fresh.permute(1, 2, 0, 3, 4).flatten(2, 3)
    for row, (first, end) in enumerate(pairwise(batch.query_starts.tolist())):
        if first < end:
            start, ring = int(batch.positions[first]), rings[batch.slots[row]]
            past = ring.roll(-start, dims=2) if batch.has_initial_state[row] else torch.zeros_like(ring)
            yield row, slice(first, end), start, torch.cat([past, new[:, :, first:end]], dim=2)
