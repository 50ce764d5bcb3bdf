"""The Triton kernels under the interpreter. test_triton.py runs this file in a process of its own."""

import dataclasses
import functools
import inspect
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime import interpreter

from support.adapters import write_adapter
from support.drafts import force_drafts
from support.kernel_cases import awkward_cases, fp8_rounding
from support.matrices import STORED, weight_results
from support.models import completion_error, token_ids
from support.stand_ins import Lagging, Taping, cuda_libraries
from support.tower import GREEDY, Picture, ask, reply_error, words
from warmstate import LLM, SamplingParams
from warmstate.kernels.checks.inputs import DRAFTS, Inputs
from warmstate.kernels.checks.selfcheck import FP8_INPUT_TOLERANCE, TOWER_KERNELS, check_and_repair, compare, difference
from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.cuda import sparse, tiles
from warmstate.kernels.cuda.backend import CudaKernels
from warmstate.kernels.cuda.chunked import load_chunked_rule
from warmstate.kernels.cuda.ways import Way
from warmstate.kernels.formats import FOUR_BIT_FORMATS, Format
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import FP8
from warmstate.kernels.params import (
    Activation,
    AttentionDims,
    ExpertDims,
    HeadMatmulDims,
    KernelCase,
    MatmulDims,
    Recurrence,
)
from warmstate.kernels.reference import Kernels
from warmstate.kernels.sampling import Draw
from warmstate.runtime.worker import runner, startup

CPU = torch.device("cpu")
AWKWARD = awkward_cases(lanes=8)
ROWS = [[(0, 35), (21, 2), (0, 1), (70, 1)], [(130, 1), (0, 1)]]


class Interpreted(CudaKernels):
    def __init__(self, dtype=torch.float32, quantization=None, capability=(8, 0)):
        super().__init__(CPU, dtype, quantization, capability)

    def call_host(self, function):
        function()


def always(way, dtype=torch.float32, capability=(8, 0)):
    """Gives kernels that have chosen this way for every job."""
    kernels = Interpreted(dtype, capability=capability)
    kernels.ways = SimpleNamespace(get=lambda *_: way)
    return kernels


@pytest.fixture
def libraries():
    with cuda_libraries() as calls:
        yield calls


@pytest.fixture(scope="module", autouse=True)
def quick_interpreter():
    """Half of the interpreter's time goes to work that changes no result.

    It patches Triton's language anew for each call of a kernel or a helper, builds a table of types for each
    operation, and does each integer operation twice, for a check of overflow that it then ignores.
    """
    patch_language, patched, builder = interpreter._patch_lang, set(), interpreter.interpreter_builder
    numpy_type = functools.cache(interpreter._get_np_dtype)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            triton.language.tensor.__index__ = lambda x: int(x.handle.data.item())  # 3.6's fails on a newer NumPy
        return interpreter._LangPatchScope()  # with nothing to undo

    assert not builder.options.debug, "the check of overflow is no longer ignored"
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = patch_once
    interpreter._get_np_dtype = lambda type: numpy_type(triton.language.uint64 if type.scalar.is_ptr() else type.scalar)


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    """The interpreter runs programs one at a time, and each takes about as long whatever its tile."""
    for name, tile in vars(tiles).items():
        if isinstance(tile, tiles.AttentionTile):
            monkeypatch.setattr(tiles, name, tile._replace(busy_programs=8))
    monkeypatch.setattr(sparse, "MOST_SHARES", 1)
    monkeypatch.setattr(tiles, "FLOAT32_ROWS", tiles.MANY_ROWS._replace(rows=32, depth=128))


@pytest.mark.parametrize("name", sorted(AWKWARD.keys() - {"embed", "concat", "spread_streams", "silu", *TOWER_KERNELS}))
def test_a_kernel_matches_the_reference(name):
    """The interpreter's bf16 products are wrong, so float16 stands in for the narrow type."""
    options = {"block_size": 5, "outputs": 70, "snapshots": True}
    for case in AWKWARD[name]:
        assert compare(Interpreted(), case, rows=ROWS[0], **options) < 1e-4, case
        assert compare(Interpreted(torch.float16), case, rows=ROWS[1], **options) < 5e-3, case
    assert compare(Interpreted(torch.float16), AWKWARD[name][0], rows=ROWS[0], **options) < 5e-3


