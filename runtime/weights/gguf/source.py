"""Serves a GGUF file's tensors under transformers' names, in their stored blocks."""

import math

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from warmstate.kernels.formats import GGUF_BLOCKS, Format
from warmstate.kernels.formats.matrix import SLAB, Matrix
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.gguf.file import GgufFile, GgufTensor
from warmstate.runtime.weights.gguf.names import Located
from warmstate.runtime.weights.inventory import TensorInfo
from warmstate.runtime.weights.shards import map_table
from warmstate.runtime.weights.source import MAPPED, Extent, Progress, WeightSource

FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
NATIVE = {GGMLQuantizationType[format.name]: format for format in GGUF_BLOCKS}


class GgufSource(WeightSource):
    """`wide` is the dtype for matrices of a type that has no kernels."""

    _unread: dict[str, list[Located]]

    def __init__(
        self,
        file: GgufFile,
        tensors: dict[str, list[Located]],
        progress: Progress = lambda share: None,
        wide: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(tensors, progress)
        self._wide = wide
        # NVFP4 and FP8 checkpoints keep their scale for a matrix, or for each expert, through conversion.
        self._scales = {
            name.removesuffix("scale") + "weight": stored
            for name, stored in file.tensors.items()
            if name.endswith(".scale")
        }

    def shape(self, name: str) -> tuple[int, ...]:
        first, *others = (part.shape for part in self._find(name))
        return (*first[:-2], first[-2] + sum(other[-2] for other in others), first[-1]) if others else first

    def extents(self) -> list[Extent]:
        """Includes the norms: GGUF stores a zero-centred norm with its 1 added, so none is all zeros."""
        tensors = {*(part.stored for parts in self._unread.values() for part in parts), *self._scales.values()}
        return [
            Extent(stored.name, stored.file, stored.start, stored.start + stored.nbytes, stored.rows)
            for stored in tensors
            if not stored.name.endswith("bias")
        ]

    def inventory(self) -> dict[str, TensorInfo]:
        return {name: self._describe(parts) for name, parts in self._unread.items() if MAPPED not in name}

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._values(self._take(name, shape)).reshape(shape)

    def matrix(self, name: str, *shape: int) -> Matrix:
        parts = self._take(name, shape)
        if not all(part.is_as_stored for part in parts):
            return Matrix(self._values(parts).reshape(shape).to(self._wide))
        matrices = [self._matrix(part, shape[:-2]) for part in parts]
        return Matrix.join(matrices) if len(parts) > 1 else matrices[0]

    def mapped(self, at: str, width: int) -> Matrix:
        name = f"{at}.weight"
        stored = self._take(name, (self.shape(name)[0], width))[0].stored
        if stored.type not in FLOATS | NATIVE or stored.name in self._scales:
            form = stored.type.name + " with a scale" * (stored.name in self._scales)
            raise StartupError(f"{stored.name} is stored as {form}, which is not supported for a mapped table")
        rows = map_table(stored.file, stored.start, stored.start + stored.nbytes).view(stored.rows, -1)
        if stored.type in FLOATS:
            return Matrix(rows.view(FLOATS[stored.type]))
        return Matrix.gguf(NATIVE[stored.type], rows)

    def finish(self) -> None:
        if self._unread:
            first = next(iter(self._unread.values()))[0]
            raise StartupError(f"the file has tensors that its model does not use, such as {first.stored.name}")

    def _values(self, parts: list[Located]) -> Tensor:
        tensors = []
        for part in parts:
            values = _widen(part.stored, part.read(), torch.float32, self._scales_of(part.stored))
            if part.piece.columns is not None:
                values = values[:, part.piece.columns]
            if part.piece.transposed:
                values = values.view(part.stored.shape).mT
            tensors.append((part.piece.restore(values) if part.piece.restore else values).reshape(part.shape))
        return torch.cat(tensors, dim=-2) if len(tensors) > 1 else tensors[0].contiguous()

    def _matrix(self, part: Located, stack: tuple[int, ...]) -> Matrix:
        stored, rows, columns = part.stored, part.read(), part.moved_columns
        if self._is_native(stored):
            matrix = Matrix.gguf(NATIVE[stored.type], rows.view(*stack, -1, stored.row_bytes))
            # A block may span two runs of columns that have moved, so they stay, and the inputs move.
            return matrix if columns is None else matrix.with_columns(columns.argsort())
        scales = self._scales_of(stored)
        is_plain = stored.type in FLOATS and scales is None
        values = rows.view(FLOATS[stored.type]) if is_plain else _widen(stored, rows, self._wide, scales)
        values = values.view(*stack, -1, stored.shape[-1])
        return Matrix(values if columns is None else values.index_select(1, columns))

    def _is_native(self, stored: GgufTensor) -> bool:
        return stored.type in NATIVE and stored.name not in self._scales

    def _scales_of(self, stored: GgufTensor) -> Tensor | None:
        if not (scales := self._scales.get(stored.name)):
            return None
        if scales.shape not in ((1,), stored.shape[:-2]):
            found = f"{scales.name} has shape {list(scales.shape)}"
            raise StartupError(f"{found}, but only one scale for a matrix or for each expert is supported")
        return _widen(scales, scales.read(range(1)), torch.float32)[0]

    def _describe(self, parts: list[Located]) -> TensorInfo:
        """Tensors that are joined are described as if all had the first one's type."""
        stored, weights = parts[0].stored, sum(math.prod(part.shape) for part in parts)
        stored_bytes = sum(part.stored.nbytes * math.prod(part.shape) // math.prod(part.stored.shape) for part in parts)
        if stored.type in FLOATS or not all(part.is_as_stored for part in parts):
            return TensorInfo(Format.DENSE, weights, stored_bytes)
        if self._is_native(stored):
            return TensorInfo(NATIVE[stored.type], weights, stored_bytes)
        return TensorInfo(Format.DENSE, weights, stored_bytes, stored.type.name)

    def _find(self, name: str) -> list[Located]:
        if name not in self._unread:
            raise StartupError(f"the file lacks the tensor for {name}")
        return self._unread[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> list[Located]:
        parts, found = self._find(name), self.shape(name)
        self._mark_read(name)
        if not _fits(found, shape):
            given = f"{parts[0].stored.name} gives {name} the shape {list(found)}"
            raise StartupError(f"{given}, but the metadata implies {list(shape)}")
        return parts


def _fits(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """The converter adds and drops dimensions of 1, and cuts vectors and runs of rows into groups."""
    sizes = [size for size in wanted if size > 1]
    return math.prod(found) == math.prod(wanted) and (len(sizes) < 2 or found[-1] == sizes[-1])


def _widen(stored: GgufTensor, rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Widens a slab at a time, because the package makes several float32 copies of what it is given.

    Each of the `scales` multiplies an equal run of the rows.
    """
    inputs = stored.shape[-1]
    wide, height = torch.empty(len(rows), inputs, dtype=dtype), max(1, SLAB // inputs)
    by_row = torch.ones(len(rows)) if scales is None else scales.repeat_interleave(len(rows) // len(scales))
    try:
        for slab, scale, out in zip(rows.split(height), by_row.split(height), wide.split(height), strict=True):
            out.copy_(torch.from_numpy(gguf.dequantize(slab.numpy(), stored.type)) * scale[:, None])
    except NotImplementedError:
        raise StartupError(f"{stored.name} is stored as {stored.type.name}, which is not supported") from None
    return wide
