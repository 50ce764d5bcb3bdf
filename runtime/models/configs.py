"""Reads a model's config.json and its generation config."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmstate.runtime.models.families import CONFIG_MENDS, FAMILIES, olmo_hybrid
from warmstate.runtime.models.families.config import UnsupportedConfig, require_causal
from warmstate.runtime.models.overrides import (
    GENERATION_KEYS,
    SAMPLING_DEFAULTS,
    override_config,
    override_generation,
)
from warmstate.runtime.models.rope import max_positions, rope_table
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.unread_keys import refuse_unread_keys
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.identity import Identity, config_digest, readable
from warmstate.runtime.weights.inventory import Mark, read_scheme

GENERATION_FILE = "generation_config.json"


def read_spec(path: Path, name: str, overrides: Json | None = None, made_from: Path | None = None) -> ModelSpec:
    """Reads a config.json and any generation config beside it. Errors name `made_from`, if that is their source."""
    content = _read_bytes(path)
    top, marks = _parse_json(path, content), frozenset[Mark]()
    if olmo_hybrid.has_null_rope(top):
        top, marks = top | {"rope_parameters": {"rope_theta": None}}, frozenset({Mark.NULL_ROPE})
    if overrides:
        top = override_config(top, overrides)
    model_type = str(top.get("model_type")).removesuffix("_text")
    supported = f"supported: {', '.join(FAMILIES)}"
    if model_type not in FAMILIES:
        raise StartupError(f"unknown architecture {model_type!r} in {path}; {supported}")
    generation_path = path.with_name(GENERATION_FILE)
    generation = read_optional(generation_path)
    source = f"{made_from or path} with hf_overrides" if overrides else made_from or path
    try:
        spec = _describe(name, path.parent, model_type, top, generation)
    except UnsupportedConfig as error:
        raise StartupError(f"in {source}, a {model_type} config, {error}; {supported}") from error
    except StartupError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__  # transformers gives it on a second line
        raise StartupError(f"{source} is not a valid {model_type} config: {cause}") from error
    vocab = spec.dims.vocab
    ends = _eos_token_ids(top.get("text_config", top), source, vocab)
    ends |= _eos_token_ids(generation, made_from or generation_path, vocab)
    # Only the text config describes the vocabulary. An outer id may be left from a larger one, and cannot occur.
    ends |= {token for token in _eos_token_ids(top, source) if token < vocab}
    identity = Identity(config_digest(content, overrides))
    return replace(spec, eos_token_ids=ends, overrides=overrides or None, marks=marks, identity=identity)


def with_generation_config(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Takes the defaults for sampling from another folder's generation config, and adds its end tokens."""
    path = folder / GENERATION_FILE
    is_model_without_one = (folder / "config.json").exists() and not path.exists()
    config = {} if is_model_without_one else _parse_json(path, _read_bytes(path))
    spec = replace(spec, eos_token_ids=spec.eos_token_ids | _eos_token_ids(config, path, spec.dims.vocab))
    return override_generation(spec, {key: config.get(key) for key in GENERATION_KEYS}, False, path)


def read_optional(path: Path) -> dict[str, Any]:
    return _parse_json(path, _read_bytes(path)) if path.exists() else {}


def _describe(name: str, folder: Path, model_type: str, top: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    from transformers import CONFIG_MAPPING, AutoConfig

    text = top.get("text_config", top)
    scheme = read_scheme(top, text)
    text_type = f"{model_type}_text" if f"{model_type}_text" in CONFIG_MAPPING else model_type
    fields = CONFIG_MENDS[model_type](text) if model_type in CONFIG_MENDS else text
    config: Any = AutoConfig.for_model(**fields | {"model_type": text_type})
    require_causal(config, top.get("architectures"))
    refuse_unread_keys(config, text)
    dims = FAMILIES[model_type](config)
    if not 0 <= dims.norm_eps < 1:
        raise ValueError(f"its norms have an epsilon of {dims.norm_eps}")
    ropes = dict.fromkeys(block.mixer.rope for block in dims.blocks)
    tables = {rope: rope_table(config, rope) for rope in ropes if rope}
    tied = config.tie_word_embeddings
    return ModelSpec(
        name=name,
        folder=folder,
        model_type=model_type,
        dims=dims,
        max_positions=max_positions(config, list(tables)),
        ropes=tables,
        tied_embeddings=tied if text is top else top.get("tie_word_embeddings", tied),
        scheme=scheme,
        eos_token_ids=frozenset(),
        sampling_defaults={key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None},
    )


def _read_bytes(path: Path) -> bytes:
    with readable(path):
        return path.read_bytes()


def _parse_json(path: Path, text: bytes) -> dict[str, Any]:
    """Parses a JSON object. Given bytes, the parser skips a byte-order mark."""
    try:
        content = json.loads(text, object_hook=_decode_float)
    except (ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _decode_float(fields: dict[str, Any]) -> object:
    """Undoes how transformers saves infinity: {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _eos_token_ids(config: dict[str, Any], source: object, vocab: int | None = None) -> frozenset[int]:
    eos = config.get("eos_token_id")
    ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    for token in ids:
        if type(token) is not int or token < 0:
            raise StartupError(f"in {source}, eos_token_id must be a token id or a list of them: it is {eos!r}")
        if vocab and token >= vocab:
            raise StartupError(f"in {source}, eos_token_id {token} is outside the vocabulary, 0 to {vocab - 1}")
    return frozenset(ids)
