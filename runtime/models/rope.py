"""Works out RoPE's frequencies from a config, for each `Rope` that a model's mixers name."""

from typing import Any

import torch

from warmstate.kernels.params import Rope, RopeTable
from warmstate.runtime.models.families.config import SLIDING, UnsupportedConfig
from warmstate.runtime.models.unread_keys import refuse_unread_rope_keys

FIXED_ROPE_TYPES = ("linear", "llama3", "proportional", "yarn")


def rope_table(config: Any, rope: Rope) -> RopeTable:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = _parameters(config, rope)
    refuse_unread_rope_keys(parameters)
    rope_type, scale = parameters["rope_type"], 1.0
    if rope_type in FIXED_ROPE_TYPES:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=rope.layer_type)
    elif rope_type == "default":
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, rope.width, 2) / rope.width)
        divisors = getattr(config, "rope_divisors", None)  # from a GGUF file
        if divisors and rope.layer_type != SLIDING:
            frequencies /= torch.tensor(divisors)
    else:
        raise UnsupportedConfig(f"rope type {rope_type!r}", f"plain RoPE, {', '.join(FIXED_ROPE_TYPES)}")
    if not frequencies.isfinite().all():
        raise ValueError("its rope_theta or RoPE scaling gives frequencies that are not finite")
    if 2 * len(frequencies) != rope.width:
        raise ValueError(f"its RoPE parameters rotate {2 * len(frequencies)} dimensions, and its layers {rope.width}")
    return RopeTable(tuple(frequencies.tolist()), scale)


def max_positions(config: Any, ropes: list[Rope]) -> int:
    """Gives the length limit. Model cards turn YaRN on without raising `max_position_embeddings`."""
    limits = [limit := config.max_position_embeddings]
    for parameters in (_parameters(config, rope) for rope in ropes):
        if parameters["rope_type"] == "yarn" and parameters.get("factor"):
            limits.append(int(parameters["factor"] * (parameters.get("original_max_position_embeddings") or limit)))
    return int(max(limits))


def _parameters(config: Any, rope: Rope) -> Any:
    return config.rope_parameters[rope.layer_type] if rope.layer_type else config.rope_parameters
