"""Triton's real binder and compiler for an NVIDIA GPU that is not there. Launches do nothing.

It uses nothing of warmstate, so it works beside any checkout.
"""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # that one block may have


class Variant(NamedTuple):
    name: str
    constants: dict[str, object]
    kernel: Any

    @property
    def shared_bytes(self) -> int:
        return int(self.kernel.metadata.shared)

    @property
    def spilled_bytes(self) -> int:
        """Gives the size of a thread's stack frame, which is where registers spill to."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        return int(re.findall(r"STACK:(\d+)", usage)[0])


class StubDriver:
    """Making one replaces Triton's driver for the rest of the process."""

    def __init__(self, capability: int) -> None:
        self.capability = capability
        self.utils = self
        self.variants: list[Variant] = []  # in the order of their first use
        self.launches = 0
        self._functions: list[Any] = []
        triton.runtime.driver.set_active(self)
        compile_variant = JITFunction._do_compile

        def compile_and_list(function: Any, key: Any, signature: Any, device: Any, constants: Any, *rest: Any) -> Any:
            kernel = compile_variant(function, key, signature, device, constants, *rest)
            named = {function.arg_names[path[0]]: value for path, value in constants.items() if value is not None}
            self.variants.append(Variant(kernel.name, named, kernel))
            self._functions.append(function)
            return kernel

        JITFunction._do_compile = compile_and_list

    def forget(self) -> None:
        """Empties Triton's caches in memory, so that each variant is listed again when it is next used."""
        for function in self._functions:
            function.device_caches.clear()
        self.variants.clear()

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        def launch(x: int, y: int, z: int, *arguments: object) -> None:
            assert x < 1 << 31 and y < 1 << 16 and z < 1 << 16, f"{metadata.name} has a grid of {x, y, z}"
            self.launches += 1

        return launch

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_benchmarker(self) -> Any:
        return lambda call, **options: (call(), [1.0, 1.0, 1.0])[1]

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 1 << 30, "multiprocessor_count": 132}  # callers compare with SHARED_MEMORY

    def load_binary(self, *arguments: object) -> tuple[int, ...]:
        return 1, 1, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass
