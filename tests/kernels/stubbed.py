"""Whole models of real shapes, through Triton's real compiler on a stub driver.

It replaces Triton's driver, so it runs in a process of its own: from test_triton.py for one model, and
from `make test-cuda` for all. $CAPABILITY names the GPU.
"""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu.models import NO_DRAFTS, Bench, Model
from benchmarks.gpu.stub_driver import SHARED_MEMORY, StubDriver
from benchmarks.gpu.waits import PARAMS, steps_and_waits
from support.kernel_cases import awkward_cases
from support.matrices import STORED, weight_results
from support.stand_ins import Meter, Shapes
from warmstate import LLM
from warmstate.kernels.checks import selfcheck
from warmstate.kernels.checks.inputs import Inputs
from warmstate.kernels.cuda import choice
from warmstate.kernels.cuda.backend import CudaKernels
from warmstate.kernels.cuda.chunked import load_chunked_rule
from warmstate.kernels.cuda.ways import Way
from warmstate.kernels.formats import matrix
from warmstate.kernels.interface import FP8
from warmstate.kernels.params import (
    AttentionDims,
    ExpertDims,
    ExpertGroups,
    IndexerDims,
    KernelCase,
    LatentDims,
    SparseDims,
    StreamDims,
    WindowDims,
)
from warmstate.runtime.models.mixers.kda import KdaSpec
from warmstate.runtime.models.mixers.latent_attention import LatentAttentionSpec
from warmstate.runtime.models.shapes import CONFIGS, SHAPES
from warmstate.runtime.worker import runner, startup

CAPABILITY = int(os.environ.get("CAPABILITY", 90))
MAX_SPILLED_BYTES = 64
CHUNKED_RULE = load_chunked_rule(pytest.fail)
DRIVER = StubDriver(CAPABILITY)
MODELS = [
    Model(shape, CONFIGS[shape], stored)
    for shape in ("qwen3.5-9b", "qwen3.6-27b", "qwen3.5-35b-a3b")
    for stored in ("bf16", "fp8", "int4")
]
compared = set()  # the variants that a check has launched


class Stubbed(Shapes, CudaKernels):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__(torch.device("meta"), dtype, capability=divmod(CAPABILITY, 10))
        self.chunked_rule = CHUNKED_RULE if dtype == torch.bfloat16 else None

    def seconds(self, run, is_captured):
        """The last way of each job wins, so requests meet the ways that the self-check has not."""
        run()
        return 1 / (1 + len(self.chooser.trials))


@pytest.fixture(scope="module", autouse=True)
def without_values():
    """The checks launch all that they would, but have nothing to compare."""
    self_check = selfcheck.self_check

    def noting_variants(*arguments, **options):
        before = len(DRIVER.variants)
        failure = self_check(*arguments, **options)
        compared.update(range(before, len(DRIVER.variants)))
        return failure

    def no_difference(got, want):
        assert len(list(got)) == len(list(want))
        return 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selfcheck, "reference_for", lambda kernels: kernels)
        patch.setattr(selfcheck, "self_check", noting_variants)
        patch.setattr(selfcheck, "difference", no_difference)
        patch.setattr(Inputs, "normal", lambda self, *shape: torch.empty(shape))
        patch.setattr(choice, "_Notes", lambda key: SimpleNamespace(read=lambda name: [], write=lambda *_: None))
        patch.setattr(runner.Runner, "_probe_each", lambda *_, **__: [])
        patch.setattr(matrix, "SLAB", 1 << 30)
        patch.setattr(startup, "choose_kernels", lambda *_: (Stubbed(), None))
        patch.setattr(
            "warmstate.runtime.worker.sizing.fitting._cpu_budget", lambda config, spec, budget, memory: budget
        )
        yield


@pytest.fixture
def fresh_variants():
    """Forgets the variants in memory, so that one test's checks do not stand in for another's."""
    DRIVER.forget()
    compared.clear()
    yield
    faults = [
        f"{variant.name} {variant.constants}: spills {spilled}, shares {variant.shared_bytes}"
        for variant in DRIVER.variants
        if (spilled := variant.spilled_bytes) > MAX_SPILLED_BYTES or variant.shared_bytes > SHARED_MEMORY[CAPABILITY]
    ]
    assert not faults, "\n".join(faults)


def start(model, **options):
    sizes = {"cache_memory": "60GiB", "max_num_seqs": 256, "max_num_batched_tokens": 8192}
    return Bench(model, weights_on="meta", device="cpu", **sizes, **options)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.shape}-{model.stored}")
