"""Reads a checkpoint's tensors one at a time, and accounts for every one."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from warmstate.kernels.interface import Matrix
from warmstate.runtime.errors import StartupError, first_line

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
UNUSED_PREFIXES = ("model.visual.", "mtp.")
UNUSED_SUFFIX = ".rotary_emb.inv_freq"

Progress = Callable[[float], object]


class TensorReader:
    """Names are those of a flat text-only export, whichever layout the files have."""

    def __init__(
        self, folder: Path, fp8_block: tuple[int, int] | None, progress: Progress = lambda share: None
    ) -> None:
        self._fp8_block = fp8_block
        self._progress = progress
        self._unread: dict[str, tuple[Path, str]] = {}
        if not (shards := shard_names(folder)):
            raise StartupError(f"{folder} has no {WEIGHTS_FILE} and no index of shards: only safetensors are read")
        for shard in (folder / name for name in shards):
            for stored in _tensor_names(shard):
                name = stored.replace("model.language_model.", "model.", 1)
                if name in self._unread:
                    raise StartupError(f"{stored} is in both {self._unread[name][0]} and {shard.name}")
                if not (name.startswith(UNUSED_PREFIXES) or name.endswith(UNUSED_SUFFIX)):
                    self._unread[name] = shard, stored
        self._total = len(self._unread)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        shard, stored = self._unread.pop(name)
        # A shard is mapped anew each time, so that what has been read leaves the process's memory.
        with safe_open(shard, "pt") as file:
            tensor: Tensor = file.get_tensor(stored)
        if tensor.shape != shape:
            raise StartupError(f"{stored} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        self._progress(1 - len(self._unread) / self._total)
        return tensor

    def matrix(self, name: str, *shape: int) -> Matrix:
        values = self.tensor(name, *shape)
        if values.dtype in (torch.bfloat16, torch.float16, torch.float32):
            return Matrix(values)
        if values.dtype != torch.float8_e4m3fn or not self._fp8_block:
            raise StartupError(f"{name} is stored as {values.dtype}, which is not supported")
        *experts, outputs, inputs = shape
        tall, wide = self._fp8_block
        scales = self.tensor(f"{name}_scale_inv", *experts, -(-outputs // tall), -(-inputs // wide))
        return Matrix(values, scales.float().repeat_interleave(tall, -2)[..., :outputs, :])

    def skip(self, name: str) -> None:
        self._unread.pop(name, None)

    def finish(self) -> None:
        if self._unread:
            first = next(iter(self._unread.values()))[1]
            raise StartupError(f"the checkpoint has {len(self._unread)} unknown tensors, such as {first}")


def join(parts: Sequence[Matrix], combine: Callable[[list[Tensor]], Tensor] = torch.cat) -> Matrix:
    """Puts matrices one above another or, with `torch.stack`, makes experts of them."""
    scales = [part.scales for part in parts if part.scales is not None]
    if len(scales) == len(parts):
        return Matrix(combine([part.values for part in parts]), combine(scales))
    return Matrix(combine([part.widened() for part in parts]))


def ungroup(matrix: Matrix, sizes: Sequence[int]) -> list[Matrix]:
    """Separates outputs that repeat in runs of these sizes, such as a query and a gate for each head."""

    def parts(tensor: Tensor) -> list[Tensor]:
        return [part.flatten(0, 1) for part in tensor.unflatten(0, (-1, sum(sizes))).split(list(sizes), dim=1)]

    if matrix.scales is None:
        return list(map(Matrix, parts(matrix.values)))
    return list(map(Matrix, parts(matrix.values), parts(matrix.scales)))


def shard_names(folder: Path) -> list[str]:
    """As in transformers, a single file wins over an index, which an earlier save may have left behind."""
    if (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    if not (index := folder / INDEX_FILE).exists():
        return []
    try:
        return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is damaged: {first_line(error)}") from error


def _tensor_names(shard: Path) -> list[str]:
    if not shard.is_file():
        raise StartupError(f"the shard {shard} is missing")
    try:
        with safe_open(shard, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{shard} is truncated or damaged: {first_line(error)}") from error
