"""The native kernels on every stored format, and on every instruction set that this CPU has."""

import pytest
import torch

from support.matrices import STORED, int4, stored_bytes, weight_results
from warmstate.kernels.checks.selfcheck import FormatCheck, difference
from warmstate.kernels.cpu import backend
from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.formats import GGUF_BLOCKS, Format
from warmstate.kernels.formats import matrix as matrix_module
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import Activation, Experts, Routing
from warmstate.kernels.reference import Kernels

REFERENCE = Kernels(torch.device("cpu"), torch.float32)
QUANTIZED = [name for name in STORED if name not in ("DENSE", "mixed")]


@pytest.fixture(params=instruction_sets())
def isa(request):
    return request.param


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", STORED)
def test_every_format_matches_the_reference(isa, name, dtype, limit):
    """The float32 limit is too tight for quantised activations."""
    got, want = (weight_results(side, STORED[name], 29) for side in (CpuKernels(dtype, 2, isa=isa), REFERENCE))
    assert difference(got, want) < limit


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("Q4_0", 96), ("Q5_0", 32), ("Q8_0", 160), ("FP8", 138), ("NVFP4", 272), ("int4, by row", 138)],
)
def test_rows_may_end_inside_a_packed_block(isa, name, inputs):
    matrix, x = STORED[name](21, inputs), torch.randn(3, inputs)
    for dtype, limit in [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)]:
        kernels = CpuKernels(dtype, 1, isa=isa)
        assert difference([kernels.matmul(x, kernels.pack(matrix))], [x @ matrix.widened().T]) < limit


@pytest.mark.parametrize("name", QUANTIZED)
def test_packing_changes_no_weight_and_little_of_its_size(isa, name, monkeypatch):
    monkeypatch.setattr(matrix_module, "SLAB", 1)  # so that every panel is a slab of its own
    kernels, matrix = CpuKernels(torch.bfloat16, 2, isa=isa), STORED[name](256, 1024)
    weight = kernels.pack(matrix)
    back = kernels.embed(torch.arange(256, dtype=torch.int32), weight)
    assert difference([back], [matrix.widened()]) < 2e-7, "only the last bit of float32 may differ"
    assert weight.data.nbytes <= (1.14 if name == "IQ2_XS" else 1.1) * stored_bytes(matrix)
    if block := GGUF_BLOCKS.get(Format.__members__.get(name)):
        assert weight.data.nbytes == 256 * 1024 // block.inputs * block.packed_bytes


def test_every_finite_fp8_number_is_multiplied_exactly(isa):
    values = torch.arange(256, dtype=torch.uint8).masked_fill(torch.arange(256) % 128 == 127, 0)
    matrix = Matrix.fp8(values.repeat(33, 1).view(torch.float8_e4m3fn), torch.rand(33, 2))
    kernels = CpuKernels(torch.bfloat16, 1, isa=isa)
    assert torch.equal(kernels.matmul(torch.eye(256), kernels.pack(matrix)).T, matrix.widened())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", STORED)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(isa, name, dtype):
    make, kernels = STORED[name], CpuKernels(dtype, 3, isa=isa)
    x, logits = torch.randn(61, 512), torch.randn(61, 2)
    weight = kernels.pack(make(70, 512), Activation.SWIGLU)
    up, down = kernels.pack(make(2, 512, 512), Activation.SWIGLU), kernels.pack(make(2, 512, 256))

    def results(rows):
        mixed = kernels.experts(x[rows], logits[rows], Experts(up, down, Routing(2, True)), None)
        return torch.cat([kernels.matmul(x[rows], weight), mixed], dim=1)

    whole = results(slice(None))
    CpuKernels(dtype, 1, isa=isa)  # the process has one pool, which this resizes
    for size in range(1, 14):
        assert torch.equal(results(slice(size, 2 * size)), whole[size : 2 * size]), size


