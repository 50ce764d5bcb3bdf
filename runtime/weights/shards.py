"""Finds a checkpoint's safetensors files, and reads single tensors out of them."""

import ctypes
import json
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmstate.runtime.protocol.errors import StartupError, first_line

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MIN_MAPPED_BYTES = 16 << 20  # smaller tensors are copied, which is quicker than a mapping each
MIN_MAPPED_FOR_SLICING = 256 << 10  # of a mapped tensor, only the pages that are used are read
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t


class StoredTensor(NamedTuple):
    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    end: int

    def read(self, min_mapped: int = MIN_MAPPED_BYTES) -> Tensor:
        if self.dtype not in DTYPES:
            raise StartupError(f"{self.name} is stored as {self.dtype}, which is not supported")
        return read_bytes(self.file, self.start, self.end, min_mapped).view(DTYPES[self.dtype]).view(self.shape)


def read_bytes(path: Path, start: int, end: int, min_mapped: int = MIN_MAPPED_BYTES) -> Tensor:
    """Reads a run of a file, aligned for any dtype. It leaves the process's memory when it is dropped."""
    if end - start >= min_mapped and start % 8 == 0:
        return _map(path, start, end, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MADV_NORMAL)
    data = torch.empty(end - start, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(data.numpy().data) != len(data):
            raise StartupError(f"{path} was truncated while it was being read")
    return data


def map_table(path: Path, start: int, end: int) -> Tensor:
    """Maps a run that is read here and there. It cannot be written, so it may be larger than memory."""
    return _map(path, start, end, mmap.PROT_READ, mmap.MADV_RANDOM)


def _map(path: Path, start: int, end: int, protection: int, advice: int) -> Tensor:
    """Python's mappings each hold a file open, and PyTorch's reserve memory for all that lies before `end`."""
    lead = start % mmap.PAGESIZE
    size = ctypes.c_size_t(lead + end - start)
    with path.open("rb") as file:
        if file.seek(0, os.SEEK_END) < end:
            raise StartupError(f"{path} was truncated while it was being read")
        address = _LIBC.mmap(None, size, protection, mmap.MAP_PRIVATE, file.fileno(), ctypes.c_int64(start - lead))
    if address == -1:
        raise StartupError(f"cannot map {path}: {os.strerror(ctypes.get_errno())}")
    region = (ctypes.c_ubyte * size.value).from_address(address)
    weakref.finalize(region, _LIBC.munmap, ctypes.c_void_p(address), size).atexit = False
    _LIBC.madvise(region, size, advice)
    return torch.frombuffer(region, dtype=torch.uint8)[lead:]


def find_tensor(tensors: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    if name not in tensors:
        raise StartupError(f"the checkpoint lacks the tensor {name}")
    return tensors[name]


def shard_names(folder: Path) -> list[str]:
    """Names the files that hold the weights.

    As in transformers, the single file wins over an index, which an earlier save may have left. But an index may name
    that file and add others, as compressed-tensors does for a draft head. It counts if the file lacks what they add.
    """
    files = _read_index(folder / INDEX_FILE)
    names = sorted(set(files.values()))
    if not (folder / WEIGHTS_FILE).exists():
        return names
    added = {tensor for tensor, file in files.items() if file != WEIGHTS_FILE}
    if WEIGHTS_FILE in names and added and added - {stored.name for stored in read_header(folder / WEIGHTS_FILE)}:
        return names
    return [WEIGHTS_FILE]


def _read_index(index: Path) -> dict[str, str]:
    """Gives each tensor's file."""
    if not index.exists():
        return {}
    try:
        return {tensor: str(file) for tensor, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is damaged: {first_line(error)}") from error


def read_header(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise StartupError(f"the shard {path} is missing")
    try:
        # The library checks the header against the file, but does not tell where tensors lie.
        # For PyTorch it would reserve memory for the whole file.
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} is truncated or damaged: {first_line(error)}") from error
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        tensors.append(StoredTensor(name, path, entry["dtype"], tuple(entry["shape"]), start, end))
    return tensors
