"""Serves the tensors of an mmproj file, which holds a GGUF model's vision tower, under transformers' names."""

import re

import torch
from torch import Tensor

from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.weights.gguf.architecture import Piece
from warmstate.runtime.weights.gguf.file import GgufFile, GgufTensor
from warmstate.runtime.weights.gguf.names import Located
from warmstate.runtime.weights.gguf.source import GgufSource
from warmstate.runtime.weights.source import PATCH_EMBEDDING, TOWER

FRAMES = {"v.patch_embd.weight": f"{PATCH_EMBEDDING}.0", "v.patch_embd.weight.1": f"{PATCH_EMBEDDING}.1"}
BLOCK = re.compile(r"v\.blk\.(\d+)\.(\w+)")
IN_BLOCKS = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
OUTSIDE_BLOCKS = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}


class MmprojSource(GgufSource):
    def __init__(self, file: GgufFile, wide: torch.dtype) -> None:
        named = {_plain_name(stored): stored for stored in file.tensors.values()}
        super().__init__(file, {name: [Located(stored, Piece(name))] for name, stored in named.items()}, wide=wide)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name != PATCH_EMBEDDING:
            return super().tensor(name, *shape)
        outputs, channels, _, *patch = shape  # the file has a tensor for each frame
        return torch.stack([self.tensor(frame, outputs, channels, *patch) for frame in FRAMES.values()], dim=2)


def _plain_name(stored: GgufTensor) -> str:
    if stored.name in FRAMES:
        return FRAMES[stored.name]
    module, _, kind = stored.name.rpartition(".")
    if module in OUTSIDE_BLOCKS:
        return f"{TOWER}{OUTSIDE_BLOCKS[module]}.{kind}"
    block = BLOCK.fullmatch(module)
    if not block or block[2] not in IN_BLOCKS:
        raise StartupError(f"{stored.file} has an unknown tensor, {stored.name}")
    return f"{TOWER}blocks.{block[1]}.{IN_BLOCKS[block[2]]}.{kind}"
