"""Runs the model on a batch: eagerly, or by replaying a recorded decode of the next size up."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warmstate.kernels.interface import ALIGNMENT, Batch, BatchRow
from warmstate.runtime.config import Capacity
from warmstate.runtime.models.layers import Decoder
from warmstate.runtime.worker.memory import DeviceMemory


class Runner:
    def __init__(self, model: Decoder, memory: DeviceMemory, capacity: Capacity, eager: bool) -> None:
        self._model = model
        self._memory = memory
        self._block_size = capacity.layout.block_size
        sizes = () if eager else model.kernels.graph_sizes
        self._sizes = sizes[: bisect_left(sizes, capacity.max_num_seqs) + 1]
        words_per_row = 9 * ALIGNMENT + capacity.layout.pages_for(capacity.max_model_len)
        words = max(self._sizes, default=0) * words_per_row
        self._inputs = torch.zeros(words, dtype=torch.int32, device=model.kernels.device)
        # Largest first, so that the smaller ones fit in the memory that it leaves.
        self._replays = {size: self._capture(size) for size in reversed(self._sizes)}

    def __call__(self, rows: list[BatchRow]) -> Tensor:
        """The hidden state of every token, good until the next call."""
        bucket = bisect_left(self._sizes, len(rows))
        if bucket == len(self._sizes) or any(len(row.token_ids) > 1 for row in rows):
            batch = Batch.of(rows, self._block_size, self._model.kernels.device)
            return self._model.forward(self._memory.tensors, batch)
        self._fill(rows, self._sizes[bucket])
        return self._replays[self._sizes[bucket]]()[: len(rows)]

    def _fill(self, rows: list[BatchRow], size: int) -> None:
        flat = Batch.flatten(rows + [self._memory.padding_row] * (size - len(rows)), self._block_size)
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)

    def _capture(self, size: int) -> Callable[[], Tensor]:
        self._fill([], size)
        batch = Batch.view(self._inputs, (1,) * size)
        return self._model.kernels.capture(partial(self._model.forward, self._memory.tensors, batch))
