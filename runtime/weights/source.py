"""The interface between a file format and the loader, and a check for files that were never written to their end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import UNSCALED, KvScales
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.inventory import Mark, TensorInfo

TOWER = "model.visual."
PATCH_EMBEDDING = f"{TOWER}patch_embed.proj.weight"
MAPPED = ".ngram_embedding."  # in the names of tensors that are served from their files
TAIL_CHUNK = 64 << 10
MIN_ZERO_BYTES = 64  # fewer zeros may be the end of real values
# Rows of zeros may pad a vocabulary or an MLP to a round size. The names are safetensors' and GGUF's.
VOCABULARY = re.compile(r"embed_tokens|embeddings|ngram_embedding|lm_head|token_embd|^output\.")
MLP = re.compile(r"(gate|up|down)_proj|ffn_(gate|up|down)|\.w[123]\.")
MOST_PADDING = 1 / 4  # of a tensor
ROW_SLACK = 8  # bytes of zeros that may end the last real row
Progress = Callable[[float], object]  # takes the share that has been read


class Extent(NamedTuple):
    """Where a tensor lies that no trained model has as zeros."""

    name: str
    file: Path
    start: int
    end: int
    rows: int


def check_tails(extents: Iterable[Extent]) -> None:
    """Refuses a file whose closing zeros reach into one of these tensors.

    A download that reserved its space and then stopped leaves such a file. A sound one costs one small read.
    """
    last_in_file = {extent.file: extent for extent in sorted(extents, key=lambda extent: extent.end)}
    for file, last in last_in_file.items():
        size = file.stat().st_size
        zeros = last.end - _start_of_zeros(file, last.start, size)
        if zeros >= min(MIN_ZERO_BYTES, last.end - last.start) > 0 and not _is_padding(last, zeros, size):
            raise StartupError(
                f"{file} ends in zeros where {last.name} should be, as after an unfinished download or copy"
            )


def _start_of_zeros(path: Path, floor: int, end: int) -> int:
    """Gives the offset from which the bytes up to `end` are all zero. It looks no further back than `floor`."""
    with path.open("rb") as file:
        while end > floor:
            start = file.seek(max(floor, end - TAIL_CHUNK))
            chunk = file.read(end - start)
            if chunk != bytes(len(chunk)):
                return start + len(chunk.rstrip(b"\0"))
            end = start
    return floor


def _is_padding(tensor: Extent, zeros: int, file_size: int) -> bool:
    """Padding is whole rows or the end of each row, where damage begins anywhere and takes all that follows too."""
    nbytes = tensor.end - tensor.start
    row = nbytes // tensor.rows
    may_be_padded = VOCABULARY.search(tensor.name) or (MLP.search(tensor.name) and tensor.end == file_size)
    return bool(may_be_padded) and zeros <= MOST_PADDING * nbytes and (zeros < row or zeros % row < ROW_SLACK)


class WeightSource(ABC):
    """Gives each tensor once, by the name that it has in transformers' text-only model.

    A tensor that is missing, or has another shape than the one asked for, is a `StartupError`.
    """

    def __init__(self, tensors: dict[str, Any], progress: Progress) -> None:
        """Takes, by name, whatever tells the format where a tensor lies."""
        self._unread = tensors
        self._total = len(tensors)
        self._progress = progress
        self.tower: WeightSource | None = None  # has the vision tower's tensors, if that is to be loaded

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def has_prefix(self, prefix: str) -> bool:
        """Whether any unread tensor's name starts with `prefix`."""
        return any(name.startswith(prefix) for name in self._unread)

    def discard(self, prefix: str | tuple[str, ...]) -> list[str]:
        """Gives up the unread tensors whose names start with `prefix`, or one of several, and returns those names."""
        names = [name for name in self._unread if name.startswith(prefix)]
        for name in names:
            del self._unread[name]
        return names

    def kv_scales(self, at: str) -> KvScales:
        """Gives the scales that the checkpoint has for this attention layer's FP8 KV."""
        return UNSCALED

    def extents(self) -> list[Extent]:
        """Locates the unread tensors that cannot be all zeros."""
        return []

    def marks(self) -> frozenset[Mark]:
        return frozenset()

    @abstractmethod
    def inventory(self) -> dict[str, TensorInfo]:
        """Describes every unread tensor, but for those of `MAPPED` tables, which take no memory of their own."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> Tensor: ...

    @abstractmethod
    def matrix(self, name: str, *shape: int) -> Matrix:
        """Gives a matrix in its stored format."""

    def mapped(self, at: str, width: int) -> Matrix:
        """Gives a module's table of any number of rows, as views of its files. None of it is read."""
        raise StartupError(f"{at} cannot be mapped from files of this format")

    @abstractmethod
    def finish(self) -> None:
        """Raises if a tensor that matters has not been read."""

    def _mark_read(self, name: str) -> None:
        del self._unread[name]
        self._progress(1 - len(self._unread) / self._total)
