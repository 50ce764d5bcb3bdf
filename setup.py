"""Builds the CPU kernels. The extension is optional: without a compiler the reference is used."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/cpu/csrc")
FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 warns about its own intrinsics
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
X86 = {"avx2": AVX2, "avx_vnni": [*AVX2, "-mavxvnni"], "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildPerInstructionSet(build_ext):
    """Compiles ops.cpp once for each instruction set. The module picks one at run time."""

    def build_extension(self, ext: Extension) -> None:
        def compile_for(name: str, flags: list[str]) -> list[str]:
            folder = str(Path(self.build_temp) / name)
            sources = [str(SOURCES / "ops.cpp")]
            return self.compiler.compile(sources, folder, macros=[("ISA", name)], extra_postargs=FLAGS + flags)

        x86 = platform.machine().lower() in ("x86_64", "amd64")
        sets = {"portable": []} | (X86 if x86 else {})
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for objects in pool.map(compile_for, sets, sets.values()):
                ext.extra_objects += objects
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": BuildPerInstructionSet},
    ext_modules=[
        Extension(
            "warmstate.kernels.cpu._native",
            sources=[str(SOURCES / "module.cpp"), str(SOURCES / "pool.cpp")],
            depends=sorted(map(str, SOURCES.iterdir())),
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            optional=True,
        )
    ],
)
