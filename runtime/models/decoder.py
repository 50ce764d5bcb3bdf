"""A model and how it is loaded. The forward pass is the same for every family: embeddings, blocks, a last read.

A forward may use only kernels, views and collectives. The CPU back end refuses to capture anything else.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.deltas import Selection
from warmstate.kernels.interface import Batch
from warmstate.kernels.params import Norm, Weight
from warmstate.kernels.reference import Kernels
from warmstate.kernels.sampling import Draw
from warmstate.runtime.models.draft_head import PREFIX, DraftHead
from warmstate.runtime.models.loader import Loader
from warmstate.runtime.models.mixers.interface import CacheField, CacheTensors, Mixer
from warmstate.runtime.models.parallel.collectives import Collectives, VocabShard
from warmstate.runtime.models.residual import Reader, Residual, ResidualSpec
from warmstate.runtime.models.spec import Dims, ModelSpec
from warmstate.runtime.models.vision.spec import WITHOUT_TOWER
from warmstate.runtime.models.vision.tower import Tower, load_tower
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.source import WeightSource, check_tails

HEAD = "lm_head"


class DecoderBlock(NamedTuple):
    read: Reader
    mixer: Mixer
    post_norm: Norm | None


@dataclass
class Decoder:
    kernels: Kernels
    collectives: Collectives
    vocab: VocabShard
    embedding: Weight
    head: Weight
    residual: ResidualSpec
    blocks: list[DecoderBlock]
    read_out: Reader
    embedding_scale: float
    draft_head: DraftHead | None = None
    coarse_head: Weight | None = None  # for drafting
    selection: Selection | None = None  # if its weights take adapters: that of each token in the next forward
    tower: Tower | None = None

    def forward(self, cache: CacheTensors, batch: Batch) -> Tensor:
        """Gives every token's final hidden state. Overwrites the rows' slots and appends to their pages."""
        kernels = self.kernels
        residual = self.residual.start(kernels, self._embed(batch))
        for block in self.blocks:
            x = block.read(kernels, residual)
            residual.delta = self.collectives.all_reduce(kernels, block.mixer(kernels, x, cache, batch))
            if block.post_norm:
                kernels.rms_norm(residual.delta, block.post_norm)
        hidden = self.read_out(kernels, residual)
        if self.draft_head:
            followed = self.residual.for_draft_head(residual, hidden)
            self.draft_head.follow(kernels, self._embed(batch), followed, cache, batch)
        return hidden

    def logits(self, hidden: Tensor, adapters: Sequence[int] = ()) -> Tensor:
        """`adapters` has each hidden state's, since one may change the head."""
        if deltas := self.head.deltas:
            deltas.selection.set(adapters if deltas.factors else ())
        return self.vocab.logits(self.kernels, hidden, self.head)

    def draft(self, previous: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        """Gives the draft head's guess at each token's final hidden state, from that of the token before it."""
        assert self.draft_head, "the model has no draft head"
        return self.draft_head.guess(self.kernels, self._embed(batch), previous, cache, batch)

    def draft_logits(self, hidden: Tensor) -> Tensor:
        assert self.draft_head, "the model has no draft head"
        if deltas := self.head.deltas:
            deltas.selection.set(())
        x = self.draft_head.read_out(self.kernels, Residual(hidden))
        return self.vocab.logits(self.kernels, x, self.head, self.coarse_head)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        """Picks a token from each row. All workers take the first one's, so that rounding cannot make them diverge."""
        return self.collectives.exchange(self.kernels.sample(logits, draws))[0]

    def _embed(self, batch: Batch) -> Tensor:
        x = self.vocab.embed(self.kernels, batch.token_ids, self.embedding, self.embedding_scale)
        if batch.features is not None:
            self.kernels.call_torch(_place_features, x, batch.features, batch.is_image)
        return x


def _place_features(x: Tensor, features: Tensor, is_image: Tensor) -> None:
    torch.where(is_image[:, None] != 0, features, x, out=x)


def load_model(
    spec: ModelSpec, source: WeightSource, kernels: Kernels, warn: Callable[[str], object], collectives: Collectives
) -> Decoder:
    """Reads this worker's shard of every tensor. One that is missing, misshapen or left over is a `StartupError`.

    In the draft head it is only a warning, and the model comes without that head.
    """
    check_tails(source.extents())
    dims = spec.dims
    axes = spec.vision.rotary_axes if spec.vision else None
    load = Loader(source, kernels, warn, collectives, dims.norm_eps, dims.norm_offset, spec.ropes, axes)
    vocab = VocabShard(dims.vocab, collectives)
    draft_head = _draft_head(load, spec, warn)
    # The largest tensors go first, while there is most room for their second copy.
    embedding, head, coarse_head = _embedding_and_heads(load, spec, vocab, has_drafts=draft_head is not None)
    blocks, read_out = build_blocks(load, dims)
    source.finish()
    body = dims.residual, blocks, read_out
    model = Decoder(kernels, collectives, vocab, embedding, head, *body, dims.embedding_scale, draft_head, coarse_head)
    if spec.vision and source.tower:
        try:
            model.tower = load_tower(Loader(source.tower, kernels, warn), kernels, spec.vision)
        except StartupError as error:
            raise StartupError(f"in the vision tower, {error}; {WITHOUT_TOWER}") from error
    return model


def build_blocks(load: Loader, dims: Dims) -> tuple[list[DecoderBlock], Reader]:
    """Reads all that lies between the embedding and the output head."""
    blocks, layers = [], Counter[CacheField]()
    for block in dims.blocks:
        fields = block.mixer.cache_fields()
        [index] = {layers[field] for field in fields} or {0}  # a layer has one place in all its fields
        read = dims.residual.reader(load, block.pre_norm, block.input_scale)
        post_norm = load.norm(block.post_norm, dims.hidden) if block.post_norm else None
        blocks.append(DecoderBlock(read, block.mixer.build(load, block.at, index), post_norm))
        layers.update(fields)
    return blocks, dims.residual.last_reader(load, dims.final_norm)


def _draft_head(load: Loader, spec: ModelSpec, warn: Callable[[str], object]) -> DraftHead | None:
    if spec.dims.draft_head:
        try:
            return spec.dims.draft_head.build(load)
        except StartupError as error:
            warn(f"the MTP head is incomplete, and is left out: {error}")
    load.source.discard(PREFIX)
    return None


def _embedding_and_heads(
    load: Loader, spec: ModelSpec, vocab: VocabShard, has_drafts: bool
) -> tuple[Weight, Weight, Weight | None]:
    """Gives the embedding, the output head, and any coarse copy of that head for drafting.

    The first two are tied as in transformers: only if the config says so, and the files do not hold two that differ.
    """
    dims = spec.dims
    names = [dims.embedding, HEAD]
    if spec.tied_embeddings:
        names = [name for name in names if f"{name}.weight" in load.source] or [dims.embedding]
    tables = [vocab.own_rows(load.matrix(name, dims.vocab, dims.hidden)) for name in names]
    if spec.tied_embeddings and len(tables) == 2 and tables[0].equals(tables[1]):
        tables.pop()
    coarse = load.pack_coarse(tables[-1]) if has_drafts else None
    weights = []
    while tables:  # each stored table is let go as soon as it is packed
        weights.append(load.pack([tables.pop(0)], sensitive=True))
    return weights[0], weights[-1], coarse
