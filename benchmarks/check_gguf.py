"""Checks files made by llama.cpp's own tools against transformers, and our tokenizers against its vectors.

python -m benchmarks.check_gguf
python -m benchmarks.check_gguf --folders MODEL --kinds f32 Q4_K_M

Converted files are kept by their folder's name. transformers gets the file's widened weights.
To learn where each belongs without our reader, the converter is also given a model in which every weight is
its own number.
"""

import argparse
import itertools
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from benchmarks import peer
from benchmarks.common import WORK
from benchmarks.synthetic import PROCESSOR, SMALL, TINY, add_tower, as_published, write_model
from benchmarks.tables import print_table
from warmstate import LLM, Completion, SamplingParams
from warmstate.runtime.models.families.falcon_h1 import MULTIPLIER_COUNTS
from warmstate.runtime.models.shapes import with_experts
from warmstate.runtime.weights.gguf.file import read_gguf
from warmstate.runtime.weights.gguf.tokenizer import build_tokenizer

TOLERANCE = 2e-3
KINDS = ("f32", "Q4_K_M", "IQ4_XS", "Q3_K_M")
# Three value heads to a key head: with two and two, the converter's reordering would be its own inverse.
DENSE = SMALL | {"num_hidden_layers": 5, "layer_types": TINY["layer_types"], "linear_num_value_heads": 6}
MOE = with_experts(DENSE | {"intermediate_size": 256}, 6, top_k=2, intermediate=256)
QWEN4 = MOE | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "hc_count": 4, "hc_lowrank": 64}
QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 32}
QWEN4 |= {"indexer_compress_ratio": 4, "ple_layer_ids": [3], "ple_embed_dim": 256, "heads_per_ngram": 2}
QWEN4 |= {"ngram_size": 3, "ple_conv_kernel_size": 4, "ngram_vocab_size_base": 200, "split_ngram_parts": 4}
QWEN4 |= {"vocab_size": 1024, "num_experts": 4}
PLAIN = {key: SMALL[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "head_dim", "rms_norm_eps")}
PLAIN |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
CONTEXT = {"original_max_position_embeddings": 8192}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
# These have the keys of the published configs, which the converter needs.
OTHER = {key: value for key, value in PLAIN.items() if key not in ("head_dim", "rms_norm_eps")}
GRANITE = OTHER | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention", "mamba"]}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_n_groups": 1, "mamba_d_conv": 4}
GRANITE |= {"mamba_expand": 2, "position_embedding_type": "nope", "shared_intermediate_size": 512}
GRANITE |= {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.7, "logits_scaling": 2}
GRANITE |= {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
GRANITE_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 256}
GRANITE_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "rope_theta": 1e5}
NEMOTRON = OTHER | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5}
NEMOTRON |= {"head_dim": 128, "mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 2}
NEMOTRON |= {"conv_kernel": 4, "layer_norm_epsilon": 1e-5}
NEMOTRON_MOE = NEMOTRON | {"hybrid_override_pattern": "ME*ME", "n_routed_experts": 6, "num_experts_per_tok": 2}
NEMOTRON_MOE |= {"moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 512, "n_shared_experts": 1}
NEMOTRON_MOE |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
LFM2 = OTHER | {"model_type": "lfm2", "layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 3}
LFM2 |= {"norm_eps": 1e-5, "rope_theta": 1e6}
LFM2_WIDTH = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
FALCON = PLAIN | {"model_type": "falcon_h1", "rope_theta": 1e11, "mamba_d_ssm": 512, "mamba_n_heads": 8}
FALCON |= {"mamba_d_head": 64, "mamba_d_state": 32, "mamba_n_groups": 2, "mamba_norm_before_gate": False}
FALCON |= dict.fromkeys(MULTIPLIER_COUNTS, 1.0) | {"ssm_multipliers": [1.0] * 5, "mlp_multipliers": [1.0] * 2}
MULTIPLIERS = {key: 0.6 + index / 10 for index, key in enumerate(MULTIPLIER_COUNTS)}
MULTIPLIERS |= {"ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7], "mlp_multipliers": [0.8, 1.3]}
ONLY_F32 = ("falcon-h1-multipliers",)  # the converter multiplies its weights, and so the numbered ones too
LFM3 = OTHER | {"model_type": "lfm3", "layer_types": ["sliding_attention", "conv", "full_attention"], "head_dim": 128}
LFM3 |= {"conv_L_cache": 7, "norm_eps": 1e-5, "sliding_window": 40, "bos_token_id": None}
LFM3["rope_parameters"] = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
LATENT = OTHER | EXPERTS | {"num_key_value_heads": 4, "num_hidden_layers": 4, "rms_norm_eps": 1e-5, "num_experts": 8}
LATENT |= {"kv_lora_rank": 256, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 64, "head_dim": 64}
LATENT |= {"first_k_dense_replace": 1, "num_shared_experts": 1, "routed_scaling_factor": 2.5}
KDA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": 64, "short_conv_kernel_size": 4}
LING = LATENT | {"model_type": "bailing_hybrid", "architectures": ["BailingMoeV3ForCausalLM"], "q_lora_rank": 256}
LING |= {"layer_group_size": 2, "short_conv_kernel_size": 4, "no_kda_lora": True, "kda_safe_gate": True}
LING |= {"kda_lower_bound": -5.0, "gated_attention_proj_granularity_type": "head_wise", "rope_theta": 6000}
LING |= {"n_group": 4, "topk_group": 2, "moe_shared_expert_intermediate_size": 256, "score_function": "sigmoid"}
LING |= {"expert_swiglu_limit_list": [0, 0, 1, 1], "share_expert_swiglu_limit_list": [0, 1, 0, 0.5]}
PUBLISHED = {
    "kimi-linear": LATENT | {"model_type": "kimi_linear", "linear_attn_config": KDA, "first_k_dense_replace": 0},
    "bailingmoe3": LING,
    "falcon-h1": FALCON,
    "falcon-h1-multipliers": FALCON | MULTIPLIERS | {"mamba_rms_norm": True},
    "granitehybrid": GRANITE,
    "granitehybrid-moe": GRANITE | GRANITE_EXPERTS,
    "granite": GRANITE | GRANITE_ATTENTION,
    "granitemoe": GRANITE | GRANITE_ATTENTION | GRANITE_EXPERTS,
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON_MOE,
    "nemotron_h_moe-latent": NEMOTRON_MOE | {"moe_latent_size": 128},
    "lfm3": LFM3,
    "lfm2": LFM2 | LFM2_WIDTH,
    "lfm2moe": LFM2 | EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1},
}
CONFIGS = PUBLISHED | {
    "qwen35": DENSE,
    "qwen35moe": MOE,
    "qwen3next": MOE | {"model_type": "qwen3_next"},
    "qwen4exp": QWEN4,
    "qwen3": PLAIN | {"model_type": "qwen3", "rope_parameters": YARN_ROPE | CONTEXT},
    "qwen3moe": PLAIN | EXPERTS | {"model_type": "qwen3_moe"},
    "llama": PLAIN | {"model_type": "llama", "rope_parameters": LLAMA3_ROPE | CONTEXT},
}
TOWER = {"depth": 2, "hidden_size": 96, "num_heads": 4, "intermediate_size": 112, "num_position_embeddings": 36}
FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")
VARIANTS = [(name, ()) for name in CONFIGS]
VARIANTS += [("qwen35", ("--older-layout",)), ("qwen35", FUSED), ("qwen35moe", FUSED), ("llama", FUSED)]
# The converter cannot fuse these ones' experts.
VARIANTS += [(name, FUSED[:1]) for name in ("granitemoe", "nemotron_h_moe", "kimi-linear", "lfm2moe")]
VOCABULARIES = ("qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2", "refact")


def source_folder(name: str) -> Path:
    """Writes a random model. transformers saves it with the published tensor names, where the converter needs those."""
    folder = write_model(WORK / f"check-{name}", CONFIGS[name])
    return as_published(folder) if name in PUBLISHED else folder


def numbered_copy(folder: Path) -> Path:
    """Gives a model whose weights are numbered in the order of its tensors' names."""
    numbered = WORK / f"{folder.name}-numbered"
    if not numbered.exists():
        tensors = _float_tensors(folder)
        numbers = torch.arange(sum(tensor.numel() for tensor in tensors.values()))
        assert len(numbers) < 1 << 24, "float32 must hold every number"
        _copy_with(folder, _cut_like(tensors, numbers.float()), numbered)
    return numbered


def oracle(folder: Path, kind: str, flags: tuple[str, ...]) -> Any:
    """Loads the source model in transformers, with a file's values for every quantised weight."""
    if kind == "f32":
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tensors = _float_tensors(folder)
    weights = torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])
    numbered = gguf.GGUFReader(peer.convert(numbered_copy(folder), "f32", *flags))
    numbers = {tensor.name: tensor.data for tensor in numbered.tensors}
    for tensor in gguf.GGUFReader(peer.convert(folder, kind, *flags)).tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            places = torch.tensor(numbers[tensor.name]).long()
            weights[places] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return oracle(_copy_with(folder, _cut_like(tensors, weights), WORK / f"{folder.name}-widened"), "f32", flags)


@torch.no_grad()
def logprob_errors(file: Path, model: Any) -> tuple[float, float]:
    """Gives the largest error of a cold reply, and of one that continues it from the cache."""
    llm = LLM(file, device="cpu", dtype="float32", cache_memory="64MiB", max_model_len=512)
    params = SamplingParams(max_tokens=12, temperature=0, logprobs=5, ignore_eos=True)
    rng, prompt, errors = random.Random(0), list[int](), []
    for is_warm in (False, True):
        prompt += rng.choices(range(10, model.config.get_text_config().vocab_size), k=70)
        [reply] = llm.generate([prompt], params)
        assert bool(reply.cached_tokens) == is_warm
        errors.append(_largest_error(model(torch.tensor([prompt + reply.token_ids[:-1]])).logits, reply))
        prompt += reply.token_ids
    return errors[0], errors[1]


def check_models(variants: list[tuple[Path, tuple[str, ...]]], kinds: list[str]) -> bool:
    rows, worst = [], 0.0
    for folder, flags in variants:
        for kind in ["f32"] if folder.name.endswith(ONLY_F32) else kinds:
            errors = logprob_errors(peer.convert(folder, kind, *flags), oracle(folder, kind, flags))
            rows.append([folder.name, " ".join(flags), kind, *(f"{error:.1e}" for error in errors)])
            worst = max(worst, *errors)
    print_table(["model", "converted with", "type", "logprob error, cold", "warm"], rows)
    return worst <= TOLERANCE


@torch.no_grad()
def check_towers(names: list[str]) -> bool:
    """Asks about two images, and then again from the cache. The types are those that hold the weights exactly."""
    rows, worst = [], 0.0
    pixels = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels), Image.fromarray(pixels[:, :250])]
    chat = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image} for image in images]}]
    params = SamplingParams(max_tokens=12, temperature=0, logprobs=5, ignore_eos=True)
    for name, kind in itertools.product(
        sorted({"qwen35", "qwen35moe", "qwen4exp"}.intersection(names)), ("f32", "bf16")
    ):
        folder = WORK / f"check-{name}-vision"
        if not (folder / "preprocessor_config.json").exists():
            add_tower(write_model(folder, CONFIGS[name]), TOWER)
        file, mmproj = peer.convert(folder, kind), peer.convert(folder, kind, "--mmproj")
        llm = LLM(file, mmproj=mmproj, device="cpu", dtype="float32", cache_memory="64MiB", max_model_len=512)
        model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        inputs, errors = Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt"), []
        for is_warm in (False, True):
            [reply] = llm.chat(chat, params)
            assert bool(reply.cached_tokens) == is_warm
            ids = torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])
            logits = model(ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **inputs).logits
            errors.append(_largest_error(logits, reply))
        rows.append([name, kind, *(f"{error:.1e}" for error in errors)])
        worst = max(worst, *errors)
    print_table(["architecture", "type, with its mmproj", "logprob error, cold", "warm"], rows)
    return worst <= TOLERANCE


