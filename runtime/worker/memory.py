"""The arena as tensors, and the copies that come before a forward."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warmstate.cache.arena import CacheLayout
from warmstate.cache.ops import LinearStateCacheOp
from warmstate.kernels.cpu.memory import huge_bytes
from warmstate.kernels.dims import Dims
from warmstate.kernels.interface import BatchRow
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.layers import CacheTensors

PADDING_SLABS = 2  # past the scheduler's ids: a slot and a page that nobody owns


def host_bytes(size: int, pinned: bool = False) -> Tensor:
    """Pinning in place spares PyTorch's pinned allocator, which rounds up to a power of two."""
    memory = huge_bytes(size)
    memory[:: mmap.PAGESIZE] = 0  # take the page faults now, and not in the middle of steps
    if pinned:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0))
        weakref.finalize(memory, torch.cuda.cudart().cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory


def restore_linear_state_slots(
    kernels: Kernels,
    conv: Tensor,
    ssm: Tensor,
    ops: Sequence[LinearStateCacheOp],
    has_initial_state: list[int],
) -> list[int]:
    """Copies each asked-for checkpoint into its row's live slot, and returns the rows that failed.

    `has_initial_state` comes in with its default, "this row has computed tokens", and is updated.
    The tensors hold the linear layers alone, and tell how many slots there are.
    """
    layers, num_slots = conv.shape[:2]
    pairs, failed = [], []
    for row, op in enumerate(ops):
        if op.restore_prefix_hash is None:
            continue
        pair = op.restore_src_slot_id, op.linear_state_id
        has_initial_state[row] = int(layers > 0 and all(0 <= slot < num_slots for slot in pair))
        if has_initial_state[row]:
            pairs.append(pair)
        else:
            failed.append(row)
    if pairs:
        checkpoint_stride = ssm.shape[1] // num_slots
        kernels.copy_slots(conv, ssm.unflatten(1, (num_slots, checkpoint_stride)), pairs)
    return failed


class DeviceMemory:
    """One buffer, seen both as slots and as pages. The scheduler keeps the two from overlapping."""

    def __init__(self, kernels: Kernels, dims: Dims, layout: CacheLayout) -> None:
        self._kernels = kernels
        slabs, device = layout.num_slabs + PADDING_SLABS, kernels.device
        size = slabs * layout.slab_bytes
        self.bytes = host_bytes(size) if device.type == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)
        self._pages = self.bytes.view(-1, layout.page_bytes)
        page_shape = dims.attention_layers, 2, dims.kv_heads, layout.block_size, dims.head_width
        kv = _carve(self._pages, 0, kernels.dtype, page_shape)
        conv = ssm = torch.empty(0, slabs)
        if dims.linear:
            slots = self.bytes.view(-1, layout.slot_bytes)
            ssm = _carve(slots, 0, torch.float32, (dims.linear_layers, *dims.linear.ssm_shape))
            conv = _carve(slots, ssm[:, 0].nbytes, kernels.dtype, (dims.linear_layers, *dims.linear.conv_shape))
        self.tensors = CacheTensors(kv, conv, ssm)
        self.padding_row = BatchRow([0], 0, layout.num_slots, 0, [(slabs - 1) * layout.pages_per_slab])
        self._prepare_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def prepare(
        self, ops: Sequence[LinearStateCacheOp], has_initial_state: list[int], page_copies: list[tuple[int, int]]
    ) -> list[int]:
        """Restores states and copies partial pages. Returns the rows whose restore failed."""
        if not page_copies and not any(op.restore_prefix_hash for op in ops):
            return []
        with self._between_forwards():
            for source, target in page_copies:
                self._pages[target] = self._pages[source]
            return restore_linear_state_slots(
                self._kernels, self.tensors.conv, self.tensors.ssm, ops, has_initial_state
            )

    @contextlib.contextmanager
    def _between_forwards(self) -> Iterator[None]:
        """On CUDA, two events order the copies after the last forward and before the next. No host sync."""
        if self._prepare_stream is None:
            yield
            return
        forward_stream = torch.cuda.current_stream()
        self._prepare_stream.wait_event(forward_stream.record_event())
        with torch.cuda.stream(self._prepare_stream):
            yield
        forward_stream.wait_event(self._prepare_stream.record_event())


def _carve(units: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Views part of each unit's bytes as `shape`, which starts with layers: [layers, units, ...]."""
    part = units[:, offset : offset + math.prod(shape) * dtype.itemsize]
    return torch.unflatten(part.view(dtype), 1, shape).transpose(0, 1)
