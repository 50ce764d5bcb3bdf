"""Makes a Q4_K_M file of a real shape in a minute or two, where quantising all of it would take hours.

llama.cpp's tools convert and quantise a seed: the first layers at their real widths, with few experts, tokens and
n-grams. Tensors then grow to their real sizes by drawing from their own blocks at random, and layers are repeated.
"""

import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks import peer
from benchmarks.common import WORK
from benchmarks.synthetic import as_published, filler_tokens, write_model
from warmstate.runtime.models.shapes import CONFIGS, Config

PERIOD = 4  # of the kinds of layers. The first period may differ from the others, so a seed has two
EXPERT_COUNTS = ("num_experts", "num_local_experts")
SEED = {"vocab_size": 4096, "eos_token_id": 0, "ngram_vocab_size_base": 1000, "split_ngram_parts": 2}
SEED |= dict.fromkeys(EXPERT_COUNTS, 16)
NGRAM_ROWS = 500_009  # about, for each head. That is far more than a CPU's caches hold, and a fortieth of Qwen4's
TABLE, ROUTER_BIAS = "per_layer_token_embd.weight", "exp_probs_b"
BY_TOKEN, BY_EXPERT = ("token_embd.weight", "output.weight"), ("_exps.", "ffn_gate_inp.", ROUTER_BIAS)


def grown_file(shape: str, layers: int, experts: int | None = None) -> Path:
    """Gives the file, made once, of a shape that is cut to so many layers, and perhaps to fewer experts."""
    name = f"{shape}-{layers}-layers" + (f"-{experts}-experts" if experts else "")
    out, config = peer.HOME / f"{name}-grown-Q4_K_M.gguf", CONFIGS[shape]
    if not out.exists():
        seed = _seed_file(f"{name}-seed", config, min(layers, 2 * PERIOD))
        partial = out.with_suffix(".partial")
        experts = experts or max(config.get(key, 0) for key in EXPERT_COUNTS)
        _grow(gguf.GGUFReader(seed), partial, layers, experts, config["vocab_size"])
        partial.rename(out)
        seed.unlink()
    return out


def _seed_file(name: str, config: Config, layers: int) -> Path:
    cut = {key: value[:layers] for key, value in config.items() if key.endswith("layer_types")}
    cut |= {key: value for key, value in SEED.items() if config.get(key)}
    folder = as_published(write_model(WORK / name, config | cut | {"num_hidden_layers": layers}))
    file = peer.convert(folder, "Q4_K_M")
    peer.convert(folder, "bf16").unlink()
    shutil.rmtree(folder)
    return file


def _grow(seed: gguf.GGUFReader, out: Path, layers: int, experts: int, vocab: int) -> None:
    architecture = seed.fields["general.architecture"].contents()
    fields = {name: field for name, field in seed.fields.items() if not name.startswith(("GGUF.", "general.arch"))}
    keys = {name.removeprefix(f"{architecture}."): field.contents() for name, field in fields.items()}
    count = keys["block_count"]
    origins = [depth if depth < count else count - PERIOD + depth % PERIOD for depth in range(layers)]
    keys |= _grown_keys(keys, origins, experts, vocab)
    writer = gguf.GGUFWriter(out, architecture)
    for name, field in fields.items():
        writer.add_key_value(name, keys[name.removeprefix(f"{architecture}.")], *field.types)

    lengths = dict.fromkeys(BY_EXPERT, experts) | {TABLE: sum(keys.get("ple.head_vocab_sizes", ()))}
    random = np.random.default_rng(0)
    for tensor in seed.tensors:
        data, names = tensor.data, [tensor.name]
        if length := vocab if tensor.name in BY_TOKEN else sum(n for part, n in lengths.items() if part in tensor.name):
            data = _drawn(tensor, length, random)
        if ROUTER_BIAS in tensor.name:  # a trained one evens out the experts' load, and a random one would skew it
            data = np.zeros_like(data)
        if tensor.name.startswith("blk."):
            _, own, rest = tensor.name.split(".", 2)
            names = [f"blk.{depth}.{rest}" for depth, origin in enumerate(origins) if origin == int(own)]
        for name in names:
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
    peer.write(writer)


def _grown_keys(keys: dict[str, Any], origins: list[int], experts: int, vocab: int) -> dict[str, Any]:
    """`origins` has the seed's layer for each of the file's."""
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    sizes = [NGRAM_ROWS + 2 * head for head in range(len(keys.get("ple.head_vocab_sizes", ())))]
    by_layer = [key for key in keys if key.startswith(("attention.", "feed_forward")) or key.endswith("_layers")]
    return {key: [keys[key][origin] for origin in origins] for key in by_layer if isinstance(keys[key], list)} | {
        "block_count": len(origins),
        "expert_count": experts,
        "vocab_size": vocab,
        "tokenizer.ggml.tokens": tokens + filler_tokens(len(tokens), vocab),
        "tokenizer.ggml.token_type": types + [int(gguf.TokenType.NORMAL)] * (vocab - len(types)),
        "ple.head_vocab_sizes": sizes,
        "ple.head_offsets": [sum(sizes[:head]) for head in range(len(sizes))],
    }


def _drawn(tensor: gguf.ReaderTensor, length: int, random: np.random.Generator) -> NDArray[Any]:
    """Gives a tensor another first dimension. No two rows come out alike, so no experts or tokens tie."""
    data, block_bytes = np.asarray(tensor.data), gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    blocks = data.reshape(-1).view(f"V{block_bytes}")
    picks = random.integers(len(blocks), size=len(blocks) // len(data) * length, dtype=np.int32)
    return blocks[picks].view(data.dtype).reshape(length, *data.shape[1:])
