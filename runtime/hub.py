"""Finds a model by folder or hub name, and reads its configuration."""

import json
from pathlib import Path
from typing import Any

from warmstate.kernels.dims import Dims, ExpertDims, LinearDims
from warmstate.kernels.interface import FP8_BLOCK
from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.models import FAMILIES
from warmstate.runtime.models.tensors import INDEX_FILE, WEIGHTS_FILE, shard_names
from warmstate.runtime.spec import ModelSpec

# Only what is read: offline, the client refuses a cache that lacks any of the hub's files that match.
SMALL_FILES = ["config.json", "generation_config.json", INDEX_FILE, "chat_template.jinja", "tokenizer_config.json"]
SMALL_FILES += ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"]
SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "additional_chat_templates/*.jinja"]
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
FIXED_ROPE_TYPES = ("linear", "llama3", "yarn")


def open_model(name: str) -> ModelSpec:
    """The weights are downloaded only once the configuration is known to be one that we can run."""
    folder = locate(name, weights=False)
    spec = read_spec(folder / "config.json", name)
    locate(name, commit=folder.name)
    return spec


def locate(name: str, weights: bool = True, commit: str | None = None) -> Path:
    """A hub model's folder is named after its commit, which by default is the latest."""
    if Path(name).is_dir():
        return Path(name).resolve()
    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise StartupError(f"{name} is not a folder")
    folder = _download(name, commit, SMALL_FILES)
    return _download(name, folder.name, [WEIGHTS_FILE, *shard_names(folder)]) if weights else folder


def _download(name: str, commit: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """The client's own messages start with a bare status code."""
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            return "it is gated: ask for access on its page, then set HF_TOKEN or run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model, or it is private and needs HF_TOKEN"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "its files are not all in the cache, and HF_HUB_OFFLINE is set"
    return first_line(error)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def read_spec(path: Path, name: str) -> ModelSpec:
    top = read_json(path)
    model_type = str(top.get("model_type")).removesuffix("_text")
    if model_type not in FAMILIES:
        raise StartupError(f"unknown architecture {model_type!r} in {path}; supported: {', '.join(FAMILIES)}")
    generation_path = path.with_name("generation_config.json")
    generation = read_json(generation_path) if generation_path.exists() else {}
    try:
        return _describe(name, path.parent, model_type, top, generation)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{path} is not a valid {model_type} config: {first_line(error)}") from error


def _describe(name: str, folder: Path, model_type: str, top: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    from transformers import AutoConfig

    text = top.get("text_config", top)
    text_type = model_type + "_text" if model_type.startswith("qwen3_5") else model_type
    config: Any = AutoConfig.for_model(**text | {"model_type": text_type})
    layers = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    _refuse_unsupported(config, layers)
    is_linear = tuple(layer == "linear_attention" for layer in layers)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rotary(config, head_width)
    experts = _expert_dims(config)
    dims = Dims(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.shared_expert_intermediate_size if experts else config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_width=head_width,
        rotary_width=2 * len(frequencies),
        attention_layers=is_linear.count(False),
        linear_layers=is_linear.count(True),
        linear=_linear_dims(config) if any(is_linear) else None,
        experts=experts,
    )
    ends = [source.get("eos_token_id") for source in (top, text, generation)]
    return ModelSpec(
        name=name,
        folder=folder,
        model_type=model_type,
        dims=dims,
        is_linear=is_linear,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rotary_frequencies=frequencies,
        rotary_scale=scale,
        tied_embeddings=top.get("tie_word_embeddings", config.tie_word_embeddings),
        fp8_block=_fp8_block(top.get("quantization_config") or text.get("quantization_config")),
        eos_token_ids=frozenset(
            i for end in ends if end is not None for i in (end if isinstance(end, list) else [end])
        ),
        sampling_defaults={key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None},
    )


def _refuse_unsupported(config: Any, layers: list[str]) -> None:
    found = [f"{layer} layers" for layer in sorted(set(layers) - {"full_attention", "linear_attention"})]
    found += [flag for flag in ("attention_bias", "mlp_bias") if getattr(config, flag, False)]
    found += [f"hidden_act {config.hidden_act}"] if config.hidden_act != "silu" else []
    found += ["no attention layer"] if "full_attention" not in layers else []
    if found:
        raise StartupError(f"a model with {' and '.join(found)} is not supported")


def _linear_dims(config: Any) -> LinearDims:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    widths = config.linear_key_head_dim, config.linear_value_head_dim
    return LinearDims(*heads, *widths, config.linear_conv_kernel_dim)


def _expert_dims(config: Any) -> ExpertDims | None:
    if not getattr(config, "num_experts", 0):
        return None
    renormalize = getattr(config, "norm_topk_prob", True)
    return ExpertDims(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, renormalize)


def _rotary(config: Any, head_width: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] in FIXED_ROPE_TYPES:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return tuple(frequencies.tolist()), scale
    if rope["rope_type"] != "default":
        raise StartupError(f"rope type {rope['rope_type']!r} is not supported: cached keys would go stale")
    width = int(head_width * rope.get("partial_rotary_factor", 1))
    return tuple((1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width)).tolist()), 1.0


def _fp8_block(quantization: dict[str, Any] | None) -> tuple[int, int] | None:
    if not quantization:
        return None
    method, block = quantization.get("quant_method", "unnamed"), quantization.get("weight_block_size")
    if method != "fp8" or not block or block[1] != FP8_BLOCK:
        form = f"fp8 with blocks of {block}" if method == "fp8" else method
        raise StartupError(f"{form} checkpoints are not supported: use bf16, or FP8 in blocks {FP8_BLOCK} wide")
    return block[0], block[1]
