"""Writes models with random weights, for the demo, the tests and the benchmarks. Needs no network."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from warmstate.kernels.dims import Dims, ExpertDims, LinearDims

TINY = Dims(1000, 96, 160, 4, 2, 32, 8, 1, 3, LinearDims(2, 4, 16, 32))
TINY_EXPERTS = ExpertDims(6, 2, 48)
SMALL = Dims(4096, 256, 768, 4, 2, 128, 32, 2, 6, LinearDims(2, 4, 128, 128))
WORDS = """
the a of and to in is it for on with as by from that this we you not are system user assistant state cache
rank token prefix reply page slot model answer question river harbour winter garden signal engine letter market
""".split()  # noqa: SIM905
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: Path, dims: Dims = TINY, model_type: str = "qwen3_5_text", template: str = CHATML) -> Path:
    from transformers import AutoModelForCausalLM

    config = make_config(dims, model_type)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    random, centred = torch.Generator().manual_seed(1), dims.linear is not None
    tensors = {
        name: _weights(name, part.shape, centred, random).bfloat16() for name, part in skeleton.named_parameters()
    }
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder, dims.vocab, template)
    return folder


def make_config(dims: Dims, model_type: str) -> Any:
    """A transformers config."""
    from transformers import AutoConfig

    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6}
    fields = {
        "vocab_size": dims.vocab,
        "hidden_size": dims.hidden,
        "intermediate_size": dims.inner,
        "num_hidden_layers": dims.attention_layers + dims.linear_layers,
        "num_attention_heads": dims.heads,
        "num_key_value_heads": dims.kv_heads,
        "head_dim": dims.head_width,
        "max_position_embeddings": 32768,
        "rope_parameters": rope,
        "tie_word_embeddings": dims.experts is None,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    if d := dims.linear:
        pairs = dims.rotary_width // 2
        rope["partial_rotary_factor"] = dims.rotary_width / dims.head_width
        rope["mrope_section"] = [(pairs + 2 - axis) // 3 for axis in range(3)]
        fields |= {"linear_num_key_heads": d.key_heads, "linear_num_value_heads": d.value_heads}
        fields |= {"linear_key_head_dim": d.key_width, "linear_value_head_dim": d.value_width}
    if e := dims.experts:
        fields |= {"num_experts": e.count, "num_experts_per_tok": e.top_k, "moe_intermediate_size": e.inner}
        fields |= {"shared_expert_intermediate_size": dims.inner}
    return AutoConfig.for_model(model_type, **fields)


def _weights(name: str, shape: torch.Size, norms_are_centred: bool, random: torch.Generator) -> Tensor:
    values = torch.randn(shape, generator=random)
    if name.endswith("A_log"):
        # States that last for 50 to 2,000 tokens. With the usual initialisation they fade within
        # a few, and a cache that lost them would go unnoticed.
        return -torch.linspace(math.log(50), math.log(2000), shape[0])
    if "norm" in name:
        return values / 8 + (not norms_are_centred or "linear_attn" in name)
    return values * (1.5 if "embed" in name else 1) / math.sqrt(shape[-1])


def _write_tokenizer(folder: Path, size: int, template: str) -> None:
    """Byte-level BPE in which each of WORDS is one token, padded with numbered fillers."""
    merges = dict.fromkeys((("Ġ" + word)[:i], ("Ġ" + word)[i]) for word in WORDS for i in range(1, len(word) + 1))
    pieces = [*SPECIAL_TOKENS, *TAGS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [f"Ġw{i}" for i in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template)
