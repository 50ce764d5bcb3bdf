"""Turns a GGUF file's metadata into the small files that transformers would have beside the same model.

The bytes of config.json are hashed into the disk cache's identity, so any change to them orphans its entries.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from warmstate.runtime.protocol.errors import StartupError, first_line
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.derived import derived_folder
from warmstate.runtime.weights.gguf.architecture import EMBEDDING, ROPE_DIVISORS, Architecture, Keys, as_written
from warmstate.runtime.weights.gguf.file import GgufFile, read_head
from warmstate.runtime.weights.gguf.tokenizer import build_tokenizer, end_token_ids, splitting_of, tokenizer_config

SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def write_folder(file: GgufFile, architecture: Architecture) -> Path:
    """Gives a folder with the model's config, tokenizer and template. All quantisations of a model share one."""
    return derived_folder("gguf", _contents(file, architecture))


def _contents(file: GgufFile, architecture: Architecture) -> dict[str, bytes]:
    try:
        configs = {
            "config.json": model_config(file, architecture),
            "generation_config.json": generation_config(file) | {"eos_token_id": end_token_ids(file)},
            "tokenizer_config.json": tokenizer_config(file),
        }
        texts = {name: json.dumps(config, indent=2) for name, config in configs.items()}
        texts["tokenizer.json"] = build_tokenizer(file).to_str()
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise StartupError(f"the metadata of {file.path} is not valid: {first_line(error)}") from error
    return {name: text.encode() for name, text in texts.items()}


def model_config(file: GgufFile, architecture: Architecture) -> Json:
    """Gives the contents of a config.json."""
    if EMBEDDING not in file.tensors:
        raise StartupError(f"{file.path} lacks the tensor {EMBEDDING}")
    config = {"model_type": architecture.model_type} | architecture.config(Keys(file))
    if not Keys(file).get("attention.causal", True):
        config["is_causal"] = False
    if ROPE_DIVISORS in file.tensors:  # Llama 3's scaling, already worked out
        config["rope_divisors"] = file.tensors[ROPE_DIVISORS].read(range(1)).numpy().view(np.float32)[0].tolist()
    return config


def generation_config(file: GgufFile) -> Json:
    """Gives the model's sampling defaults."""
    stored = {ours: file.metadata.get(f"general.sampling.{key}") for key, ours in SAMPLING_KEYS.items()}
    return {name: as_written(value) for name, value in stored.items() if value is not None}


def architecture_of(file: GgufFile, known: Mapping[str, Architecture]) -> Architecture:
    """A file that we cannot run is a `StartupError`."""
    kind = file.metadata.get("general.type", "model")
    if kind == "mmproj" or file.architecture == "clip":
        raise StartupError(f"{file.path} is an mmproj file, a model's vision tower: serve the model's own file")
    if kind != "model":
        raise StartupError(f"{file.path} is a GGUF file of the type {kind!r}, not a model")
    if file.architecture not in known:
        supported = ", ".join(known)
        raise StartupError(f"unknown GGUF architecture {file.architecture!r} in {file.path}; supported: {supported}")
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise StartupError(f"{file.path} has a Hadamard rotation in its weights, which is not supported")
    return known[file.architecture]


def check_head(name: Path, head: bytes, known: Mapping[str, Architecture]) -> None:
    """Refuses a model that we cannot run, as far as the first bytes of its first part show that."""
    if file := read_head(name, head):
        architecture = architecture_of(file, known)
        splitting_of(file)
        if EMBEDDING in file.tensors and not file.metadata.get("split.count"):  # a config may need any tensor's shape
            architecture.config(Keys(file))
