"""What several kernels share: finding a program's row, and FP8 on a GPU that has no instructions for it."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

Launch = Callable[..., None]  # takes a kernel, its grid, its arguments and its constants
ROWS_AT_ONCE = tl.constexpr(256)


def or_unread(tensor: Tensor | None, unread: Tensor) -> Tensor:
    """Fills an optional pointer. A constant tells the kernel not to read the stand-in."""
    return unread if tensor is None else tensor


def dot_size(size: int) -> int:
    """Pads a size to one that `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit
def find_row(starts: tl.tensor, rows: tl.tensor, index: tl.tensor, TILE: tl.constexpr = 1) -> tl.tensor:
    """Gives the last row whose start is at most `index`.

    With a TILE, `index` counts tiles of that many tokens, and a row's first is `first_tile`. So a grid
    can be as large as a batch's tokens, however they are spread over its rows.
    """
    found = tl.full((), -1, tl.int32)
    for base in range(0, rows, ROWS_AT_ONCE):
        row = base + tl.arange(0, ROWS_AT_ONCE)
        start = tl.load(starts + row, mask=row < rows, other=0)
        if TILE > 1:
            start = first_tile(start, row, TILE)
        found += tl.sum(((row < rows) & (start <= index)).to(tl.int32))
    return found


@triton.jit
def first_tile(start: tl.tensor, row: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return start // TILE + row


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts to DTYPE. Bytes are the bits of FP8, which read as fp16 are 256 times too small."""
    if x.dtype == tl.uint8:
        halves = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        wide = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
        y = tl.where(tl.abs(wide) > 448, float("nan"), wide).to(DTYPE)
    else:
        y = x.to(DTYPE)
    return y


@triton.jit
def fp8_bits(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest FP8, ties to even. It saturates, and NaN stays NaN."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last place is FP8's smallest number
    code = tl.where(x == x, tl.where(size < 1 / 64, subnormal, normal), 127)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 128)).to(tl.uint8)
