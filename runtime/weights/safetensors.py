"""Serves a safetensors checkpoint's tensors by name, and accounts for every one."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import KvScales
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.inventory import Mark, Scheme, TensorInfo
from warmstate.runtime.weights.quantized import MatrixReader
from warmstate.runtime.weights.shards import (
    DTYPES,
    MIN_MAPPED_BYTES,
    MIN_MAPPED_FOR_SLICING,
    StoredTensor,
    find_tensor,
    map_table,
    read_header,
    shard_names,
)
from warmstate.runtime.weights.source import MAPPED, TOWER, Extent, Progress, WeightSource

NESTED_PREFIX = re.compile(r"^model\.(language_model\.)+")  # some training tools repeat it
PACKED_SUFFIX = re.compile(r"\.(qweight|weight_packed)$")  # a packed matrix goes by its plain name
MLX_PREFIX = "language_model.model."
# ModelOpt puts a layer's KV scales under its projections, and vLLM's exports under "attn".
KV_SCALE = re.compile(r"(?:\.(?:k_proj|v_proj|attn))?\.(k|v|kv)_scale$")
# Scales for activations are not needed, since we never hold those in the checkpoint's format.
ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale")
UNUSED_SUFFIXES = (".rotary_emb.inv_freq", *ACTIVATION_SCALES, ".q_scale")
TABLE_TYPES = ("F32", "F16", "BF16", "F8_E4M3")
MAY_BE_ZERO = ("ngram_heads_offsets", "bias", ".A_log", ".D", "g_idx", "qzeros", "zero_point")

Renames = Sequence[tuple[str, str]]  # part of a published tensor name, and what it is called here


class SafetensorsSource(WeightSource):
    """`wide` is the dtype for matrices of a type that has no kernels. With `is_sliced`, most are used only in part.

    Centred norms scale by 1 plus their weight, so they may be all zeros. It has the language model's tensors, or with
    `of_tower` the vision tower's.
    """

    _unread: dict[str, StoredTensor]

    def __init__(
        self,
        folder: Path,
        scheme: Scheme,
        renames: Renames,
        has_centred_norms: bool,
        progress: Progress,
        wide: torch.dtype,
        is_sliced: bool,
        of_tower: bool = False,
    ) -> None:
        tensors = _tensors_by_name(folder, renames, of_tower)
        self._kv_scales = {
            KV_SCALE.sub(r".\1", name): tensors.pop(name) for name in list(tensors) if KV_SCALE.search(name)
        }
        super().__init__(tensors, progress)
        self._matrices = MatrixReader(self._unread, self.tensor, scheme, wide)
        self._has_centred_norms = has_centred_norms
        self._min_mapped = MIN_MAPPED_FOR_SLICING if is_sliced else MIN_MAPPED_BYTES

    def kv_scales(self, at: str) -> KvScales:
        stored = (self._kv_scales.get(f"{at}.{part}") or self._kv_scales.get(f"{at}.kv") for part in "kv")
        return KvScales(*(_kv_scale(scale) if scale else 1.0 for scale in stored))

    def extents(self) -> list[Extent]:
        return [
            Extent(stored.name, stored.file, stored.start, stored.end, math.prod(stored.shape[:-1]))
            for name, stored in self._unread.items()
            if not name.endswith(MAY_BE_ZERO) and not (self._has_centred_norms and "norm" in name)
        ]

    def marks(self) -> frozenset[Mark]:
        found = {
            Mark.FP8_ROWS: any(map(self._matrices.has_as_many_rows_as_blocks, self._unread)),
            Mark.KV_SCALES: any((scale.read().float() != 1).any() for scale in self._kv_scales.values()),
        }
        return frozenset(mark for mark, applies in found.items() if applies)

    def inventory(self) -> dict[str, TensorInfo]:
        return {name: self._matrices.describe(name) for name in self._unread if MAPPED not in name}

    def shape(self, name: str) -> tuple[int, ...]:
        return find_tensor(self._unread, name).shape

    def tensor(self, name: str, *shape: int) -> Tensor:
        stored = find_tensor(self._unread, name)
        self._mark_read(name)
        if stored.shape != shape:
            raise StartupError(f"{stored.name} has shape {list(stored.shape)}, but the config implies {list(shape)}")
        return stored.read(self._min_mapped)

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self._matrices.read(name, shape)

    def mapped(self, at: str, width: int) -> Matrix:
        """The table is one tensor, or numbered shards. In FP8 they share one scale."""
        shards = itertools.takewhile(self.__contains__, (f"{at}.shard_{index}.weight" for index in itertools.count()))
        names = list(shards) or [f"{at}.weight"]
        tensors = [find_tensor(self._unread, name) for name in names]
        dtype, parts = tensors[0].dtype, []
        if dtype not in TABLE_TYPES:
            raise StartupError(f"{tensors[0].name} is stored as {dtype}; supported: {', '.join(TABLE_TYPES)}")
        for name, stored in zip(names, tensors, strict=True):
            self._mark_read(name)
            if (stored.dtype, stored.shape[1:]) != (dtype, (width,)):
                found = f"{stored.name} is {stored.dtype} {list(stored.shape)}"
                raise StartupError(f"{found}, but its table has rows of {width} {dtype}")
            if stored.start % DTYPES[dtype].itemsize:
                raise StartupError(f"{stored.name} is misaligned in {stored.file}, so it cannot be mapped")
            parts.append(map_table(stored.file, stored.start, stored.end).view(DTYPES[dtype]).view(stored.shape))
        if dtype != "F8_E4M3":
            return Matrix(*parts)
        scale_name = f"{at}.weight_scale"
        scale = self.tensor(scale_name, *[1] * len(self.shape(scale_name)))
        return Matrix.join([Matrix.fp8(part, scale) for part in parts])

    def finish(self) -> None:
        if self._unread:
            first = next(iter(self._unread.values()))
            raise StartupError(f"the checkpoint has {len(self._unread)} unknown tensors, such as {first.name}")


def _kv_scale(stored: StoredTensor) -> float:
    """Of a scale for each head, gives the largest. No head saturates then, and FP8 is as precise on smaller numbers."""
    scales = stored.read().float()
    if not scales.numel() or not (scales.isfinite() & (scales > 0)).all():
        raise StartupError(f"{stored.name} in {stored.file} is not a positive number, so FP8 KV cannot be scaled by it")
    return float(scales.max())


def _tensors_by_name(folder: Path, renames: Renames, of_tower: bool) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in shard_names(folder):
        for stored in read_header(folder / file):
            name = _plain_name(stored, renames)
            if name in tensors:
                raise StartupError(f"{stored.name} is in both {tensors[name].file} and {stored.file.name}")
            if name.startswith(TOWER) == of_tower and not name.endswith(UNUSED_SUFFIXES):
                tensors[name] = stored
    return tensors


def _plain_name(stored: StoredTensor, renames: Renames) -> str:
    if stored.name.startswith(MLX_PREFIX):
        raise StartupError(f"{stored.file} is an MLX export, which is not supported: use the original checkpoint")
    name = NESTED_PREFIX.sub("model.", stored.name).replace("model.mtp.", "mtp.", 1)
    name = PACKED_SUFFIX.sub(".weight", name)
    for published, ours in renames:
        name = name.replace(published, ours, 1)
    return name
