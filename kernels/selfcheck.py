"""Compares a back end's kernels with the reference on its own device, and replaces any that fail."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.cases import DECODES, MIXED, Cases
from warmstate.kernels.dims import Dims
from warmstate.kernels.reference import Kernels

# These share a weight layout, so they stand or fall together.
PRODUCTS = ("pack", "embed", "linear", "experts")


class Verdict(NamedTuple):
    kernel: str
    fault: str | None


def tolerance(kernels: Kernels) -> float:
    return 6e-2 if kernels.int8 else 1e-4 if kernels.dtype == torch.float32 else 3e-2


def difference(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The worst error as a share of the largest value. NaN must be where the reference has it."""
    worst = 0.0
    for a, b in zip(got, want, strict=True):
        if a.shape != b.shape or not torch.equal(a.isnan(), b.isnan()):
            return torch.inf
        if b.is_floating_point():
            a, b = a.float().nan_to_num(), b.float().nan_to_num()
            worst = max(worst, float((a - b).abs().max() / b.abs().max()))
        elif not torch.equal(a, b):
            return torch.inf
    return worst


def compare(kernels: Kernels, name: str, dims: Dims, **case: Any) -> float:
    reference = Kernels(kernels.device, kernels.dtype)
    reference.activation_dtype = kernels.activation_dtype
    got, want = (Cases(side, dims, **case).get(name)() for side in (kernels, reference))
    return difference(got, want)


def check(kernels: Kernels, name: str, dims: Dims, fp8: bool = False) -> Verdict:
    try:
        error = max(compare(kernels, name, dims, rows=rows, fp8=fp8) for rows in (MIXED, DECODES))
    except Exception as exception:
        return Verdict(name, f"{type(exception).__name__}: {exception}".splitlines()[0])
    return Verdict(name, None if error <= tolerance(kernels) else f"differs from the reference by {error:.1e}")


def check_and_repair(kernels: Kernels, dims: Dims, fp8: bool = False) -> list[Verdict]:
    """Checks each kernel that the back end overrides. Call it before any weight is packed."""
    verdicts = []
    for name in Cases.names(dims):
        if getattr(type(kernels), name) is getattr(Kernels, name):
            continue
        verdict = check(kernels, name, dims, fp8)
        if verdict.fault and (stand_by := kernels.use_stand_by(name)) and not check(kernels, name, dims, fp8).fault:
            verdict = Verdict(name, f"{verdict.fault}; using {stand_by}")
        elif verdict.fault:
            verdict = Verdict(name, f"{verdict.fault}; using the reference")
            for replaced in PRODUCTS if name in PRODUCTS else (name,):
                setattr(kernels, replaced, getattr(Kernels, replaced).__get__(kernels))
            kernels.graph_sizes = ()  # the reference reads its inputs on the host, so it cannot be replayed
        verdicts.append(verdict)
    return verdicts
