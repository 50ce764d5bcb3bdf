"""Tiny models in every layout that we load, and transformers as the oracle for them."""

import functools
import json
import random
from dataclasses import replace
from importlib.metadata import distribution

import torch
from safetensors.torch import load_file, save_file

from warmstate.runtime.synthetic import TINY, TINY_EXPERTS, write_model

MOE = replace(TINY, experts=TINY_EXPERTS)
PLAIN = replace(TINY, linear=None, linear_layers=0, attention_layers=2)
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
    tensors |= {"model.visual.merger.weight": torch.ones(3), "mtp.fc.weight": torch.ones(3)}
    shards = {name: f"part-{len(name) % 3}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").unlink()
    return folder


def split_experts(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        at, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else ["down_proj"]
        for expert, matrix in enumerate(tensors.pop(name)):
            tensors |= {f"{at}.{expert}.{p}.weight": m for p, m in zip(parts, matrix.chunk(len(parts)), strict=True)}
    return tensors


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
    return edit_tensors(write_model(folder, MOE, "qwen3_next"), split_experts)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
RECIPES = {
    "dense": lambda f: write_model(f, template=qwen_template("qwen3_5_think")),
    "published": lambda f: publish(write_model(f)),
    "moe": lambda f: write_model(f, MOE, "qwen3_5_moe_text"),
    "moe_published": lambda f: publish(edit_tensors(write_model(f, MOE, "qwen3_5_moe_text"), split_experts)),
    "next": write_next,
    "fp8": lambda f: edit_config(edit_tensors(write_next(f), lambda t: to_fp8(t, False)), quantization_config=FP8),
    "fp8_widened": lambda f: edit_tensors(write_next(f), lambda t: to_fp8(t, True)),
    "llama": lambda f: edit_config(
        write_model(f, PLAIN, "llama"), rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 64}
    ),
    "qwen3": lambda f: edit_config(write_model(f, PLAIN, "qwen3"), rope_parameters=YARN_ROPE),
}
_random = random.Random(0)


def token_ids(count):
    return [_random.randrange(10, TINY.vocab) for _ in range(count)]


@functools.cache
def oracle(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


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
