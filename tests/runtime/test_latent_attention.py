"""One layer of latent attention, against transformers' own."""

import functools
import itertools

import pytest
import torch
import transformers
from transformers.models.bailing_hybrid import modeling_bailing_hybrid as ling
from transformers.models.kimi_linear import modeling_kimi_linear as kimi

from warmstate.kernels.checks.inputs import random_matrix
from warmstate.kernels.checks.selfcheck import difference
from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.formats import Format
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import FP8, Batch, BatchRow
from warmstate.kernels.params import LatentDims, Rope, RopeTable
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.loader import Loader
from warmstate.runtime.models.mixers.latent_attention import FIELD, LatentAttentionSpec
from warmstate.runtime.models.parallel import WHOLE, Shard
from warmstate.runtime.models.parallel.collectives import Collectives
from warmstate.runtime.weights.source import WeightSource

CPU = torch.device("cpu")
HIDDEN, HEADS, RANK, SHARED, KEY, VALUE = 80, 4, 96, 32, 64, 48
TOKENS, BLOCK = 300, 16  # more than one split of the keys
X = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0))
VARIANTS = [("kimi", None), ("ling", None), ("ling", 24)]


class Tensors(WeightSource):
    inventory = shape = finish = None

    def tensor(self, name, *shape):
        return self.matrix(name, *shape).widened()

    def matrix(self, name, *shape):
        stored = self._unread.pop(name)
        assert tuple(stored.shape) == shape
        return stored if isinstance(stored, Matrix) else Matrix(stored)


class Oracle:
    def __init__(self, family, query_rank):
        fields = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
        fields |= {"kv_lora_rank": RANK, "qk_rope_head_dim": SHARED, "qk_nope_head_dim": KEY, "v_head_dim": VALUE}
        fields |= {"q_lora_rank": query_rank, "attn_implementation": "eager"}
        self.options, self.frequencies = {}, []
        if family == "kimi":
            self.module = kimi.KimiLinearAttention(transformers.KimiLinearConfig(**fields), 0)
        else:
            config = transformers.BailingHybridConfig(**fields, rope_theta=1000)
            self.module, rope = ling.BailingHybridAttention(config, 0), ling.BailingHybridRotaryEmbedding(config)
            self.options["position_embeddings"] = rope(X, torch.arange(TOKENS)[None])
            self.frequencies = rope.inv_freq.tolist()
        random = torch.Generator().manual_seed(1)
        for parameter in self.module.requires_grad_(False).parameters():
            noise = torch.randn(parameter.shape, generator=random)
            parameter.copy_(noise / parameter.shape[1] ** 0.5 if parameter.dim() == 2 else 1 + noise / 4)
        self.module.kv_a_proj_with_mqa.weight[:RANK] /= 500  # so that the norm's epsilon shows
        dims = LatentDims(HEADS, RANK, SHARED, rope=family == "ling", output_gate=family == "ling")
        self.spec = LatentAttentionSpec(HIDDEN, dims, KEY, VALUE, query_rank)

    def output(self):
        mask = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)
        return self.module(X[None], attention_mask=mask, **self.options)[0][0]

    def tensors(self):
        return self.module.state_dict(prefix="at.")


oracle_for = functools.cache(Oracle)