@pytest.mark.parametrize(
    "name", ["causal_conv", "hash_ngrams", "recurrence", "attention", "window_attention", "advance_windows"]
)
def test_rows_with_rejected_drafts_and_empty_rows(name):
    assert compare(Interpreted(), AWKWARD[name][0], rows=DRAFTS, rejects=True) < 1e-4


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_long_contexts_are_split_for_decodes_drafts_and_suffixes(capability):
    case = KernelCase("attention", AttentionDims(4, 1, 16, 0, output_gate=True, skips_first_key=True))
    rows = [(3, 1), (900, 1), (0, 0), (255, 2), (500, 6), (490, 40), (0, 17)]
    assert compare(Interpreted(torch.float16, capability=capability), case, rows=rows) < 5e-3


def test_long_contexts_of_latents_are_split_too():
    rows = [(3, 1), (600, 1), (0, 0), (300, 3), (290, 17)]
    assert compare(Interpreted(torch.float16), AWKWARD["latent_attention"][0], rows=rows) < 5e-3


@pytest.mark.parametrize("format", [Format.Q5_0, Format.FP8])
def test_each_heads_quantised_matrix_is_widened_inside_the_kernel(format):
    case = KernelCase("matmul_by_head", HeadMatmulDims(3, 45, 160))
    assert compare(Interpreted(), case, rows=DRAFTS, format=format) < 1e-4


def test_one_long_row_among_more_than_256_gets_most_of_the_programs(monkeypatch):
    kernels, plans, launch = Interpreted(torch.float16), [], CudaKernels.launch
    monkeypatch.setattr(tiles, "SHORT_ROWS", tiles.SHORT_ROWS._replace(busy_programs=64, keys=256))
    kernels.launch = lambda kernel, grid, *a, **c: (plans.append(a[0]), launch(kernels, kernel, grid, *a, **c))
    rows = [(0, 0)] * 256 + [(9, 1), (5000, 1), (100, 1)]
    assert compare(kernels, KernelCase("attention", AttentionDims(1, 1, 16, 0)), rows=rows) < 5e-3
    assert plans[0].diff().tolist()[-4:] == [0, 1, 20, 1]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_fp8_kv(capability):
    kernels = Interpreted(torch.float16, capability=capability)
    kernels.kv_dtype = FP8
    for name in ("rotate_and_store", "attention", "store_latents", "latent_attention"):
        assert compare(kernels, AWKWARD[name][0], rows=ROWS[0]) < 5e-3


@pytest.mark.parametrize("name", ["pool_and_store", "pick_groups", "sparse_attention"])
def test_sparse_attention_with_fp8_kv_rejected_drafts_and_long_contexts(name, monkeypatch):
    """The indexer's buffers fill several times, and its tokens go in two launches."""
    for constant, value in ("CANDIDATES", 16), ("MOST_SHARES", 3), ("PICKING_PROGRAMS", 6):
        monkeypatch.setattr(sparse, constant, value)
    monkeypatch.setattr(tiles, "PICKED_KEYS", tiles.PICKED_KEYS._replace(busy_programs=64))
    kernels = Interpreted(torch.float16)
    kernels.kv_dtype = FP8
    for case, rows in zip(AWKWARD[name], ([(1300, 2)], [(0, 1), (0, 0), (61, 6)]), strict=True):
        assert compare(kernels, case, rows=rows, rejects=True) < 5e-3


def test_fp8_kv_is_rounded_as_pytorch_rounds_it():
    got, want = fp8_rounding(Interpreted())
    assert torch.equal(got, want)


def test_samples_are_those_of_the_native_kernels_ties_and_all():
    torch.manual_seed(0)
    settings = [(1, 0, 1, 0), (0.7, 20, 0.8, 0), (2, 5000, 0.3, 0), (1.5, 0, 0.05, 0), (1, 300, 1, 0.1), (3, 1, 1, 0)]
    draws = [Draw(*setting, key * 2654435761 % 2**32) for key in range(6) for setting in [*settings, (0, 0, 1, 0)]]
    logits = (2 * torch.randn(len(draws), 9001)).bfloat16().float()
    logits[-14:, 40:] = -torch.inf
    assert torch.equal(Interpreted().sample(logits, draws), CpuKernels(torch.float32, 1).sample(logits, draws))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token(value):
    logits = torch.randn(2, 100)
    logits[0], logits[1, ::3] = value, value
    assert all(0 <= token < 100 for token in Interpreted().sample(logits, [Draw(1, 5, 0.5, 0, 1)] * 2))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("case", [*AWKWARD["matmul"], AWKWARD["experts"][0]], ids=lambda case: case.kernel)
