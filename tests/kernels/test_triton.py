"""The CUDA path, as far as it can be checked without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import JITFunction, mangle_type  # noqa: E402

from support.kernel_cases import awkward_cases  # noqa: E402
from support.matrices import STORED, weight_results  # noqa: E402
from warmstate.kernels.cases import prepare  # noqa: E402
from warmstate.kernels.cases.inputs import Inputs  # noqa: E402
from warmstate.kernels.cuda import attention, backend, linear_state, matmul, norms  # noqa: E402
from warmstate.kernels.formats import Format  # noqa: E402
from warmstate.runtime.models.shapes import SHAPES  # noqa: E402

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}


def test_under_the_interpreter():
    """Triton chooses between interpreting and compiling when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", Path(__file__).with_name("interpreted.py")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]


class Compiling(backend.CudaKernels):
    """Compiles each launch with its real arguments' types and alignments, and runs nothing."""

    def __init__(self, capability):
        super().__init__(torch.device("cpu"), torch.bfloat16)
        self.capability, self.keeps_fp8, self.compiled = capability, capability >= 90, set()

    def launch(self, kernel, grid, *arguments, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {
            name: value for name, value in named.items() if value is None or (type(value) is int and value == 1)
        }
        signature = {name: "constexpr" if name in constants else mangle_type(named[name]) for name in kernel.arg_names}
        numbers = [value.data_ptr() if torch.is_tensor(value) else value for value in arguments]
        aligned = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(numbers) if type(n) is int and n % 16 == 0}
        for i, fields in enumerate(arguments):
            if isinstance(fields, tuple):
                constants |= {(i, j): None for j, field in enumerate(fields) if field is None}
                aligned |= {(i, j): [["tt.divisibility", 16]] for j, field in enumerate(fields) if field is not None}
        source = ASTSource(kernel, signature, constants, aligned)
        binary = triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=options)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY[self.capability]
        self.compiled.add(kernel)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_to_a_cubin_at_real_shapes(capability, monkeypatch):
    kernels = Compiling(capability)
    monkeypatch.setattr(Inputs, "normal", lambda self, *shape: torch.empty(shape))
    names = "qwen3.5-9b", "qwen3.5-35b-a3b", "granite-4.0-h-350m", "lfm2-350m"
    cases = [case for name in names for case in SHAPES[name].kernel_cases()]
    others = awkward_cases(lanes=16)  # for the variants that no named shape has
    cases += [*others["add"], *others["rms_norm"], others["matmul"][2], others["experts"][1]]
    cases += [others["attention"][1], others["causal_conv"][1]]
    for case in dict.fromkeys(cases):
        if case.kernel in ("embed", "sample", "concat"):
            continue
        for rows in ([(900, 1)], [(0, 1100), (50, 1)]):
            fp8 = kernels.keeps_fp8 and case.kernel in ("matmul", "experts")
            for format in [Format.DENSE, Format.FP8] if fp8 else [Format.DENSE]:
                prepare(kernels, case, rows=rows, outputs=64, format=format)()
    for name in ("mixed", "IQ4_XS", "NVFP4", "int4, fp16, 128"):
        weight_results(kernels, STORED[name], tokens=1)
    weight_results(kernels, STORED["Q4_K"], tokens=100)
    written = {
        f
        for module in (attention, linear_state, matmul, norms)
        for f in vars(module).values()
        if isinstance(f, JITFunction)
    }
    assert kernels.compiled == {f for f in written if f.fn.__doc__ and f.fn.__doc__.startswith("Grid")}