class Layer:
    def __init__(self, kernels, oracle, tensors=None, shard=WHOLE):
        source = Tensors(tensors or oracle.tensors(), None)
        ropes = {Rope(SHARED): RopeTable(oracle.frequencies)}
        load = Loader(source, kernels, pytest.fail, Collectives(shard), 1e-5, ropes=ropes)
        self.kernels, self.mixer = kernels, oracle.spec.build(load, "at", 0)
        assert not source.has_prefix("at.")
        [field] = oracle.spec.cache_fields()
        self.pages = torch.full((1, 40, BLOCK, *field.shape), torch.nan).to(kernels.kv_dtype)

    def run(self, *spans):
        """Each span of X is a row, with pages of its own."""
        rows = [
            BatchRow([0] * (end - start), start, 0, 0, range(39 - i, -1, -2)) for i, (start, end) in enumerate(spans)
        ]
        x = torch.cat([X[start:end] for start, end in spans])
        return self.mixer(self.kernels, x, {FIELD: self.pages}, Batch.of(rows, BLOCK, CPU)).clone()


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_prompt_and_then_decodes_match_transformers(variant):
    oracle = oracle_for(*variant)
    for kernels in Kernels(CPU, torch.float32), CpuKernels(torch.float32, 2):
        layer = Layer(kernels, oracle)
        got = torch.cat([layer.run(span) for span in [(0, 70), (70, 298), (298, 299), (299, 300)]])
        assert difference([got], [oracle.output()]) < 1e-5


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_spec_counts_the_weights(variant):
    oracle = oracle_for(*variant)
    assert oracle.spec.parameters(True) == sum(t.numel() for t in oracle.tensors().values() if t.dim() == 2)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_shards_add_up(variant):
    oracle, kernels = oracle_for(*variant), CpuKernels(torch.float32, 1)
    got = sum(Layer(kernels, oracle, shard=Shard(index, 2)).run((0, TOKENS)) for index in range(2))
    assert difference([got], [oracle.output()]) < 1e-5


@pytest.mark.parametrize("shards", [1, 2])
def test_quantised_halves_as_gguf_stores_them(shards):
    oracle, random = Oracle("ling", None), torch.Generator().manual_seed(2)
    keys = random_matrix(Format.Q5_0, (HEADS, RANK, KEY), random)
    values = random_matrix(Format.Q8_0, (HEADS, VALUE, RANK), random)
    oracle.module.kv_b_proj.weight.copy_(torch.cat([keys.widened().mT, values.widened()], dim=1).flatten(0, 1))
    tensors = oracle.tensors() | {"at.k_b_proj.weight": keys, "at.v_b_proj.weight": values}
    del tensors["at.kv_b_proj.weight"]
    for dtype, limit in (torch.float32, 1e-5), (torch.bfloat16, 3e-2):
        layers = [Layer(CpuKernels(dtype, 1), oracle, dict(tensors), Shard(i, shards)) for i in range(shards)]
        assert difference([sum(layer.run((0, TOKENS)) for layer in layers)], [oracle.output()]) < limit


@pytest.mark.parametrize("family", ["kimi", "ling"])
@pytest.mark.parametrize("part", [slice(RANK), slice(RANK, None)], ids=["latent", "shared key"])
def test_losing_either_part_of_a_page_is_noticed(family, part):
    layer = Layer(CpuKernels(torch.float32, 1), oracle_for(family, None))
    layer.run((0, 2 * BLOCK))
    want = layer.run((2 * BLOCK, 2 * BLOCK + 1))
    layer.pages[0, 39, :, part] = 0
    assert difference([layer.run((2 * BLOCK, 2 * BLOCK + 1))], [want]) > 0.1


@pytest.mark.parametrize(
    ("dtype", "quantization", "kv_dtype"),
    [(torch.float32, None, torch.float32), (torch.bfloat16, None, torch.bfloat16), (torch.bfloat16, "int8", FP8)],
)
def test_bits_do_not_depend_on_chunks_batches_or_threads(dtype, quantization, kv_dtype):
    def layer_on(threads):
        kernels = CpuKernels(dtype, threads, quantization)
        kernels.kv_dtype = kv_dtype
        return Layer(kernels, oracle)

    oracle = oracle_for("ling", 24)
    want, layer = layer_on(1).run((0, TOKENS)), layer_on(3)
    assert difference([want], [oracle.output()]) < 0.1
    ends = [0, 1, 14, 255, 256, 257, 262, 299, 300]
    for i, span in enumerate(itertools.pairwise(ends)):
        got = layer.run(span, (i, i + 1))
        assert torch.equal(got, torch.cat([want[slice(*span)], want[i : i + 1]])), span
