"""One layer of n-gram embeddings: against transformers, the same bits however its tokens arrive, and never loaded."""

import json
import struct
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import save, save_file
from transformers.models.qwen4_moe import modeling_qwen4_moe
from transformers.models.qwen4_moe.configuration_qwen4_moe import Qwen4MoeTextConfig

from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.interface import FP8, Batch, BatchRow, Snapshot
from warmstate.kernels.params import NgramDims
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.loader import Loader
from warmstate.runtime.models.mixers.ngram_embedding import HashConstants, NgramEmbeddingSpec
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.parallel.collectives import ALONE, Collectives
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.inventory import Footprint, Scheme
from warmstate.runtime.weights.safetensors import SafetensorsSource

EOS, TOKENS, CPU = 5, 40, torch.device("cpu")
SPEC = NgramEmbeddingSpec(NgramDims(hidden=16, streams=3, embed_dim=40, ngram_size=3, heads_per_ngram=2), 4, EOS)
TABLE = "ple.ple_embedding.ngram_embedding"
X = torch.randn(TOKENS, 48, generator=torch.Generator().manual_seed(0))
IDS = [EOS if place in (7, 20, 21, 23) else 248319 - place**3 for place in range(TOKENS)]


@pytest.fixture(scope="module")
def theirs():
    sizes = {"hidden_size": 16, "hc_count": 3, "ple_embed_dim": 40, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
    config = Qwen4MoeTextConfig(**sizes, vocab_size=248320, eos_token_id=EOS)
    layer, random = modeling_qwen4_moe.Qwen4MoeTextPLELayer(config, 0, 1), torch.Generator().manual_seed(1)
    for parameter in layer.requires_grad_(False).parameters():
        parameter.copy_(parameter.normal_(generator=random).to(FP8).float() / 2)
    return layer


@pytest.fixture
def tensors(theirs):
    """The table is in shards, as it is published."""
    named = {f"ple.{name}": value for name, value in theirs.state_dict().items()}
    shards = named.pop(f"{TABLE}.weight").bfloat16().chunk(12)
    return named | {f"{TABLE}.shard_{index}.weight": shard.clone() for index, shard in enumerate(shards)}


def open_source(folder):
    return SafetensorsSource(folder, Scheme(), (), True, lambda share: None, torch.float32, False)


class Layer:
    """Our layer, with slots that start as NaN."""

    def __init__(self, folder, tensors=None, kernels=None, spec=SPEC, collectives=ALONE):
        if tensors:
            save_file(tensors, folder / "model.safetensors")
        self.kernels, source = kernels or CpuKernels(torch.float32, 2), open_source(folder)
        self.mixer = spec.build(Loader(source, self.kernels, pytest.fail, collectives, 1e-6, 1.0), "ple", 0)
        source.finish()
        self.cache = {field.name: torch.full((1, 4, *field.shape), torch.nan) for field in spec.cache_fields()}

    def run(self, *rows, log=None):
        self.batch = replace(Batch.of(rows, TOKENS, CPU), state_log=log)
        x = torch.cat([X[row.start : row.start + len(row.token_ids)] for row in rows])
        return self.mixer(self.kernels, x, self.cache, self.batch).clone()


def row(start, end, slot=0, **options):
    return BatchRow(IDS[start:end], start, slot, start > 0, [0], **options)


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("stored", ["shards", "whole", "fp8"])
def test_it_matches_transformers(theirs, tensors, tmp_path, stored, is_native):
    shards = [name for name in tensors if "shard" in name]
    if stored == "whole":
        tensors[f"{TABLE}.weight"] = torch.cat([tensors.pop(name) for name in shards])
    if stored == "fp8":
        tensors |= {name: (2 * tensors[name]).to(FP8) for name in shards}
        tensors[f"{TABLE}.weight_scale"] = torch.tensor([0.5]).bfloat16()
    layer = Layer(tmp_path, tensors, None if is_native else Kernels(CPU, torch.float32))
    got = torch.cat([layer.run(row(*ends)) for ends in [(0, 1), (1, 8), (8, 9), (9, 22), (22, TOKENS)]])
    torch.testing.assert_close(got, theirs(X[None], torch.tensor([IDS]), None)[0], atol=1e-4, rtol=1e-4)


def test_bits_are_equal_across_chunks_batches_snapshots_and_rejected_drafts(tensors, tmp_path):
    layer, log = Layer(tmp_path, tensors), []
    whole = layer.run(row(0, TOKENS, snapshots=[Snapshot(3, 1), Snapshot(30, 2)]))
    together = layer.run(row(3, 12, slot=1), row(0, 2), row(30, 31, slot=2))
    assert together.equal(torch.cat([whole[3:12], whole[:2], whole[30:31]]))
    drafted = layer.run(row(12, 16, slot=1, num_kept=0)._replace(token_ids=[*IDS[12:14], 9, 9]), log=log)
    layer.batch.kept_lengths[0] = 2
    for kernel_call in log:
        kernel_call()
    assert torch.cat([drafted[:2], layer.run(row(14, TOKENS, slot=1))]).equal(whole[12:])


@pytest.mark.parametrize("field", SPEC.cache_fields(), ids=lambda field: field.name)
def test_losing_a_field_is_noticed(tensors, tmp_path, field):
    layer = Layer(tmp_path, tensors)
    whole = layer.run(row(0, TOKENS, snapshots=[Snapshot(30, 1)]))
    layer.cache[field.name].zero_()
    assert (layer.run(row(30, TOKENS, slot=1)) - whole[30:]).abs().max() > 0.5


def test_the_shards_outputs_add_up(tensors, tmp_path):
    whole = Layer(tmp_path, tensors).run(row(0, TOKENS))
    shards = [Layer(tmp_path, collectives=Collectives(Shard(index, 4))).run(row(0, TOKENS)) for index in range(4)]
    torch.testing.assert_close(sum(shards), whole)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{TABLE}.shard_11.weight", None, "of a table of"),
        (f"{TABLE}.shard_3.weight", torch.ones(5, 11).bfloat16(), "has rows of 10 BF16"),
        (f"{TABLE}.shard_0.weight", torch.ones(5, 10).byte(), "stored as U8"),
        ("ple.ple_embedding.layer_multipliers", torch.ones(3), "integers"),
    ],
)
def test_a_damaged_table_is_refused(theirs, tensors, tmp_path, name, value, message):
    tensors["ple.ple_embedding.ngram_heads_offsets"] = theirs.ple_embedding.ngram_heads_offsets + 60
    tensors[name] = value
    with pytest.raises(StartupError, match=message):
        Layer(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})


def test_a_table_larger_than_memory_is_neither_weighed_nor_made_resident(tensors, tmp_path):
    rows, width = 2_000_000_000, 10  # 80 GB, as a hole in the file
    content = save({name: tensor for name, tensor in tensors.items() if "ple_embedding" not in name})
    start = 8 + struct.unpack_from("<Q", content)[0]
    ends = [len(content) - start, len(content) - start + 4 * rows * width]
    table = {f"{TABLE}.weight": {"dtype": "F32", "shape": [rows, width], "data_offsets": ends}}
    header = json.dumps(json.loads(content[8:start]) | table).encode().ljust(4088)
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header + content[start:])
        file.truncate(4096 + ends[1])
    assert Footprint.of(open_source(tmp_path).inventory().values()).nbytes(4) < 1 << 20
    constants = HashConstants((3, 5 << 30, 7 << 40), (rows // 4 - 1,) * 4, tuple(range(0, rows, rows // 4)))
    layer = Layer(tmp_path, spec=replace(SPEC, constants=constants))
    assert not layer.run(row(0, TOKENS)).any()
    [mapping] = [mapping for mapping in psutil.Process().memory_maps() if mapping.path == str(path)]
    assert mapping.size > 4 * rows * width and mapping.rss < 4 << 20
