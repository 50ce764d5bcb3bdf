"""What is known of a model before its weights are read. No torch."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from warmstate.kernels.params import KernelCase, MatmulDims, Rope, RopeTable
from warmstate.runtime.models.parallel import WHOLE, Shard
from warmstate.runtime.models.residual import PlainSpec, ResidualSpec, StreamsSpec
from warmstate.runtime.models.vision.spec import VisionSpec
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.image_config import ImageConfig
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.identity import UNREAD, Identity
from warmstate.runtime.weights.inventory import NOTHING, Footprint, Mark, Scheme

if TYPE_CHECKING:
    from warmstate.runtime.models.draft_head import DraftHeadSpec
    from warmstate.runtime.models.mixers.interface import CacheField, MixerSpec, Scope


@dataclass(frozen=True)
class BlockSpec:
    """One residual step. The strings are the names of its tensors."""

    mixer: MixerSpec
    at: str
    pre_norm: str | None = None  # or what mixes the streams. Without it the mixer reads and adds to the whole residual
    post_norm: str | None = None
    input_scale: float = 1.0  # folded into a plain residual's `pre_norm`


@dataclass(frozen=True)
class Dims:
    """A model's architecture, as its family reads it from a config."""

    vocab: int
    hidden: int
    blocks: tuple[BlockSpec, ...]
    norm_eps: float
    norm_offset: float = 0.0  # norms scale by this plus their weight
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    streams: StreamsSpec | None = None  # in place of a plain residual
    renames: tuple[tuple[str, str], ...] = ()  # (part of a published tensor name, what it is called here)
    unused: tuple[str, ...] = ()  # how the names begin of tensors that a checkpoint may have, and that are not read
    possible_head: DraftHeadSpec | None = None  # the MTP head that the family's checkpoints may have
    draft_head: DraftHeadSpec | None = None  # the same, if it is to be loaded

    @property
    def residual(self) -> ResidualSpec:
        return self.streams or PlainSpec(self.hidden, self.residual_scale, self.logit_scale)

    def sliced(self, shard: Shard) -> Dims:
        """Gives the sizes of the layers that one worker runs. Raises ValueError if they do not divide."""
        blocks = tuple(replace(block, mixer=block.mixer.sliced(shard)) for block in self.blocks)
        return replace(self, blocks=blocks, draft_head=self.draft_head.sliced(shard) if self.draft_head else None)

    def cache_fields(self, scope: Scope) -> dict[CacheField, int]:
        """Gives the fields of a slot or a page in the order of their bytes, each with its number of layers."""
        fields = [field for block in self.blocks for field in block.mixer.cache_fields()]
        if self.draft_head:  # last, so that the other fields lie where they do without it
            fields += self.draft_head.cache_fields()
        return Counter(field for field in fields if field.scope == scope)

    def state_bytes(self, itemsize: int) -> int:
        """Gives the size of a slot, and so of a checkpoint."""
        return self._cache_bytes("slot", itemsize)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        return self._cache_bytes("token", itemsize)

    def body_parameters(self, active: bool) -> int:
        """Counts the weights of the blocks: those that one token uses, or all."""
        readers = 1 + sum(block.pre_norm is not None for block in self.blocks)
        return sum(block.mixer.parameters(active) for block in self.blocks) + readers * self.residual.reader_parameters

    def attention_flops(self, context: int) -> int:
        """Counts the arithmetic of one token's attention to so many before it, in all layers."""
        return sum(layers * mixer.attention_flops(context) for mixer, layers in self._attending.items())

    def kv_tokens_read(self, context: int, queries: int = 1) -> float:
        """Gives what a run of queries reads of a context's pages, in tokens. Sparse attention skips most of them."""

        def values(context: int) -> int:
            return sum(layers * mixer.kv_values_read(context, queries) for mixer, layers in self._attending.items())

        return values(context) / max(1, values(1))

    @cached_property
    def _attending(self) -> Counter[MixerSpec]:
        return Counter(block.mixer for block in self.blocks if block.mixer.query_size)

    def kernel_cases(self, adapted: bool = False) -> list[KernelCase]:
        """Lists every kernel that the model runs, once for each shape. If `adapted`, products come with deltas too."""
        cases = [
            KernelCase("embed", self.hidden),
            *self.residual.kernel_cases(is_read_whole=False),
            KernelCase("matmul", MatmulDims(self.hidden)),
            KernelCase("edit_logits", self.vocab),
            KernelCase("sample", self.vocab),
        ]
        for block in self.blocks:
            cases += block.mixer.kernel_cases()
            cases += self.residual.kernel_cases(is_read_whole=not block.pre_norm)
            if block.post_norm:
                cases.append(KernelCase("rms_norm", self.hidden))
        if self.draft_head:
            cases += self.draft_head.kernel_cases()
        fields = [*self.cache_fields("slot"), *self.cache_fields("token")]
        cases += [KernelCase("copy_slots", field.shape) for field in fields]
        if adapted:
            products = [case for case in cases if case.kernel in ("matmul", "matmul_by_head", "experts")]
            cases += [KernelCase(kernel, replace(dims, adapted=True)) for kernel, dims in products]
        return list(dict.fromkeys(cases))

    def _cache_bytes(self, scope: Scope, itemsize: int) -> int:
        return sum(layers * field.nbytes(itemsize) for field, layers in self.cache_fields(scope).items())


