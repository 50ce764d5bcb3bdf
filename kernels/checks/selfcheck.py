"""The checks at start-up. Each runs something the fast way and the plain way, and falls back if the two differ.

`self_check` does that for all three: for each kernel and each weight format here, and for graphs in the worker.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.checks.cases import CASES, prepare
from warmstate.kernels.checks.inputs import DECODES, DRAFTS, LONG, MIXED, Inputs, Rows
from warmstate.kernels.formats import Format
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.interface import FP8
from warmstate.kernels.params import Activation, Experts, KernelCase, MatmulDims, Routing
from warmstate.kernels.reference import CaptureError, Kernels

log = logging.getLogger(__name__)

PRODUCTS = ("matmul", "matmul_by_head", "experts")
# These share a weight layout, so they stand or fall together.
WEIGHT_KERNELS = ("pack", "pack_unrounded", "pack_coarse", "refine_logits", "embed", *PRODUCTS)
STATE_KERNELS = ("advance_windows", "causal_conv", "hash_ngrams", "recurrence", "pool_and_store")
ATTENTION_KERNELS = ("attention", "window_attention", "latent_attention", "pick_groups", "sparse_attention")
TOWER_KERNELS = ("layer_norm", "add_bias", "rotate_patches", "attend_patches")
KERNELS_OUTSIDE_GRAPHS = ("copy_slots", "edit_logits", "sample", *TOWER_KERNELS)
FP8_INPUT_TOLERANCE = 0.1  # three bits of mantissa leave about 0.04, and a gated product has two such factors
SAMPLE_ROWS = 32  # a part's row count modulo this is kept too, since Triton compiles other code for multiples

Results = Callable[[], Iterable[Tensor]]


class KernelCheck(NamedTuple):
    kernel: str
    fault: str | None


class Failure(NamedTuple):
    fault: str
    fallback: str  # as the check's `fall_back` names it


class _MismatchError(Exception):
    """The fast way gave other results than the plain way."""


def self_check(
    kernels: Kernels,
    fast: Results,
    plain: Results,
    fall_back: Callable[[], str],
    mismatch: str = "differs from the reference by {error:.1e}",
    set_up: Callable[[], object] = lambda: None,
    caught: type[Exception] = Exception,
    unanimous: Callable[[bool], bool] = bool,
    allowed: float | None = None,
) -> Failure | None:
    """Calls `set_up`, then compares `fast` with `plain`. On a difference or a `caught` error, it calls `fall_back`.

    Workers that must fall back together vote with `unanimous` after each stage. Only the faulty one gets a `Failure`.
    """

    def require_same() -> None:
        error = difference(fast(), plain())
        if error > (allowed or tolerance(kernels)):
            raise _MismatchError(mismatch.format(error=error))

    for stage in (set_up, require_same):
        fault = _fault_of(stage, caught)
        if not unanimous(fault is None):
            fallback = fall_back()
            return None if fault is None else Failure(fault, fallback)
    return None


def _fault_of(stage: Callable[[], object], caught: type[Exception]) -> str | None:
    """Runs a stage, and says in one line what went wrong. An unexpected error's traceback goes to the log."""
    try:
        stage()
    except (_MismatchError, CaptureError) as error:
        return str(error)
    except caught as error:
        log.exception("a kernel failed its check")
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def tolerance(kernels: Kernels) -> float:
    if kernels.quantization:
        return 6e-2
    return 1e-4 if kernels.dtype == torch.float32 else 3e-2


def difference(got: Iterable[Tensor], want: Iterable[Tensor]) -> float:
    """Gives the worst error as a share of the largest value. NaN must be where the reference has it."""
    worst = 0.0
    for a, b in zip(got, want, strict=True):
        if a.shape != b.shape or not torch.equal(a.isnan(), b.isnan()):
            return torch.inf
        if b.is_floating_point() and b.numel():
            slack = torch.finfo(FP8).eps if b.dtype == FP8 else 0  # a near tie may round to either neighbour
            a, b = a.float().nan_to_num(), b.float().nan_to_num()
            worst = max(worst, float(((a - b).abs() - slack * b.abs()).max() / b.abs().max()))
        elif not torch.equal(a, b):
            return torch.inf
    return worst


def reference_for(kernels: Kernels) -> Kernels:
    reference = Kernels(kernels.device, kernels.dtype, kernels.quantization)
    reference.activation_dtype = kernels.activation_dtype
    reference.kv_dtype = kernels.kv_dtype
    return reference


def compare(kernels: Kernels, case: KernelCase, **options: Any) -> float:
    """Runs a case on these kernels and on the reference, and gives the difference."""
    got, want = (prepare(side, case, **options)() for side in (kernels, reference_for(kernels)))
    return difference(got, want)


def check_and_repair(kernels: Kernels, cases: Sequence[KernelCase]) -> list[KernelCheck]:
    """Checks each kernel that the back end overrides. Call it before any weight is packed."""
    checks: list[KernelCheck] = []
    earlier: list[list[KernelCase]] = []
    for name in CASES:
        own = [case for case in cases if case.kernel == name]
        if not own or getattr(type(kernels), name) is getattr(Kernels, name):
            continue
        failure = _check_kernel(kernels, own, partial(_replace_kernel, kernels, [own, *earlier], cases))
        earlier.append(own)
        checks.append(KernelCheck(name, f"{failure.fault}; using {failure.fallback}" if failure else None))
    return checks


