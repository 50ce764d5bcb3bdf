"""Models that are split among workers, which are threads here."""

import random
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants
from test_quantized_checkpoints import FORMATS, quantize

from benchmarks.synthetic import TINY, write_model
from support import gguf_files
from support.models import completion_error, token_ids, write_with_head
from support.shards import SplitLLM
from warmstate import LLM, SamplingParams, StartupError
from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.reference import CaptureError
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.models.parallel.degrees import check_degree, check_gpus
from warmstate.runtime.worker.runner import Kind

GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
EXACT = 2e-4
FOUR_WAY = TINY | {"vocab_size": 1001, "linear_num_key_heads": 4}  # it has two KV heads


def worst_error(llm, folder):
    cold = llm.generate([token_ids(length) for length in (1, 40)], GREEDY)
    warm = llm.generate([c.prompt_token_ids + c.token_ids + token_ids(5) for c in cold], GREEDY)
    assert warm[1].cached_tokens >= 32
    return max(completion_error(folder, completion) for completion in cold + warm)


@pytest.mark.parametrize(
    "name",
    [
        "moe",
        "next",
        "granite_moe",
        "nemotron_latent",
        "lfm2_moe",
        "olmo",
        "qwen4",
        "qwen4_moe",
        "kimi",
        "ling",
        "lfm3",
        "falcon",
        "falcon_norm",
        "falcon_norm_first",
    ],
)
def test_every_mixer_matches_transformers_cold_and_warm(model, name):
    llm = SplitLLM(model(name), 2)
    assert llm.group.info.warnings == []
    assert all(worker._runner.graphs[Kind.DECODE] for worker in llm.group.workers)
    assert worst_error(llm, model(name)) < EXACT


def test_four_workers_repeat_kv_heads_and_no_batch_or_draft_changes_a_bit(tmp_path):
    """Each worker's planner wants other drafts, and the vocabulary does not divide."""
    llm = SplitLLM(write_with_head(tmp_path, FOUR_WAY), 4, max_num_batched_tokens=24)
    assert llm.group.info.warnings == []
    prompts = [[*token_ids(length), 0, 1000] for length in (3, 50, 31)]
    params = SamplingParams(max_tokens=12, temperature=0.3, seed=1, logprobs=2, ignore_eos=True)
    for worker in llm.group.workers:
        worker.drafter.planner.plan = lambda offers: [0] * len(offers)
    assert completion_error(tmp_path, llm.generate(prompts[:1], GREEDY)[0]) < EXACT
    alone = [llm.generate([prompt], params, cache_salt="alone")[0] for prompt in prompts]
    for seed, worker in enumerate(llm.group.workers):
        rng = random.Random(seed)
        worker.drafter.planner.plan = lambda offers, rng=rng: [rng.randint(0, len(o.chances)) for o in offers]
    assert llm.generate(prompts, params) == alone
    assert [replace(hit, cached_tokens=0) for hit in llm.generate(prompts, params)] == alone
    assert llm.cache_stats()["drafts"]["accepted"]


def test_if_one_worker_cannot_capture_none_does(model, monkeypatch):
    capture, unlucky = CpuKernels.capture, {}

    def fail_in_one(kernels, run):
        if unlucky.setdefault("kernels", kernels) is kernels:
            raise CaptureError("made up")
        return capture(kernels, run)

    monkeypatch.setattr(CpuKernels, "capture", fail_in_one)
    llm = SplitLLM(model(), 2)
    assert llm.group.info.warnings == ["GRAPH CHECK FAILED: made up; steps with drafts and decodes run eagerly"]
    assert not any(worker._runner.graphs[Kind.DECODE] for worker in llm.group.workers)
    assert worst_error(llm, model()) < EXACT


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_that_are_rounded_at_load_score_as_when_whole(tmp_path, quantization):
    folder, prompt = write_with_head(tmp_path, TINY | {"intermediate_size": 256, "head_dim": 32}), token_ids(30)

    def scores(degree):
        llm = SplitLLM(folder, degree, dtype="bfloat16", quantization=quantization)
        assert llm.group.info.warnings == []
        [reply] = llm.generate([prompt], replace(GREEDY, prompt_logprobs=0))
        return [score.logprob for score in reply.prompt_logprobs]

    assert scores(2) == pytest.approx(scores(1), abs=0.1)


