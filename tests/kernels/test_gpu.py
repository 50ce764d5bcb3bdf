"""What only a GPU can show: real launches, graphs, streams, fla's chunked kernel and cache sizing."""

import pytest
import torch

from support.matrices import STORED
from support.models import completion_error, token_ids
from warmstate import LLM, SamplingParams
from warmstate.kernels.checks.selfcheck import FormatCheck, check_and_repair
from warmstate.kernels.params import Activation
from warmstate.runtime.models.shapes import SHAPES
from warmstate.runtime.worker.startup import choose_kernels

pytestmark = pytest.mark.gpu
GREEDY = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)


@pytest.mark.parametrize("shape", ["qwen3.5-9b", "qwen3.5-35b-a3b", "granite-4.0-h-350m", "lfm2-350m"])
def test_the_kernels_pass_their_self_check(shape):
    kernels, missing = choose_kernels(torch.device("cuda"), torch.bfloat16, 1)
    assert not missing
    assert [check for check in check_and_repair(kernels, SHAPES[shape].kernel_cases()) if check.fault] == []


@pytest.mark.parametrize("experts", [(), (2,)])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
@pytest.mark.parametrize("name", STORED)
def test_every_stored_format_passes_its_check(name, activation, experts):
    kernels, _ = choose_kernels(torch.device("cuda"), torch.bfloat16, 1)
    FormatCheck(kernels, pytest.fail).usable(STORED[name](*experts, 100, 2048), activation)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("name", "oracle_name", "dtype", "limit"),
    [
        ("published", "published", "float32", 2e-3),
        ("fp8", "fp8_widened", "float32", 2e-3),
        ("published", "published", "bfloat16", 0.3),
    ]
    + [
        (name, name, "float32", 2e-3)
        for name in ("granite_moe", "nemotron", "lfm2_moe", "olmo", "kimi", "ling", "qwen4_mtp", "lfm3", "falcon")
    ],
)
def test_the_engine_matches_transformers_cold_and_warm(model, name, oracle_name, dtype, limit, eager):
    llm = LLM(model(name), device="cuda", dtype=dtype, cache_memory="64MiB", enforce_eager=eager, max_num_seqs=8)
    cold = llm.generate([token_ids(length) for length in (1, 17, 300)], GREEDY)
    warm = llm.generate([c.prompt_token_ids + c.token_ids + token_ids(70) for c in cold], GREEDY)
    assert all(c.cached_tokens for c in warm)
    assert max(completion_error(model(oracle_name), c) for c in cold + warm) < limit


def test_the_cache_is_sized_from_the_allowed_share_and_its_far_end_works(model):
    llm = LLM(model("published"), device="cuda", dtype="float32", gpu_memory_utilization=0.6, max_num_seqs=8)
    free, total = torch.cuda.mem_get_info()
    assert 0.4 < 1 - free / total <= 0.6
    llm._engine.scheduler.caches.device.pages._arena._free.reverse()
    assert completion_error(model("published"), llm.generate([token_ids(100)], GREEDY)[0]) < 2e-3


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_checkpoint_comes_back_to_the_gpu_from_a_lower_tier(model, tmp_path, tier):
    options = {"host_cache_memory": "64MiB"} if tier == "host" else {"host_cache_memory": 0, "disk_cache": tmp_path}
    llm, prompt = (
        LLM(model("published"), device="cuda", dtype="float32", cache_memory="64MiB", **options),
        token_ids(3000),
    )
    llm.generate([prompt], GREEDY)
    llm._engine.scheduler.caches.device.reset()
    llm._engine.worker.memory.bytes.fill_(0xFF)
    torch.cuda.synchronize()
    [fetched] = llm.generate([prompt], GREEDY)
    assert fetched.cached_tokens and completion_error(model("published"), fetched) < 2e-3
