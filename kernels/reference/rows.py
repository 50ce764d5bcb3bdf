"""Reads the rows of a batch on the host."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from warmstate.kernels.interface import Batch


def paged_rows(batch: Batch, block_size: int) -> Iterator[tuple[slice, int, Tensor]]:
    """Gives the span, context length and pages of each row that has tokens."""
    rows = zip(_spans(batch), batch.context_lengths.tolist(), batch.page_starts.tolist(), strict=True)
    for span, length, first in rows:
        if span.start < span.stop:
            yield span, length, batch.pages[first : first - (-length // block_size)].long()


def state_rows(batch: Batch) -> list[tuple[slice, int, int, int]]:
    """Gives the span, slot, warmth and kept length of each row that has tokens."""
    fields = batch.slots.tolist(), batch.has_initial_state.tolist(), batch.kept_lengths.tolist()
    return [row for row in zip(_spans(batch), *fields, strict=True) if row[0].start < row[0].stop]


def _spans(batch: Batch) -> list[slice]:
    return [slice(*ends) for ends in pairwise(batch.query_starts.tolist())]
