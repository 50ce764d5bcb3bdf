"""Runs the model on a batch: eagerly, or by replaying a recording of the next size up."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.interface import Batch, BatchRow
from warmstate.kernels.reference import CaptureError
from warmstate.kernels.selfcheck import difference, tolerance
from warmstate.runtime.config import Capacity
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.models.draft_head import LAST_HIDDEN
from warmstate.runtime.worker.memory import DeviceMemory

MAX_EAGER_VERIFIED_TOKENS = 32  # for a back end that records nothing


class Tentative(NamedTuple):
    """A forward that has written no slot yet."""

    hidden: Tensor
    keep: Callable[
        [list[int]], None
    ]  # advances each row's slot by that many of its tokens; call it before any other run


class Runner:
    """If decodes cannot be recorded, or a replay is wrong, they run eagerly and `warning` says why.

    A result is good until the next run.
    """

    def __init__(self, model: Decoder, memory: DeviceMemory, capacity: Capacity, eager: bool) -> None:
        kernels = model.kernels
        self._model = model
        self._memory = memory
        self._block_size = capacity.layout.block_size
        self._max_row_tokens = 1 + capacity.max_drafts
        self.max_verified_tokens = min(
            max(kernels.graph_sizes, default=MAX_EAGER_VERIFIED_TOKENS),
            capacity.max_num_seqs * self._max_row_tokens,
            capacity.max_num_batched_tokens,
        )
        self._sizes = () if eager else _covering(kernels.graph_sizes, self.max_verified_tokens)
        rows = max(self._sizes, default=0)
        pages = rows * max(2, capacity.layout.pages_for(capacity.max_model_len))
        self._inputs = torch.zeros(Batch.flat_size(rows, rows, pages), dtype=torch.int32, device=kernels.device)
        self._previous = torch.zeros(rows, model.head.inputs, dtype=kernels.activation_dtype, device=kernels.device)
        # Recordings, by their number of tokens.
        self._decodes: dict[int, Callable[[], Tensor]] = {}
        self._tentatives: dict[int, Callable[[], Tentative]] = {}
        self._drafts: dict[int, Callable[[], Tensor]] = {}
        self.warning: str | None = None
        record = partial(self._record, _covering(self._sizes, capacity.max_num_seqs))
        if self._sizes and not (self._succeeds(record) and self._succeeds(self._check_replay)):
            self._decodes, self._tentatives, self._drafts = {}, {}, {}

    def __call__(self, rows: list[BatchRow]) -> Tensor:
        """Gives the hidden state of every token."""
        size = self._padded(len(rows))
        if size not in self._decodes or any(len(row.token_ids) > 1 for row in rows):
            return self._model.forward(self._memory.tensors, self._batch(rows))
        self._fill(rows, size)
        return self._decodes[size]()[: len(rows)]

    def run_tentatively(self, rows: list[BatchRow]) -> Tentative:
        """Runs decodes with their drafts. The rows must keep no tokens."""
        tokens = sum(len(row.token_ids) for row in rows)
        size = self._padded(tokens)
        if size not in self._tentatives:
            return self._tentative(self._batch(rows), capture=lambda run: run)()
        self._fill(rows, size)
        hidden, keep = self._tentatives[size]()
        return Tentative(hidden[:tokens], keep)

    def draft(self, rows: list[BatchRow], previous: Tensor) -> Tensor:
        """Runs the draft head on one token of each row, given the hidden state of the token before."""
        size = self._padded(len(rows))
        if size not in self._drafts:
            return self._model.draft(previous, self._memory.tensors, self._batch(rows))
        self._fill(rows, size)
        self._previous[: len(rows)] = previous
        return self._drafts[size]()[: len(rows)]

    def last_hidden(self, rows: list[BatchRow]) -> Tensor:
        """Gives the hidden state of the last token in each row's slot."""
        stored = self._memory.tensors[LAST_HIDDEN][0, [row.slot for row in rows], 0]
        return stored.to(self._previous.dtype)

    def _succeeds(self, stage: Callable[[], None]) -> bool:
        """Runs a stage of recording. It must succeed in all of a rank's workers, since a replay pads its batch."""
        try:
            stage()
        except CaptureError as error:
            self.warning = f"REPLAY CHECK FAILED: {error}; decodes run eagerly"
        return self._model.collectives.unanimous(self.warning is None)

    def _padded(self, tokens: int) -> int:
        """Gives the next recorded size, or `tokens` if there is none."""
        bucket = bisect_left(self._sizes, tokens)
        return self._sizes[bucket] if bucket < len(self._sizes) else tokens

    def _batch(self, rows: list[BatchRow]) -> Batch:
        return Batch.of(rows, self._block_size, self._model.kernels.device)

    def _fill(self, rows: list[BatchRow], size: int) -> None:
        """Writes the recordings' input, padded to `size` tokens and then to `size` rows."""
        padding = self._memory.padding_row
        rows = rows + [padding] * (size - sum(len(row.token_ids) for row in rows))
        rows += [padding._replace(token_ids=(), pages=())] * (size - len(rows))
        flat = Batch.flatten(rows, self._block_size)
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)

    def _record(self, row_counts: tuple[int, ...]) -> None:
        """Records the largest first, so that the smaller ones fit in the memory that it leaves."""
        model, cache, capture = self._model, self._memory.tensors, self._model.kernels.capture
        for size in reversed(self._sizes):
            self._fill([], size)
            batch = Batch.view(self._inputs, size, size, max_query_length=1)
            if size > 1 and self._max_row_tokens > 1:
                self._tentatives[size] = self._tentative(replace(batch, max_query_length=self._max_row_tokens), capture)
            if size in row_counts:
                self._decodes[size] = capture(partial(model.forward, cache, batch))
            if size in row_counts and model.draft_head:
                self._drafts[size] = capture(partial(model.draft, self._previous[:size], cache, batch))

    def _tentative(
        self, batch: Batch, capture: Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
    ) -> Callable[[], Tentative]:
        """Pairs a forward with a second run of only its kernels that write slots, on the inputs that they had.

        Those inputs are tiny beside a state, so taking back a draft needs no copy of one.
        """
        log: list[Callable[[], Tensor]] = []
        batch = replace(batch, state_log=log)

        def run_model() -> Tensor:
            log.clear()
            return self._model.forward(self._memory.tensors, batch)

        def run_log() -> Tensor:
            for kernel_call in log:
                kernel_call()
            return batch.kept_lengths

        forward, advance = capture(run_model), capture(run_log)
        log.clear()  # no other recording runs between those two, so the others may share the inputs' memory

        def keep(lengths: list[int]) -> None:
            batch.kept_lengths[: len(lengths)].copy_(torch.tensor(lengths, dtype=torch.int32), non_blocking=True)
            advance()

        return lambda: Tentative(forward(), keep)

    def _check_replay(self) -> None:
        """Runs a few tokens in the padding slot, by replay and eagerly, and compares the results."""
        recordings = self._decodes, self._tentatives, self._drafts
        replayed = self._trial()
        self._decodes, self._tentatives, self._drafts = {}, {}, {}
        error = difference(replayed, self._trial())
        if error > tolerance(self._model.kernels):
            raise CaptureError(f"a replayed decode differs from an eager one by {error:.1e}")
        self._decodes, self._tentatives, self._drafts = recordings

    def _trial(self) -> list[Tensor]:
        """Feeds tokens other than the one that was recorded. Each run reads what the one before it has cached."""
        cold = self._memory.padding_row._replace(token_ids=[1])
        warm = cold._replace(token_ids=[2], start=1, has_initial_state=1, pages=[*cold.pages] * 2)
        results = [self([cold]).clone()]
        if self._model.draft_head:
            results.append(self.draft([warm], self.last_hidden([warm])).clone())
        if self._max_row_tokens > 1 and self._block_size > 2:  # or the two tokens would share a place in the page
            hidden, keep = self.run_tentatively([warm._replace(token_ids=[3, 4], num_kept=0)])
            results.append(hidden.clone())
            keep([1])
            warm = warm._replace(start=2)
        return [*results, self([warm]).clone()]


def _covering(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Gives the sizes up to the first that holds `most`."""
    return sizes[: bisect_left(sizes, most) + 1]
