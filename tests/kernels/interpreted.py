"""The Triton kernels under the interpreter. test_triton.py runs this file in a process of its own."""

import inspect

import pytest
import torch

from support.drafts import force_drafts
from support.kernel_cases import awkward_cases
from support.matrices import STORED, weight_results
from support.models import completion_error, token_ids
from warmstate import LLM, SamplingParams
from warmstate.kernels.cases.inputs import DRAFTS
from warmstate.kernels.cuda import backend
from warmstate.kernels.cuda.backend import CudaKernels
from warmstate.kernels.cuda.chunked import load_chunked_rule
from warmstate.kernels.formats import FOUR_BIT_FORMATS, Format
from warmstate.kernels.reference import Kernels
from warmstate.kernels.selfcheck import check_and_repair, compare, difference
from warmstate.runtime.worker import startup
from warmstate.runtime.worker.runner import Runner

CPU = torch.device("cpu")
AWKWARD = awkward_cases(lanes=8)
ROWS = [[(0, 35), (21, 2), (0, 1), (70, 1)], [(130, 1), (0, 1)]]


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    monkeypatch.setattr(backend, "MAX_SPLITS", 4)  # the interpreter runs programs one at a time


@pytest.mark.parametrize("name", sorted(AWKWARD.keys() - {"embed", "sample", "concat"}))
def test_a_kernel_matches_the_reference(name):
    """The interpreter's bf16 products are wrong, so float16 stands in for the narrow type."""
    options = {"block_size": 5, "outputs": 70, "snapshots": True}
    for case in AWKWARD[name]:
        assert compare(CudaKernels(CPU, torch.float32), case, rows=ROWS[0], **options) < 1e-4, case
        assert compare(CudaKernels(CPU, torch.float16), case, rows=ROWS[1], **options) < 5e-3, case
    assert compare(CudaKernels(CPU, torch.float16), AWKWARD[name][0], rows=ROWS[0], **options) < 5e-3


@pytest.mark.parametrize("name", ["causal_conv", "recurrence", "attention"])
def test_rows_with_rejected_drafts_and_empty_rows(name):
    assert compare(CudaKernels(CPU, torch.float32), AWKWARD[name][0], rows=DRAFTS, rejects=True) < 1e-4


def test_attention_with_no_split(monkeypatch):
    monkeypatch.setattr(backend, "MAX_SPLITS", 1)
    for case in AWKWARD["attention"][:2]:
        assert compare(CudaKernels(CPU, torch.float32), case, rows=ROWS[0]) < 1e-4


@pytest.mark.parametrize("case", [*AWKWARD["matmul"], AWKWARD["experts"][0]], ids=lambda case: case.kernel)
def test_fp8_weights_are_widened_inside_the_kernel(case):
    kernels = CudaKernels(CPU, torch.float32)
    kernels.keeps_fp8 = True
    for rows in ROWS:
        assert compare(kernels, case, rows=rows, outputs=70, format=Format.FP8) < 1e-4


@pytest.mark.parametrize("name", STORED)
def test_every_stored_format_is_widened_inside_the_kernel(name):
    kernels = CudaKernels(CPU, torch.float32)
    kernels.keeps_fp8 = True
    got, want = (weight_results(side, STORED[name], 2, inputs=256) for side in (kernels, Kernels(CPU, torch.float32)))
    assert difference(got, want) < 1e-4


@pytest.mark.parametrize(("name", "inputs"), [("Q4_0", 96), ("NVFP4", 272), ("int4, by row", 138)])
def test_rows_of_codes_may_end_inside_a_tile(name, inputs):
    kernels, matrix, x = CudaKernels(CPU, torch.float16), STORED[name](21, inputs), torch.randn(40, inputs)
    assert difference([kernels.matmul(x.half(), kernels.pack(matrix))], [x @ matrix.widened().T]) < 5e-3


@pytest.mark.parametrize("name", [format.name for format in Format if format in FOUR_BIT_FORMATS | {Format.DENSE}])
def test_four_bits_stay_four_bits_on_the_device(name):
    [run] = CudaKernels(CPU, torch.float16, "int4").pack(STORED[name](8, 1024)).runs
    assert 8 * sum(tensor.nbytes for tensor in run.stored if tensor is not None) / (8 * 1024) <= 4.75


