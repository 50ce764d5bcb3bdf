"""Gated DeltaNet prefill through fla-core's chunked kernel, which works on copies of the slots."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from warmstate.kernels.interface import Batch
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


class ChunkedPrefill:
    """Runs a batch's long rows. Their indices are worked out once, for all layers."""

    def __init__(self, rule: ChunkedRule, batch: Batch) -> None:
        self.batch = batch
        self._rule = rule
        lengths, device = batch.query_lengths, batch.slots.device
        starts = list(accumulate(lengths, initial=0))
        rows = [row for row, length in enumerate(lengths) if length >= MIN_CHUNKED_TOKENS]
        self._tokens = torch.cat([torch.arange(starts[row], starts[row + 1]) for row in rows]).to(device)
        with torch.inference_mode(False):  # or fla will not keep what it derives from them between layers
            self._host_bounds = torch.tensor(list(accumulate((lengths[row] for row in rows), initial=0)))
            self._bounds = self._host_bounds.to(device)
        self._slots = batch.slots[rows].long()
        self._warm = batch.has_initial_state[rows].bool()[:, None, None, None]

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