def test_the_self_check_meets_every_variant_and_each_fits_the_gpu(model, fresh_variants):
    bench = start(model, kv_cache_dtype="fp8" if model.stored == "int4" else "auto")
    at_start, trials = len(DRIVER.variants), bench.engine.worker.kernels.chooser.trials
    expected = {Way.PLAIN, Way.CHUNKS, Way.FLA, Way.FLASH, Way.COARSE}
    expected |= {Way.SPLIT, Way.WIDENED} if model.stored != "bf16" else set()
    expected |= {Way.SCALED_MM} if (model.stored, CAPABILITY) == ("fp8", 90) else set()
    expected |= {Way.GROUPED_MM} if (str(model), CAPABILITY) == ("qwen3.5-35b-a3b bf16", 90) else set()
    assert {trial.way for trial in trials} == expected and [trial for trial in trials if trial.fault] == []
    prefix = bench.tokens(9001)
    bench.force_drafts(0)
    bench.generate([bench.tokens(1 + 7 * row) for row in range(37)], replace(PARAMS, max_tokens=3))
    bench.generate([prefix], replace(PARAMS, max_tokens=2, prompt_logprobs=None))
    [[hit, *_]] = bench.generate([[*prefix, 0, *bench.tokens(64)]], replace(PARAMS, max_tokens=2))
    bench.generate([bench.tokens(1100)], replace(PARAMS, max_tokens=1, prompt_logprobs=1))
    bench.force_drafts(7)
    bench.generate([bench.tokens(5) for _ in range(3)], PARAMS)
    assert hit.cached_tokens > 9000 and bench.engine.scheduler.report()["drafts"]["proposed"]
    assert DRIVER.variants[at_start:] == [], "compiled after start-up"
    assert [variant[:2] for i, variant in enumerate(DRIVER.variants) if i not in compared] == [], "never compared"
    assert all(variant.kernel.metadata.enable_fp_fusion for variant in DRIVER.variants)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_families_and_formats_fit_the_gpu(dtype, fresh_variants):
    kernels, awkward = Stubbed(dtype), awkward_cases(lanes=16)
    cases = [case for shape in ("granite-4.0-h-350m", "lfm2-350m") for case in SHAPES[shape].kernel_cases()]
    cases += [case for case in SHAPES["qwen3.5-35b-a3b"].kernel_cases() if dtype == torch.float32]
    window = WindowDims(AttentionDims(16, 4, 128, 128, qk_norm=True, head_gate=True), 256)  # as in LFM3-1.7B
    cases += [KernelCase(name, window) for name in ("window_attention", "advance_windows")]
    cases += [KernelCase("attention", window.attention), awkward["gated_rms_norm"][-1]]
    cases += [*awkward["add"], *awkward["rms_norm"], awkward["matmul"][2], awkward["experts"][1]]
    assert not any(check.fault for check in selfcheck.check_and_repair(kernels, cases))
    by_row = matrix.Matrix.fp8(torch.zeros(64, 12288).to(torch.float8_e4m3fn), torch.ones(64, 1))
    weights = [kernels.pack(stored) for stored in (by_row, STORED["mixed"](80, 512), STORED["NVFP4"](64, 512))]
    kernels.choose(cases, None, has_graphs=True)
    assert weights and [trial for trial in kernels.chooser.trials if trial.fault] == []
    for name in ("mixed", "IQ4_XS", "NVFP4", "Q4_K", "Q6_K"):
        for tokens in (1, 100):
            weight_results(kernels, STORED[name], tokens)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [(torch.bfloat16,) * 2, (torch.bfloat16, FP8), (torch.float32,) * 2], ids=str
)
def test_sparse_attention_fits_the_gpu(dtype, kv_dtype, fresh_variants):
    """At the sizes of Qwen3.8-Flash-Next."""
    kernels = Stubbed(dtype)
    kernels.kv_dtype = kv_dtype
    dims = SparseDims(AttentionDims(24, 2, 256, 64, qk_norm=True, output_gate=True), IndexerDims(4, 128, 2048, 4))
    cases = [KernelCase(name, dims) for name in ("pool_and_store", "pick_groups", "sparse_attention")]
    assert [check.fault for check in selfcheck.check_and_repair(kernels, cases)] == [None] * 3


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=str)
def test_latent_attention_fits_the_gpu(kv_dtype, fresh_variants):
    kernels, spec = Stubbed(), LatentAttentionSpec(1536, LatentDims(16, 512, 64, True, True), 128, 128, 256)
    kernels.kv_dtype = kv_dtype
    assert not any(check.fault for check in selfcheck.check_and_repair(kernels, spec.kernel_cases()))
    assert {"store_latents", "attend", "matmul_by_head"} <= {variant.name for variant in DRIVER.variants}


