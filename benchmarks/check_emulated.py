"""Compares the kernels for CPUs that this one is not with the reference, in every format.

    PYTHONPATH=tests python -m benchmarks.check_emulated aarch64     # needs g++-aarch64-linux-gnu and qemu-user
    PYTHONPATH=tests python -m benchmarks.check_emulated avx_vnni    # needs a CPU with AVX-512 VNNI
    PYTHONPATH=tests python -m benchmarks.check_emulated amx         # needs a CPU with AVX-512 BF16, and no AMX

QEMU has no AVX-VNNI. So that build runs here, with its one new instruction in the encoding of AVX-512. Nor has it AMX,
whose instructions are carried out by tests/support/amx_model.cpp. "batch bits" must be 0: it is how far rows differ
between a large batch and small ones.
"""

import argparse
import contextlib
import ctypes
import shutil
import struct
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.tables import print_table
from support.amx_model import can_model_amx, modelled_amx
from support.kernel_cases import awkward_cases, fp8_rounding
from support.matrices import STORED, weight_results
from warmstate.kernels.checks.inputs import DECODES, MIXED
from warmstate.kernels.checks.selfcheck import compare, difference, reference_for, tolerance
from warmstate.kernels.cpu import _native
from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.cpu.packing import PackedWeight, Packer
from warmstate.kernels.formats import Quantization
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import FP8
from warmstate.kernels.params import Experts, Weight

SOURCES = Path(__file__).parents[1] / "kernels/cpu/csrc"
FLAGS = ["-std=c++20", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-pthread", "-static", "-w"]
BUILDS = {  # the compiler, and what runs its output
    "aarch64": (["aarch64-linux-gnu-g++"], ["qemu-aarch64"]),
    "avx_vnni": (["g++", "-mavx2", "-mfma", "-mf16c", "-mavxvnni"], []),
}
MAX_STORAGE_BYTES = 64 << 20  # a larger one is a heap, of which a kernel uses only its own part


class Emulated(CpuKernels):
    """Sends every call to the process that runs emulated.cpp."""

    def __init__(self, process: Any, table: str, dtype: torch.dtype, quantization: Quantization | None) -> None:
        super().__init__(dtype, 1, quantization)
        lanes, *ops = table.split()
        self._process, self._signatures = process, dict(op.split(":") for op in ops)
        self._packer = Packer(self._call, int(lanes))
        self._weights: dict[int, PackedWeight] = {}  # by the address of their description
        self._pointed_to: list[Tensor] = []  # by the tables of the latest call that has any

    def pack(self, *arguments: Any, **options: Any) -> Any:
        weight = super().pack(*arguments, **options)
        self._weights[weight.description.data_ptr()] = weight
        return weight

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        self._pointed_to = _factors_of(weight)
        return super().matmul(x, weight)

    def matmul_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        self._pointed_to = _factors_of(weight)
        return super().matmul_by_head(x, weight)

    def read_rows(self, table: Table, picked: Tensor) -> Tensor:
        self._pointed_to = [part.values for part in table.matrix.parts]
        return super().read_rows(table, picked)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        self._pointed_to = _factors_of(experts.up) + _factors_of(experts.down)
        return super().experts(x, router_logits, experts, shared)

    def _call(self, op: str, *arguments: Tensor | float | None) -> None:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        tensors += [self._weights[t.data_ptr()].data for t in tensors if t.data_ptr() in self._weights]
        regions = list({_region(tensor) for tensor in (*tensors, *self._pointed_to)})
        words = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
        call = struct.pack(f"qq{self._signatures[op]}", 1 + len(words), list(self._signatures).index(op), *words)
        listing = array("q", [2 * len(regions), *(number for region in regions for number in region)])
        self._process.stdin.writelines([call, listing, *(ctypes.string_at(*region) for region in regions)])
        self._process.stdin.flush()
        for start, size in regions:
            answer = self._process.stdout.read(size)
            if len(answer) < size:
                sys.exit(f"{op} has crashed")
            ctypes.memmove(start, answer, size)


def _factors_of(weight: Weight) -> list[Tensor]:
    return [tensor for factors in weight.deltas.factors.values() for tensor in factors] if weight.deltas else []


def _region(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    if storage.nbytes() > MAX_STORAGE_BYTES:
        return tensor.data_ptr(), tensor.nbytes
    return storage.data_ptr(), storage.nbytes()


def build(name: str, folder: Path) -> list[str]:
    """Gives the command that runs the build."""
    compiler, runner = BUILDS[name]
    shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
    (folder / "dots.h").write_text((SOURCES / "dots.h").read_text().replace("%{vex%}", "%{evex%}"))
    sources = [Path(__file__).with_name("emulated.cpp"), folder / "ops.cpp", folder / "pool.cpp"]
    subprocess.run([*compiler, *FLAGS, "-DISA=portable", f"-I{folder}", *sources, "-o", folder / "run"], check=True)
    return [*runner, str(folder / "run")]


@contextlib.contextmanager
def emulated(name: str) -> Iterator[Callable[..., CpuKernels]]:
    """Gives a maker of a build's kernels, which takes `dtype` and `quantization`."""
    if name == "amx":
        if not can_model_amx():
            sys.exit("the model needs a CPU with AVX-512 BF16 and no AMX. With AMX, run tests/kernels")
        with modelled_amx():
            yield partial(CpuKernels, threads=2, isa="amx")
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(build(name, Path(folder)), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        yield partial(Emulated, process, process.stdout.readline().decode())


def batch_difference(kernels: CpuKernels, make: Callable[..., Any]) -> float:
    """Also changes the number of threads, for kernels that run in this process."""
    x, weight = torch.randn(70, 512), kernels.pack(make(70, 512))
    _native.set_threads(3)
    whole, parts = kernels.matmul(x, weight).clone(), []
    _native.set_threads(1)
    for part in x.split([1, 4, 13, 17, 35]):
        parts.append(kernels.matmul(part, weight).clone())
    _native.set_threads(2)
    return difference([torch.cat(parts)], [whole])


def errors(kernels: CpuKernels) -> dict[str, float]:
    cases = [case for variants in awkward_cases(lanes=16).values() for case in variants]
    reference = reference_for(kernels)
    found = {
        "kernels": max(
            compare(kernels, case, rows=rows, snapshots=True) for case in cases for rows in (MIXED, DECODES)
        ),
        "formats": max(
            difference(*(weight_results(side, make, tokens) for side in (kernels, reference)))
            for make in STORED.values()
            for tokens in (1, 29)
        ),
    }
    kernels.kv_dtype = FP8
    found["FP8 KV"] = max(compare(kernels, case) for case in cases if case.kernel == "attention")
    return found | {"FP8 rounding": difference(*([side] for side in fp8_rounding(kernels)))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", choices=[*BUILDS, "amx"])
    rows, passed = [], True
    with emulated(parser.parse_args().build) as make_kernels:
        for dtype, quantization in (torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "int8"):
            kernels = make_kernels(dtype=dtype, quantization=quantization)
            found = errors(kernels)
            found["batch bits"] = max(batch_difference(kernels, make) for make in STORED.values())
            passed &= max(found.values()) <= tolerance(kernels) and not found["batch bits"]
            rows.append([quantization or dtype, *(f"{error:.1e}" for error in found.values())])
    print_table(["worst error", *found], rows)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
