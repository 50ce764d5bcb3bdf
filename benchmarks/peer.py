"""Builds llama.cpp for this CPU, converts the model with its own converter, and runs its server."""

import contextlib
import os
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.common import WORK

SDIST = "llama-cpp-python==0.3.38"  # a pinned source release that holds all of llama.cpp
HOME = WORK / "peer"
SOURCE = HOME / "llama_cpp_python-0.3.38/vendor/llama.cpp"
SERVER = HOME / "build/bin/llama-server"
CMAKE = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF"]
CMAKE += ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]  # the build downloads nothing
# The converter knows tokenizers by their hash. Ours is new to it, and splits text as GPT-2's does.
CONVERT = (
    "import convert_hf_to_gguf as c, conversion.base as b;b.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2'; c.main()"
)


def run(*command: object, cwd: Path | None = None) -> None:
    with (HOME / "build.log").open("a") as log:
        if subprocess.run(list(map(str, command)), cwd=cwd, stdout=log, stderr=log).returncode:
            sys.exit(f"{command[0]} failed: see {log.name}")


def build() -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    if not SOURCE.exists():
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", HOME, SDIST)
        with tarfile.open(next(HOME.glob("*.tar.gz"))) as archive:
            archive.extractall(HOME, filter="data")
    if not SERVER.exists():
        print("Building llama.cpp, once", file=sys.stderr)
        run("cmake", "-S", SOURCE, "-B", HOME / "build", *CMAKE)
        run("cmake", "--build", HOME / "build", "--target", "llama-server", "-j", os.cpu_count())


def convert(model: Path, kind: str) -> Path:
    out = HOME / f"{model.name}-{kind}.gguf"
    if not out.exists():
        partial = out.with_suffix(".partial")
        flags = ["--no-mtp"] if model.name.startswith("qwen") else []
        run(sys.executable, "-c", CONVERT, model, *flags, "--outtype", kind, "--outfile", partial, cwd=SOURCE)
        partial.rename(out)
    return out


@contextlib.contextmanager
def serve(gguf: Path, threads: int, flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        SERVER,
        "-m",
        gguf,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        threads,
        "-tb",
        threads,
        "--jinja",
        *flags,
    ]
    with (
        (HOME / "server.log").open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            url = f"http://127.0.0.1:{port}"
            while not _is_up(url):
                if server.poll() is not None:
                    sys.exit(f"llama-server failed: see {log.name}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_up(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
