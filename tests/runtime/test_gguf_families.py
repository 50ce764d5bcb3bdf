"""GGUF files of the Mamba-2 and short-convolution families, named by the table that llama.cpp's converter uses."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from benchmarks.synthetic import make_config, write_model
from support.gguf_files import tokenizer_keys, write_file
from support.models import FALCON, GRANITE, LFM2, LFM2_MOE, NEMOTRON, completion_error, rename, token_ids
from warmstate import LLM, SamplingParams, StartupError
from warmstate.runtime.models.opening import open_model

GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
GRANITE_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
NO_MAMBA = {"layer_types": ["attention"] * 5, "position_embedding_type": "rope", "rope_theta": 1e3}
NEMOTRON_MOE = NEMOTRON | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96}
FALCON_AS_FOLDED = {key: value for key, value in FALCON.items() if "multiplier" not in key}
FALCON_AS_FOLDED |= {"mamba_norm_before_gate": False}
MODELS = {
    "falcon-h1": FALCON_AS_FOLDED,
    "falcon-h1 with a norm": FALCON_AS_FOLDED | {"mamba_rms_norm": True, "mamba_n_groups": 2},
    "granitehybrid": GRANITE,
    "granitehybrid with experts": GRANITE | GRANITE_EXPERTS | {"mamba_conv_bias": False},
    "granitemoe": GRANITE | GRANITE_EXPERTS | NO_MAMBA,
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*M-"},
    "nemotron_h_moe": NEMOTRON_MOE | {"moe_latent_size": 32},
    "lfm2": LFM2,
    "lfm2moe": LFM2_MOE | {"moe_intermediate_size": 64},
}
WITH_KV = ("full_attention", "hybrid")
GATE_UP = {"gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "up_proj": ["ffn_up_exps"], "down_proj": ["ffn_down_exps"]}
CONVERTERS_RENAMES = [("dt_bias", "dt_proj.bias"), ("correction_bias", "correction.bias"), ("t_bias", "t_bias.bias")]
CONVERTERS_RENAMES += [("moe.router.", "moe.router.layer.")]


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def convert(folder, model, changes=None, extra=None):
    """Writes a file in Q8_0. The folder's safetensors then hold the same weights, widened."""
    architecture, config = model.split()[0], make_config(MODELS[model])
    weights = load_file(write_model(folder, MODELS[model]) / "model.safetensors")
    weights = {name: tensor.float() for name, tensor in weights.items()}
    stored = {}
    for name, values in gguf_tensors(architecture, config, weights):
        if values.dim() == 1 or any(part in name for part in ("conv1d", "conv.conv", "gate_inp")):
            stored[name] = small_tensor(name, values, config).numpy()
            continue
        blocks = gguf.quantize(values.contiguous().numpy(), Type.Q8_0)
        values.copy_(torch.tensor(gguf.dequantize(blocks, Type.Q8_0)))
        if ("attn_q." in name or "attn_k." in name) and architecture.startswith(("granite", "nemotron")):
            blocks = blocks.reshape(-1, 2, head_dim(config) // 2, blocks.shape[-1]).swapaxes(1, 2).reshape(blocks.shape)
        stored[name] = blocks
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    keys = {f"{architecture}.{key}": value for key, value in (model_keys(config, weights) | (changes or {})).items()}
    keys |= tokenizer_keys(folder)
    return write_file(folder / "model.gguf", architecture, keys, stored | (extra or {}), Type.Q8_0)


def gguf_tensors(architecture, config, weights):
    """Gives each stored tensor's name, and a view of its values."""
    [known] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    renames = CONVERTERS_RENAMES + [("model.", "backbone."), ("dt_proj", "dt")] * architecture.startswith("nemotron")
    for name, tensor in rename(weights, *renames).items():
        parts = []
        if ".experts." in name:
            parts = GATE_UP[name.rpartition(".")[2]]
        elif "shared_mlp" in name:
            kinds = ["gate", "up"] if "input_linear" in name else ["down"]
            parts = [f"ffn_{kind}{'_shexp' * bool(config.num_local_experts)}" for kind in kinds]
        if parts:
            names = [f"blk.{name.split('.')[2]}.{part}.weight" for part in parts]
            yield from zip(names, tensor.chunk(len(parts), dim=-2), strict=True)
        else:
            yield table.get_name(name, try_suffixes=(".weight", ".bias")) or pytest.fail(name), tensor


def small_tensor(name, values, config):
    if name.endswith(("ssm_a", "ssm_d")):
        return (-values.exp() if name.endswith("ssm_a") else values)[:, None]
    if "ssm_norm" in name:
        return values.view(getattr(config, "n_groups", None) or config.mamba_n_groups, -1)
    return values.squeeze()


def head_dim(config):
    return getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def model_keys(config, weights):
    def first(*names):
        return next((getattr(config, name) for name in names if hasattr(config, name)), None)

    types, heads = config.layer_types, first("mamba_num_heads", "mamba_n_heads")
    w1 = weights.get("model.layers.0.feed_forward.w1.weight")
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size if w1 is None else len(w1),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [config.num_key_value_heads * (kind in WITH_KV) for kind in types],
        "attention.key_length": first("head_dim"),
        "attention.layer_norm_rms_epsilon": first("rms_norm_eps", "norm_eps"),
        "attention.layer_norm_epsilon": first("layer_norm_epsilon"),
        "rope.freq_base": (first("rope_parameters") or {}).get("rope_theta"),
        "rope.scaling.finetuned": "linear_attention" not in types,
        "attention.scale": first("attention_multiplier"),
        "embedding_scale": first("embedding_multiplier"),
        "residual_scale": first("residual_multiplier"),
        "logit_scale": first("logits_scaling"),
        "expert_count": first("num_local_experts", "num_experts"),
        "expert_used_count": first("num_experts_per_tok"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
        "expert_shared_feed_forward_length": first("shared_intermediate_size", "moe_shared_expert_intermediate_size"),
        "expert_weights_norm": first("norm_topk_prob"),
        "expert_weights_scale": first("routed_scaling_factor"),
        "moe_latent_size": first("moe_latent_size"),
        "leading_dense_block_count": first("num_dense_layers"),
        "shortconv.l_cache": first("conv_L_cache"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads and heads * first("mamba_head_dim", "mamba_d_head"),
        "ssm.state_size": first("ssm_state_size", "mamba_d_state"),
        "ssm.group_count": first("n_groups", "mamba_n_groups"),
        "ssm.conv_kernel": first("conv_kernel", "mamba_d_conv"),
    }


@pytest.mark.parametrize("model", MODELS)
def test_a_familys_file_matches_transformers_on_its_widened_weights(tmp_path, model):
    llm = LLM(convert(tmp_path, model), device="cpu", dtype="float32", cache_memory="4MiB", max_model_len=256)
    assert completion_error(tmp_path, llm.generate([token_ids(40)], GREEDY)[0]) < 2e-4


def test_a_block_after_the_layers_is_passed_over_if_the_family_has_no_draft_head(tmp_path):
    plain = open_model(str(convert(tmp_path / "plain", "nemotron_h")))
    changes = {"block_count": 6, "nextn_predict_layers": 1}
    file = convert(tmp_path, "nemotron_h", changes, {"blk.5.nextn.enorm.weight": torch.ones(96).numpy()})
    assert open_model(str(file)).footprint == plain.footprint


@pytest.mark.parametrize(
    ("model", "changes", "named"),
    [
        ("nemotron_h_moe", {"expert_used_count": [0, 2, 0, 0, 0, 0, 4, 0]}, "experts that differ by layer"),
        ("lfm2", {"attention.sliding_window": 30}, "a sliding_attention layer is not supported"),
    ],
)
def test_a_variant_that_we_do_not_run_is_refused_by_name(tmp_path, model, changes, named):
    with pytest.raises(StartupError, match=named):
        open_model(str(convert(tmp_path, model, changes)))


def test_a_setting_that_a_file_cannot_hold_may_be_given(tmp_path):
    spec = open_model(str(convert(tmp_path, "falcon-h1")), overrides={"lm_head_multiplier": 0.5})
    assert spec.dims.logit_scale == 0.5
