"""One layer of indexed sparse attention: against transformers, and the same bits however its tokens arrive."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.qwen4 import modeling_qwen4
from transformers.models.qwen4.configuration_qwen4 import Qwen4TextConfig

from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import AXES, Batch, BatchRow
from warmstate.kernels.params import AttentionDims, IndexerDims
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.loader import Loader
from warmstate.runtime.models.mixers.interface import RopeTable
from warmstate.runtime.models.mixers.sparse_attention import SparseAttentionSpec
from warmstate.runtime.models.parallel.collectives import ALONE
from warmstate.runtime.weights.source import WeightSource

HIDDEN, TOKENS, BLOCK, SLOTS = 48, 90, 8, 4
SPEC = SparseAttentionSpec(
    HIDDEN, AttentionDims(4, 2, 32, 16, qk_norm=True, output_gate=True), indexer=IndexerDims(2, 32, 24, 4)
)
HEAD_SPEC = replace(SPEC, dims=replace(SPEC.dims, skips_first_key=True), field_name="draft_kv")
X = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0))
# An image of 5 by 5 tokens from position 10 on, and text after it.
SHIFTS = np.zeros((TOKENS, AXES), np.int32)
SHIFTS[10:35] = [(-cell, cell // 5 - cell, cell % 5 - cell) for cell in range(25)]
SHIFTS[35:] = -20
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def theirs():
    """Gives transformers' layer and its RoPE."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    config = Qwen4TextConfig(
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        rope_parameters=rope,
        indexer_n_heads=2,
        indexer_head_dim=32,
        indexer_budget=24,
        attn_implementation="eager",
    )
    layer, random = modeling_qwen4.Qwen4TextAttention(config, 0), torch.Generator().manual_seed(1)
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(std=0.2, generator=random)
    return layer, modeling_qwen4.Qwen4TextRotaryEmbedding(config)


@pytest.fixture
def expected(theirs, monkeypatch):
    """Runs transformers from a token on. Its plain `topk` leaves ties to chance, so it takes its stable way."""
    layer, rotary = theirs
    stable = partial(modeling_qwen4.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4, "select_topk_indices", stable)

    def run(first=0):
        positions = (torch.arange(TOKENS)[:, None] + torch.from_numpy(SHIFTS)).T[:, None, first:]
        return layer(X[None, first:], rotary(X, positions), torch.arange(TOKENS - first + 1)[None])[0][0]

    return run


class Weights(WeightSource):
    def __init__(self, module):
        super().__init__({f"layer.{name}": value for name, value in module.state_dict().items()}, lambda share: None)

    def tensor(self, name, *shape):
        return self._unread[name].view(shape)

    def matrix(self, name, *shape):
        return Matrix(self.tensor(name, *shape))

    inventory = shape = finish = None


class Layer:
    """Our layer with a cache that starts as NaN. Sequence `n` has slot `n` and pages of its own."""

    PAGES = -(-TOKENS // BLOCK)

    def __init__(self, theirs, kernels, spec=SPEC, collectives=ALONE):
        layer, rotary = theirs
        ropes, axes = {spec.rope: RopeTable(rotary.inv_freq.tolist())}, [0, 1, 2, 0, 1, 2, 0, 1]
        load = Loader(Weights(layer), kernels, pytest.fail, collectives, 1e-6, 1.0, ropes, lambda pairs: axes)
        self.kernels, self.mixer, self.cache = kernels, spec.build(load, "layer", 0), {}
        for field in spec.sliced(collectives.shard).cache_fields():
            *heads, width = field.shape
            paged = SLOTS * self.PAGES, *heads, BLOCK // field.group_size, width
            shape, dtype = ((SLOTS, width), torch.float32) if field.scope == "slot" else (paged, kernels.kv_dtype)
            self.cache[field.name] = torch.full((1, *shape), torch.nan).to(dtype)

    def row(self, start, end, slot=0, **options):
        pages = range(slot * self.PAGES, (slot + 1) * self.PAGES)
        row = BatchRow([0] * (end - start), start, slot, start > 0, pages, rotary_shifts=SHIFTS[start:end])
        return row._replace(image_tokens=[(0, X[:0])], **options)

    def batch(self, *rows):
        x = torch.cat([X[row.start : row.start + len(row.token_ids)] for row in rows])
        return x, self.cache, Batch.of(rows, BLOCK, CPU)

    def run(self, *rows):
        return self.mixer(self.kernels, *self.batch(*rows)).clone()

    def in_chunks(self, *ends):
        return torch.cat([self.run(self.row(start, end)) for start, end in zip((0, *ends), ends, strict=False)])


@pytest.fixture(params=["reference"])
def kernels(request):
    return Kernels(CPU, torch.float32)


def test_it_matches_transformers_through_an_image(theirs, expected, kernels):
    torch.testing.assert_close(Layer(theirs, kernels).in_chunks(13, 14, 15, 50, TOKENS), expected(), atol=1e-4, rtol=0)


def test_a_draft_heads_groups_start_at_its_second_token(theirs, expected, kernels):
    layer, guesses = Layer(theirs, kernels, HEAD_SPEC), []
    layer.mixer.store(kernels, *layer.batch(layer.row(0, 30)))
    for position in range(30, TOKENS):
        before = layer.cache["draft_kv_open_group"][0, 0].clone()
        guesses.append(layer.run(layer.row(position, position + 1)))
        assert torch.equal(layer.cache["draft_kv_open_group"][0, 0], before), "a guess changed the slot"
        layer.mixer.store(kernels, *layer.batch(layer.row(position, position + 1)))
    torch.testing.assert_close(torch.cat(guesses), expected(first=1)[29:], atol=1e-4, rtol=0)