def check_vocabularies() -> bool:
    """The vectors are of text that was not normalised, so Qwen's NFC step is counted apart."""
    rows, passed = [], True
    for name in VOCABULARIES:
        path = peer.SOURCE / "models" / f"ggml-vocab-{name}.gguf"
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        wanted = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        file, counts = read_gguf(path), []
        for settings in ({"tokenizer.ggml.normalizer.nfc": False}, {}):
            tokenizer = build_tokenizer(replace(file, metadata=file.metadata | settings))
            found = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
            counts.append(sum(ours == theirs for ours, theirs in zip(found, wanted, strict=True)))
        rows.append([name, len(texts), *counts])
        passed &= counts[0] == len(texts)
    print_table(["vocabulary", "vectors", "equal", "equal after NFC, if the model has it"], rows)
    return passed


def _largest_error(logits: torch.Tensor, reply: Completion) -> float:
    scored = zip(logits[0, -len(reply.token_ids) :].log_softmax(-1), reply.logprobs, strict=True)
    return max(abs(float(row[token]) - value) for row, score in scored for token, value in score.top)


def _float_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: t for name, t in load_file(folder / "model.safetensors").items() if t.is_floating_point()}


def _copy_with(folder: Path, changed: dict[str, torch.Tensor], copy: Path) -> Path:
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    save_file(load_file(folder / "model.safetensors") | changed, copy / "model.safetensors", {"format": "pt"})
    return copy


def _cut_like(tensors: dict[str, torch.Tensor], flat: torch.Tensor) -> dict[str, torch.Tensor]:
    names = sorted(tensors)
    runs = flat.split([tensors[name].numel() for name in names])
    return {name: run.view(tensors[name].shape).clone() for name, run in zip(names, runs, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument(
        "--folders",
        nargs="+",
        type=Path,
        help="check only these models, each one safetensors file",
    )
    parser.add_argument("--kinds", nargs="+", default=KINDS, help="types of the converter or of llama-quantize")
    args = parser.parse_args()
    peer.build()
    if args.folders:
        sys.exit(not check_models([(folder.resolve(), ()) for folder in args.folders], args.kinds))
    names = args.architectures
    folders = {name: source_folder(name) for name in names}
    variants = [(folders[name], flags) for name, flags in VARIANTS if name in names]
    sys.exit(not all([check_vocabularies(), check_models(variants, args.kinds), check_towers(names)]))


if __name__ == "__main__":
    main()
