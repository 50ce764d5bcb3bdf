"""The sizes of published models, by name, for `doctor`, `replay` and the benchmarks. No torch."""

from types import SimpleNamespace
from typing import Any

from warmstate.runtime.models.families import FAMILIES
from warmstate.runtime.models.families.config import ATTENTION, LINEAR
from warmstate.runtime.models.spec import Dims

Config = dict[str, Any]  # as in a config.json


def qwen3_5_config(
    hidden: int,
    intermediate: int,
    layers: int,
    heads: int,
    kv_heads: int,
    value_heads: int,
    head_dim: int = 256,
    partial_rotary_factor: float = 0.25,
) -> Config:
    pairs = int(head_dim * partial_rotary_factor) // 2
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "layer_types": [LINEAR, LINEAR, LINEAR, ATTENTION] * (layers // 4),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e6,
            "partial_rotary_factor": partial_rotary_factor,
            "mrope_section": [(pairs + 2 - axis) // 3 for axis in range(3)],
        },
        "tie_word_embeddings": hidden <= 2560,
    }


def with_experts(config: Config, num_experts: int, top_k: int, intermediate: int) -> Config:
    """Makes a Qwen3.5 config MoE. Its dense MLP becomes the shared expert."""
    return config | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": num_experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": intermediate,
        "shared_expert_intermediate_size": config["intermediate_size"],
        "tie_word_embeddings": False,
    }


CONFIGS: dict[str, Config] = {
    "qwen3.5-0.8b": qwen3_5_config(1024, 3584, layers=24, heads=8, kv_heads=2, value_heads=16),
    "qwen3.5-9b": qwen3_5_config(4096, 12288, layers=32, heads=16, kv_heads=4, value_heads=32),
    "qwen3.6-27b": qwen3_5_config(5120, 17408, layers=64, heads=24, kv_heads=4, value_heads=48),
    "qwen3.5-35b-a3b": with_experts(
        qwen3_5_config(2048, 512, layers=40, heads=16, kv_heads=2, value_heads=32), 256, top_k=8, intermediate=512
    ),
    "granite-4.0-h-350m": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_hidden_layers": 32,
        "layer_types": ["attention" if depth in (10, 13, 17, 27) else "mamba" for depth in range(32)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_heads": 48,
        "mamba_n_groups": 1,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.246,
        "logits_scaling": 3,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "block_ff_dim": 6656,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "num_hidden_layers": 16,
        "layer_types": [ATTENTION if depth in (2, 5, 8, 10, 12, 14) else "conv" for depth in range(16)],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
}


def _describe(config: Config) -> Dims:
    """These configs state every key that their family reads, so transformers is not needed for defaults."""
    return FAMILIES[config["model_type"].removesuffix("_text")](SimpleNamespace(**config))


SHAPES = {name: _describe(config) for name, config in CONFIGS.items()}