def test_a_gguf_file_splits_with_its_reordered_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setitem(gguf_files.CONFIGS, "qwen35", gguf_files.DENSE | {"intermediate_size": 192})
    file = gguf_files.write_gguf(tmp_path, "qwen35", Type.Q4_0)
    assert check_degree(open_model(str(file)), 2) == (1, 2)
    assert worst_error(SplitLLM(file, 2), tmp_path) < EXACT


def test_a_gguf_files_experts_are_split(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setitem(gguf_files.CONFIGS, "qwen35moe", gguf_files.MOE | {"shared_expert_intermediate_size": 64})
    file = gguf_files.write_gguf(tmp_path, "qwen35moe", Type.Q4_1, joined=False)
    assert worst_error(SplitLLM(file, 2), tmp_path) < EXACT


def test_the_tiers_hold_slices_and_each_degree_keeps_its_own_entries(model, tmp_path):
    def start(degree, **options):
        llm = SplitLLM(model(), degree, disk_cache=tmp_path, **options)
        llm._engine.scheduler.caches.tiers.speeds.record = lambda *measurement: None  # so every fetch pays
        return llm

    def cached(llm):
        llm._engine.scheduler.caches.device.reset()
        [reply] = llm.generate([prompt], GREEDY)
        assert completion_error(model(), reply) < EXACT
        return reply.cached_tokens

    prompt, split, whole = token_ids(200), start(2, host_cache_memory="4MiB"), start(1)
    assert [cached(whole), cached(split), cached(split)] == [0, 0, 192]
    assert split.cache_stats()["moves"]["host"]["fetches"] == 1
    assert split.cache_stats()["free_bytes"] > 4 << 20  # both workers' bytes count
    restarted = start(2)
    assert cached(restarted) == 192
    restarted.reset_cache()
    assert [cached(restarted), cached(whole)] == [0, 192]


def complaint(folder, degree):
    with pytest.raises(StartupError) as error:
        check_degree(open_model(str(folder)), degree)
    return str(error.value)


def test_a_degree_that_cannot_work_is_refused_with_those_that_can(model, tmp_path):
    assert complaint(model(), 3).endswith("3 would not divide the heads and MLPs; it can be 1 or 2")
    original = write_model(tmp_path / "original", FOUR_WAY | {"intermediate_size": 192})
    config, packer, _ = FORMATS["awq"]
    packed, *_ = quantize(original, tmp_path, config, lambda tensors: {"model.layers.2.mlp.down_proj": packer})
    assert complaint(original, 8).endswith("it can be 1, 2 or 4")
    assert complaint(packed, 8).endswith("it can be 1 or 2")
    assert complaint(packed, 4).endswith("4 would cut through blocks of the quantised weights; it can be 1 or 2")
    with pytest.raises(StartupError, match=r"2 x 4 workers need a GPU each, and this host has 6; .* can be 1 or 2$"):
        check_gpus(6, 2, 4, (1, 2, 4, 8))
    with pytest.raises(StartupError, match="warmstate serve"):
        LLM(model(), tensor_parallel_size=2)


def test_graphs_that_give_other_results_than_an_eager_run_are_dropped(model, monkeypatch):
    capture = CpuKernels.capture

    def doubling(kernels, run):
        launch = capture(kernels, run)
        return lambda: 2 * launch()

    monkeypatch.setattr(CpuKernels, "capture", doubling)
    llm = SplitLLM(model(), 2)
    assert llm.group.info.warnings[0].startswith("GRAPH CHECK FAILED: a graph differs from an eager run")
    assert not any(worker._runner.graphs[Kind.DECODE] for worker in llm.group.workers)
    assert worst_error(llm, model()) < EXACT