def uses_reference(kernels: Kernels) -> bool:
    """Says whether `check_and_repair` has put the reference in a kernel's place."""
    return any(name in vars(kernels) for name in CASES)


def batches_for(kernels: Kernels, name: str) -> list[dict[str, Any]]:
    """Lists the options of `Inputs` that reach every variant and branch of a kernel."""
    if name in KERNELS_OUTSIDE_GRAPHS:
        return [{}]
    batches: list[dict[str, Any]] = [{"rows": MIXED, "snapshots": name in STATE_KERNELS}, {"rows": DECODES}]
    if name in (*STATE_KERNELS, *ATTENTION_KERNELS):
        batches.append({"rows": DRAFTS, "rejects": True})
    if kernels.varies_by_size and name in (*PRODUCTS, *ATTENTION_KERNELS):
        batches.append({"rows": LONG})
    return batches


def _check_kernel(kernels: Kernels, cases: Sequence[KernelCase], fall_back: Callable[[], str]) -> Failure | None:
    def results(side: Kernels) -> Iterator[Tensor]:
        for case in cases:
            for batch in batches_for(kernels, case.kernel):
                yield from prepare(side, case, **batch)()
        for format in kernels.checked_formats if cases[0].kernel == "matmul" else ():
            yield from prepare(side, KernelCase("matmul", MatmulDims(512)), format=format)()

    return self_check(kernels, partial(results, kernels), partial(results, reference_for(kernels)), fall_back)


def _replace_kernel(kernels: Kernels, so_far: Sequence[Sequence[KernelCase]], all_cases: Sequence[KernelCase]) -> str:
    """Switches to the back end's first stand-by that passes, and else to the reference.

    `so_far` has the cases of the faulty kernel, and then of each earlier one, which a stand-by may replace too.
    """
    name = so_far[0][0].kernel
    for stand_by in kernels.stand_bys(name):
        if not any(_check_kernel(kernels, cases, fall_back=str) for cases in so_far):
            return stand_by
    return _use_reference(kernels, name, all_cases)


def _use_reference(kernels: Kernels, name: str, all_cases: Sequence[KernelCase]) -> str:
    """Also turns graphs off, if they cannot hold the reference's version of the kernel."""
    in_graphs = {case.kernel for case in all_cases} - set(KERNELS_OUTSIDE_GRAPHS)
    for replaced in WEIGHT_KERNELS if name in WEIGHT_KERNELS else (name,):
        setattr(kernels, replaced, getattr(Kernels, replaced).__get__(kernels))
        if replaced in in_graphs and replaced not in kernels.capturable_references:
            kernels.graph_sizes = ()
    return "the reference"


class FormatCheck:
    """Compares the kernels with the reference on the first matrix of each kind, as a model loads."""

    def __init__(self, kernels: Kernels, warn: Callable[[str], object]) -> None:
        self._kernels, self._warn = kernels, warn
        self._is_widened: dict[object, bool] = {}

    def usable(self, matrix: Matrix, activation: Activation) -> Matrix:
        """Gives the matrix, widened if the kernels are wrong on its formats."""
        is_plain = all(part.format is Format.DENSE and part.columns is None for part in matrix.parts)
        if is_plain or not self._kernels.runs_models:
            return matrix
        formats = tuple((part.signature(), part.columns is None, part.outputs % SAMPLE_ROWS) for part in matrix.parts)
        kind = formats, len(matrix.shape), activation
        if kind not in self._is_widened:
            self._is_widened[kind] = not self._passes(_sample(matrix, activation), activation)
        return Matrix(matrix.widened()) if self._is_widened[kind] else matrix

    def _passes(self, sample: Matrix, activation: Activation) -> bool:
        kernels = self._kernels
        batches = (MIXED, DECODES, LONG) if kernels.varies_by_size else (MIXED, DECODES)
        embeds = kernels.embeds_gated or activation is not Activation.SWIGLU
        fast = partial(_results, kernels, sample, activation, batches, embeds)
        plain = partial(_results, reference_for(kernels), sample, activation, batches, embeds)
        if failure := self_check(kernels, fast, plain, lambda: "those weights are widened"):
            names = " and ".join(sorted({part.format.name for part in sample.parts}))
            self._warn(f"the kernels for {names} failed their check ({failure.fault}), so {failure.fallback}")
        return failure is None


def _sample(matrix: Matrix, activation: Activation) -> Matrix:
    few = matrix.expert(slice(2)) if len(matrix.shape) == 3 else matrix
    sample = Matrix(*(part.rows(slice(SAMPLE_ROWS + part.outputs % SAMPLE_ROWS)) for part in few.parts))
    rows = sample.shape[-2]
    return sample.rows(slice(rows - rows % activation.rows_per_output))


def _results(
    kernels: Kernels, sample: Matrix, activation: Activation, batches: Sequence[Rows], embeds: bool
) -> list[Tensor]:
    weight, results = kernels.pack(sample, activation), []
    for rows in batches:
        inputs = Inputs(kernels, rows, outputs=weight.outputs)
        x = inputs.contiguous(weight.inputs)
        if len(sample.shape) == 3:
            count = sample.shape[0]
            experts = Experts(weight, inputs.weight(count, weight.inputs, weight.outputs), Routing(count, True))
            results.append(kernels.experts(x, inputs.contiguous(count), experts, None))
            continue
        results.append(kernels.matmul(x, weight))
        if embeds:
            results.append(kernels.embed(inputs.batch.token_ids, weight))
    return results
