"""Describes a vision tower, from a model's config files or from an mmproj file's metadata."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from warmstate.runtime.models.families.config import UnsupportedConfig, require
from warmstate.runtime.models.vision.spec import CHANNELS, VisionSpec
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json

if TYPE_CHECKING:
    from warmstate.runtime.weights.gguf.file import GgufFile

WITH_TOWERS = ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe")
PROJECTOR = "qwen3vl_merger"
TOKENS = {"start_token_id": "<|vision_start|>", "image_token_id": "<|image_pad|>", "end_token_id": "<|vision_end|>"}


def from_configs(top: Json, processor: Json) -> VisionSpec:
    """Takes config.json, and the image processor's settings."""
    from transformers import AutoConfig

    config: Any = AutoConfig.for_model(**top)
    tower = config.vision_config
    require(tower, hidden_act="gelu_pytorch_tanh", in_channels=CHANNELS, deepstack_visual_indexes=[])
    if tower.out_hidden_size != config.text_config.hidden_size:
        raise ValueError(f"its out_hidden_size is {tower.out_hidden_size}, which is not the model's hidden_size")
    if config.text_config.rope_parameters.get("mrope_interleaved") is False:
        raise UnsupportedConfig("mrope_interleaved=False", "interleaved positions")
    size = processor.get("size") or {}
    optional = {
        "min_pixels": processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels"),
        "max_pixels": processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels"),
        "mean": _for_each_channel(processor.get("image_mean")),
        "std": _for_each_channel(processor.get("image_std")),
        "rotary_sections": tuple(config.text_config.rope_parameters.get("mrope_section", ())),
    }
    return VisionSpec(
        start_token_id=config.vision_start_token_id,
        image_token_id=config.image_token_id,
        end_token_id=config.vision_end_token_id,
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        depth=tower.depth,
        hidden=tower.hidden_size,
        intermediate=tower.intermediate_size,
        heads=tower.num_heads,
        outputs=tower.out_hidden_size,
        table_side=math.isqrt(tower.num_position_embeddings),
        frames=tower.temporal_patch_size,
        rope_theta=tower.rope_parameters["rope_theta"],
        **_stated(optional),
    )


def from_mmproj(mmproj: GgufFile, model: GgufFile) -> VisionSpec:
    """Raises StartupError if the file is not a tower for this model."""
    projector = mmproj.metadata.get("clip.projector_type") or mmproj.metadata.get("clip.vision.projector_type")
    if projector != PROJECTOR:
        raise StartupError(f"{mmproj.path} is not Qwen3.5's vision tower: its projector is {projector}")
    outputs, hidden = (
        mmproj.require("clip.vision.projection_dim"),
        model.require(f"{model.architecture}.embedding_length"),
    )
    if outputs != hidden:
        raise StartupError(f"{mmproj.path} is for a model of width {outputs}, and {model.path.name} has {hidden}")
    patch_size = mmproj.require("clip.vision.patch_size")
    optional = {
        "merge_size": mmproj.metadata.get("clip.vision.spatial_merge_size"),
        "min_pixels": mmproj.metadata.get("clip.vision.image_min_pixels"),
        "max_pixels": mmproj.metadata.get("clip.vision.image_max_pixels"),
        "mean": _for_each_channel(mmproj.metadata.get("clip.vision.image_mean")),
        "std": _for_each_channel(mmproj.metadata.get("clip.vision.image_std")),
        "rotary_sections": tuple(model.metadata.get(f"{model.architecture}.rope.dimension_sections", ())[:3]),
    }
    try:
        return VisionSpec(
            patch_size=patch_size,
            depth=mmproj.require("clip.vision.block_count"),
            hidden=mmproj.require("clip.vision.embedding_length"),
            intermediate=mmproj.require("clip.vision.feed_forward_length"),
            heads=mmproj.require("clip.vision.attention.head_count"),
            outputs=outputs,
            table_side=mmproj.require("clip.vision.image_size") // patch_size,
            mmproj=mmproj.path,
            **_stated(optional) | _token_ids(model),
        )
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"the metadata of {mmproj.path} is not valid: {error}") from error


def _token_ids(model: GgufFile) -> Json:
    vocabulary = model.require("tokenizer.ggml.tokens")
    for token in TOKENS.values():
        if token not in vocabulary:
            raise StartupError(f"{model.path} lacks the token {token}, so it cannot take images")
    return {field: vocabulary.index(token) for field, token in TOKENS.items()}


def _for_each_channel(value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    return tuple(map(float, value if isinstance(value, list) else [value] * CHANNELS))


def _stated(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
