"""A table of embeddings that stays in its files, on the host, and is read a few rows at a time."""

import itertools

import torch
from torch import Tensor

from warmstate.kernels.formats.matrix import Matrix


class Table:
    """The matrix's parts are contiguous views of mapped files, of one format. In FP8 they have one `scale` in all."""

    def __init__(self, matrix: Matrix) -> None:
        first = matrix.parts[0]
        self.matrix = matrix
        self.rows, self.width = matrix.shape
        self.format, self.dtype, self.row_bytes = first.format, first.values.dtype, first.values[0].nbytes
        self.scale = 1.0 if first.scales is None else float(first.scales[0, 0])
        self.first_rows = torch.tensor([0, *itertools.accumulate(part.outputs for part in matrix.parts[:-1])])
        self.addresses = torch.tensor([part.values.data_ptr() for part in matrix.parts])

    def read(self, y: Tensor, rows: Tensor) -> None:
        """Writes each token's rows side by side, widened."""
        wanted, places = rows.flatten().long().cpu().unique(return_inverse=True)
        y.copy_(Matrix(self.matrix.rows(wanted).merged()).widened()[places].view(y.shape))
