"""--kv-cache-dtype fp8."""

import shutil

import pytest
import torch
from transformers import DynamicCache

from support.kernel_cases import awkward_cases, fp8_rounding
from support.models import completion_error, edit_tensors, oracle, token_ids
from warmstate import LLM, SamplingParams, StartupError
from warmstate.kernels.checks.selfcheck import compare
from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.interface import FP8
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.protocol.config import EngineConfig

GREEDY = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)


def engine(folder, **options):
    llm = LLM(folder, **{"device": "cpu", "dtype": "float32", "cache_memory": "8MiB", "max_model_len": 1024} | options)
    llm._engine.worker.memory.bytes.fill_(0xFF)
    return llm


@pytest.mark.parametrize("isa", instruction_sets())
def test_the_native_kernels_round_as_pytorch_does_and_match_the_reference(isa):
    kernels = CpuKernels(torch.float32, 2, isa=isa)
    kernels.kv_dtype = FP8
    assert torch.equal(*fp8_rounding(kernels))
    cases = awkward_cases(lanes=16)
    names = "rotate_and_store", "attention", "store_latents", "latent_attention"
    assert max(compare(kernels, case) for name in names for case in cases[name]) < 1e-4


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(keys.to(FP8).float(), values.to(FP8).float(), *arguments, **options)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("name", ["dense", "llama", "ling"])
def test_it_matches_transformers_with_a_cache_that_rounds_cold_and_warm(model, name):
    llm, theirs = engine(model(name), kv_cache_dtype="fp8"), oracle(model(name))
    [cold] = llm.generate([token_ids(40)], GREEDY)
    [warm] = llm.generate([cold.prompt_token_ids + cold.token_ids + token_ids(5)], GREEDY)
    assert warm.cached_tokens == 47
    for reply in (cold, warm):
        ids = torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])
        rows = theirs(ids, past_key_values=RoundingCache(config=theirs.config)).logits[0, -8:].log_softmax(-1)
        error = (rows[range(8), reply.token_ids] - torch.tensor([score.logprob for score in reply.logprobs])).abs()
        assert error.max() < completion_error(model(name), reply) / 10 < 0.05


class ScalingCache(DynamicCache):
    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, depth, *arguments, **options):
        pairs = zip((keys, values), self.scales[depth], strict=True)
        keys, values = ((x / scale).clamp(-448, 448).to(FP8).float() * scale for x, scale in pairs)
        return super().update(keys, values, depth, *arguments, **options)


def with_kv_scales(original, folder, scales, names=("k_scale", "v_scale")):
    stored = {
        f"model.layers.{depth}.self_attn.{name}": torch.tensor(scale)
        for depth, pair in scales.items()
        for name, scale in zip(names, pair, strict=False)
    }
    return edit_tensors(shutil.copytree(original, folder), lambda tensors: tensors | stored)


APART, SHARED = {1: (0.011, 0.023), 3: (0.017, 0.013)}, {1: (0.011, 0.011), 3: (0.017, 0.017)}
BY_HEAD = {depth: [[[[scale / 3]], [[scale]]] for scale in pair] for depth, pair in APART.items()}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    ("names", "stored", "meant"),
    [
        (("k_scale", "v_scale"), APART, APART),
        (("k_proj.k_scale", "v_proj.v_scale"), APART, APART),
        (("kv_scale",), SHARED, SHARED),
        (("k_scale", "v_scale"), BY_HEAD, APART),
    ],
)
def test_stored_scales_are_used_as_by_a_cache_that_scales_in_transformers(model, tmp_path, names, stored, meant):
    folder, theirs = with_kv_scales(model(), tmp_path / "model", stored, names), oracle(model())
    [reply] = engine(folder, kv_cache_dtype="fp8").generate([token_ids(40)], GREEDY)
    ids = torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])
    rows = theirs(ids, past_key_values=ScalingCache(theirs.config, meant)).logits[0, -8:].log_softmax(-1)
    error = (rows[range(8), reply.token_ids] - torch.tensor([score.logprob for score in reply.logprobs])).abs()
    assert error.max() < completion_error(model(), reply) / 10 < 0.05


def test_stored_scales_count_only_with_fp8_kv_and_unless_they_are_one(model, tmp_path):
    scaled, ones = (
        with_kv_scales(model(), tmp_path / "a", APART),
        with_kv_scales(model(), tmp_path / "b", {1: (1.0, 1.0)}),
    )
    prompt = token_ids(20)
    assert (
        engine(scaled).generate([prompt], GREEDY)[0].logprobs == engine(model()).generate([prompt], GREEDY)[0].logprobs
    )
    marks = [
        open_model(str(folder)).state_marks(EngineConfig(kv_cache_dtype=kv))
        for folder in (scaled, ones)
        for kv in ("fp8", "auto")
    ]
    assert marks == [["kv scales"], [], [], []]


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf])
def test_a_stored_scale_that_cannot_divide_is_named(model, tmp_path, scale):
    with pytest.raises(StartupError, match=r"1.self_attn.v_scale in .*model.safetensors is not a positive number"):
        engine(with_kv_scales(model(), tmp_path / "model", {1: (1.0, scale)}), kv_cache_dtype="fp8")


def test_a_token_takes_half_the_bytes_of_bf16(model):
    narrow, wide = (engine(model("mtp"), dtype="auto", kv_cache_dtype=kv) for kv in ("fp8_e4m3", "auto"))
    layouts = [llm._engine.worker.info.capacity.layout for llm in (narrow, wide)]
    assert 2 * layouts[0].kv_bytes_per_token == layouts[1].kv_bytes_per_token
    assert layouts[0].state_bytes == layouts[1].state_bytes


def test_a_disk_cache_is_shared_only_with_the_same_kv_type(model, tmp_path):
    prompt, replies = token_ids(900), []
    for kv_cache_dtype in ("fp8", "auto", "fp8_e4m3"):
        llm = engine(model(), disk_cache=tmp_path, kv_cache_dtype=kv_cache_dtype)
        llm._engine.scheduler.caches.tiers.speeds.seconds_per_token = 1
        replies += llm.generate([prompt], GREEDY)
    assert [reply.cached_tokens for reply in replies] == [0, 0, 896]
    assert replies[0].logprobs == replies[2].logprobs != replies[1].logprobs


def test_another_type_is_refused():
    with pytest.raises(StartupError, match="kv_cache_dtype is 'int3'; it can be auto, fp8, fp8_e4m3"):
        LLM("never opened", kv_cache_dtype="int3")
