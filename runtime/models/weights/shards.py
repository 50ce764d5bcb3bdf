"""Finds a checkpoint's safetensors files, and reads single tensors out of them."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmstate.runtime.errors import StartupError, first_line

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MIN_MAPPED_BYTES = 16 << 20  # smaller tensors are copied, which is quicker than a mapping each
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}


class StoredTensor(NamedTuple):
    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    end: int

    def read(self) -> Tensor:
        """Reads the tensor. Its bytes leave the process's memory when it is dropped."""
        if self.dtype not in DTYPES:
            raise StartupError(f"{self.name} is stored as {self.dtype}, which is not supported")
        dtype, size = DTYPES[self.dtype], self.end - self.start
        if size >= MIN_MAPPED_BYTES and self.start % dtype.itemsize == 0:
            data = torch.from_file(str(self.file), shared=False, size=self.end, dtype=torch.uint8)[self.start :]
        else:
            data = torch.empty(size, dtype=torch.uint8)
            with self.file.open("rb") as file:
                file.seek(self.start)
                if file.readinto(data.numpy().data) != size:
                    raise StartupError(f"{self.file} was truncated while it was being read")
        return data.view(dtype).view(self.shape)


def shard_names(folder: Path) -> list[str]:
    """Names the files. As in transformers, a single file wins over an index, which an earlier save may have left."""
    if (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    index = folder / INDEX_FILE
    if not index.exists():
        return []
    try:
        return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is damaged: {first_line(error)}") from error


def read_header(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise StartupError(f"the shard {path} is missing")
    try:
        # The library checks the header against the file, but does not tell where tensors lie.
        with safe_open(path, "pt"), path.open("rb") as file:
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