def test_fp8_weights_are_widened_inside_the_kernel(case, capability):
    assert compare(Interpreted(capability=capability), case, rows=ROWS[0], outputs=70, format=Format.FP8) < 1e-4


@pytest.mark.parametrize("way", [Way.WIDENED, Way.SPLIT])
@pytest.mark.parametrize(("name", "activation"), list(zip(["FP8", "mixed", "reordered"], Activation, strict=True)))
def test_a_weight_is_widened_for_cublas_or_has_its_inputs_split(name, activation, way, monkeypatch):
    kernels, plain, matrix = always(way), Kernels(CPU, torch.float32), STORED[name](22, 1280)
    monkeypatch.delattr("warmstate.kernels.cuda.matmul.multiply")
    x = torch.randn(5, 1280)
    assert tiles.splits(tiles.FLOAT32_ROWS, 5, 22, 1280) == 3, "of ten slabs, so the last is shorter"
    got, want = (side.matmul(x, side.pack(matrix, activation)) for side in (kernels, plain))
    assert difference([got], [want]) < 1e-4


@pytest.mark.parametrize("scales", [(32, 3), (32, 1), ()], ids=["by block", "by row", "one"])
def test_scaled_mm_gets_inputs_and_scales_as_pytorch_wants_them(scales, libraries):
    kernels = always(Way.SCALED_MM, torch.float16, (9, 0))
    matrix, x = Matrix.fp8(torch.randn(32, 384).to(FP8), (1 + torch.rand(scales)) / 20), torch.randn(5, 400).half()
    x[1], x[2, :144], x[4, 99] = 0, x[2, :144] / 16, torch.nan
    weight = kernels.pack(matrix)
    assert weight.runs[0].has_row_scales == (scales != (32, 3))
    got = kernels.matmul(x[:, 16:], weight)
    assert 1e-3 < difference([got], [x[:, 16:].float() @ matrix.widened().T]) < FP8_INPUT_TOLERANCE / 2


@pytest.mark.parametrize("way", [Way.SPLIT, Way.SCALED_MM, Way.WIDENED])
def test_adapters_add_to_a_product_in_any_way(way, libraries):
    kernels, case = always(way, torch.float16, (9, 0)), KernelCase("matmul", MatmulDims(256, Activation.SWIGLU, True))
    limit = FP8_INPUT_TOLERANCE if way is Way.SCALED_MM else 5e-3
    assert compare(kernels, case, rows=DRAFTS, outputs=32, format=Format.FP8) < limit


@pytest.mark.parametrize("adapted", [False, True])
def test_grouped_mm_runs_dense_experts_unless_they_have_adapters(adapted, libraries):
    case = KernelCase("experts", ExpertDims(9, 2, 40, 24, shared=True, shared_gate=True, adapted=adapted))
    assert compare(always(Way.GROUPED_MM, torch.float16), case, rows=[(0, 3), (5, 1)]) < 5e-3  # some get no token
    assert libraries == ([] if adapted else ["grouped_mm"] * 2)


