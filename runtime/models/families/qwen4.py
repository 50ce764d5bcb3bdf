"""Qwen4: Qwen3.5's layers on several residual streams, with sparse attention and, beside experts, n-gram embeddings."""

from typing import Any

import numpy as np

from warmstate.kernels.params import IndexerDims, NgramDims, StreamDims
from warmstate.runtime.models.draft_head import StreamsHeadSpec
from warmstate.runtime.models.families import gguf, qwen3_5
from warmstate.runtime.models.families.config import (
    LINEAR,
    UnsupportedConfig,
    attention_dims,
    gated_delta_dims,
    require,
)
from warmstate.runtime.models.families.qwen3 import dense_mlp
from warmstate.runtime.models.mixers.gated_delta import GatedDeltaSpec
from warmstate.runtime.models.mixers.interface import MixerSpec
from warmstate.runtime.models.mixers.ngram_embedding import HashConstants, NgramEmbeddingSpec
from warmstate.runtime.models.mixers.sparse_attention import SparseAttentionSpec
from warmstate.runtime.models.residual import StreamsSpec
from warmstate.runtime.models.spec import BlockSpec, Dims
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import Architecture, Keys, Names, Piece, stacked

INDEXED = "indexed_attention"  # transformers reads a published config's "full_attention" as this
LAST_MIXER = "model.hyper_connection_mixer"
USUAL_GROUP_SIZE = 4  # llama.cpp's converter writes zeros for it, since it looks for the layers by their published name


def describe(config: Any) -> Dims:
    return _describe(config, dense_mlp(config), ngram_layers=[])


def describe_moe(config: Any) -> Dims:
    return _describe(config, qwen3_5.experts(config), config.ple_layer_ids)


def _describe(config: Any, mlp: MixerSpec, ngram_layers: list[int]) -> Dims:
    require(config, hidden_act="silu", mlp_bias=False, attn_output_gate=True)
    if config.hc_lowrank < 1:
        raise ValueError(f"hc_lowrank is {config.hc_lowrank}")
    hidden, eps = config.hidden_size, config.rms_norm_eps
    streams = StreamsSpec(StreamDims(config.hc_count, hidden, config.hc_lowrank))
    attention, is_sigmoid = _attention(config), config.output_gate_type == "sigmoid"
    linear = GatedDeltaSpec(
        hidden, gated_delta_dims(config), config.linear_conv_kernel_dim, eps, sigmoid_gate=is_sigmoid
    )
    blocks = []
    for depth, layer_type in enumerate(config.layer_types):
        at = f"model.layers.{depth}"
        if depth + 1 in ngram_layers:
            blocks.append(BlockSpec(_ngrams(config), f"{at}.ple"))
        mixer, name = (linear, "linear_attn") if layer_type == LINEAR else (attention, "self_attn")
        blocks.append(BlockSpec(mixer, f"{at}.{name}", f"{at}.attn_hyper_connection"))
        blocks.append(BlockSpec(mlp, f"{at}.mlp", f"{at}.mlp_hyper_connection"))
    return Dims(
        config.vocab_size,
        hidden,
        tuple(blocks),
        eps,
        norm_offset=1.0,
        final_norm=LAST_MIXER,
        streams=streams,
        possible_head=StreamsHeadSpec.like(attention, mlp, streams=streams),
    )


def _attention(config: Any) -> SparseAttentionSpec:
    if INDEXED not in config.layer_types:
        raise UnsupportedConfig("a model with no attention layer", "models with at least one")
    if config.indexer_n_heads is None:  # transformers has checked that it has all of the indexer's keys or none
        raise UnsupportedConfig("attention without indexer_n_heads", "indexed attention")
    indexer = IndexerDims(
        config.indexer_n_heads, config.indexer_head_dim, config.indexer_budget, config.indexer_compress_ratio
    )
    dims = attention_dims(config, qk_norm=True, output_gate=True)
    return SparseAttentionSpec(config.hidden_size, dims, indexer=indexer)


