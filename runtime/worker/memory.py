"""The arena as tensors, and the copies that come before a forward."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warmstate.cache.arena import CacheLayout
from warmstate.cache.ops import LinearStateCacheOp
from warmstate.kernels.cpu.memory import huge_bytes, touch
from warmstate.kernels.interface import BatchRow
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.mixers.interface import CacheField
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import format_size
from warmstate.runtime.worker.sizing.budget import PADDING_SLABS


def host_bytes(size: int, pinned: bool = False) -> Tensor:
    """Allocates host memory. Pinning in place spares PyTorch's pinned allocator, which rounds up to a power of two."""
    memory = huge_bytes(size)
    touch(memory)  # and not in the middle of steps
    if pinned:
        try:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
        except torch.cuda.CudaError as error:
            cure = "lower host_cache_memory, or set it to 0"
            raise StartupError(f"cannot pin {format_size(size)} of host memory: {error}; {cure}") from error
        weakref.finalize(memory, torch.cuda.cudart().cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory


def restore_linear_state_slots(
    kernels: Kernels,
    states: Sequence[Tensor],
    ops: Sequence[LinearStateCacheOp],
    has_initial_state: list[int],
) -> list[int]:
    """Copies each asked-for checkpoint into its row's live slot, and returns the rows that failed.

    `has_initial_state` comes in with its default, "this row has computed tokens", and is updated.
    `states` are the slot fields, each [linear layers, slots * checkpoint_stride, ...]. The number
    of slots is that of a field with one row for each, as the conv window is.
    """
    num_slots = min((state.shape[1] for state in states if len(state)), default=0)
    pairs, failed = [], []
    for row, op in enumerate(ops):
        if op.restore_prefix_hash is None:
            continue
        pair = op.restore_src_slot_id, op.linear_state_id
        is_valid = all(0 <= slot < num_slots for slot in pair)
        has_initial_state[row] = int(is_valid)
        if is_valid:
            pairs.append(pair)
        else:
            failed.append(row)
    if pairs:
        for state in states:
            checkpoint_stride = state.shape[1] // num_slots
            kernels.copy_slots(state.unflatten(1, (num_slots, checkpoint_stride)), pairs)
    return failed


class DeviceMemory:
    """One buffer, seen both as slots and as pages. The scheduler keeps the two from overlapping."""

    def __init__(self, kernels: Kernels, dims: Dims, layout: CacheLayout, grows: bool = False) -> None:
        """With `grows`, host memory is taken as it is first written. The scheduler hands out the lowest slabs first."""
        self._kernels = kernels
        slabs, device = layout.num_slabs + PADDING_SLABS, kernels.device
        size = slabs * layout.slab_bytes
        if device.type == "cpu":
            self.bytes = huge_bytes(size) if grows else host_bytes(size)
        else:
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        pages = self.bytes.view(-1, layout.page_bytes)
        self._pages = pages[None]  # as one layer
        slots = self.bytes.view(-1, layout.slot_bytes)
        states = _carve(slots, dims.cache_fields("slot"), kernels.dtype, layout.block_size)
        self._states = list(states.values())
        self.tensors = states | _carve(pages, dims.cache_fields("token"), kernels.kv_dtype, layout.block_size)
        self.padding_row = BatchRow([0], 0, layout.num_slots, 0, [(slabs - 1) * layout.pages_per_slab])
        self._prepare_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def prepare(
        self, ops: Sequence[LinearStateCacheOp], has_initial_state: list[int], page_copies: list[tuple[int, int]]
    ) -> list[int]:
        """Restores states and copies partial pages. Returns the rows whose restore failed."""
        if not page_copies and not any(op.restore_prefix_hash for op in ops):
            return []
        with self._between_forwards():
            if page_copies:
                self._kernels.copy_slots(self._pages, page_copies)
            return restore_linear_state_slots(self._kernels, self._states, ops, has_initial_state)

    @contextlib.contextmanager
    def _between_forwards(self) -> Iterator[None]:
        """Orders copies after the last forward and before the next. On CUDA two events do it, with no host sync."""
        if self._prepare_stream is None:
            yield
            return
        forward_stream = torch.cuda.current_stream()
        self._prepare_stream.wait_event(forward_stream.record_event())
        with torch.cuda.stream(self._prepare_stream):
            yield
        forward_stream.wait_event(self._prepare_stream.record_event())


def _carve(units: Tensor, fields: dict[CacheField, int], dtype: torch.dtype, block_size: int) -> dict[str, Tensor]:
    """Views each slot's or page's bytes as these fields, end to end. A view is [layers, units, ...]."""
    views, start = {}, 0
    for field, layers in fields.items():
        assert field.name not in views, f"layers disagree on the shape of {field.name}"
        shape = field.shape
        if field.scope == "token":
            shape = *shape[:-1], block_size // field.group_size, shape[-1]
        own_dtype = torch.float32 if field.float32 else dtype
        end = start + layers * math.prod(shape) * own_dtype.itemsize
        views[field.name] = units[:, start:end].view(own_dtype).unflatten(1, (layers, *shape)).transpose(0, 1)
        start = end
    return views
