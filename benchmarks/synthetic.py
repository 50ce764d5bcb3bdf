"""Writes models with random weights, for the demo, the tests and the benchmarks. Needs no network."""

import copy
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from warmstate.runtime.models.families.config import ATTENTION, LINEAR
from warmstate.runtime.models.shapes import Config, qwen3_5_config

# Attention feeds a later state, and there is more than one layer of each kind.
TINY = qwen3_5_config(96, 160, layers=5, heads=4, kv_heads=2, value_heads=4, head_dim=16, partial_rotary_factor=0.5) | {
    "vocab_size": 1000,
    "layer_types": [LINEAR, ATTENTION, LINEAR, ATTENTION, LINEAR],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SMALL = qwen3_5_config(256, 768, layers=8, heads=4, kv_heads=2, value_heads=4, head_dim=128) | {
    "vocab_size": 4096,
    "linear_num_key_heads": 2,
}
DEFAULTS: Config = {"max_position_embeddings": 32768, "bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
WORDS = """
the a of and to in is it for on with as by from that this we you not are system user assistant state cache
rank token prefix reply page slot model answer question river harbour winter garden signal engine letter market
""".split()  # noqa: SIM905
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
VISION_TOKENS = {  # by their keys in a config
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
PROCESSOR: Config = {  # as Qwen3.5's
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: Path, config: Config = TINY, template: str = CHATML) -> Path:
    """Writes the config as given, and bf16 weights under the names that transformers uses in memory."""
    from transformers import AutoModelForCausalLM

    hf_config = make_config(config)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(hf_config)
    shapes = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
    if hf_config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    random = torch.Generator().manual_seed(1)
    centred = hf_config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4"))
    tensors = {name: random_weights(name, shape, centred, random).bfloat16() for name, shape in shapes.items()}
    for at, module in skeleton.named_modules():
        if at.endswith(".ple_embedding"):
            table = tensors.pop(f"{at}.ngram_embedding.weight")
            tensors |= _ngram_tensors(at, module, table.chunk(hf_config.split_ngram_parts), random)
    folder.mkdir(parents=True, exist_ok=True)
    stated = DEFAULTS | {"architectures": config.get("architectures", [type(skeleton).__name__])} | config
    (folder / "config.json").write_text(json.dumps(stated, indent=2))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder, hf_config.vocab_size, template)
    return folder


def as_published(folder: Path) -> Path:
    """Gives the tensors of a model from `write_model` the names and layouts that transformers saves them with."""
    from transformers import AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    path, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(make_config(config))
    tensors = revert_weight_conversion(skeleton, load(path.read_bytes()))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return folder


def add_tower(folder: Path, tower: Config, processor: Config = PROCESSOR) -> Path:
    """Gives a Qwen3.5 model from `write_model` a vision tower, and the names and nested config of a published one."""
    from transformers import AutoModel

    text = json.loads((folder / "config.json").read_text())
    config = with_tower(text, tower)
    with torch.device("meta"):
        skeleton = AutoModel.from_config(make_config(config).vision_config)
    random, path = torch.Generator().manual_seed(3), folder / "model.safetensors"
    tensors = {name.replace("model.", "model.language_model.", 1): t for name, t in load(path.read_bytes()).items()}
    for name, tensor in skeleton.state_dict().items():
        tensors[f"model.visual.{name}"] = _tower_weights(name, tensor.shape, random).bfloat16()
    save_file(tensors, path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))
    write_tokenizer(folder, text["vocab_size"], (folder / "chat_template.jinja").read_text(), [*VISION_TOKENS.values()])
    return folder


def with_tower(text: Config, tower: Config) -> Config:
    """Nests a Qwen3.5 config as a published one is. It takes `architectures` out of `text`."""
    first_token = len(SPECIAL_TOKENS) + len(TAGS)
    config = {key: first_token + index for index, key in enumerate(VISION_TOKENS)} | {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
    }
    config["vision_config"]["model_type"] = config["model_type"]  # as published
    return config


def make_config(config: Config) -> Any:
    """Makes a transformers config."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(DEFAULTS | config))


def random_weights(
    name: str, shape: Sequence[int], norms_are_centred: bool, random: torch.Generator | None = None
) -> Tensor:
    values = torch.randn(shape, generator=random)
    if name.endswith(("forget_gate.A_log", "forget_gate.dt_bias")):  # KDA's. Its bias is what makes a state last
        return values / 4 if name.endswith("A_log") else values - 7
    if name.endswith("A_log"):
        # States that last for 50 to 2,000 tokens. With the usual initialisation they fade within
        # a few, and a cache that lost them would go unnoticed.
        return -torch.linspace(math.log(50), math.log(2000), shape[0])
    if "norm" in name:
        is_centred = norms_are_centred and "linear_attn" not in name
        return values / 8 if is_centred else 1 + values / 8
    return values * (1.5 if "embed" in name else 1) / math.sqrt(shape[-1])


def _ngram_tensors(at: str, module: Any, shards: Sequence[Tensor], random: torch.Generator) -> dict[str, Tensor]:
    """Gives Qwen4's hash constants, and its table in shards as it is published."""
    return {
        f"{at}.layer_multipliers": torch.randint(1 << 44, [module.ngram_size], generator=random) | 1,
        f"{at}.ngram_heads_vocab_sizes": torch.tensor(module.head_vocab_sizes),
        f"{at}.ngram_heads_offsets": torch.tensor(module.head_offsets),
        **{f"{at}.ngram_embedding.shard_{index}.weight": shard.clone() for index, shard in enumerate(shards)},
    }


def _tower_weights(name: str, shape: Sequence[int], random: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=random)
    if len(shape) == 1:
        return name.endswith("weight") + values / 8
    return values / (2 if "pos_embed" in name else math.sqrt(math.prod(shape[1:])))


def filler_tokens(first: int, end: int) -> list[str]:
    return [f"Ġw{i}" for i in range(first, end)]


def write_tokenizer(folder: Path, size: int, template: str, more_special: Sequence[str] = ()) -> None:
    """Writes a byte-level BPE in which each of WORDS is one token, padded with numbered fillers."""
    merges = dict.fromkeys((("Ġ" + word)[:i], ("Ġ" + word)[i]) for word in WORDS for i in range(1, len(word) + 1))
    pieces = [
        *SPECIAL_TOKENS,
        *TAGS,
        *more_special,
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *map("".join, merges),
    ]
    pieces += filler_tokens(len(pieces), size)
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *more_special])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template)
