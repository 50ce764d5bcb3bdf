"""Gated DeltaNet prefill through fla-core's chunked kernel, which works on copies of the slots."""

from collections.abc import Callable
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.interface import Batch, BatchRow
from warmstate.kernels.params import Recurrence
from warmstate.kernels.reference import recurrence_inputs

MIN_CHUNKED_TOKENS = 64  # one chunk; shorter rows are quicker on the recurrent kernel

ChunkedRule = Callable[..., tuple[Tensor, Tensor]]


def load_chunked_rule() -> ChunkedRule | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return None
    rule: ChunkedRule = chunk_gated_delta_rule
    return rule


class _Segment(NamedTuple):
    """A run of one row's tokens that ends with a snapshot or with the row."""

    tokens: range  # in the batch
    slot: int
    is_warm: bool
    snapshot_slot: int  # the row's own, if there is no snapshot


class ChunkedPrefill:
    """Runs a batch's long rows. Their indices are worked out once, for all layers.

    The kernel gives only a last state, so rows are cut at their snapshots, and each call takes one segment of each.
    """

    def __init__(self, rule: ChunkedRule, batch: Batch) -> None:
        self.batch = batch
        starts = accumulate((len(row.token_ids) for row in batch.rows), initial=0)
        placed = zip(batch.rows, starts, strict=False)
        rows = [_segments(row, start) for row, start in placed if len(row.token_ids) >= MIN_CHUNKED_TOKENS]
        self._calls = [_Call(rule, list(filter(None, parts)), batch.slots.device) for parts in zip_longest(*rows)]

    def __call__(self, y: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor) -> None:
        for call in self._calls:
            call(y, qkv, gates, rule, state)


class _Call:
    def __init__(self, rule: ChunkedRule, segments: list[_Segment], device: torch.device) -> None:
        self._rule = rule
        spans, slots, warm, snapshot_slots = zip(*segments, strict=True)
        self._tokens = torch.cat([torch.arange(span.start, span.stop) for span in spans]).to(device)
        with torch.inference_mode(False):  # or fla will not keep what it derives from them between layers
            self._host_bounds = torch.tensor(list(accumulate(map(len, spans), initial=0)))
            self._bounds = self._host_bounds.to(device)
        self._slots = torch.tensor(slots, device=device)
        self._warm = torch.tensor(warm, device=device)[:, None, None, None]
        self._snapshot_slots = torch.tensor(snapshot_slots, device=device) if snapshot_slots != slots else None

    def __call__(self, y: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor) -> None:
        inputs = recurrence_inputs(qkv[self._tokens], gates[self._tokens], rule, state)
        q, k, v, beta, log_decay = (x[None] for x in inputs)
        out, final = self._rule(
            *(x.to(qkv.dtype) for x in (q, k, v)),
            g=log_decay,
            beta=beta,
            initial_state=torch.where(self._warm, state[self._slots], 0),  # a cold slot may hold NaN
            output_final_state=True,
            cu_seqlens=self._bounds,
            cu_seqlens_cpu=self._host_bounds,
        )
        y[self._tokens] = out[0].flatten(1)
        state[self._slots] = final
        if self._snapshot_slots is not None:
            state[self._snapshot_slots] = final


def _segments(row: BatchRow, start: int) -> list[_Segment]:
    ends = {len(row.token_ids): row.slot} | dict(row.snapshots)
    return [
        _Segment(range(start + begin, start + end), row.slot, bool(begin or row.has_initial_state), ends[end])
        for begin, end in pairwise([0, *sorted(ends)])
    ]
