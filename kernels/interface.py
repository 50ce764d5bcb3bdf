"""What kernels are told about a step. The kernels themselves are the methods of `reference.Kernels`."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 4  # of a batch's fields, in words: Triton compiles anew for each pattern of alignments
NO_SNAPSHOT = -1


class Snapshot(NamedTuple):
    """Asks for a copy of a row's state in `slot`, as it is after `num_tokens` of the row's tokens.

    No other row or snapshot of the batch may use that slot.
    """

    num_tokens: int
    slot: int


class BatchRow(NamedTuple):
    token_ids: Sequence[int]
    start: int  # the position of its first token
    slot: int
    has_initial_state: int
    pages: Sequence[int]
    snapshots: Sequence[Snapshot] = ()
    num_kept: int | None = None  # None: all. Only a row of a decode and its drafts may keep fewer tokens

    @property
    def kept_length(self) -> int:
        return len(self.token_ids) if self.num_kept is None else self.num_kept


@dataclass(frozen=True)
class Batch:
    """Rows of many sequences, laid end to end with no padding. Tensors are int32, on the device.

    A row may be empty. Unless the batch is being recorded, `rows` has it on the host too.
    """

    rows: Sequence[BatchRow]
    max_query_length: int  # or more
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_places: Tensor  # [tokens] page * block_size + offset, where the token's KV goes
    snapshot_slots: Tensor  # [tokens] where the state after this token is copied, or NO_SNAPSHOT
    query_starts: Tensor  # [rows + 1] row r holds tokens [query_starts[r], query_starts[r + 1])
    context_lengths: Tensor  # [rows] the sequence's length after this step
    slots: Tensor  # [rows]
    has_initial_state: Tensor  # [rows] 1: read the slot; 0: start from zero, whatever it holds
    kept_lengths: Tensor  # [rows] the slot gets the state after this many of the row's tokens; 0: it is not written
    page_starts: Tensor  # [rows] where the row's run begins in `pages`
    pages: Tensor
    state_log: list[Callable[[], Tensor]] | None = None  # collects the kernel calls that can write slots

    @property
    def num_rows(self) -> int:
        return len(self.slots)

    def run_logged(self, kernel_call: Callable[[], Tensor]) -> Tensor:
        """Runs a kernel that can write slots, and logs it so that it can run again with other `kept_lengths`."""
        if self.state_log is not None:
            self.state_log.append(kernel_call)
        return kernel_call()

    @staticmethod
    def of(rows: Sequence[BatchRow], block_size: int, device: torch.device) -> "Batch":
        flat = Batch.flatten(rows, block_size).to(device, non_blocking=True)
        lengths = [len(row.token_ids) for row in rows]
        return replace(Batch.view(flat, sum(lengths), len(rows), max(lengths)), rows=rows)

    @staticmethod
    def flatten(rows: Sequence[BatchRow], block_size: int) -> Tensor:
        """Puts all the fields in one host tensor, in order, so that they reach a device in one copy."""
        spans = [range(row.start, row.start + len(row.token_ids)) for row in rows]
        placed = zip(rows, spans, strict=True)
        flat = array("i")
        for values in (
            chain.from_iterable(row.token_ids for row in rows),
            chain.from_iterable(spans),
            (row.pages[at // block_size] * block_size + at % block_size for row, span in placed for at in span),
            chain.from_iterable(map(_snapshot_slots, rows)),
            accumulate(map(len, spans), initial=0),
            (span.stop for span in spans),
            (row.slot for row in rows),
            (row.has_initial_state for row in rows),
            (row.kept_length for row in rows),
            accumulate((len(row.pages) for row in rows[:-1]), initial=0),
        ):
            flat.extend(values)
            flat.extend([0] * (-len(flat) % ALIGNMENT))
        for row in rows:
            flat.extend(row.pages)
        return torch.frombuffer(flat, dtype=torch.int32)

    @staticmethod
    def view(flat: Tensor, tokens: int, rows: int, max_query_length: int) -> "Batch":
        """Reads the fields back out of what `flatten` gave, without copying."""
        fields: list[Any] = []
        offset = 0
        for size in _field_sizes(tokens, rows):
            fields.append(flat[offset : offset + size])
            offset += _aligned(size)
        fields.append(flat[offset:])
        return Batch((), max_query_length, *fields)

    @staticmethod
    def flat_size(tokens: int, rows: int, pages: int) -> int:
        return sum(map(_aligned, _field_sizes(tokens, rows))) + pages


class Draw(NamedTuple):
    """How to sample one row."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    key: int  # 32 bits that decide the noise, in the same way on every back end


def _field_sizes(tokens: int, rows: int) -> list[int]:
    return [tokens] * 4 + [rows + 1] + [rows] * 5


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _snapshot_slots(row: BatchRow) -> list[int]:
    slots = [NO_SNAPSHOT] * len(row.token_ids)
    for num_tokens, slot in row.snapshots:
        if not 0 < num_tokens <= len(slots):
            raise ValueError(f"a snapshot after {num_tokens} tokens is outside a row of {len(slots)}")
        slots[num_tokens - 1] = slot
    return slots
