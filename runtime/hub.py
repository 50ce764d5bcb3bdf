"""Opens a model by folder or hub name, and reads its configuration."""

import json
from pathlib import Path
from typing import Any

from warmstate.kernels.params import FP8_BLOCK
from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.models import rope
from warmstate.runtime.models.families import FAMILIES
from warmstate.runtime.models.families.config import UnsupportedConfig
from warmstate.runtime.models.mixers.attention import AttentionSpec
from warmstate.runtime.models.spec import Dims, ModelSpec
from warmstate.runtime.models.weights.download import locate

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")


def open_model(name: str) -> ModelSpec:
    """Reads the configuration, and downloads the weights only if it is one that we can run."""
    folder = locate(name, weights=False)
    spec = read_spec(folder / "config.json", name)
    locate(name, commit=folder.name)
    return spec


def read_spec(path: Path, name: str) -> ModelSpec:
    top = _read_json(path)
    model_type = str(top.get("model_type")).removesuffix("_text")
    supported = f"supported: {', '.join(FAMILIES)}"
    if model_type not in FAMILIES:
        raise StartupError(f"unknown architecture {model_type!r} in {path}; {supported}")
    generation_path = path.with_name("generation_config.json")
    generation = _read_json(generation_path) if generation_path.exists() else {}
    try:
        return _describe(name, path.parent, model_type, top, generation)
    except UnsupportedConfig as error:
        raise StartupError(f"in {model_type}, {error}; {supported}") from error
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{path} is not a valid {model_type} config: {first_line(error)}") from error


def _describe(name: str, folder: Path, model_type: str, top: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    from transformers import AutoConfig

    text = top.get("text_config", top)
    fp8_block = _fp8_block(top, text)
    text_type = model_type + "_text" if model_type.startswith("qwen3_5") else model_type
    config: Any = AutoConfig.for_model(**text | {"model_type": text_type})
    dims = FAMILIES[model_type](config)
    frequencies, scale = rope.rotary_frequencies(config) if _has_rope(dims) else ((), 1.0)
    tied = config.tie_word_embeddings
    return ModelSpec(
        name=name,
        folder=folder,
        model_type=model_type,
        dims=dims,
        max_positions=rope.max_positions(config),
        rotary_frequencies=frequencies,
        rotary_scale=scale,
        tied_embeddings=tied if text is top else top.get("tie_word_embeddings", tied),
        fp8_block=fp8_block,
        eos_token_ids=_eos_token_ids(top, text, generation),
        sampling_defaults={key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None},
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. Given bytes, the parser skips a byte-order mark."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float)
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _decode_float(fields: dict[str, Any]) -> object:
    """Undoes how transformers saves infinity: {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _has_rope(dims: Dims) -> bool:
    return any(isinstance(block.mixer, AttentionSpec) and block.mixer.dims.rotary_dim for block in dims.blocks)


def _eos_token_ids(*configs: dict[str, Any]) -> frozenset[int]:
    ids = set()
    for config in configs:
        eos = config.get("eos_token_id")
        if eos is not None:
            ids.update(eos if isinstance(eos, list) else [eos])
    return frozenset(ids)


def _fp8_block(top: dict[str, Any], text: dict[str, Any]) -> tuple[int, int] | None:
    """Gives the block size of an FP8 checkpoint, and refuses any other quantisation."""
    quantization = top.get("quantization_config") or text.get("quantization_config") or {}
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    if method == "fp8" and block and block[1] == FP8_BLOCK:
        return block[0], block[1]
    if method == "fp8":
        form = f"fp8 with blocks of {block}"
    elif isinstance(top.get("quantization"), dict) and "bits" in top["quantization"]:
        form = "MLX"
    elif quantization:
        form = method or "unnamed"
    else:
        return None
    raise StartupError(f"{form} checkpoints are not supported: use bf16, or FP8 in blocks {FP8_BLOCK} wide")
