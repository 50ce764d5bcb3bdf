"""Tiny models in every layout that we load, and transformers as the oracle for them."""

import contextlib
import functools
import json
import random
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from benchmarks.synthetic import PROCESSOR, TINY, add_tower, write_model
from support import qwen4
from warmstate import SamplingParams
from warmstate.runtime.models.shapes import with_experts

MOE = with_experts(TINY, 6, top_k=2, intermediate=48)
COMMON = {"vocab_size": 1000, "hidden_size": 96, "intermediate_size": 160}
COMMON |= {"num_attention_heads": 6, "num_key_value_heads": 2}
PLAIN = COMMON | {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 32, "tie_word_embeddings": True}
QWEN3_MOE = PLAIN | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "norm_topk_prob": False,
    "rope_theta": 1e6,
    "rope_scaling": None,
}
# The configs below use the keys of the published ones, which are older than transformers' own.
GRANITE = COMMON | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 5,
    "layer_types": ["mamba", "attention", "mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 128,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 6,
    "mamba_d_head": 32,
    "mamba_d_state": 24,
    "mamba_chunk_size": 32,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.5,
    "tie_word_embeddings": True,
}
GRANITE_MOE = GRANITE | {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 48,
    "position_embedding_type": "rope",
    "rope_theta": 1e4,
    "mamba_conv_bias": False,
    "time_step_limit": [0.3, 1.2],
}
NEMOTRON = COMMON | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*-M*EM",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "routed_scaling_factor": 2.5,
}
LFM2 = COMMON | {"model_type": "lfm2", "num_hidden_layers": 5, "full_attn_idxs": [1, 3], "rope_theta": 1e6}
LFM2 |= {"block_ff_dim": 200, "block_multiple_of": 32}
LFM2_MOE = COMMON | {
    "model_type": "lfm2_moe",
    "num_hidden_layers": 5,
    "layer_types": ["conv", "full_attention", "conv", "full_attention", "conv"],
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "routed_scaling_factor": 1.5,
}
LFM3 = COMMON | {
    "model_type": "lfm3",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "conv", "full_attention", "sliding_attention"],
    "head_dim": 32,
    "sliding_window": 21,
    "bos_token_id": None,
}
FALCON = COMMON | {
    "model_type": "falcon_h1",
    "num_hidden_layers": 2,
    "head_dim": 32,
    "rope_theta": 1e11,
    "rope_scaling": None,
    "attn_layer_indices": None,
    "mamba_use_mlp": True,
    "mlp_expansion_factor": 8,
    "mamba_d_ssm": 128,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_d_state": 24,
    "mamba_chunk_size": 32,
    "mamba_rms_norm": False,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 2.5,
    "lm_head_multiplier": 0.9,
    "attention_in_multiplier": 1.2,
    "key_multiplier": 0.4,
    "attention_out_multiplier": 0.8,
    "ssm_in_multiplier": 1.25,
    "ssm_multipliers": [0.7, 1.1, 0.85, 1.3, 0.5],
    "ssm_out_multiplier": 0.6,
    "mlp_multipliers": [0.75, 1.4],
}
OLMO = COMMON | {
    "model_type": "olmo_hybrid",
    "num_hidden_layers": 5,
    "layer_types": TINY["layer_types"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 48,
}
LATENT = COMMON | {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 32, "first_k_dense_replace": 1, "num_experts": 12}
LATENT |= {"moe_intermediate_size": 48, "num_shared_experts": 1}
KIMI = LATENT | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 5,
    "linear_attn_config": {"kda_layers": [1, 3, 5], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": 32},
    "head_dim": 24,
    "mla_use_nope": True,
    "num_experts_per_token": 3,
    "num_expert_group": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "moe_layer_freq": 1,
    "use_grouped_topk": True,
    "rope_theta": 1e4,
    "rope_scaling": None,
}
KIMI["linear_attn_config"]["short_conv_kernel_size"] = 3
LING = LATENT | {
    "model_type": "bailing_hybrid",
    "architectures": ["BailingMoeV3ForCausalLM"],
    "num_hidden_layers": 4,
    "layer_group_size": 2,
    "head_dim": 32,
    "q_lora_rank": 32,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "expert_swiglu_limit_list": [0, 0, 1, 0.5],
    "share_expert_swiglu_limit_list": [0, 0.7, 0, 1],
    "moe_shared_expert_intermediate_size": 48,
    "num_nextn_predict_layers": 1,
    "kda_safe_gate": True,
    "kda_lower_bound": -4.0,
    "no_kda_lora": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "score_function": "sigmoid",
    "num_kv_heads_for_linear_attn": 0,
    "partial_rotary_factor": 0.5,
    "rotary_dim": 16,
    "rope_theta": 6000,
    "rope_scaling": None,
}
# As in the largest real tower, neither a head nor the MLP fills whole vectors.
TOWER = {"depth": 2, "hidden_size": 96, "num_heads": 4, "intermediate_size": 112, "num_position_embeddings": 36}
TOWER |= {"deepstack_visual_indexes": [], "hidden_act": "gelu_pytorch_tanh"}
# An image has at least 4 tokens. No default has these values.
TINY_PROCESSOR = PROCESSOR | {"size": {"shortest_edge": 64 * 64, "longest_edge": 1 << 24}}
TINY_PROCESSOR |= {"image_mean": [0.5, 0.375, 0.625], "image_std": [0.25, 0.5, 0.375]}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def qwen_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file({name: t.contiguous().clone() for name, t in change(load_file(path)).items()}, path, {"format": "pt"})
    return folder


def retrained(folder, target, seed=0):
    """A copy of a model in which every tensor has changed a little."""
    noise = torch.Generator().manual_seed(seed)

    def change(tensors):
        return {
            name: (t * (1 + 0.3 * torch.randn(t.shape, generator=noise))).to(t.dtype) for name, t in tensors.items()
        }

    return edit_tensors(shutil.copytree(folder, target), change)


def zero_tail(path, count):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))
    return path


