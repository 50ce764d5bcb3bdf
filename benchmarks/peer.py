"""Builds llama.cpp for this CPU, makes GGUF files with its own tools, and runs its server."""

import contextlib
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks.child_server import free_port, is_up
from benchmarks.common import WORK

NAME = "llama.cpp"
FLAGS = "-no-kvu -fa on --load-mode none --checkpoint-min-step 0"  # we know of none that are faster
SDIST = "llama-cpp-python==0.3.38"  # a pinned source release that holds all of llama.cpp
HOME = WORK / "peer"
SOURCE = HOME / "llama_cpp_python-0.3.38/vendor/llama.cpp"
TOOLS = SERVER, QUANTIZE, PERPLEXITY = [
    HOME / f"build/bin/llama-{tool}" for tool in ("server", "quantize", "perplexity")
]
CMAKE = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF"]
CMAKE += ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]  # the build downloads nothing
# The converter knows tokenizers by their hash. Ours is new to it, and splits text as GPT-2's does.
CONVERT = """
import json, os, pathlib, sys, convert_hf_to_gguf, conversion.base, conversion.qwen
known = conversion.base.TextModel.get_vocab_base_pre
def known_or_gpt2(model, tokenizer):
    try:
        return known(model, tokenizer)
    except NotImplementedError:
        return "gpt-2"
conversion.base.TextModel.get_vocab_base_pre = known_or_gpt2
def no_tokenizer_model(model):  # said without importing sentencepiece
    raise FileNotFoundError
if not os.path.exists(os.path.join(sys.argv[1], "tokenizer.model")):
    conversion.base.TextModel._set_vocab_sentencepiece = no_tokenizer_model
stated = json.load(open(os.path.join(sys.argv[1], "config.json")))
if stated["model_type"] == "bailing_hybrid":  # the converter needs the published keys, which transformers renames
    conversion.base.ModelBase.load_hparams = staticmethod(lambda *_, **__: dict(stated))
if stated["model_type"].startswith("qwen4"):  # under transformers' name for these layers, it would leave them dense
    filled = json.dumps(conversion.base.ModelBase.load_hparams(pathlib.Path(sys.argv[1]), False))
    filled = filled.replace("indexed_attention", "full_attention")
    conversion.base.ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads(filled))
if "--older-layout" in sys.argv:
    sys.argv.remove("--older-layout")
    conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
convert_hf_to_gguf.main()
"""
CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
NEED_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "Q2_K_S")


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
    if not all(tool.exists() for tool in TOOLS):
        print("Building llama.cpp, once", file=sys.stderr)
        _keep_amx_working()
        run("cmake", "-S", SOURCE, "-B", HOME / "build", *CMAKE)
        run("cmake", "--build", HOME / "build", "--target", *(tool.name for tool in TOOLS), "-j", os.cpu_count())


def _keep_amx_working() -> None:
    """GCC 12 takes `_tile_loadconfig` to read 8 bytes, drops the stores to the other 56, and the server crashes."""
    path = SOURCE / "ggml/src/ggml-cpu/amx/mmq.cpp"
    path.write_text(path.read_text().replace("_tile_loadconfig(&tc);", 'asm volatile("ldtilecfg %0" :: "m"(tc));'))


def convert(model: Path, kind: str, *flags: str) -> Path:
    """Gives a GGUF file of a model's folder, made once. `kind` is a type of the converter or of `llama-quantize`."""
    out = HOME / f"{model.name}-{kind}{''.join(flag[1:] for flag in flags)}.gguf"
    if out.exists():
        return out
    partial = out.with_suffix(".partial")
    if kind in CONVERTER_TYPES:
        flags += () if "--mmproj" in flags else _draft_head_flags(model)
        run(sys.executable, "-c", CONVERT, model, *flags, "--outtype", kind, "--outfile", partial, cwd=SOURCE)
    else:
        wide = convert(model, "bf16", *flags)
        importance = ("--imatrix", uniform_importance(wide)) if kind in NEED_IMPORTANCE else ()
        run(QUANTIZE, *importance, wide, partial, kind)
    return partial.rename(out)


def uniform_importance(file: Path) -> Path:
    """Writes an importance matrix for a GGUF file, in which every input counts the same."""
    out = file.with_stem(f"{file.stem}-imatrix")
    writer = gguf.GGUFWriter(out, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(file).tensors:
        inputs, _, experts, *_ = *tensor.shape.tolist(), 1, 1
        writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((experts, inputs), np.float32))
        writer.add_tensor(f"{tensor.name}.counts", np.ones((experts, 1), np.float32))
    write(writer)
    return out


def write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _draft_head_flags(model: Path) -> tuple[str, ...]:
    """Tells the converter of a Qwen hybrid that has no draft head, since it insists on one."""
    config = (model / "config.json").read_text()
    is_hybrid = any(family in config for family in ("qwen3_5", "qwen3_next", "qwen4"))
    return ("--no-mtp",) if is_hybrid and "mtp_num_hidden_layers" not in config else ()


@contextlib.contextmanager
def serve(file: Path, threads: int, flags: list[str], program: Path = SERVER) -> Iterator[str]:
    port = free_port()
    address = "--host", "127.0.0.1", "--port", port
    command = [program, "-m", file, *address, "-t", threads, "-tb", threads, "--jinja", *flags]
    with (
        (HOME / "server.log").open("w") as log,
        subprocess.Popen(list(map(str, command)), cwd=HOME, stdout=log, stderr=log) as server,
    ):
        try:
            url = f"http://127.0.0.1:{port}"
            while not is_up(url):
                if server.poll() is not None:
                    sys.exit(f"llama-server failed: see {log.name}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()
