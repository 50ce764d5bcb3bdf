"""Serves a safetensors checkpoint's tensors by name, and accounts for every one."""

import re

import torch
from torch import Tensor

from warmstate.kernels.params import Matrix
from warmstate.runtime.errors import StartupError
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.weights.shards import WEIGHTS_FILE, StoredTensor, read_header, shard_names
from warmstate.runtime.models.weights.source import Progress, WeightSource

NESTED_PREFIX = re.compile(r"^model\.(language_model\.)+")  # some training tools repeat it
MLX_PREFIX = "language_model.model."
UNUSED_PREFIXES = ("model.visual.",)
UNUSED_SUFFIX = ".rotary_emb.inv_freq"


class SafetensorsSource(WeightSource):
    """Reads every header at once, so making one also finds a missing or truncated file."""

    def __init__(self, spec: ModelSpec, progress: Progress = lambda share: None) -> None:
        self._fp8_block = spec.fp8_block
        self._renames = spec.dims.renames
        self._progress = progress
        self._unread: dict[str, StoredTensor] = {}
        files = shard_names(spec.folder)
        if not files:
            raise StartupError(f"{spec.folder} has no {WEIGHTS_FILE} and no index of shards: only safetensors are read")
        for file in files:
            for stored in read_header(spec.folder / file):
                self._add(stored)
        self._total = len(self._unread)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._unread)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def tensor(self, name: str, *shape: int) -> Tensor:
        stored = self._find(name)
        del self._unread[name]
        if stored.shape != shape:
            raise StartupError(f"{stored.name} has shape {list(stored.shape)}, but the config implies {list(shape)}")
        self._progress(1 - len(self._unread) / self._total)
        return stored.read()

    def matrix(self, name: str, *shape: int) -> Matrix:
        values = self.tensor(name, *shape)
        if values.dtype != torch.float8_e4m3fn:
            return Matrix(values)
        if not self._fp8_block:
            raise StartupError(f"{name} is stored as FP8, but the config gives no block size for it")
        *experts, outputs, inputs = shape
        tall, wide = self._fp8_block
        scales = self.tensor(f"{name}_scale_inv", *experts, -(-outputs // tall), -(-inputs // wide))
        return Matrix(values, scales.float().repeat_interleave(tall, -2)[..., :outputs, :])

    def discard(self, prefix: str) -> list[str]:
        names = [name for name in self._unread if name.startswith(prefix)]
        for name in names:
            del self._unread[name]
        return names

    def finish(self) -> None:
        if self._unread:
            first = next(iter(self._unread.values()))
            raise StartupError(f"the checkpoint has {len(self._unread)} unknown tensors, such as {first.name}")

    def _find(self, name: str) -> StoredTensor:
        if name not in self._unread:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        return self._unread[name]

    def _add(self, stored: StoredTensor) -> None:
        if stored.name.startswith(MLX_PREFIX):
            raise StartupError(f"{stored.file} is an MLX export, which is not supported: use the original checkpoint")
        name = NESTED_PREFIX.sub("model.", stored.name).replace("model.mtp.", "mtp.", 1)
        for published, ours in self._renames:
            name = name.replace(published, ours, 1)
        if name.startswith(UNUSED_PREFIXES) or name.endswith(UNUSED_SUFFIX):
            return
        if name in self._unread:
            raise StartupError(f"{stored.name} is in both {self._unread[name].file} and {stored.file.name}")
        self._unread[name] = stored