def test_kda_and_grouped_experts_fit_the_gpu(fresh_variants):
    kernels, experts = Stubbed(), ExpertDims(512, 8, 64, 64, sigmoid=True, limited=True, groups=ExpertGroups(8, 4))
    cases = [*KdaSpec(2560, 32, 128, 4, floor=-5.0).kernel_cases(), KernelCase("experts", experts)]
    assert not any(check.fault for check in selfcheck.check_and_repair(kernels, cases))
    kernels.choose(cases, None, has_graphs=True)
    assert {(trial.way, trial.fault) for trial in kernels.chooser.trials} == {(Way.PLAIN, None), (Way.CHUNKS, None)}


def test_residual_streams_fit_the_gpu(fresh_variants):
    cases = [KernelCase(name, StreamDims(4, 2560, 320)) for name in ("write_streams", "mix_streams")]
    assert [check.fault for check in selfcheck.check_and_repair(Stubbed(), cases)] == [None] * 2


def test_adapters_kernels_fit_the_gpu(fresh_variants):
    cases = [case for case in SHAPES["qwen3.5-35b-a3b"].kernel_cases(adapted=True) if getattr(case.dims, "adapted", 0)]
    assert not any(check.fault for check in selfcheck.check_and_repair(Stubbed(), cases))
    assert {"shrink", "expand"} <= {variant.name for variant in DRIVER.variants}


def test_images_and_adapters_compile_nothing_after_start_up(model, tmp_path, monkeypatch, fresh_variants):
    from support.adapters import write_adapter  # these need packages that the other tests do not
    from support.tower import Picture, ask, words

    monkeypatch.setitem(globals(), "CHUNKED_RULE", None)  # fla's tiles are pinned for heads of real widths
    adapter = write_adapter(tmp_path, model("vision_mtp"), target_modules=["v_proj", "up_proj"])
    sizes = {"cache_memory": "1GiB", "max_model_len": 2048, "max_num_seqs": 4, "max_num_batched_tokens": 2048}
    llm = LLM(model("vision_mtp"), device="cpu", quantization="int4", enable_lora=True, max_lora_rank=4, **sizes)
    at_start = len(DRIVER.variants)
    for length in 70, 1100:
        ask(llm, [Picture(4, 4, seed=length), *words(length)])
        llm.generate([words(length)], PARAMS, lora_request=adapter.request)
    assert llm._engine.worker.info.warnings == [] and DRIVER.variants[at_start:] == []


@pytest.fixture(scope="module")
def bench():
    return start(MODELS[0].cut(4), speculative_config={"method": "mtp"})


def cost_of_a_step(bench):
    """Runs a step, and gives what it has asked of the device."""
    kernels, launches = bench.engine.worker.model.kernels, DRIVER.launches
    graphs = kernels.graph_launches
    with Meter() as meter:
        bench.step()
    return meter.operations + DRIVER.launches - launches, kernels.graph_launches - graphs, meter.peak_bytes


@pytest.mark.parametrize("drafts", [0, 3])
def test_counts_no_copy_or_launch_for_each_decoding_row(bench, drafts):
    bench.force_drafts(drafts)
    params, costs = replace(PARAMS, max_tokens=99, logit_bias={5: 1}, min_tokens=50, stop_token_ids=[8, 9]), []
    for rows in (4, 64 if drafts else 256):
        ids = bench.start_streams([bench.tokens(3) for _ in range(rows)], params)
        bench.step()
        costs.append(cost_of_a_step(bench))
        bench.abort(ids)
    (few, few_graphs, _), (many, many_graphs, peak_bytes) = costs
    assert few == many < (120 if drafts else 30)
    assert few_graphs == many_graphs == (drafts + 2 if drafts else 1)
    assert peak_bytes < 0.6 * 2**30, "sampling's peak, logits and logprobs included"


def test_counts_no_copy_or_launch_for_each_hit(bench):
    bench.restart(speculative_config=NO_DRAFTS)
    costs = []
    for rows in (2, 12):
        prompts = [bench.tokens(101) for _ in range(rows)]
        bench.generate(prompts, replace(PARAMS, max_tokens=2))
        ids = [bench.add([*prompt, 0, *bench.tokens(64)], replace(PARAMS, max_tokens=1)) for prompt in prompts]
        costs.append(cost_of_a_step(bench)[:2])
        assert bench.engine.scheduler.is_idle, ids
    assert costs[0] == costs[1] and costs[0][1] == 1


@pytest.mark.parametrize(("lengths", "drafts"), [((3,) * 200, 0), ((70, 1500), 0), ((3,) * 5, 3)])
def test_counts_one_wait_a_step(bench, lengths, drafts):
    bench.restart()
    bench.force_drafts(drafts)
    steps, waits = steps_and_waits(bench, [bench.tokens(length) for length in lengths])
    assert steps == waits > 0
