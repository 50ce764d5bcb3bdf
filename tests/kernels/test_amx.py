"""The `amx` kernels under a model of the instructions. On a CPU with AMX, the other native tests run them."""

import errno

import pytest
import torch
from test_windows import check_chunks

from support.amx_model import can_model_amx, modelled_amx
from support.kernel_cases import awkward_cases
from support.matrices import STORED
from warmstate.kernels.checks.selfcheck import check_and_repair, compare, difference, tolerance
from warmstate.kernels.cpu import _native
from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import Batch, BatchRow
from warmstate.kernels.params import Activation, AttentionDims, IndexerDims, KernelCase, LatentDims, SparseDims

pytestmark = pytest.mark.skipif(not can_model_amx(), reason="needs AVX-512 BF16, and no AMX")

AWKWARD = awkward_cases(lanes=16)


@pytest.fixture
def model():
    with modelled_amx() as model:
        yield model


def product(kernels, x, matrix):
    return kernels.matmul(x, kernels.pack(matrix, Activation.SWIGLU)).clone()


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", ["matmul", "matmul_by_head", "experts"])
def test_products_match_the_reference(model, name, quantization):
    kernels = CpuKernels(torch.bfloat16, 2, quantization)
    assert max(compare(kernels, case, outputs=33) for case in AWKWARD[name]) <= tolerance(kernels)
    assert (model.byte_products if quantization else model.bf16_products).value


@pytest.mark.parametrize("name", [name for name in STORED if name not in ("FP8", "mixed")])
def test_integer_products_have_the_bits_of_the_vector_ones(model, name):
    amx, vectors = (CpuKernels(torch.bfloat16, 2, "int8", isa) for isa in ("amx", "avx512_bf16"))
    x, matrix = torch.randn(41, 512), STORED[name](70, 512)
    want = product(vectors, x, matrix)
    for rows in 11, 12, 13, 17, 41:
        assert torch.equal(product(amx, x[:rows], matrix), want[:rows]), rows


@pytest.mark.parametrize(("name", "rows", "uses_amx"), [("Q4_K", 1, False), ("Q4_K", 12, True), ("Q6_K", 40, False)])
def test_integer_products_use_amx_only_where_it_pays(model, name, rows, uses_amx):
    product(CpuKernels(torch.bfloat16, 1), torch.randn(rows, 256), STORED[name](32, 256))
    assert bool(model.byte_products.value) == uses_amx


@pytest.mark.parametrize("name", ["DENSE", "FP8"])
def test_a_bf16_row_has_the_same_bits_in_any_batch_and_beside_any_neighbour(model, name):
    x, matrix = torch.randn(70, 300), STORED[name](70, 300)
    whole = product(CpuKernels(torch.bfloat16, 3), x, matrix)
    assert model.bf16_products.value
    assert difference([whole], [product(CpuKernels(torch.bfloat16, 3, isa="avx512_bf16"), x, matrix)]) < 1e-5
    for rows in 1, 2, 15, 16, 17, 32, 33:
        own = torch.cat([x[rows : 2 * rows], torch.full((rows % 2, 300), torch.nan)])
        assert torch.equal(product(CpuKernels(torch.bfloat16, 1), own, matrix)[:rows], whole[rows : 2 * rows])


@pytest.mark.parametrize("block_size", [16, 5])
@pytest.mark.parametrize(
    "dims", [AttentionDims(5, 1, 32, 0, skips_first_key=True), AttentionDims(4, 2, 96, 0, output_gate=True)]
)
def test_attention_matches_the_reference(model, dims, block_size):
    rows = [(0, 1), (0, 37), (255, 1), (250, 9), (520, 2)]
    kernels, case = CpuKernels(torch.bfloat16, 2), KernelCase("attention", dims)
    assert compare(kernels, case, rows=rows, block_size=block_size) < 1e-2
    assert model.bf16_products.value


@pytest.mark.parametrize(("shared_dim", "uses_amx"), [(32, True), (16, False)])
def test_latent_attention_matches_the_reference(model, shared_dim, uses_amx):
    case = KernelCase("latent_attention", LatentDims(3, 64, shared_dim, output_gate=True))
    for block_size in 16, 5:
        assert compare(CpuKernels(torch.bfloat16, 2), case, rows=[(0, 19), (255, 2)], block_size=block_size) < 1e-2
    assert bool(model.bf16_products.value) == uses_amx


@pytest.mark.parametrize("name", ["pick_groups", "sparse_attention"])
def test_sparse_attention_matches_the_reference(model, name):
    case = KernelCase(name, SparseDims(AttentionDims(3, 1, 32, 0), IndexerDims(4, 32, 264, 4)))
    assert compare(CpuKernels(torch.bfloat16, 2), case, rows=[(18, 12), (1100, 2)]) < 1e-2
    assert model.bf16_products.value


def test_a_querys_attention_on_amx_has_the_same_bits_in_any_chunk(model):
    q, kv = torch.randn(290, 3 * 64), torch.randn(19, 2, 1, 16, 64).bfloat16()

    def attend(start, end, threads):
        batch = Batch.of([BatchRow([0] * (end - start), start, 0, 0, range(19))], 16, torch.device("cpu"))
        return CpuKernels(torch.bfloat16, threads).attention(q[start:end], None, 0.2, kv, batch).clone()

    whole = attend(0, 290, 2)
    for start, end in (0, 1), (3, 9), (31, 33), (255, 256), (256, 257), (250, 262), (289, 290):
        assert torch.equal(attend(start, end, 1 + start % 3), whole[start:end]), (start, end)


def test_another_library_may_change_the_shapes(model):
    kernels, x, matrix = CpuKernels(torch.bfloat16, 1), torch.randn(3, 64), Matrix(torch.randn(32, 64))
    before = product(kernels, x, matrix)
    model.use_other_shapes(2, 8)
    assert torch.equal(product(kernels, x, matrix), before)


@pytest.mark.parametrize(("height", "depth", "fault"), [(2, 12, "shapes do not fit"), (17, 64, "too large")])
def test_the_model_faults_as_a_cpu_would(height, depth, fault):
    with pytest.raises(RuntimeError, match=fault), modelled_amx() as model:
        model.use_other_shapes(height, depth)


@pytest.mark.parametrize("broken", ["bf16_is_broken", "bytes_are_broken"])
def test_amx_that_fails_its_check_gives_way_to_the_next_native_set(model, broken):
    getattr(model, broken).value = True
    kernels, cases = CpuKernels(torch.bfloat16, 1), [AWKWARD["matmul"][0], AWKWARD["experts"][0]]
    matmul, experts = check_and_repair(kernels, cases)
    assert kernels.name == f"cpu ({instruction_sets()[1]})" and kernels.graph_sizes
    assert matmul.fault.startswith("differs from the reference") and matmul.fault.endswith(f"; using {kernels.name}")
    assert not experts.fault


def test_amx_is_left_out_if_the_system_refuses_it(monkeypatch):
    def refuse():
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(_native, "enable_amx", refuse)
    assert CpuKernels(torch.bfloat16, 1).name.startswith("cpu (avx512")


def test_a_sliding_window_matches_the_reference_and_has_the_same_bits_in_any_chunks(model):
    kernels = CpuKernels(torch.bfloat16, 2)
    assert compare(kernels, AWKWARD["window_attention"][-1]) <= tolerance(kernels) and model.bf16_products.value
    check_chunks(kernels, window=21)
