"""Attention over pages in plain PyTorch, and what it does to keys before they are stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels.interface import AXES, FP8, Batch
from warmstate.kernels.params import (
    Groups,
    KvScales,
    Norm,
    Rotary,
)
from warmstate.kernels.reference import sparse
from warmstate.kernels.reference.rows import paged_rows


def rotate_and_store(
    qkv: Tensor, norms: tuple[Norm, Norm] | None, rotary: Rotary | None, kv: Tensor, batch: Batch, kv_scales: KvScales
) -> Tensor:
    _, _, kv_heads, block_size, width = kv.shape
    heads = qkv.float().unflatten(1, (-1, width))
    q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if norms:
        q, k = rms_norm(q, norms[0]), rms_norm(k, norms[1])
    if rotary:
        q, k = rotate(q, rotary, batch.rotary_positions), rotate(k, rotary, batch.rotary_positions)
    places = batch.kv_places.long()
    stored = torch.stack([k * (1 / kv_scales.k), v * (1 / kv_scales.v)], dim=1)
    kv[places // block_size, :, :, places % block_size] = saturated(stored, kv.dtype)
    queries: Tensor = q.flatten(1)
    return queries.to(qkv.dtype)


def store_latents(
    compressed: Tensor, q_shared: Tensor, norm: Norm, rotary: Rotary | None, kv: Tensor, batch: Batch, kv_scale: float
) -> None:
    latent, shared = compressed.float().tensor_split([len(norm.weight)], dim=1)
    if rotary:
        heads = torch.cat([shared, q_shared], dim=1).unflatten(1, (-1, shared.shape[1]))
        heads = rotate(heads, rotary, batch.rotary_positions)
        shared, q_shared[:] = heads[:, 0], heads[:, 1:].flatten(1)
    stored, places = torch.cat([rms_norm(latent, norm), shared], dim=1) * (1 / kv_scale), batch.kv_places.long()
    kv[places // kv.shape[1], places % kv.shape[1]] = saturated(stored, kv.dtype)


def latent_attention(
    q: Tensor, q_shared: Tensor, gate: Tensor | None, scale: float, kv: Tensor, batch: Batch, kv_scale: float
) -> Tensor:
    _, block_size, width = kv.shape
    heads = (q.shape[1] + q_shared.shape[1]) // width
    queries = torch.cat([part.unflatten(1, (heads, -1)) for part in (q, q_shared)], dim=2).float()
    out = q.new_empty(len(q), heads, q.shape[1] // heads)
    for span, length, pages in paged_rows(batch, block_size):
        keys = kv[pages].flatten(0, 1)[:length].float() * kv_scale
        is_later = torch.arange(length, device=q.device) > batch.positions[span, None, None]
        scores = (queries[span] @ keys.T * scale).masked_fill(is_later, -torch.inf)
        out[span] = scores.softmax(-1) @ keys[:, : out.shape[2]]
    return (out if gate is None else out * gate.sigmoid()[:, :, None]).flatten(1)


def attention(
    q: Tensor,
    gate: Tensor | None,
    scale: float,
    kv: Tensor,
    batch: Batch,
    skips_first_key: bool,
    kv_scales: KvScales,
    picked: tuple[Tensor, Groups] | None = None,
) -> Tensor:
    block_size, width = kv.shape[-2:]
    out = torch.empty_like(q)
    for span, length, pages in paged_rows(batch, block_size):
        k, v = kv[pages].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].to(q.dtype)
        visible = torch.arange(length, device=q.device) <= batch.positions[span, None]
        if picked:
            picks, groups = picked
            visible &= sparse.visible(picks[span], groups, batch.positions[span], length)
        if skips_first_key:
            visible[:, 0] = batch.positions[span] == 0
        queries = q[span].unflatten(1, (-1, width)).transpose(0, 1)[None]
        mixed = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale * kv_scales.k, enable_gqa=True)
        out[span] = mixed[0].transpose(0, 1).flatten(1) * kv_scales.v
    return gated(out, gate)


def gated(y: Tensor, gate: Tensor | None) -> Tensor:
    """The gate has a logit for each column, or for each head."""
    return y if gate is None else y * gate.sigmoid().repeat_interleave(y.shape[1] // gate.shape[1], dim=1)


def rotate(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    angles = (positions.view(-1, AXES).index_select(1, rotary.axes) * rotary.frequencies)[:, None]
    cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
    pairs = len(rotary.frequencies)
    a, b, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max) if dtype == FP8 else x).to(dtype)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)
