"""How the host talks to a device: a step's batch, copies and events. The kernels are in `reference.Kernels`."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 4  # of a batch's fields, in words: Triton compiles anew for each pattern of alignments
FP8 = torch.float8_e4m3fn
NO_SNAPSHOT = -1
NO_ADAPTER = 0
AXES = 3  # of RoPE's positions: time, row and column


class Snapshot(NamedTuple):
    """Asks for a copy of a row's state in `slot`, as it is after `num_tokens` of the row's tokens.

    No other row or snapshot of the batch may use that slot.
    """

    num_tokens: int
    slot: int


class ImageTokens(NamedTuple):
    """A run of a row's tokens that have a vision tower's features in place of their embeddings."""

    first: int  # in the row
    features: Tensor


class BatchRow(NamedTuple):
    token_ids: Sequence[int]
    start: int  # the position of its first token
    slot: int
    has_initial_state: int
    pages: Sequence[int]
    snapshots: Sequence[Snapshot] = ()
    num_kept: int | None = None  # None: all. Only a row of a decode and its drafts may keep fewer tokens
    adapter: int = NO_ADAPTER  # its place, which reaches the kernels through a `Selection`
    rotary_shifts: int | NDArray[np.int32] = 0  # RoPE's positions less the plain ones: for all, or [tokens, AXES]
    image_tokens: Sequence[ImageTokens] = ()


class Padding(NamedTuple):
    """Fills a batch up to the size of a graph, with empty rows and with tokens that belong to no row."""

    tokens: int
    rows: int
    kv_place: int  # takes those tokens' KV. All else that kernels give for them is undefined


@dataclass(frozen=True)
class Batch:
    """Rows of many sequences, laid end to end. Tensors are int32, on the device.

    A row may be empty. Unless the batch is being captured, `rows` has it on the host too.
    """

    rows: Sequence[BatchRow]
    max_query_length: int  # or more
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_places: Tensor  # [tokens] page * block_size + offset, where the token's KV goes
    snapshot_slots: Tensor  # [tokens] where the state after this token is copied, or NO_SNAPSHOT
    is_image: Tensor  # [tokens] 1: its input is its row of `features`
    rotary_positions: Tensor  # [tokens * AXES] images move them away from `positions`
    query_starts: Tensor  # [rows + 1] row r holds tokens [query_starts[r], query_starts[r + 1])
    context_lengths: Tensor  # [rows] the sequence's length after this step
    slots: Tensor  # [rows]
    has_initial_state: Tensor  # [rows] 1: read the slot; 0: start from zero, whatever it holds
    kept_lengths: Tensor  # [rows] the slot gets the state after this many of the row's tokens; 0: it is not written
    page_starts: Tensor  # [rows] where the row's run begins in `pages`
    pages: Tensor
    state_log: list[Callable[[], object]] | None = None  # collects the kernel calls that can write slots
    features: Tensor | None = None  # [tokens, hidden], if any token may be an image's

    @property
    def num_rows(self) -> int:
        return len(self.slots)

    def run_logged(self, kernel_call: Callable[[], Tensor]) -> Tensor:
        """Runs a kernel that can write slots, and logs it so that it can run again with other `kept_lengths`."""
        if self.state_log is not None:
            self.state_log.append(kernel_call)
        return kernel_call()

    def log_instead(self, cheaper_call: Callable[[], object]) -> None:
        """Lets a kernel that is being logged give another call, which writes the same slots and has no result."""
        if self.state_log:
            self.state_log[-1] = cheaper_call

    @staticmethod
    def of(rows: Sequence[BatchRow], block_size: int, device: torch.device) -> "Batch":
        flat = to_device(Batch.flatten(rows, block_size), device)
        lengths = [len(row.token_ids) for row in rows]
        return replace(Batch.view(flat, sum(lengths), len(rows), max(lengths)), rows=rows)

    @staticmethod
    def flatten(rows: Sequence[BatchRow], block_size: int, padding: Padding | None = None) -> NDArray[np.int32]:
        """Puts all the fields in one array, in order, so that they reach a device in one copy."""
        token_ids, pages = array("i"), array("i")
        row_fields: list[int] = []
        snapshots, after_images = {}, []
        for own_ids, start, slot, has_initial_state, own_pages, own_snapshots, num_kept, _, shifts, images in rows:
            first, length = len(token_ids), len(own_ids)
            kept = length if num_kept is None else num_kept
            row_fields += first, start + length, slot, has_initial_state, kept, len(pages)
            token_ids.extend(own_ids)
            pages.extend(own_pages)
            if images or shifts:
                after_images.append((first, length, shifts, images))
            for num_tokens, snapshot_slot in own_snapshots:
                if not 0 < num_tokens <= length:
                    raise ValueError(f"a snapshot after {num_tokens} tokens is outside a row of {length}")
                snapshots[first + num_tokens - 1] = snapshot_slot

        tokens = len(token_ids)
        padding = padding or Padding(tokens, len(rows), 0)
        flat = np.zeros(Batch.flat_size(padding.tokens, padding.rows, len(pages)), np.int32)
        fields = _split(flat, padding.tokens, padding.rows)
        ids, positions, kv_places, snapshot_slots, is_image, rotary, *by_row, all_pages = fields
        query_starts, context_lengths, *_, page_starts = by_row
        query_starts[:], kv_places[:], snapshot_slots[:] = tokens, padding.kv_place, NO_SNAPSHOT
        for field, values in zip(by_row, np.array(row_fields, np.int32).reshape(-1, len(by_row)).T, strict=True):
            field[: len(rows)] = values
        ids[:tokens], all_pages[:] = token_ids, pages
        snapshot_slots[list(snapshots)] = list(snapshots.values())

        row = np.arange(padding.rows).repeat(query_starts[1:] - query_starts[:-1])
        positions[:tokens] = np.arange(tokens) + (context_lengths - query_starts[1:])[row]
        page, offset = np.divmod(positions[:tokens], block_size)
        kv_places[:tokens] = all_pages[page_starts[row] + page] * block_size + offset
        rotary[:] = positions.repeat(AXES)
        for first, length, shifts, images in after_images:
            rotary.reshape(-1, AXES)[first : first + length] += shifts
            for place, features in images:
                is_image[first + place : first + place + len(features)] = 1
        return flat

    @staticmethod
    def view(flat: Tensor, tokens: int, rows: int, max_query_length: int) -> "Batch":
        """Reads the fields back out of what `flatten` gave, without copying."""
        return Batch((), max_query_length, *_split(flat, tokens, rows))

    @staticmethod
    def flat_size(tokens: int, rows: int, pages: int) -> int:
        return sum(map(_aligned, _field_sizes(tokens, rows))) + pages


def _split(flat: Any, tokens: int, rows: int) -> list[Any]:
    """Views a tensor or an array as the fields of a batch."""
    fields, offset = [], 0
    for size in _field_sizes(tokens, rows):
        fields.append(flat[offset : offset + size])
        offset += _aligned(size)
    return [*fields, flat[offset:]]


def _field_sizes(tokens: int, rows: int) -> list[int]:
    return [tokens] * 5 + [tokens * AXES, rows + 1] + [rows] * 5


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Event(Protocol):
    """A point in a device's queue. The methods are those of `torch.cuda.Event`."""

    def query(self) -> bool:
        """Whether the device has reached it."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Self, /) -> float:
        """Gives the milliseconds until a later event. The device must have reached both."""


class HostEvent:
    """An event on a CPU, whose kernels have finished when they return."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Self, /) -> float:
        return 1000 * (end_event._seconds - self._seconds)


def seconds_between(start: Event, end: Event) -> float:
    return start.elapsed_time(end) / 1000


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Queues one copy. It goes through pinned memory, because any other copy may wait for the device."""
    host = torch.from_numpy(values)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
