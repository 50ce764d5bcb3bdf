"""Writes tiny models as GGUF files, laid out as llama.cpp's converter lays them out."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from benchmarks.synthetic import TINY, make_config, write_model
from support.models import LLAMA3_ROPE, PLAIN, YARN_ROPE
from warmstate.runtime.models.shapes import with_experts

# Three value heads to a key head: with two and two, the converter's reordering would be its own inverse.
DENSE = TINY | {"linear_num_value_heads": 6}
MOE = with_experts(DENSE, 6, top_k=2, intermediate=64)
CONFIGS = {
    "qwen35": DENSE,
    "qwen35moe": MOE,
    "qwen3next": MOE | {"model_type": "qwen3_next"},
    "qwen3": PLAIN | {"model_type": "qwen3", "rope_parameters": YARN_ROPE},
    "llama": PLAIN | {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn.([qkv])_proj": r"attn_\1",
    r"self_attn.([qk])_norm": r"attn_\1_norm",
    "self_attn.o_proj": "attn_output",
    r"mlp.(\w+)_proj": r"ffn_\1",
    r"mlp.experts.(\w+)_proj": r"ffn_\1_exps.weight",
    r"mlp.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate": "ffn_gate_inp",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.out_proj": "ssm_out",
    r"linear_attn.(norm|conv1d)": r"ssm_\1",
}
QWEN4_NAMES = {
    "model.hyper_connection_mixer.": "output_hc_",
    "mtp.hyper_connection_mixer.": "mtp.layers.0.nextn.hc_head_",
    "attn_hyper_connection.": "hc_attn_",
    "mlp_hyper_connection.": "hc_ffn_",
    "(?<!output)_(?:hc|input_mix_weight|block)_(norm|down|up|inject)(_weight)?": r"_\1",
    r"self_attn.(indexer.[qk]_)(layer)?": r"\1",
    r"\.ple\.(\w+?)(_proj)?\.": r".ple_\1.",
}
JOINS = {
    **{f"hc_{at}_down_inject": [f"hc_{at}_down", f"hc_{at}_inject"] for at in ("attn", "ffn")},
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
}
DRAFT_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


def write_gguf(folder, architecture="qwen35", kind=Type.Q8_0, joined=True, draft_head=False, parts=1, metadata=None):
    """Writes a file into a folder, whose safetensors then hold the same weights, widened. Gives its first part."""
    config = make_config(CONFIGS[architecture])
    weights = load_file(write_model(folder, CONFIGS[architecture]) / "model.safetensors")
    weights = {name: tensor.float() for name, tensor in weights.items()}
    if draft_head:
        weights |= _draft_head(weights, config.hidden_size)
    stored = {}
    for name, tensor in weights.items():
        gguf_name = _gguf_name(name, config.num_hidden_layers)
        places = _moved(gguf_name, torch.arange(tensor.numel()).view(tensor.shape), architecture, config)
        values = tensor.flatten()[places]
        if tensor.dim() == 1 or "conv1d" in name or "gate_inp" in gguf_name:
            stored[gguf_name] = _changed(gguf_name, values, architecture).numpy()
        else:
            stored[gguf_name] = gguf.quantize(values.numpy(), kind)
            tensor.view(-1)[places] = torch.tensor(gguf.dequantize(stored[gguf_name], kind))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    stored = _joined(stored) if joined else _experts_apart(stored)
    if architecture == "llama":
        stored["rope_freqs.weight"] = _rope_divisors(config)
    keys = _model_keys(architecture, config, draft_head) | tokenizer_keys(folder) | (metadata or {})
    return write_file(folder / "model.gguf", architecture, keys, stored, kind, parts)


def write_qwen4_gguf(folder, source, joined):
    """Copies a `qwen4_exp` model with a draft head to Q8_0. The folder's safetensors hold the same weights, widened."""
    weights = load_file(shutil.copytree(source, folder, dirs_exist_ok=True) / "model.safetensors")
    config, stored = make_config(json.loads((folder / "config.json").read_text())), {}

    def is_quantized(name, tensor):
        return tensor.dim() > 1 and "conv1d" not in name

    for name, tensor in weights.items():
        if is_quantized(name, tensor):
            weights[name] = torch.tensor(gguf.dequantize(gguf.quantize(tensor.float().numpy(), Type.Q8_0), Type.Q8_0))
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    ngrams = {name.partition("ple_embedding.")[2]: weights.pop(name) for name in sorted(weights) if "ple_emb" in name}
    weights["per_layer_token_embd.weight"] = torch.cat([shard for name, shard in ngrams.items() if "shard" in name])
    weights["mtp.fc.weight"] = torch.cat([weights.pop(f"mtp.fc_{part}.weight") for part in ("embedding", "hidden")], 1)
    for name in [name for name in weights if "index_qk_proj" in name]:
        for part, rows in zip("qk", weights.pop(name).tensor_split([-config.indexer_head_dim]), strict=True):
            weights[name.replace("index_qk", part)] = rows
    for name, tensor in weights.items():
        for ours, theirs in QWEN4_NAMES.items():
            name = re.sub(ours, theirs, name)
        name = _gguf_name(name, config.num_hidden_layers)
        values = _changed(name, _moved(name, tensor.float(), "qwen35", config).squeeze(), "qwen35").numpy()
        stored[name] = gguf.quantize(values, Type.Q8_0) if is_quantized(name, tensor) else values
    own = {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [0, 0, 0, 0, 4] if joined else [0, 4, 0, 4, 4],
        "embedding_length_per_layer_input": weights["per_layer_token_embd.weight"].shape[1],
        "ple.layers": [layer - 1 for layer in config.ple_layer_ids],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "ple.layer_multipliers": ngrams["layer_multipliers"].tolist(),
        "ple.head_offsets": ngrams["ngram_heads_offsets"].tolist(),
        "ple.head_vocab_sizes": ngrams["ngram_heads_vocab_sizes"].tolist(),
    }
    keys = _model_keys("qwen4exp", config, True) | {f"qwen4exp.{key}": value for key, value in own.items()}
    stored = _joined(stored) if joined else _experts_apart(stored)
    return write_file(folder / "model.gguf", "qwen4exp", keys | tokenizer_keys(folder), stored, Type.Q8_0)


