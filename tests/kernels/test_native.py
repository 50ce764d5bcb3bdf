"""Each native kernel against the reference, on every instruction set that this CPU has."""

import itertools
from dataclasses import replace
from random import Random

import pytest
import torch

from support.kernel_cases import awkward_cases
from warmstate.kernels.checks.cases import CASES
from warmstate.kernels.checks.inputs import DRAFTS, Inputs
from warmstate.kernels.checks.selfcheck import ATTENTION_KERNELS, STATE_KERNELS, check_and_repair, compare, tolerance
from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import Batch, BatchRow, Snapshot
from warmstate.kernels.params import (
    AttentionDims,
    Conv,
    ConvDims,
    ExpertDims,
    Groups,
    KernelCase,
    MatmulDims,
    Recurrence,
    RecurrenceDims,
)
from warmstate.kernels.reference import Kernels
from warmstate.kernels.sampling import Draw

CPU = torch.device("cpu")
AWKWARD = awkward_cases(lanes=16)
EXTREME = [
    KernelCase("matmul", MatmulDims(4100)),
    KernelCase("experts", ExpertDims(2, 2, 64, 1)),
    KernelCase("experts", ExpertDims(7, 3, 64, 45, renormalize=False, sigmoid=True)),
    KernelCase("attention", AttentionDims(5, 1, 16, 16)),
    KernelCase("causal_conv", ConvDims(1040, 8)),
    KernelCase("recurrence", RecurrenceDims(1, 1, 128, 128)),
    KernelCase("recurrence", RecurrenceDims(1, 1, 128, 128, channel_decay=True)),
    KernelCase("recurrence", RecurrenceDims(1, 2, 128, 80, delta_rule=False)),
    KernelCase("sample", 17),
]
ROWS = [[(0, 1)], [(0, 2), (1, 1), (1, 2), (255, 1), (256, 1), (700, 1)], [(0, 13), (31, 33)], [(3, 131)]]
PRECISIONS = {"float32": (torch.float32, None), "bf16": (torch.bfloat16, None), "int8": (torch.bfloat16, "int8")}


@pytest.fixture(params=instruction_sets())
def isa(request):
    return request.param


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_the_reference_at_awkward_sizes(isa, precision, name):
    dtype, quantization = PRECISIONS[precision]
    kernels = CpuKernels(dtype, 3, quantization, isa)
    for case in AWKWARD[name]:
        for rows, block_size in zip(ROWS, (16, 5, 32, 16), strict=True):
            error = compare(kernels, case, rows=rows, block_size=block_size, outputs=33, snapshots=True)
            assert error <= tolerance(kernels), case


@pytest.mark.parametrize("name", [*STATE_KERNELS, *ATTENTION_KERNELS])
def test_rows_with_rejected_drafts_and_empty_rows(isa, name):
    for case in AWKWARD[name]:
        assert compare(CpuKernels(torch.float32, 3, isa=isa), case, rows=DRAFTS, rejects=True) < 1e-4, case


@pytest.mark.parametrize("name", ["causal_conv", "recurrence"])
def test_keeping_drafts_afterwards_gives_the_state_of_keeping_them_at_once(isa, name):
    kernels, rows = CpuKernels(torch.bfloat16, 3, isa=isa), (*DRAFTS, (0, 4))
    for case in AWKWARD[name]:
        at_once, later = (Inputs(kernels, rows, rejects=True) for _ in range(2))
        _, expected = CASES[name](at_once, case.dims)()
        later.batch = replace(later.batch, state_log=[])
        later.batch.kept_lengths.zero_()
        _, state = later.batch.run_logged(CASES[name](later, case.dims))
        assert not torch.equal(state.nan_to_num(), expected.nan_to_num())
        later.batch.kept_lengths.copy_(at_once.batch.kept_lengths)
        [keep] = later.batch.state_log
        assert keep() is None and torch.equal(state.nan_to_num(), expected.nan_to_num()), case


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(8, 2, 256), (9, 3, 64), (2, 2, 48), (5, 1, 16)])
def test_a_querys_attention_has_the_same_bits_in_any_chunk(isa, dtype, heads, kv_heads, width):
    length, pages = 800, list(range(50))
    q, gate = torch.randn(2, length, heads * width)
    kv = torch.randn(len(pages), 2, kv_heads, 16, width).to(dtype)

    def attend(start, end, threads):
        batch = Batch.of([BatchRow([0] * (end - start), start, 0, 0, pages)], 16, CPU)
        kernels = CpuKernels(torch.bfloat16, threads, None, isa)
        return kernels.attention(q[start:end], gate[start:end], 0.2, kv, batch).clone()

    whole = attend(0, length, 2)
    chunks = [(0, 1), (3, 9), (255, 256), (256, 257), (253, 259), (500, 570), (510, 514), (799, 800), (793, 800)]
    for threads, (start, end) in enumerate(chunks):
        assert torch.equal(attend(start, end, 1 + threads % 3), whole[start:end]), (start, end)