@dataclass(frozen=True)
class OtherTokenizer:
    """One that is used in place of the model's own, or that was converted from it."""

    name: str  # a hub name or a folder
    folder: Path
    commit: str | None  # of a hub model


@dataclass(frozen=True)
class ModelSpec:
    name: str  # a hub name, a folder or a file, as given
    folder: Path  # has the config and the tokenizer, and any safetensors
    model_type: str
    dims: Dims
    max_positions: int
    ropes: dict[Rope, RopeTable]  # each that a mixer has
    tied_embeddings: bool
    scheme: Scheme
    eos_token_ids: frozenset[int]  # the config's and the generation config's
    sampling_defaults: dict[str, float]
    gguf_parts: tuple[Path, ...] = ()
    commit: str | None = None  # of a hub model
    footprint: Footprint = NOTHING  # of the weights, without the draft head
    draft_footprint: Footprint = NOTHING
    overrides: Json | None = None  # of the config
    max_new_tokens: int | None = None  # the operator's limit on any reply
    adapter_bytes: int = 0  # set aside for adapters, in each worker
    other_tokenizer: OtherTokenizer | None = None
    identity: Identity = UNREAD
    marks: frozenset[Mark] = frozenset()  # those that the files show
    vision: VisionSpec | None = None  # None if it has no tower, or that is to stay unloaded
    weights_copy: Path | None = None  # has the safetensors in place of `folder`, if the weights can be updated

    @property
    def weights_folder(self) -> Path:
        return self.weights_copy or self.folder

    @property
    def tokenizer_folder(self) -> Path:
        return self.other_tokenizer.folder if self.other_tokenizer else self.folder

    @property
    def is_quantized(self) -> bool:
        """Whether its files are in a quantised format."""
        return bool(self.gguf_parts or self.scheme.method)

    def state_identity(self, config: EngineConfig, shard: Shard = WHOLE) -> str:
        """Hashes all that decides a checkpoint's bytes, besides its tokens and salt. Disk entries are filed by it."""
        facts = [self.identity.config, self.identity.weights, config.itemsize, config.quantization, config.block_size]
        if config.has_fp8_kv:
            facts.append("fp8 kv")
        if shard != WHOLE:
            facts += [shard.index, shard.count]
        return hashlib.sha256(json.dumps([*facts, *self.state_marks(config)]).encode()).hexdigest()

    def state_marks(self, config: EngineConfig) -> list[Mark]:
        """Lists the marks that shape this model's states under these settings. Most models have none."""
        marks = self.marks if config.has_fp8_kv else self.marks - {Mark.KV_SCALES}
        if config.quantization == "int4" and any(field.name == "ssm" for field in self.dims.cache_fields("slot")):
            marks |= {Mark.WIDE_GATES}
        return sorted(marks)

    def with_image_limit(self, config: ImageConfig) -> ModelSpec:
        """Tells sizing and the scheduler how large an image can be. With a limit of none, the tower stays unloaded."""
        if not (vision := self.vision) or not config.max_images:
            return replace(self, vision=None)
        _, most = config.pixel_range(vision.min_pixels, vision.max_pixels, vision.cell_size)
        cells = max(1, most // vision.cell_size**2)
        return replace(self, vision=replace(vision, max_cells=cells, decoded_bytes=config.decoded_bytes))

    def with_draft_head(self, head: DraftHeadSpec | None) -> ModelSpec:
        return replace(self, dims=replace(self.dims, draft_head=head))
