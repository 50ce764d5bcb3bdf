"""One layer of indexed sparse attention: against transformers, and the same bits however its tokens arrive."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.qwen4 import modeling_qwen4
from transformers.models.qwen4.configuration_qwen4 import Qwen4TextConfig

from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import AXES, FP8, Batch, BatchRow, Snapshot
from warmstate.kernels.params import AttentionDims, IndexerDims, RopeTable
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.draft_head import DraftHeadSpec
from warmstate.runtime.models.loader import Loader
from warmstate.runtime.models.mixers.sparse_attention import SparseAttentionSpec
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.parallel.collectives import ALONE, Collectives
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.source import WeightSource
from warmstate.runtime.worker.sizing.budget import cache_layout

HIDDEN, TOKENS, BLOCK, SLOTS = 48, 90, 8, 4
SPEC = SparseAttentionSpec(
    HIDDEN, AttentionDims(4, 2, 32, 16, qk_norm=True, output_gate=True), indexer=IndexerDims(2, 32, 24, 4)
)
HEAD_SPEC = DraftHeadSpec.like(SPEC, mlp=None).attention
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


@pytest.fixture(params=["reference", "native"])
def kernels(request):
    return CpuKernels(torch.float32, 2) if request.param == "native" else Kernels(CPU, torch.float32)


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


def test_tied_scores_go_to_the_earlier_group_as_in_transformers(theirs, expected, kernels, monkeypatch):
    """With two heads, a quarter of the scores are zero. A query that may drop only a few groups chooses among those."""
    ours = Layer(theirs, kernels).in_chunks(TOKENS)
    torch.testing.assert_close(ours, expected(), atol=1e-4, rtol=0)
    select = modeling_qwen4.select_topk_indices

    def later_wins(scores, budget):
        indices = select(scores.flip(-1), budget)
        return indices.where(indices < 0, scores.shape[-1] - 1 - indices)

    monkeypatch.setattr(modeling_qwen4, "select_topk_indices", later_wins)
    assert (ours - expected()).abs().max() > 0.1, "no tie decided anything"


@pytest.mark.parametrize(
    ("field", "lost"),
    [("kv", np.s_[:]), ("kv_index", np.s_[:]), ("kv_open_group", np.s_[..., :32]), ("kv_open_group", np.s_[..., 32:])],
    ids=["KV", "index keys", "the open group's sum", "its RoPE shifts"],
)
def test_losing_a_field_would_be_noticed(theirs, expected, kernels, field, lost):
    layer = Layer(theirs, kernels)
    layer.run(layer.row(0, 31))
    layer.cache[field][lost] = 0
    assert (layer.run(layer.row(31, TOKENS)) - expected()[31:]).abs().max() > 0.1


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("isa", instruction_sets())
def test_bits_are_the_same_across_chunks_batches_threads_hits_and_drafts(theirs, isa, kv_dtype):
    def new_layer(threads):
        kernels = CpuKernels(torch.float32, threads, None, isa)
        kernels.kv_dtype = kv_dtype
        return Layer(theirs, kernels)

    whole = new_layer(1).in_chunks(TOKENS)
    assert torch.equal(new_layer(3).in_chunks(1, 2, 7, 26, 27, 28, 29, 60, 61, TOKENS), whole)

    layer = new_layer(2)
    layer.run(layer.row(0, 60, snapshots=[Snapshot(31, 1)]))
    for name in "kv", "kv_index":  # a hit inside a group and a page, whose copy has later tokens too
        layer.cache[name][0, layer.PAGES :][:4] = layer.cache[name][0, :4]
    together = layer.run(layer.row(60, 61), layer.row(31, TOKENS, slot=1), layer.row(0, 45, slot=2))
    assert torch.equal(together, torch.cat([whole[60:61], whole[31:], whole[:45]]))

    position = 45
    for kept in 1, 3, 2, 5, 1, 6, 4, 1:
        x, cache, batch = layer.batch(layer.row(position, position + 6, slot=2, num_kept=0))
        x[kept:], batch = 9, replace(batch, state_log=[])
        assert torch.equal(layer.mixer(layer.kernels, x, cache, batch)[:kept], whole[position : position + kept])
        batch.kept_lengths[0], position = kept, position + kept
        [keep] = batch.state_log
        keep()
    layer.run(layer.row(61, position))
    assert torch.equal(*layer.cache["kv_open_group"][0, [0, 2]])


@pytest.mark.parametrize("count", [2, 4])
def test_shards_pick_the_same_groups_and_add_up(theirs, expected, kernels, count):
    shards = [Layer(theirs, kernels, collectives=Collectives(Shard(index, count))) for index in range(count)]
    torch.testing.assert_close(sum(shard.in_chunks(TOKENS) for shard in shards), expected(), atol=1e-4, rtol=0)


def test_a_page_holds_one_index_key_for_each_group_and_must_hold_whole_groups():
    dims = Dims(100, HIDDEN, (BlockSpec(SPEC, "layer"),), 1e-6)
    assert dims.kv_bytes_per_token(2) == 2 * (2 * 2 * 32 + 32 // 4)
    with pytest.raises(StartupError, match="block_size 6 must be a multiple of 4"):
        cache_layout(EngineConfig(block_size=6), dims, 1 << 20)
    with pytest.raises(ValueError, match=r"indexer_compress_ratio \(3\) must divide"):
        replace(SPEC, indexer=IndexerDims(2, 32, 24, 3))