def publish(folder):
    """As on the hub: a nested config, other names, tensors that are not ours, and shards."""
    text = json.loads((folder / "config.json").read_text())
    top = {
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
    }
    text.pop("partial_rotary_factor", None)
    (folder / "config.json").write_text(json.dumps(top | {"text_config": text}))
    tensors = {
        n.replace("model.", "model.language_model.", 1): t for n, t in load_file(folder / "model.safetensors").items()
    }
    tensors |= {"model.visual.merger.weight": torch.ones(3)}
    shards = {name: f"part-{len(name) % 3}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "model.safetensors").unlink()
    return folder


def add_draft_head(tensors):
    """Makes the model lean towards each token's successor, and adds an MTP head that mostly says so too."""
    random, table = torch.Generator().manual_seed(2), tensors["model.embed_tokens.weight"]
    hidden = table.shape[1]

    def noise(*shape):
        return (torch.randn(shape, generator=random) / shape[-1] ** 0.5).bfloat16()

    layer = {
        name.removeprefix("model.layers.1."): t for name, t in tensors.items() if name.startswith("model.layers.1.")
    }
    head = {f"mtp.layers.0.{name}": noise(*tensor.shape) for name, tensor in layer.items()}
    head |= {f"mtp.{name}.weight": noise(hidden) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["mtp.fc.weight"] = torch.cat([3 * torch.eye(hidden).bfloat16(), noise(hidden, hidden)], 1)
    return tensors | head | {"lm_head.weight": table.roll(7, 0), "model.embed_tokens.weight": 5 * table}


def move_head_out(folder):
    """As compressed-tensors saves an MTP head: in a file of its own, with an index that names both files."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name].clone() for name in tensors if files[name] == file}, folder / "partial")
        (folder / "partial").replace(folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def write_with_head(folder, config):
    """It ends in an attention layer, on which transformers models the head."""
    config = config | {"tie_word_embeddings": False, "num_hidden_layers": 4, "layer_types": config["layer_types"][:4]}
    return edit_tensors(write_model(folder, config), add_draft_head)


def split_experts(tensors, gate_up=("gate_proj", "up_proj"), down="down_proj"):
    layouts = {"gate_up_proj": gate_up, "up_proj": ["up_proj"], "down_proj": [down]}
    for name in [name for name in tensors if name.endswith(tuple(f"experts.{fused}" for fused in layouts))]:
        at, _, fused = name.rpartition(".")
        parts = layouts[fused]
        for expert, matrix in enumerate(tensors.pop(name)):
            tensors |= {f"{at}.{expert}.{p}.weight": m for p, m in zip(parts, matrix.chunk(len(parts)), strict=True)}
    return tensors


def rename(tensors, *pairs):
    for old, new in pairs:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def published_granite(tensors):
    return rename(
        tensors,
        ("experts.gate_up_proj", "input_linear.weight"),
        ("experts.down_proj", "output_linear.weight"),
        ("router.weight", "router.layer.weight"),
    )


def published_nemotron(tensors):
    return rename(split_experts(tensors), ("model.", "backbone."))


def published_olmo(tensors):
    for name in [name for name in tensors if name.endswith("conv1d.weight")]:
        for part, weight in zip("qkv", tensors.pop(name).split([48, 48, 96]), strict=True):
            tensors[name.replace("conv1d", f"{part}_conv1d")] = weight
        layer = name.partition("linear_attn")[0]
        tensors[f"{layer}attention_layer_norm.weight"] = tensors.pop(f"{layer}input_layernorm.weight")
        tensors[f"{layer}feedforward_layer_norm.weight"] = tensors.pop(f"{layer}post_attention_layernorm.weight")
    return tensors


def published_kda(tensors):
    for name in [name for name in tensors if name.endswith(".conv1d.weight")]:
        parts = zip("qkv", tensors.pop(name).chunk(3), strict=True)
        tensors |= {name.replace("conv1d", f"{part}_conv1d"): weight for part, weight in parts}
    return rename(tensors, ("forget_gate.", ""))


def published_kimi(tensors):
    moved = [(f"mlp.{name}", f"block_sparse_moe.{name}") for name in ("experts", "shared_experts", "gate.")]
    return rename(split_experts(published_kda(tensors), ("w1", "w3"), "w2"), *moved)


def published_ling(tensors):
    """With a part of an MTP layer."""
    tensors["model.layers.4.enorm.weight"] = tensors["model.norm.weight"]
    latent = [(f"{depth}.self_attn.o_proj", f"{depth}.self_attn.dense") for depth in (1, 3)]
    others = ("self_attn", "attention"), ("embed_tokens", "word_embeddings"), ("e_score_correction", "expert")
    return rename(split_experts(published_kda(tensors)), *latent, *others)


def to_fp8(tensors, widen):
    """Quantises projections in blocks of 128 by 128. With `widen`, stores what that stands for."""
    random = torch.Generator().manual_seed(0)
    for name in [n for n in tensors if "proj" in n and "in_proj_ba" not in n]:
        rows, columns = tensors[name].shape
        scales = 2.0 ** -torch.randint(4, 9, (-(-rows // 128), -(-columns // 128)), generator=random)
        full = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        values = (tensors[name] / full).to(torch.float8_e4m3fn)
        tensors |= {name: values.float() * full} if widen else {name: values, f"{name}_scale_inv": scales}
    return tensors


def write_next(folder):
    return edit_tensors(write_model(folder, MOE | {"model_type": "qwen3_next"}), split_experts)


def write_vision(folder, config=TINY):
    return add_tower(write_model(folder, config, qwen_template("qwen3_5_think")), TOWER, TINY_PROCESSOR)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
RECIPES = {
    "dense": lambda f: write_model(f, template=qwen_template("qwen3_5_think")),
    "published": lambda f: publish(write_model(f)),
    "moe": lambda f: write_model(f, MOE),
    "moe_published": lambda f: publish(edit_tensors(write_model(f, MOE), split_experts)),
    "mtp": lambda f: write_with_head(f, TINY),
    "mtp_moe": lambda f: edit_tensors(write_with_head(f, MOE), split_experts),
    "vision": write_vision,
    "vision_moe": lambda f: write_vision(f, MOE),
    "vision_mtp": lambda f: add_tower(write_with_head(f, TINY), TOWER, TINY_PROCESSOR),
    "qwen4": lambda f: write_model(f, qwen4.DENSE),
    "qwen4_moe": lambda f: edit_tensors(write_model(f, qwen4.MOE), split_experts),
    "qwen4_exp": lambda f: write_model(f, qwen4.EXP),
    "qwen4_mtp": lambda f: edit_tensors(write_model(f, qwen4.HEADED), qwen4.add_draft_head),
    "qwen4_short": lambda f: edit_tensors(write_model(f, qwen4.SHORT), qwen4.add_draft_head),
    "qwen4_vision": lambda f: write_vision(f, qwen4.EXP),
    "next": write_next,
    "fp8": lambda f: edit_config(edit_tensors(write_next(f), lambda t: to_fp8(t, False)), quantization_config=FP8),
    "fp8_widened": lambda f: edit_tensors(write_next(f), lambda t: to_fp8(t, True)),
    "llama": lambda f: write_model(f, PLAIN | {"model_type": "llama", "rope_parameters": LLAMA3_ROPE}),
    "qwen3": lambda f: write_model(f, PLAIN | {"model_type": "qwen3", "rope_parameters": YARN_ROPE}),
    "qwen3_moe": lambda f: edit_tensors(write_model(f, QWEN3_MOE), split_experts),
    "granite": lambda f: write_model(f, GRANITE),
    "granite_moe": lambda f: edit_tensors(write_model(f, GRANITE_MOE), published_granite),
    "nemotron": lambda f: edit_tensors(write_model(f, NEMOTRON), published_nemotron),
    "nemotron_latent": lambda f: write_model(f, NEMOTRON | {"moe_latent_size": 32, "norm_topk_prob": False}),
    "kimi": lambda f: edit_tensors(write_model(f, KIMI), published_kimi),
    "ling": lambda f: edit_tensors(write_model(f, LING), published_ling),
    "lfm2": lambda f: write_model(f, LFM2),
    "lfm2_moe": lambda f: edit_tensors(write_model(f, LFM2_MOE), lambda t: split_experts(t, ("w1", "w3"), "w2")),
    "lfm3": lambda f: edit_tensors(write_model(f, LFM3), lambda t: rename(t, ("g_proj", "gate_proj"))),
    "lfm3_plain": lambda f: write_model(f, LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}),
    "falcon": lambda f: write_model(f, FALCON),
    "falcon_norm": lambda f: write_model(f, FALCON | {"mamba_rms_norm": True, "mamba_n_groups": 2}),
    "falcon_norm_first": lambda f: write_model(f, FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
    "olmo": lambda f: edit_tensors(write_model(f, OLMO | {"rope_parameters": {"rope_theta": None}}), published_olmo),
    "olmo_rope": lambda f: write_model(f, OLMO | {"rope_theta": 5e5, "linear_allow_neg_eigval": False}),
}
shared_random = random.Random(0)  # conftest.py seeds it for each test


def token_ids(count):
    return [shared_random.randrange(10, TINY["vocab_size"]) for _ in range(count)]


def stoppable_exchange(llm, length, stop_token_ids=()):
    """A prompt and its greedy reply, which a stop on the last token, or on these, would end no sooner."""
    while True:
        prompt = token_ids(5)
        [result] = llm.generate([prompt], SamplingParams(max_tokens=length, temperature=0, ignore_eos=True))
        *body, last = result.token_ids
        if {last, *stop_token_ids}.isdisjoint(body):
            return prompt, result.token_ids


@contextlib.contextmanager
def without_fla():
    """Some versions of transformers hand even CPU tensors to fla's kernels, if they find it as they import a model."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ["fla", *(name for name in sys.modules if name.startswith("fla."))]:
            patch.setitem(sys.modules, name, None)
        yield


@functools.cache
def oracle(folder):
    """Runs on the CPU."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)
    config.get_text_config().tie_word_embeddings = config.tie_word_embeddings  # transformers 5.17 reads only the inner
    with without_fla():
        return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(folder, ids):
    """Row i is the distribution of the token that follows ids[i]."""
    return oracle(folder)(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def greedy_error(folder, prompt, tokens, logprobs):
    """How far reported logprobs are from the oracle's, for these tokens and for its own best."""
    rows = oracle_logprobs(folder, prompt + tokens[:-1])[len(prompt) - 1 :]
    wanted = torch.stack([rows[range(len(tokens)), tokens], rows.max(-1).values])
    return float((wanted - torch.tensor(logprobs)).abs().max())


def completion_error(folder, completion):
    logprobs = [score.logprob for score in completion.logprobs]
    return greedy_error(folder, completion.prompt_token_ids, completion.token_ids, logprobs)


@functools.cache
def smollm_commit():
    """The commit that transformers loads. A mirror of the hub may name another in its API than with its files."""
    return Path(hf_hub_download(SMOLLM, "config.json")).parent.name
