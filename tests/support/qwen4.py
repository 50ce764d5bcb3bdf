"""Tiny Qwen4 models, with the config keys and tensor names of Qwen3.8-Flash-Next."""

import torch

from benchmarks.synthetic import TINY
from warmstate.runtime.models.shapes import with_experts

# Test prompts exceed the budget. With this many heads no score ties at zero, where transformers picks by chance.
DENSE = TINY | {"model_type": "qwen4_text", "hc_count": 3, "hc_lowrank": 32, "linear_num_value_heads": 6}
DENSE |= {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 32}
DENSE |= {"indexer_compress_ratio": 4}
NGRAMS = {"ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 4}
EXP = with_experts(DENSE, 6, top_k=2, intermediate=64) | NGRAMS | {"model_type": "qwen4_exp_text"}
EXP |= {"hc_count": 4, "ple_layer_ids": [3], "output_gate_type": "sigmoid", "eos_token_id": 2}
EXP |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "mamba_ssm_dtype": "float32"}
EXP |= {"mtp": {"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1, "rope_theta": 1e6}}
MOE = EXP | {"model_type": "qwen4_moe_text", "ple_layer_ids": [1, 3], "ngram_size": 2, "norm_topk_prob": False}
MOE |= {"eos_token_id": [2, 0], "output_gate_type": None}
# It ends in an attention layer, on which transformers models the head.
HEADED = EXP | {"num_hidden_layers": 4, "layer_types": EXP["layer_types"][:4]}
SHORT = EXP | {"num_hidden_layers": 2, "layer_types": EXP["layer_types"][:2], "ple_layer_ids": [1], "hc_count": 2}
SHORT |= {"linear_num_value_heads": 2}


def add_draft_head(tensors):
    """Makes the model lean towards each token's successor, and adds an MTP head that mostly says so too."""
    random, table = torch.Generator().manual_seed(2), tensors["model.embed_tokens.weight"]
    hidden, streams = table.shape[1], len(tensors["model.hyper_connection_mixer.hc_norm.weight"])
    shapes = {"pre_fc_norm_embedding.weight": [hidden], "pre_fc_norm_hidden.weight": [streams]}
    shapes["fc_hidden.weight"] = [hidden, hidden]
    for theirs, ours in ("model.layers.1.", "layers.0."), ("model.hyper_connection_mixer.", "hyper_connection_mixer."):
        shapes |= {name.replace(theirs, ours): t.shape for name, t in tensors.items() if name.startswith(theirs)}
    head = {f"mtp.{name}": torch.randn(*shape, generator=random) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    head["mtp.fc_embedding.weight"] = 3 * torch.eye(hidden)
    leaning = {"lm_head.weight": table.roll(7, 0), "model.embed_tokens.weight": 3 * table}
    return tensors | leaning | {name: tensor.bfloat16() for name, tensor in head.items()}