def _ngrams(config: Any) -> NgramEmbeddingSpec:
    dims = NgramDims(
        config.hidden_size, config.hc_count, config.ple_embed_dim, config.ngram_size, config.heads_per_ngram
    )
    eos = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    stated = getattr(config, "ple_hash_constants", None)  # from a GGUF file
    constants = HashConstants(*map(tuple, stated)) if stated else None
    return NgramEmbeddingSpec(dims, config.ple_conv_kernel_size, eos, constants)


def gguf_config(keys: Keys) -> Json:
    config = qwen3_5.gguf_config(keys) | {
        "output_gate_type": "sigmoid",  # a file does not say, and llama.cpp runs no other
        "hc_count": keys["hyper_connection.count"],
        "hc_lowrank": keys["hyper_connection.low_rank"],
        "indexer_n_heads": keys["attention.indexer.head_count"],
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys["attention.indexer.key_length"],
        "indexer_budget": keys["attention.indexer.top_k"],
        "indexer_compress_ratio": keys.widest("attention.compress_ratios") or USUAL_GROUP_SIZE,
    }
    if not keys.get("ple.layers"):
        return config
    [depth], sizes = keys["ple.layers"], keys["ple.head_vocab_sizes"]  # a file has room for one table
    return config | {
        "ple_layer_ids": [depth + 1],
        "ple_embed_dim": len(sizes) * keys["embedding_length_per_layer_input"],
        "ple_conv_kernel_size": keys["ple.conv_kernel"],
        "ple_hash_constants": [keys["ple.layer_multipliers"], sizes, keys["ple.head_offsets"]],
        "ngram_size": keys["ple.ngram_size"],
        "heads_per_ngram": keys["ple.heads_per_ngram"],
        "eos_token_id": keys["ple.eos_token_id"],
    }


def gguf_layer(config: Json, depth: int) -> Names:
    indexer, ngram_norms = "self_attn.indexer", ("key", "query", "conv")
    return {
        **qwen3_5.gguf_layer(config, depth),
        **_gguf_reader("hc_attn", "attn_hyper_connection", config),
        **_gguf_reader("hc_ffn", "mlp_hyper_connection", config),
        **{f"indexer.{part}_proj": f"{indexer}.index_qk_proj" for part in "qk"},
        **gguf.centred({f"indexer.{part}_norm": f"{indexer}.{part}_layernorm" for part in "qk"}),
        "ple_key": "ple.key_proj",
        "ple_value": "ple.value_proj",
        "ple_conv1d": "ple.conv1d",
        **gguf.centred({f"ple_norm_{part}": f"ple.norm_{part}" for part in ngram_norms}),
    }


def gguf_outside(config: Json) -> Names:
    tables = [
        f"model.layers.{layer - 1}.ple.ple_embedding.ngram_embedding" for layer in config.get("ple_layer_ids", ())
    ]
    return {
        **gguf.OUTSIDE,
        **_gguf_reader("output_hc", LAST_MIXER, config),
        **dict(zip(["per_layer_token_embd"], tables, strict=False)),
    }


def gguf_draft_head(config: Json) -> Names:
    embedding, hidden = np.arange(2 * config["hidden_size"]).reshape(2, -1)
    return {
        **qwen3_5.gguf_draft_head(config),
        **_gguf_reader("nextn.hc_head", "mtp.hyper_connection_mixer", config),
        "nextn.eh_proj": [Piece("mtp.fc_embedding", columns=embedding), Piece("mtp.fc_hidden", columns=hidden)],
    }


def _gguf_reader(key: str, at: str, config: Json) -> Names:
    down, inject = f"{at}.input_mix_weight_down", f"{at}.block_inject_weight"
    return {
        **gguf.centred({f"{key}_norm": f"{at}.hc_norm"}),
        f"{key}_down": down,
        f"{key}_inject": inject,
        f"{key}_down_inject": stacked({down: np.arange(config["hc_lowrank"]), inject: np.arange(config["hc_count"])}),
        f"{key}_up": f"{at}.input_mix_weight_up",
    }


GGUF = [Architecture("qwen4exp", "qwen4_exp_text", gguf_config, gguf_layer, gguf_outside, gguf_draft_head)]
