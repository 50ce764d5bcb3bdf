"""Times one kernel on its device."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from warmstate.kernels.cases import Cases
from warmstate.kernels.dims import Dims
from warmstate.kernels.reference import Kernels

DECODE = ((1024, 1),)
PREFILL = ((1024, 256),)


def median_seconds(run: Callable[[], object], device: torch.device, repeats: int = 9) -> float:
    """The first run, which may compile, is not counted."""
    samples = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples[1:])


def kernel_seconds(kernels: Kernels, name: str, dims: Dims, rows: Sequence[tuple[int, int]]) -> float:
    """One of `Cases`, with its data in cache and its launch included."""
    return median_seconds(Cases(kernels, dims, rows, outputs=dims.hidden).get(name), kernels.device)