@pytest.mark.parametrize(("case", "kv_dtype"), [(0, torch.float16), (2, FP8)])
def test_long_rows_reach_flash_attention_without_their_pages_tails(case, kv_dtype, libraries, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_FLASH_TOKENS", 20)
    kernels = always(Way.FLASH, torch.float16)
    kernels.kv_dtype = kv_dtype
    assert compare(kernels, AWKWARD["attention"][case], rows=[(3, 1), (0, 21), (9, 19), (37, 20)], block_size=5) < 5e-3
    assert libraries == ["flash"] * 2


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
@pytest.mark.parametrize("case", AWKWARD["recurrence"], ids=["delta rule", "Mamba-2", "KDA", "bounded KDA"])
def test_chunks_match_the_reference_with_snapshots_inside_them(case, dtype, limit):
    rows = [(5, 2), (0, 64), (0, 0), (9, 131), (3, 1)]
    assert compare(always(Way.CHUNKS, dtype), case, rows=rows, snapshots=True, is_captured=True) < limit


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
@pytest.mark.parametrize("by_channel", [False, True])
def test_chunks_stay_exact_when_every_key_is_the_same(dtype, limit, by_channel):
    """As in a run of one token. With beta near 2 and no decay, the powers of a chunk's overlaps reach 1e30."""
    rule, results = Recurrence(torch.tensor([[-1e-4], [0.0]]), beta_scale=2.0), []
    qkv, gates = torch.cat([torch.ones(64, 32), torch.randn(64, 16)], 1), torch.full((64, 2), 3.0)
    channels = None
    if by_channel:  # KDA's beta stays below 1
        rule, gates, channels = Recurrence(rule.decay.repeat(1, 16)), gates[:, :1], torch.full((64, 16), 3.0)
    for kernels in always(Way.CHUNKS, dtype), Kernels(CPU, torch.float32):
        state, batch = torch.ones(2, 1, 16, 16), Inputs(kernels, [(1, 64)]).batch
        results.append([kernels.recurrence(qkv.to(dtype), gates, rule, state, batch, channels), state])
    assert difference(*results) < limit


@pytest.mark.parametrize("name", ["DENSE", "FP8"])
def test_drafts_get_the_best_logits_exactly_from_a_four_bit_head(name):
    kernels, matrix, x = always(Way.COARSE), STORED[name](300, 256), torch.randn(3, 256)
    head, coarse = kernels.pack(matrix, sensitive=True), kernels.pack_coarse(matrix)
    got, want = kernels.likely_logits(x, head, coarse), x @ matrix.widened().float().T
    assert difference(got.topk(5), want.topk(5)) < 1e-4 < difference([got], [want])
    assert coarse.data.nbytes == 300 * 128 and kernels.pack_coarse(STORED["Q4_K"](300, 256)) is None


@pytest.mark.parametrize("name", STORED)
def test_every_stored_format_is_widened_inside_the_kernel(name):
    kernels = Interpreted()
    got, want = (weight_results(side, STORED[name], 2, inputs=256) for side in (kernels, Kernels(CPU, torch.float32)))
    assert difference(got, want) < 1e-4


@pytest.mark.parametrize(("name", "inputs"), [("Q4_0", 96), ("NVFP4", 272), ("int4, by row", 138)])
def test_rows_of_codes_may_end_inside_a_tile(name, inputs):
    kernels, matrix, x = Interpreted(torch.float16), STORED[name](21, inputs), torch.randn(40, inputs)
    assert difference([kernels.matmul(x.half(), kernels.pack(matrix))], [x @ matrix.widened().T]) < 5e-3


@pytest.mark.parametrize("name", [format.name for format in Format if format in FOUR_BIT_FORMATS | {Format.DENSE}])
def test_four_bits_stay_four_bits_on_the_device(name):
    [run] = Interpreted(torch.float16, "int4").pack(STORED[name](8, 1024)).runs
    assert 8 * sum(tensor.nbytes for tensor in run.stored if tensor is not None) / (8 * 1024) <= (
        5.25 if name in ("Q2_K", "Q4_1") else 4.75
    )


def test_long_rows_reach_fla_and_come_back_to_their_slots(monkeypatch):
    """fla's chunked kernel cannot be interpreted, so its recurrent one stands in, behind the real entry point."""
    from fla.ops.gated_delta_rule import chunk, fused_recurrent_gated_delta_rule

    def forward(**given):
        calls.append((given["cu_seqlens"].tolist(), given["chunk_indices"].tolist()))
        shared = given.keys() & inspect.signature(fused_recurrent_gated_delta_rule).parameters
        out, final = fused_recurrent_gated_delta_rule(**{name: given[name] for name in shared})
        return None, out, None, final, *[None] * 5  # the rest is for the backward pass

    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_fwd", forward)
    kernels, calls = always(Way.FLA), []
    kernels.chunked_rule = load_chunked_rule(pytest.fail)
    delta_rule, *_ = AWKWARD["recurrence"]
    assert compare(kernels, delta_rule, rows=[(0, 64), (5, 3), (9, 70), (0, 1)]) < 1e-4
    assert compare(kernels, delta_rule, rows=[(0, 64), (5, 3)], snapshots=True) < 1e-4
    assert calls[0] == ([0, 64, 134], [[0, 0], [1, 0], [1, 1]])
    assert [bounds for bounds, _ in calls[1:]] == [[0, 1], [0, 31], [0, 32]], "one for each snapshot"


@pytest.mark.parametrize(("name", "keeps_graphs"), [("add_rms_norm", True), ("sample", True), ("causal_conv", False)])
def test_a_faulty_kernel_turns_graphs_off_only_if_its_reference_cannot_be_captured(name, keeps_graphs, caplog):
    kernels = Interpreted()
    kernels.launch = lambda *arguments, **constants: 1 / 0
    [check] = check_and_repair(kernels, AWKWARD[name][:1])
    assert check.fault.endswith("using the reference") and bool(kernels.graph_sizes) == keeps_graphs
    assert "Traceback" in caplog.text


class Graphed(Lagging, Taping, Interpreted):
    graph_sizes, mixed_graph_sizes = (1, 4), (24,)
    varies_by_size = False  # spares the check of formats its longest batch

    def choose(self, *arguments, **options):
        """The batches that are timed would take the interpreter minutes."""


@pytest.fixture
def start(monkeypatch):
    """Gives an `LLM` on interpreted kernels that run in graphs, and that the host runs ahead of."""

    def start(folder, backend=Graphed, checks_graphs=False, **options):
        monkeypatch.setattr(startup, "choose_kernels", lambda *_: (backend(), None))
        monkeypatch.setattr(startup, "check_and_repair", lambda *_, **__: [])
        if not checks_graphs:
            monkeypatch.setattr(runner.Runner, "_probe", lambda *_: [])
        sizes = {"cache_memory": "2MiB", "max_model_len": 64, "max_num_seqs": 3}
        llm = LLM(folder, device="cpu", dtype="float32", **sizes | options)
        llm._engine.worker.memory.bytes.fill_(0xFF)
        llm._engine.worker.model.kernels.graph_launches = 0
        return llm

    return start


def drafted_right_and_wrong(folder, params):
    """A prompt whose reply has both accepted and rejected drafts."""
    llm = force_drafts(LLM(folder, device="cpu", dtype="float32", cache_memory="4MiB"), lambda most: min(most, 2))
    while True:
        before, prompt = llm.cache_stats()["drafts"], token_ids(3)
        llm.generate([prompt], params)
        proposed, accepted = (llm.cache_stats()["drafts"][key] - before[key] for key in ("proposed", "accepted"))
        if proposed > accepted > 0:
            return prompt


def test_captured_drafts_that_are_taken_back_leave_the_state_that_transformers_has(model, start):
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
    prompt = drafted_right_and_wrong(model("mtp"), params)
    llm = start(model("mtp"))
    [reply] = force_drafts(llm, lambda most: min(most, 2)).generate([prompt], params)
    drafts = llm.cache_stats()["drafts"]
    assert drafts["proposed"] > drafts["accepted"] > 0
    assert llm._engine.worker.model.kernels.graph_launches > drafts["proposed"] + 2
    assert completion_error(model("mtp"), reply) < 2e-4


@pytest.mark.parametrize("name", ["fp8", "granite", "nemotron_latent", "lfm2", "olmo", "ling", "lfm3", "falcon"])
def test_captured_mixed_steps_and_decodes_match_transformers_through_a_save_and_a_restore(model, start, name):
    llm = start(model(name), speculative_config={"method": "none"})
    kernels = llm._engine.worker.model.kernels
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    cold = llm.generate([token_ids(length) for length in (17, 2, 1)], params)
    [warm] = llm.generate([cold[0].prompt_token_ids + cold[0].token_ids], params)
    assert (llm._engine.worker.info.warnings, warm.cached_tokens, kernels.graph_launches) == ([], 18, 4)
    oracle_name = "fp8_widened" if name == "fp8" else name
    assert max(completion_error(model(oracle_name), completion) for completion in [*cold, warm]) < 2e-4


def test_images_and_the_decodes_after_them_run_in_graphs_and_match_transformers(model, start):
    llm = start(model("vision"), speculative_config={"method": "none"})
    prompt, params = [*words(2), Picture(2, 4), *words(1)], dataclasses.replace(GREEDY, max_tokens=2)
    [reply] = ask(llm, prompt, params=params)
    [text] = llm.generate([token_ids(9)], dataclasses.replace(params, max_tokens=1))  # over the image's features
    assert (llm._engine.worker.info.warnings, llm._engine.worker.model.kernels.graph_launches) == ([], 3)
    assert reply_error(model("vision"), prompt, reply) < 2e-4 and completion_error(model("vision"), text) < 2e-4


def test_qwen4_drafts_in_graphs_and_matches_transformers(model, start):
    folder = model("qwen4_short")
    llm = force_drafts(start(folder), lambda most: min(most, 1))
    [reply] = llm.generate([token_ids(3)], SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True))
    assert llm._engine.worker.info.warnings == [] and llm._engine.worker.model.kernels.graph_launches > 2
    assert llm.cache_stats()["drafts"]["proposed"] and completion_error(folder, reply) < 2e-4