@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x77])
@pytest.mark.parametrize("format", [*GGUF_BLOCKS, Format.NVFP4], ids=lambda format: format.name)
def test_the_largest_codes_and_activations_overflow_no_total(isa, format, byte):
    matrix = STORED[format.name](8, 256)
    values = matrix.parts[0].values
    if format is Format.NVFP4:
        values.fill_(byte)
    else:
        codes = {Format.Q2_K: slice(16, 80), Format.Q3_K: slice(96), Format.Q6_K: slice(192)}
        codes |= dict.fromkeys([Format.Q4_K, Format.Q5_K], slice(16, None))
        codes |= dict.fromkeys([Format.Q4_1, Format.Q5_1], slice(4, None))
        values.view(8, -1, GGUF_BLOCKS[format].bytes)[..., codes.get(format, slice(2, None))] = byte
    kernels, signs = CpuKernels(torch.bfloat16, 1, isa=isa), torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]])
    for copies in 1, 6:  # many rows decode the panel first, and may add inputs to codes
        x = signs.repeat_interleave(16, dim=1).repeat(copies, 8)
        got = kernels.matmul(x, kernels.pack(matrix))
        torch.testing.assert_close(got, x @ matrix.widened().T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(isa, name, poison):
    kernels, x = CpuKernels(torch.bfloat16, 1, isa=isa), torch.randn(3, 256)
    x[1, 70], x[2, :32] = poison, 0
    assert kernels.matmul(x, kernels.pack(STORED[name](40, 256))).isfinite().sum(1).tolist() == [40, 0, 40]


@pytest.mark.parametrize("name", ["DENSE", "FP8", "Q8_0", "mixed"])
def test_int4_at_load_rounds_as_the_reference_does(isa, name):
    sides = CpuKernels(torch.bfloat16, 2, "int4", isa), Kernels(torch.device("cpu"), torch.float32, "int4")
    assert difference(*(weight_results(side, STORED[name], 5) for side in sides)) < 3e-2


def test_int4_at_load_leaves_eight_bits_to_a_sensitive_matrix():
    kernels, matrix = CpuKernels(torch.bfloat16, 1, "int4"), STORED["DENSE"](64, 256)
    bits = [8 * kernels.pack(matrix, sensitive=sensitive).data.nbytes / (64 * 256) for sensitive in (False, True)]
    assert bits == [4.75, 8.25]


@pytest.mark.parametrize("name", STORED)
def test_the_highest_logits_of_a_coarse_copy_are_made_exact(isa, name, monkeypatch):
    monkeypatch.setattr(backend, "REFINED_PANELS", 12)
    kernels, matrix = CpuKernels(torch.bfloat16, 2, isa=isa), STORED[name](1990, 256)
    x = torch.randn(5, 256)
    coarse, weight = kernels.pack_coarse(matrix), kernels.pack(matrix)
    assert 8 * coarse.data.nbytes / (1990 * 256) < 2.3
    rough, exact = kernels.matmul(x, coarse), kernels.matmul(x, weight)
    assert torch.cosine_similarity(rough, exact - exact.mean(1, keepdim=True)).min() > 0.7
    logits = rough.clone()
    kernels.refine_logits(logits, x, weight)
    is_kept = logits > -torch.inf
    assert torch.equal(logits[is_kept], exact[is_kept])
    assert is_kept.gather(1, rough.topk(3).indices).all()
    assert not is_kept.all()


def test_a_coarse_copy_is_blind_to_what_all_rows_share(isa):
    kernels, own, x = CpuKernels(torch.bfloat16, 1, isa=isa), torch.randn(500, 96), torch.randn(96)
    logits = kernels.matmul(x[None], kernels.pack_coarse(Matrix(own + 20 * torch.randn(96))))[0]
    assert torch.stack([logits, own @ x]).corrcoef()[0, 1] > 0.9
    assert 0.8 < logits.std() / (own @ x).std() < 1


@pytest.mark.parametrize("shape", [(50, 256), (3, 50, 256)])
def test_a_format_that_fails_its_check_is_widened_with_one_warning(shape):
    class Faulty(CpuKernels):
        def pack(self, matrix, *arguments):
            if matrix.parts[0].format is Format.Q5_K:
                matrix = Matrix(2 * matrix.widened())
            return super().pack(matrix, *arguments)

    warnings = []
    check = FormatCheck(Faulty(torch.bfloat16, 1), warnings.append)
    good, bad = int4(128, torch.float16, True, *shape), STORED["Q5_K"](*shape)
    assert check.usable(good, Activation.NONE) is good
    for _ in range(2):
        [part] = check.usable(bad, Activation.NONE).parts
        assert part.format is Format.DENSE and torch.equal(part.values, bad.widened())
    [warning] = warnings
    assert warning.startswith("the kernels for Q5_K failed their check (differs from the reference")
