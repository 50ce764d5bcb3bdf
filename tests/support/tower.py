"""Prompts with images for an engine, without the readers of requests, and transformers as the oracle for them."""

import functools
import hashlib
import json
import uuid
from typing import NamedTuple

import gguf
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.synthetic import add_tower
from support.gguf_files import DENSE, tokenizer_keys, write_file, write_gguf
from support.models import TINY_PROCESSOR, TOWER, shared_random, without_fla
from warmstate import SamplingParams
from warmstate.cache.hashing import HashedTokens, ImageMark
from warmstate.runtime.protocol.images import PromptImage
from warmstate.runtime.protocol.request import Request

PAD, START, END = 9, 10, 11  # in the tiny vision models
GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True, logit_bias={PAD: -100})


class Picture(NamedTuple):
    rows: int
    columns: int
    seed: int = 0

    @property
    def pixels(self):
        return np.random.default_rng(self.seed).integers(256, size=(32 * self.rows, 32 * self.columns, 3), dtype="u1")

    @property
    def patches(self):
        return self.pixels.reshape(self.rows, 2, 16, self.columns, 2, 16, 3).transpose(0, 3, 1, 4, 6, 2, 5).tobytes()


class Reply(NamedTuple):
    token_ids: list
    logprobs: list
    cached_tokens: int

    @property
    def bits(self):
        return self.token_ids, self.logprobs


def words(count):
    return [shared_random.randrange(20, 1000) for _ in range(count)]


def spell(prompt):
    """A prompt is a list of token ids and pictures. Gives its ids, and its images."""
    ids, images = [], []
    for item in prompt:
        if isinstance(item, Picture):
            digest = hashlib.sha256(repr(item).encode()).digest()[:16]
            images.append(PromptImage(len(ids) + 1, item.rows, item.columns, digest, item.patches))
            ids += [START, *[PAD] * (item.rows * item.columns), END]
        else:
            ids.append(item)
    return ids, tuple(images)


def request_for(llm, prompt, params=GREEDY, salt=None):
    ids, images = spell(prompt)
    marks = tuple(ImageMark(image.start, image.digest) for image in images)
    block_size = llm._engine.worker.info.capacity.layout.block_size
    tokens = HashedTokens(llm._intake.root(salt), block_size, ids, marks)
    return Request(uuid.uuid4().hex, tokens, params, params.max_tokens, images=images)


def ask(llm, *prompts, n=1, **options):
    """Runs the prompts together. Gives a reply for each choice of each."""
    engine, outputs = llm._engine, {}
    for prompt in prompts:
        choices = [request_for(llm, prompt, **options) for _ in range(n)]
        outputs |= {request.id: [] for request in choices}
        engine.scheduler.add(*choices)
    while not engine.scheduler.is_idle:
        for output in engine.step():
            assert not output.error, output.error
            outputs[output.request_id].append(output)
    engine.run_until_idle()
    return [
        Reply([t for o in own for t in o.token_ids], [s.logprob for o in own for s in o.logprobs], own[0].cached_tokens)
        for own in outputs.values()
    ]


@functools.cache
def _oracle(folder):
    from transformers import AutoModelForImageTextToText
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    with without_fla():
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    return model, Qwen2VLImageProcessorPil(**json.loads((folder / "preprocessor_config.json").read_text()))


@torch.no_grad()
def reply_error(folder, prompt, reply):
    """How far a reply's logprobs are from those of transformers, which reads the pictures with its own processor."""
    model, processor = _oracle(folder)
    ids = torch.tensor([spell(prompt)[0] + reply.token_ids[:-1]])
    pictures = [Image.fromarray(item.pixels) for item in prompt if isinstance(item, Picture)]
    inputs = processor(pictures, return_tensors="pt")
    logits = model(ids, mm_token_type_ids=(ids == PAD).int(), use_cache=False, **inputs).logits
    wanted = logits[0, -len(reply.token_ids) :].log_softmax(-1)[range(len(reply.token_ids)), reply.token_ids]
    return float((wanted - torch.tensor(reply.logprobs)).abs().max())


MMPROJ_NAMES = {
    "model.visual.": "",
    "blocks": "v.blk",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "pos_embed": "v.position_embd",
    "patch_embed.proj": "v.patch_embd",
}


def write_gguf_with_tower(folder, with_vision_tokens, parts=1):
    """Writes a model and its mmproj, into a folder whose safetensors then hold the same weights, widened."""
    sections = {"qwen35.rope.dimension_sections": [*DENSE["rope_parameters"]["mrope_section"], 0]}
    file = write_gguf(folder, parts=parts, metadata=tokenizer_keys(with_vision_tokens) | sections)
    write_mmproj(add_tower(folder, TOWER, TINY_PROCESSOR), folder / "mmproj-Q8_0.gguf")
    return file


def write_mmproj(folder, path, **changes):
    """As llama.cpp's converter writes Q8_0. `changes` are to the keys under clip.vision."""
    weights, stored, kind = load_file(folder / "model.safetensors"), {}, gguf.GGMLQuantizationType.Q8_0
    for name in [name for name in weights if "visual" in name]:
        theirs = functools.reduce(lambda text, pair: text.replace(*pair), MMPROJ_NAMES.items(), name)
        values = weights[name].float().numpy()
        if values.ndim == 5:
            stored |= {theirs: values[:, :, 0].copy(), f"{theirs}.1": values[:, :, 1].copy()}
        elif values.ndim == 2 and values.shape[1] % 32 == 0:
            stored[theirs] = gguf.quantize(values, kind)
            weights[name] = torch.tensor(gguf.dequantize(stored[theirs], kind))
        else:
            stored[theirs] = values
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    keys = {
        "projection_dim": DENSE["hidden_size"],
        "image_size": 16 * 6,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "embedding_length": TOWER["hidden_size"],
        "feed_forward_length": TOWER["intermediate_size"],
        "block_count": TOWER["depth"],
        "attention.head_count": TOWER["num_heads"],
        "image_mean": TINY_PROCESSOR["image_mean"],
        "image_std": TINY_PROCESSOR["image_std"],
    }
    keys = {f"clip.vision.{key}": value for key, value in (keys | changes).items()}
    return write_file(
        path, "clip", keys | {"general.type": "mmproj", "clip.projector_type": "qwen3vl_merger"}, stored, kind
    )