@pytest.mark.parametrize("block_size", [16, 5])
def test_rows_that_share_pages_have_the_bits_that_each_has_alone(isa, block_size):
    random, fresh = Random(block_size), itertools.count()
    trunks, rows = [[next(fresh) for _ in range(900 // block_size)] for _ in range(2)], []
    for new in random.choices([0, 1, 1, 1, 3, 5, 20], k=40):
        shared = random.choice(trunks)[: random.choice([0, 255, 256, 520, 900, 900, 900]) // block_size]
        own = random.choice([0, 1, 40, 300])
        trunks.append(pages := shared + [next(fresh) for _ in range(-(-(own + new) // block_size))])
        rows.append(BatchRow([0] * new, len(shared) * block_size + own, 0, 0, pages))
    kernels, kv = CpuKernels(torch.bfloat16, 3, None, isa), torch.randn(next(fresh), 2, 2, block_size, 32).bfloat16()
    lengths = [len(row.token_ids) for row in rows]
    q, gate = torch.randn(2, sum(lengths), 8 * 32)
    together = kernels.attention(q, gate, 0.2, kv, Batch.of(rows, block_size, CPU)).split(lengths)
    for row, own_q, own_gate, y in zip(rows, q.split(lengths), gate.split(lengths), together, strict=True):
        if len(y):
            assert torch.equal(kernels.attention(own_q, own_gate, 0.2, kv, Batch.of([row], block_size, CPU)), y)


@pytest.mark.parametrize("name", [*STATE_KERNELS, *ATTENTION_KERNELS, "matmul"])
def test_many_threads_get_smaller_pieces_and_give_the_same_bits(isa, name):
    def results(threads, case):
        inputs = Inputs(CpuKernels(torch.bfloat16, threads, None, isa), snapshots=True)
        return [result.nan_to_num() for result in CASES[name](inputs, case.dims)()]

    for case in AWKWARD[name]:
        alone = results(1, case)
        for threads in 3, 6, 24:
            assert all(map(torch.equal, alone, results(threads, case))), (case, threads)


def test_a_long_contexts_groups_are_picked_in_waves(isa):
    kernels, groups = CpuKernels(torch.bfloat16, 1, None, isa), Groups(4, 512, 1)
    inputs = Inputs(kernels, [(2040, 20), (100_000, 30)])
    q, keys = inputs.contiguous(4 * 16).round(), inputs.index_keys(16, groups)
    got, want = (side.pick_groups(q, groups, keys, inputs.batch) for side in (kernels, Kernels(CPU, torch.bfloat16)))
    assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_a_querys_picks_and_sparse_attention_have_the_same_bits_in_any_chunk(isa, dtype):
    """Its picked keys fill two splits, and the open group is a third. Index keys repeat, so that their scores tie."""
    length, groups = 1200, Groups(4, 128, 0)
    q, index_q, kv = torch.randn(length, 6 * 32), torch.randn(length, 3 * 32), torch.randn(75, 2, 2, 16, 32).to(dtype)
    keys = torch.randn(5, 4, 32).repeat(15, 1, 1).to(dtype)

    def attend(start, end, threads):
        batch = Batch.of([BatchRow([0] * (end - start), start, 0, 0, range(75))], 16, CPU)
        kernels = CpuKernels(torch.bfloat16, threads, None, isa)
        picks = kernels.pick_groups(index_q[start:end], groups, keys, batch)
        return kernels.sparse_attention(q[start:end], None, 0.2, kv, picks, groups, batch).clone()

    whole = attend(0, length, 2)
    for threads, (start, end) in enumerate(
        [(514, 515), (515, 516), (510, 520), (500, 570), (1023, 1030), (1199, 1200)]
    ):
        assert torch.equal(attend(start, end, 1 + threads % 3), whole[start:end]), (start, end)


@pytest.mark.parametrize("case", EXTREME, ids=lambda case: case.kernel)
def test_a_kernel_matches_the_reference_at_extreme_sizes(isa, case):
    kernels = CpuKernels(torch.float32, 3, isa=isa)
    for rows in ROWS:
        assert compare(kernels, case, rows=rows, block_size=5, outputs=1) <= tolerance(kernels)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("variant", ["conv", "gated conv", "delta rule", "mamba"])
def test_a_snapshot_is_the_state_of_a_row_that_ends_there(native, variant):
    kernels = CpuKernels(torch.float32, 2) if native else Kernels(CPU, torch.float32)
    x, weight = torch.randn(9, 64), torch.randn(4, 64)
    rule = Recurrence(-torch.rand(2, 2), torch.randn(2) if variant == "mamba" else None)

    def states_after(tokens, snapshots=()):
        batch = Batch.of([BatchRow([0] * tokens, 0, 0, 0, [0], snapshots)], 16, CPU)
        own = x[:tokens]
        if "conv" in variant:
            state = torch.full((4, 3, 64), torch.nan)
            kernels.causal_conv(own, Conv(weight), state, batch, (own, own) if variant == "gated conv" else None)
        else:
            state = torch.full((4, 2, 16, 16), torch.nan)
            kernels.recurrence(own, own[:, : 2 if variant == "mamba" else 4], rule, state, batch)
        return state

    snapshots = [Snapshot(2, 1), Snapshot(6, 2), Snapshot(9, 3)]
    states = states_after(9, snapshots)
    for tokens, slot in [*snapshots, (9, 0)]:
        torch.testing.assert_close(states[slot], states_after(tokens)[0], rtol=0, atol=0 if native else 1e-5)


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_snapshot_outside_its_row_is_refused(tokens):
    with pytest.raises(ValueError, match="outside a row of 2"):
        Batch.of([BatchRow([0, 0], 0, 0, 0, [0], [Snapshot(tokens, 1)])], 16, CPU)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("rows", [1, 2, 5, 7, 12, 13, 25, 200])
def test_products_of_small_integers_are_exact(isa, quantization, rows):
    """So sums are in float32 or wider, and no tolerance hides a dropped term."""
    x, w = torch.randint(-127, 128, (rows, 1000)).float(), torch.randint(-127, 128, (70, 1000)).float()
    x[:, ::64] = w[:, ::64] = 127  # makes every group's scale 1
    kernels = CpuKernels(torch.bfloat16, 2, quantization, isa)
    assert torch.equal(kernels.matmul(x, kernels.pack(Matrix(w))), (x.double() @ w.double().T).float())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(isa, precision, poison):
    dtype, quantization = PRECISIONS[precision]
    kernels, x = CpuKernels(dtype, 1, quantization, isa), torch.randn(3, 100)
    x[1, 70] = poison
    assert kernels.matmul(x, kernels.pack(Matrix(torch.randn(40, 100)))).isfinite().sum(1).tolist() == [40, 0, 40]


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

    kernels, cases = Faulty(torch.float32, 1), [variants[0] for variants in AWKWARD.values()]
    faults = {name: fault for name, fault in check_and_repair(kernels, cases) if fault}
    assert faults == {
        "embed": "RuntimeError: no such instruction; using the reference",
        "attention": "differs from the reference by 1.0e-02; using the reference",
    }
    assert kernels.graph_sizes == ()
    assert max(compare(kernels, case) for case in cases) < 1e-4
    assert kernels.name == f"cpu ({instruction_sets()[0]})", "no other set passes, so the fastest stays"


@pytest.mark.skipif(len(instruction_sets()) < 3, reason="needs three instruction sets")
def test_a_set_that_fails_gives_way_to_the_next_that_passes_every_check():
    first, second, third = (f"cpu ({isa})" for isa in instruction_sets()[:3])

    class Faulty(CpuKernels):
        def embed(self, *arguments):
            return super().embed(*arguments) * (2 if self.name == second else 1)

        def attention(self, *arguments):
            return super().attention(*arguments) * (2 if self.name == first else 1)

    kernels = Faulty(torch.float32, 1)
    checks = check_and_repair(kernels, [AWKWARD["embed"][0], AWKWARD["attention"][0]])
    assert checks == [("embed", None), ("attention", f"differs from the reference by 1.0e+00; using {third}")]
    assert kernels.name == third and kernels.graph_sizes
