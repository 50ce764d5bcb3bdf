"""Runs the model on a batch: eagerly, or by replaying a recorded decode of the next size up."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warmstate.kernels.interface import Batch, BatchRow
from warmstate.kernels.reference import CaptureError
from warmstate.kernels.selfcheck import difference, tolerance
from warmstate.runtime.config import Capacity
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.worker.memory import DeviceMemory


class Runner:
    """If decodes cannot be recorded, or a replay is wrong, they run eagerly and `warning` says why."""

    def __init__(self, model: Decoder, memory: DeviceMemory, capacity: Capacity, eager: bool) -> None:
        self._model = model
        self._memory = memory
        self._block_size = capacity.layout.block_size
        sizes = () if eager else model.kernels.graph_sizes
        self._sizes = sizes[: bisect_left(sizes, capacity.max_num_seqs) + 1]
        rows = max(self._sizes, default=0)
        pages = rows * max(2, capacity.layout.pages_for(capacity.max_model_len))
        self._inputs = torch.zeros(Batch.flat_size(rows, rows, pages), dtype=torch.int32, device=model.kernels.device)
        self.warning: str | None = None
        try:
            # Largest first, so that the smaller ones fit in the memory that it leaves.
            self._replays = {size: self._capture(size) for size in reversed(self._sizes)}
            if self._sizes:
                self._check_replay()
        except CaptureError as error:
            self._sizes, self._replays = (), {}
            self.warning = f"REPLAY CHECK FAILED: {error}; decodes run eagerly"

    def __call__(self, rows: list[BatchRow]) -> Tensor:
        """Gives the hidden state of every token, good until the next call."""
        bucket = bisect_left(self._sizes, len(rows))
        if bucket == len(self._sizes) or any(len(row.token_ids) > 1 for row in rows):
            return self._run_eagerly(rows)
        size = self._sizes[bucket]
        self._fill(rows, size)
        return self._replays[size]()[: len(rows)]

    def _run_eagerly(self, rows: list[BatchRow]) -> Tensor:
        batch = Batch.of(rows, self._block_size, self._model.kernels.device)
        return self._model.forward(self._memory.tensors, batch)

    def _fill(self, rows: list[BatchRow], size: int) -> None:
        padding = [self._memory.padding_row] * (size - len(rows))
        flat = Batch.flatten(rows + padding, self._block_size)
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)

    def _capture(self, size: int) -> Callable[[], Tensor]:
        self._fill([], size)
        batch = Batch.view(self._inputs, (1,) * size)
        return self._model.kernels.capture(partial(self._model.forward, self._memory.tensors, batch))

    def _check_replay(self) -> None:
        """Decodes two tokens in the padding slot, by replay and eagerly, and compares the results.

        Neither token is the one that was recorded, and the second reads what the first has cached.
        """
        padding = self._memory.padding_row
        cold = padding._replace(token_ids=[1])
        warm = padding._replace(token_ids=[2], start=1, has_initial_state=1, pages=[*padding.pages] * 2)
        replayed = [self([row]).clone() for row in (cold, warm)]
        eager = [self._run_eagerly([row]) for row in (cold, warm)]
        error = difference(replayed, eager)
        if error > tolerance(self._model.kernels):
            raise CaptureError(f"a replayed decode differs from an eager one by {error:.1e}")