def test_captured_drafts_after_an_image_match_transformers(model, start):
    llm, prompt = force_drafts(start(model("vision_mtp")), lambda most: min(most, 1)), [Picture(2, 3), *words(1)]
    [reply] = ask(llm, prompt, params=dataclasses.replace(GREEDY, max_tokens=3))
    assert llm.cache_stats()["drafts"]["proposed"] and llm._engine.worker.model.kernels.graph_launches > 2
    assert reply_error(model("vision_mtp"), prompt, reply) < 2e-4


def test_captured_steps_serve_an_adapter_that_was_loaded_after_them_beside_the_base(model, start, tmp_path):
    adapter = write_adapter(tmp_path, model("llama"), target_modules=["v_proj", "up_proj"])
    llm = start(model("llama"), enable_lora=True, max_lora_rank=4, speculative_config={"method": "none"})
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    adapted, base = llm.generate([token_ids(2), token_ids(1)], params, lora_request=[adapter.request, None])
    assert (llm._engine.worker.info.warnings, llm._engine.worker.model.kernels.graph_launches) == ([], 2)
    assert adapter.error(adapted) < 2e-4 and completion_error(model("llama"), base) < 2e-4


class Sized(Graphed):
    """One of its graphs can be made wrong."""

    graph_sizes, mixed_graph_sizes, varies_by_size = (1, 2), (2, 6), True
    wrong_at = None

    def add_rms_norm(self, *arguments):
        y = super().add_rms_norm(*arguments)
        return -y if self.tape is not None and len(y) == self.wrong_at else y