def test_long_rows_reach_fla_and_come_back_to_their_slots(monkeypatch):
    """fla's chunked kernel cannot be interpreted, so its recurrent one stands in, behind the real entry point."""
    from fla.ops.gated_delta_rule import chunk, fused_recurrent_gated_delta_rule

    def forward(**given):
        calls.append((given["cu_seqlens"].tolist(), given["chunk_indices"].tolist()))
        shared = given.keys() & inspect.signature(fused_recurrent_gated_delta_rule).parameters
        out, final = fused_recurrent_gated_delta_rule(**{name: given[name] for name in shared})
        return None, out, None, final, *[None] * 5  # the rest is for the backward pass

    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_fwd", forward)
    kernels, calls = CudaKernels(CPU, torch.float32), []
    kernels.chunked_rule = load_chunked_rule()
    delta_rule, mamba = AWKWARD["recurrence"]
    assert compare(kernels, delta_rule, rows=[(0, 64), (5, 3), (9, 70), (0, 1)]) < 1e-4
    assert compare(kernels, delta_rule, rows=[(0, 64), (5, 3)], snapshots=True) < 1e-4
    assert compare(kernels, mamba, rows=[(0, 64)]) < 1e-4
    assert calls[0] == ([0, 64, 134], [[0, 0], [1, 0], [1, 1]])
    assert [bounds for bounds, _ in calls[1:]] == [[0, 1], [0, 31], [0, 32]], "one for each snapshot, none for Mamba-2"


def test_the_recurrent_kernel_stands_by_for_a_chunked_one_that_fails():
    kernels = CudaKernels(CPU, torch.float32)
    kernels.chunked_rule = lambda *arguments, **options: 1 / 0
    [check] = check_and_repair(kernels, AWKWARD["recurrence"][:1])
    assert check.fault.endswith("using the recurrent kernel for prefill") and kernels.graph_sizes


@pytest.fixture
def on_triton(monkeypatch):
    """Makes `LLM` run on the interpreted kernels."""
    kernels = CudaKernels(CPU, torch.float32)
    kernels.keeps_fp8 = True
    monkeypatch.setattr(startup, "choose_kernels", lambda *_: (kernels, None))
    monkeypatch.setattr(startup, "check_and_repair", lambda *_, **__: [])
    monkeypatch.setattr(Runner, "_check_replay", lambda self: None)  # nothing is recorded without a GPU
    monkeypatch.setattr(backend, "MAX_SPLITS", 1)


def test_drafts_that_are_taken_back_leave_the_state_that_transformers_has(model, on_triton):
    llm = LLM(model("mtp"), device="cpu", dtype="float32", cache_memory="2MiB", max_model_len=64)
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
    [reply] = force_drafts(llm, lambda most: min(most, 2)).generate([token_ids(3)], params)
    drafts = llm.cache_stats()["drafts"]
    assert drafts["proposed"] > drafts["accepted"] > 0
    assert completion_error(model("mtp"), reply) < 2e-4


@pytest.mark.parametrize("name", ["fp8", "granite", "nemotron_latent", "lfm2", "olmo"])
def test_the_engine_matches_transformers_through_a_save_a_restore_and_a_padded_batch(model, on_triton, name):
    oracle_name = "fp8_widened" if name == "fp8" else name
    llm = LLM(model(name), device="cpu", dtype="float32", cache_memory="2MiB", max_model_len=64)
    memory = llm._engine.worker.memory
    memory.bytes.fill_(0xFF)
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    cold = llm.generate([token_ids(length) for length in (17, 2, 1)], params)
    assert memory.tensors["conv"][:, memory.padding_row.slot].isfinite().all(), "three rows were padded to four"
    [warm] = llm.generate([cold[0].prompt_token_ids + cold[0].token_ids], params)
    assert warm.cached_tokens == 18
    assert max(completion_error(model(oracle_name), completion) for completion in [*cold, warm]) < 2e-4
