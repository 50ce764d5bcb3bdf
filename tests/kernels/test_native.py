"""Each native kernel against the reference, on every instruction set that this CPU has."""

from dataclasses import replace

import pytest
import torch

from warmstate.kernels.cases import Cases
from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.dims import Dims, ExpertDims, LinearDims
from warmstate.kernels.interface import Draw, Matrix
from warmstate.kernels.reference import Kernels
from warmstate.kernels.selfcheck import check_and_repair, compare, tolerance

AWKWARD = Dims(1003, 203, 77, 6, 2, 48, 12, 1, 3, LinearDims(2, 6, 24, 80, taps=3), ExpertDims(7, 3, 45, False))
OTHER = Dims(17, 64, 4100, 5, 1, 16, 16, 1, 3, LinearDims(1, 1, 128, 128), ExpertDims(2, 2, 1))
PLAIN = replace(AWKWARD, linear=None, experts=None, kv_heads=6)
ROWS = [[(0, 1)], [(0, 2), (1, 1), (1, 2), (255, 1), (256, 1), (700, 1)], [(0, 13), (31, 33)], [(3, 131)]]
PRECISIONS = {"float32": (torch.float32, False), "bf16": (torch.bfloat16, False), "int8": (torch.bfloat16, True)}


@pytest.fixture(params=instruction_sets())
def isa(request):
    return request.param


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", Cases.names(AWKWARD))
def test_a_kernel_matches_the_reference_at_awkward_sizes(isa, precision, name):
    dtype, int8 = PRECISIONS[precision]
    kernels = CpuKernels(dtype, 3, int8, isa)
    for dims, block_size, outputs in ((AWKWARD, 16, 33), (OTHER, 5, 1), (PLAIN, 32, 64)):
        for rows in ROWS if name in Cases.names(dims) else ():
            # One output, or one expert column, leaves nothing to measure a rounding error against.
            if precision == "float32" or not (dims is OTHER and name in ("linear", "experts")):
                assert compare(kernels, name, dims, rows=rows, block_size=block_size, outputs=outputs) <= tolerance(
                    kernels
                )


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 5, 7, 12, 13, 25, 200])
def test_products_of_small_integers_are_exact(isa, int8, rows):
    """So sums are in float32 or wider, and no tolerance hides a dropped term."""
    x, w = torch.randint(-127, 128, (rows, 1000)).float(), torch.randint(-127, 128, (70, 1000)).float()
    x[:, ::64] = w[:, ::64] = 127  # makes every group's scale 1
    kernels = CpuKernels(torch.bfloat16, 2, int8, isa)
    assert torch.equal(kernels.linear(x, kernels.pack(Matrix(w))), (x.double() @ w.double().T).float())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(isa, precision, poison):
    dtype, int8 = PRECISIONS[precision]
    kernels, x = CpuKernels(dtype, 1, int8, isa), torch.randn(3, 100)
    x[1, 70] = poison
    assert kernels.linear(x, kernels.pack(Matrix(torch.randn(40, 100)))).isfinite().sum(1).tolist() == [40, 0, 40]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((1, 0, 1, 0), [0.4, 0.3, 0.2, 0.1]),
        ((0.5, 0, 1, 0), [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ((1, 3, 1, 0), [4 / 9, 3 / 9, 2 / 9, 0]),
        ((1, 0, 0.65, 0), [4 / 7, 3 / 7, 0, 0]),
        ((1, 3, 0.75, 0), [4 / 7, 3 / 7, 0, 0]),
        ((1, 0, 1, 0.4), [4 / 9, 3 / 9, 2 / 9, 0]),
    ],
)
def test_sampling_follows_the_distribution(native, settings, shares):
    kernels = CpuKernels(torch.float32, 2) if native else Kernels(torch.device("cpu"), torch.float32)
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1, 0]).log().repeat(20_000, 1)
    counts = kernels.sample(logits, [Draw(*settings, key * 2654435761 % 2**32) for key in range(20_000)]).bincount(
        minlength=5
    )
    assert (counts / 20_000).tolist() == pytest.approx([*shares, 0], abs=0.012)
    assert (counts > 0).tolist() == [share > 0 for share in [*shares, 0]]


def test_the_self_check_replaces_wrong_and_crashing_kernels():
    class Faulty(CpuKernels):
        def attention(self, *arguments):
            return super().attention(*arguments) * 1.01

        def embed(self, *arguments):
            raise RuntimeError("no such instruction")

    kernels = Faulty(torch.float32, 1)
    faults = {name: fault for name, fault in check_and_repair(kernels, AWKWARD) if fault}
    assert faults == {
        "embed": "RuntimeError: no such instruction; using the reference",
        "attention": "differs from the reference by 1.0e-02; using the reference",
    }
    assert kernels.graph_sizes == ()
    assert max(compare(kernels, name, AWKWARD) for name in Cases.names(AWKWARD)) < 1e-4
