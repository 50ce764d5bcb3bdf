"""The jobs that can be done in several ways. Which is fastest depends on the card, so `choice.py` times them."""

from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple

from warmstate.kernels.interface import Batch
from warmstate.kernels.params import RecurrenceDims, Weight

# Products fall into classes by their rows: the most in each, and how many it is timed at. Each limit is the size of
# a graph, so that padding moves no step into another class.
TIMED_ROWS = {32: 4, 256: 128, 1024: 512, 1 << 30: 2048}


class Way(StrEnum):
    PLAIN = "plain"  # what runs until a choice is made
    SPLIT = "split-K"
    SCALED_MM = "scaled_mm"
    WIDENED = "widened for cuBLAS"
    GROUPED_MM = "grouped_mm"
    CHUNKS = "chunks"
    FLA = "fla-core"
    FLASH = "FlashAttention"
    COARSE = "coarse copy"


class Job(NamedTuple):
    kernel: str
    shape: Hashable
    size: str

    def __str__(self) -> str:
        return f"{self.kernel} {self.shape}, {self.size}"

    @staticmethod
    def product(kernel: str, shape: Hashable, rows: int) -> "Job":
        return Job(kernel, shape, f"about {next(timed for most, timed in TIMED_ROWS.items() if rows <= most)} rows")

    @staticmethod
    def likely_logits(head: Weight, rows: int) -> "Job":
        return Job.product("likely_logits", (head.outputs, head.inputs, head.data.dtype), rows)

    @staticmethod
    def recurrence(dims: RecurrenceDims, is_eager: bool) -> "Job":
        return Job("recurrence", dims, "eager" if is_eager else "in graphs")

    @staticmethod
    def attention(heads: int, kv_heads: int, width: int) -> "Job":
        return Job("attention", (heads, kv_heads, width), "eager")


def is_eager(batch: Batch) -> bool:
    """Whether the host knows the batch's rows, as a library's kernels need it to."""
    return bool(batch.rows)
