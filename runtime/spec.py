"""What is known of a model before its weights are read."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from warmstate.kernels.dims import Dims


@dataclass(frozen=True)
class ModelSpec:
    name: str  # a hub name or a folder, as given
    folder: Path
    model_type: str
    dims: Dims
    is_linear: tuple[bool, ...]  # for each layer
    max_positions: int
    norm_eps: float
    rotary_frequencies: tuple[float, ...]
    rotary_scale: float
    tied_embeddings: bool
    fp8_block: tuple[int, int] | None
    eos_token_ids: frozenset[int]  # the config's and the generation config's
    sampling_defaults: dict[str, float]

    @cached_property
    def identity(self) -> str:
        """The root of every prefix's name. It leaves out the folder, so that a disk cache survives a move."""
        return hashlib.sha256((self.folder / "config.json").read_bytes()).hexdigest()

    @property
    def parameters(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return self.dims.body_parameters(active=False) + tables * self.dims.vocab * self.dims.hidden