@pytest.mark.parametrize("wrong_at", [None, 6])
def test_graphs_of_every_size_are_replayed_against_eager_runs(model, start, monkeypatch, wrong_at):
    monkeypatch.setattr(Sized, "wrong_at", wrong_at)
    llm = start(model("llama"), Sized, checks_graphs=True, speculative_config={"method": "none"})
    fault = "GRAPH CHECK FAILED: a graph differs from an eager run; steps with prompt tokens run eagerly"
    assert llm._engine.worker.info.warnings == ([fault] if wrong_at else [])


class Chunking(Graphed):
    mixed_graph_sizes = (80,)

    def choose(self, *arguments, **options):
        self.ways = SimpleNamespace(get=lambda *_: Way.CHUNKS)


def test_a_graph_takes_a_prompt_by_chunks_and_saves_inside_one(model, start):
    llm = start(model("granite"), Chunking, max_model_len=96, speculative_config={"method": "none"})
    params, prompt = SamplingParams(max_tokens=1, temperature=0, logprobs=0), token_ids(70)
    [cold], [warm] = llm.generate([prompt], params), llm.generate([prompt], params)
    assert (warm.cached_tokens, llm._engine.worker.model.kernels.graph_launches) == (64, 2)
    assert max(completion_error(model("granite"), reply) for reply in (cold, warm)) < 2e-4


class ReadsLengths(Graphed):
    def attention(self, q, gate, scale, kv, batch, *rest):
        if batch.max_query_length > 1:
            int(batch.context_lengths.max())  # as if to choose a grid
        return super().attention(q, gate, scale, kv, batch, *rest)


def test_a_planted_host_read_is_caught_and_costs_only_the_graphs_that_have_it(model, start):
    llm = start(model("llama"), ReadsLengths, checks_graphs=True, speculative_config={"method": "none"})
    assert llm._engine.worker.info.warnings == [
        "GRAPH CHECK FAILED: the host reads a tensor with __int__; steps with prompt tokens run eagerly"
    ]
    [reply] = llm.generate([token_ids(3)], SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True))
    assert llm._engine.worker.model.kernels.graph_launches == 1 and completion_error(model("llama"), reply) < 2e-4
