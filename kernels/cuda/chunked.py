"""Gated DeltaNet's eager prefill through fla-core's chunked kernel, which works on copies of the slots."""

import sys
from collections.abc import Callable
from itertools import accumulate, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner

from warmstate.kernels.cuda.chunks import CHUNK
from warmstate.kernels.interface import Batch, BatchRow, to_device
from warmstate.kernels.params import Recurrence, RecurrenceDims
from warmstate.kernels.reference.linear_state import recurrence_gates

CHUNK_TOKENS = 64
MIN_CHUNKED_TOKENS = CHUNK.value  # shorter rows go token by token
# Of the configurations that fla would compile and time one by one at start-up, these spill nothing and fit every GPU.
CONFIGURATIONS = {
    "l2norm_fwd_kernel": {"BT": 32, "num_warps": 4},
    "chunk_local_cumsum_scalar_kernel": {"num_warps": 2},
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": {"BK": 32, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "chunk_fwd_kernel_o": {"BK": 64, "BV": 64, "num_warps": 4},
}

ChunkedRule = Callable[..., tuple[Tensor, Tensor]]


def load_chunked_rule(warn: Callable[[str], object]) -> ChunkedRule | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        warn(f"long prompts may be slower, since fla-core cannot be imported: {error}")
        return None
    for module in [module for name, module in sys.modules.items() if name.startswith("fla.")]:
        for name in CONFIGURATIONS.keys() & vars(module).keys():
            _pin(vars(module)[name], CONFIGURATIONS[name])
    rule: ChunkedRule = chunk_gated_delta_rule
    return rule


def _pin(kernel: Any, settings: dict[str, int]) -> None:
    """Leaves a kernel only the configuration with these settings. If it has no such one, it goes on tuning."""
    while not isinstance(kernel, Autotuner) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    if matches := [
        config for config in getattr(kernel, "configs", ()) if settings.items() <= config.all_kwargs().items()
    ]:
        kernel.configs = matches[:1]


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
        bounds = np.cumsum([0, *map(len, spans)])
        chunks = [(i, chunk) for i, span in enumerate(spans) for chunk in range(-(-len(span) // CHUNK_TOKENS))]
        self._tokens = to_device(np.concatenate([np.arange(span.start, span.stop) for span in spans]), device)
        with torch.inference_mode(False):  # or fla will not keep what it derives from them between layers
            self._indices = {
                "cu_seqlens": to_device(bounds, device),
                "cu_seqlens_cpu": torch.from_numpy(bounds),
                "chunk_indices": to_device(np.array(chunks), device),  # fla's own copy of them would wait for the GPU
            }
        self._slots = to_device(np.array(slots), device)
        self._is_cold = to_device(~np.array(warm), device)[:, None, None, None]
        self._snapshot_slots = to_device(np.array(snapshot_slots), device) if snapshot_slots != slots else None

    def __call__(self, y: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor) -> None:
        """Hands q, k and v over in their own type, with their own numbers of heads."""
        dims = RecurrenceDims.of(qkv, state, rule)
        key_size, key_dim, value_dim = dims.key_size, dims.key_dim, dims.value_dim
        q, k, v = (part.index_select(0, self._tokens)[None] for part in qkv.tensor_split([key_size, 2 * key_size], 1))
        beta, log_decay = recurrence_gates(gates.index_select(0, self._tokens), rule)
        out, final = self._rule(
            q.unflatten(2, (-1, key_dim)),
            k.unflatten(2, (-1, key_dim)),
            v.unflatten(2, (-1, value_dim)),
            g=log_decay[None],
            beta=beta[None],
            initial_state=state.index_select(0, self._slots).masked_fill_(self._is_cold, 0),  # a cold slot may hold NaN
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **self._indices,
        )
        y.index_copy_(0, self._tokens, out[0].flatten(1))
        state.index_copy_(0, self._slots, final)
        if self._snapshot_slots is not None:
            state.index_copy_(0, self._snapshot_slots, final)


def _segments(row: BatchRow, start: int) -> list[_Segment]:
    ends = {len(row.token_ids): row.slot} | dict(row.snapshots)
    return [
        _Segment(range(start + begin, start + end), row.slot, bool(begin or row.has_initial_state), ends[end])
        for begin, end in pairwise([0, *sorted(ends)])
    ]