def write_file(path, architecture, keys, tensors=None, kind=None, parts=1):
    tensors = tensors or {}
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    for key, value in keys.items():
        if value is not None:
            items = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}*.gguf"))


def _draft_head(weights, hidden):
    layer = {n.replace("model.layers.1", "mtp.layers.0"): t.flip(0) for n, t in weights.items() if ".layers.1." in n}
    norms = {f"mtp.{name}.weight": torch.full([hidden], i / 8) for i, name in enumerate(DRAFT_NORMS.values())}
    return layer | norms | {"mtp.fc.weight": torch.eye(hidden).repeat(1, 2)}


def _gguf_name(name, layers):
    for theirs, ours in (DRAFT_NORMS | {"eh_proj": "fc"}).items():
        name = name.replace(f"mtp.{ours}.", f"blk.{layers}.nextn.{theirs}.")
    name = name.replace("mtp.layers.0", f"blk.{layers}")
    for ours, theirs in NAMES.items():
        name = re.sub(ours, theirs, name)
    return name


def _moved(name, tensor, architecture, config):
    """Reorders Llama's queries and keys, and Qwen3.5's value heads."""
    kind = name.split(".")[2] if name.startswith("blk") else name
    if architecture == "llama" and kind in ("attn_q", "attn_k"):
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if kind in ("ssm_conv1d", "ffn_gate_inp_shexp"):
        tensor = tensor.squeeze()
    if not architecture.startswith("qwen35"):
        return tensor

    def tiled(values):
        key_heads, group = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
        heads = values.chunk(key_heads * group)
        return torch.cat([heads[key * group + j] for j in range(group) for key in range(key_heads)])

    if kind in ("attn_qkv", "ssm_conv1d"):
        qk_size = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:qk_size], tiled(tensor[qk_size:])])
    if kind in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        return tiled(tensor)
    return tiled(tensor.T).T.contiguous() if kind == "ssm_out" else tensor


def _changed(name, values, architecture):
    if name.endswith("ssm_a"):
        return -values.exp()
    is_centred = architecture not in ("llama", "qwen3") and "norm" in name and "ssm_norm" not in name
    return values + 1 if is_centred else values


def _joined(stored):
    for joined, parts in JOINS.items():
        for first in [name for name in stored if name.endswith(f".{parts[0]}.weight")]:
            rows = [stored.pop(first.replace(parts[0], part)) for part in parts]
            stored[first.replace(parts[0], joined)] = np.concatenate(rows)
    return stored


def _experts_apart(stored):
    for name in [name for name in stored if "gate_up_exps" in name]:
        for part, rows in zip(("gate", "up"), np.split(stored.pop(name), 2, axis=1), strict=True):
            stored[name.replace("gate_up", part)] = np.ascontiguousarray(rows)
    return stored


def _rope_divisors(config):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    return (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()


def _model_keys(architecture, config, draft_head):
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers + draft_head,
        "nextn_predict_layers": 1 if draft_head else None,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(config.head_dim * rope.get("partial_rotary_factor", 1)),
    }
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if hasattr(config, "num_experts"):
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
        keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    if hasattr(config, "linear_num_key_heads"):
        keys |= {
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def tokenizer_keys(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    added = {token["id"]: 3 if token["special"] else 4 for token in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [added.get(i, 1) for i in range(len(vocabulary))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": vocabulary["<|im_end|>"],
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }
