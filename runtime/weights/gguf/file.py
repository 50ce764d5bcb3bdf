"""Reads the header of a GGUF file and of its other parts: the metadata, and where each tensor lies.

The gguf package does the parsing. transformers' reader refuses Q5_0 tensors, and every part but the first.
"""

import contextlib
import math
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType
from torch import Tensor

from warmstate.runtime.protocol.errors import StartupError, first_line
from warmstate.runtime.weights.hub import part_names
from warmstate.runtime.weights.shards import read_bytes

MAGIC = b"GGUF"
ARRAY_HEADER, STRING_HEADER = struct.Struct("<IQ"), struct.Struct("<Q")  # item type and count; length


class GgufTensor(NamedTuple):
    name: str
    file: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order
    start: int  # in the file
    nbytes: int

    @property
    def rows(self) -> int:
        """Counts the runs along the last dimension. No block crosses from one into the next."""
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.rows

    def read(self, rows: range) -> Tensor:
        """Reads consecutive rows as they are stored: uint8 [rows, row_bytes]."""
        start, end = (self.start + row * self.row_bytes for row in (rows.start, rows.stop))
        return read_bytes(self.file, start, end).view(len(rows), self.row_bytes)


@dataclass(frozen=True)
class GgufFile:
    parts: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise StartupError(f"{self.path} lacks the key {key}")
        return self.metadata[key]


def read_gguf(path: Path, with_vocabulary: bool = True) -> GgufFile:
    """Reads a model's headers, given any of its parts. A part that is missing or truncated is a `StartupError`.

    Lists of strings, which are nearly all of a header, are left empty unless `with_vocabulary`.
    """
    reader = _BulkReader if with_vocabulary else _SkippingReader
    parts = [_read_part(path.with_name(name), reader) for name in part_names(path.name)]
    first = parts[0]
    count = first.metadata.get("split.count") or len(parts)
    if count != len(parts):
        raise StartupError(f"{path} is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile(tuple(part.path for part in parts), first.metadata, tensors)


def is_gguf(path: Path) -> bool:
    """Says whether a file is meant to be GGUF, by its name or else by its first bytes."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC
    return False


def read_head(name: Path, head: bytes) -> GgufFile | None:
    """Reads one part's header from its first bytes, or gives None if they lack some of it. No tensor can be read."""
    _check_magic(name, head)
    with tempfile.NamedTemporaryFile() as copy, contextlib.suppress(_DamagedError):
        copy.write(head)
        copy.flush()
        return _parse(name, lambda: _HeadReader(copy.name))
    return None


def _read_part(path: Path, open_reader: type[GGUFReader]) -> GgufFile:
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(2 * len(MAGIC)))
    except FileNotFoundError:
        raise StartupError(f"the part {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    return _parse(path, lambda: open_reader(path))


def _parse(path: Path, open_reader: Callable[[], GGUFReader]) -> GgufFile:
    try:
        reader = open_reader()
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        cause = first_line(error)
        if GGMLQuantizationType.__name__ in cause:
            raise StartupError(f"{path} has a tensor type that the installed gguf package lacks: {cause}") from error
        raise _DamagedError(f"{path} is truncated or damaged: {cause}") from error
    tensors = {}
    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        tensors[tensor.name] = GgufTensor(
            tensor.name, path, tensor.tensor_type, shape, tensor.data_offset, tensor.n_bytes
        )
    return GgufFile((path,), metadata, tensors)


def _check_magic(path: Path, head: bytes) -> None:
    if not head.startswith(MAGIC):
        raise StartupError(f"{path} is not a GGUF file, nor a model's folder")
    if head.startswith(b"\0\0", len(MAGIC)):  # the version
        raise StartupError(f"{path} is big-endian, which is not supported")


class _DamagedError(StartupError):
    """A header does not fit its file."""


class _BulkReader(GGUFReader):
    """The package's reader, with arrays read in bulk. Its own way takes many seconds over a large vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + np.dtype(dtype).itemsize * int(count)
        if end > len(self.data):
            raise ValueError(f"it has {len(self.data):,} bytes, and its header needs at least {end:,}")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
        start = orig_offs + ARRAY_HEADER.size
        if item_type == GGUFValueType.STRING:
            items, end = self._get_strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _get_strings(self, offset: int, count: int) -> tuple[Any, int]:
        """Gives the strings, and the offset at which they end."""
        data, strings = self.data.data, []
        for _ in range(count):
            start = offset + STRING_HEADER.size
            offset = start + STRING_HEADER.unpack_from(data, offset)[0]
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return np.array(strings, dtype=object), offset


class _SkippingReader(_BulkReader):
    def _get_strings(self, offset: int, count: int) -> tuple[Any, int]:
        data = self.data.data
        for _ in range(count):
            offset += STRING_HEADER.size + STRING_HEADER.unpack_from(data, offset)[0]
        return np.array([], dtype=object), offset


class _HeadReader(_SkippingReader):
    """Takes every tensor for zeros, so that the file may end with its header."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if hasattr(self, "data_offset"):  # it is set once the header has been read
            return np.broadcast_to(np.zeros(1, dtype), count)
        return super()._get(offset, dtype, count, override_order)
