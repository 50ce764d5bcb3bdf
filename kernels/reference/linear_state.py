"""Convs, the recurrence and n-gram hashes in plain PyTorch: all that keeps a few values in a slot, token by token."""

import math
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels.interface import NO_SNAPSHOT, Batch
from warmstate.kernels.params import (
    Conv,
    NgramHash,
    Recurrence,
)
from warmstate.kernels.reference.rows import state_rows


def causal_conv(
    x: Tensor, conv: Conv, state: Tensor, batch: Batch, gates: tuple[Tensor, Tensor] | None, silu: bool
) -> Tensor:
    inputs = x.float() * gates[0] if gates else x
    out = torch.empty(x.shape, device=x.device)
    kept, snapshot_slots = state.shape[1], batch.snapshot_slots.tolist()
    for span, slot, warm, kept_length in state_rows(batch):
        past = state[slot] if warm else torch.zeros_like(state[slot])
        window = torch.cat([past, inputs[span].to(past.dtype)]).float()
        out[span] = (window.unfold(0, kept + 1, 1) * conv.weight.T).sum(-1)
        if kept_length:
            state[slot] = window[kept_length : kept_length + kept]
        for done, snapshot in enumerate(snapshot_slots[span], start=1):
            if snapshot != NO_SNAPSHOT:
                state[snapshot] = window[done : done + kept]
    if conv.bias is not None:
        out += conv.bias
    if gates:
        return (out * gates[1]).to(x.dtype)
    return (F.silu(out) if silu else out).to(x.dtype)


def recurrence(
    qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch, channels: Tensor | None
) -> Tensor:
    q, k, v = _recurrence_vectors(qkv, rule, state)
    write, log_decay = recurrence_gates(gates, rule) if channels is None else _kda_gates(gates, channels, rule)
    out, snapshot_slots = torch.empty_like(v), batch.snapshot_slots.tolist()
    for span, slot, warm, kept_length in state_rows(batch):
        memory = state[slot].clone() if warm else torch.zeros_like(state[slot])
        for t in range(span.start, span.stop):
            memory *= log_decay[t].exp().view(len(memory), -1, 1)
            update = v[t] - (k[t, :, None] @ memory)[:, 0] if rule.skip is None else v[t]
            memory += k[t, :, :, None] * (update * write[t, :, None])[:, None]
            out[t] = (q[t, :, None] @ memory)[:, 0]
            if snapshot_slots[t] != NO_SNAPSHOT:
                state[snapshot_slots[t]] = memory
            if t + 1 - span.start == kept_length:
                state[slot] = memory
    out = out / math.sqrt(state.shape[2]) if rule.skip is None else out + rule.skip[:, None] * v
    return out.flatten(1).to(qkv.dtype)


def hash_ngrams(hash: NgramHash, recent: Tensor, batch: Batch) -> Tensor:
    picked = batch.token_ids.new_zeros(len(batch.token_ids), len(hash.sizes))
    kept, snapshot_slots = recent.shape[1], batch.snapshot_slots.tolist()
    for span, slot, warm, kept_length in state_rows(batch):
        past = recent[slot] if warm else torch.full_like(recent[slot], hash.eos_token_id)
        ids = torch.cat([past.long(), batch.token_ids[span]])
        picked[span] = _ngram_rows(ids.unfold(0, kept + 1, 1).flip(1), hash)
        if kept_length:
            recent[slot] = ids[kept_length : kept_length + kept]
        for done, snapshot in enumerate(snapshot_slots[span], start=1):
            if snapshot != NO_SNAPSHOT:
                recent[snapshot] = ids[done : done + kept]
    return picked


def recurrence_gates(gates: Tensor, rule: Recurrence) -> tuple[Tensor, Tensor]:
    """Gives the strength of the write and the log of the decay: float32, [tokens, heads]."""
    rate, dt_bias = rule.decay
    gates = gates.float()
    write = dt = F.softplus(gates[:, -len(rate) :] + dt_bias).clamp(*rule.dt_limit)
    if rule.skip is None:
        write = rule.beta_scale * gates[:, : len(rate)].sigmoid()
    return write, rate * dt


def _kda_gates(gates: Tensor, channels: Tensor, rule: Recurrence) -> tuple[Tensor, Tensor]:
    """As `recurrence_gates`, with a decay for each key channel."""
    rate, dt_bias = rule.decay
    x = channels.float() + dt_bias
    log_decay = rule.floor * (-rate * x).sigmoid() if rule.floor else rate * F.softplus(x)
    return rule.beta_scale * gates.float().sigmoid(), log_decay


def _recurrence_vectors(qkv: Tensor, rule: Recurrence, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k and v: float32, [tokens, heads, width]."""
    _, heads, key_dim, value_dim = state.shape
    qk, v = qkv.float().tensor_split([-heads * value_dim], dim=1)
    qk = qk.unflatten(1, (2, -1, key_dim))
    if rule.skip is None:
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    return q, k, v.unflatten(1, (heads, value_dim))


def _ngram_rows(latest: Tensor, hash: NgramHash) -> Tensor:
    """Takes each token and those before it, the latest first."""
    size = len(hash.multipliers)
    earlier = latest[:, 1:size]
    earlier = earlier.masked_fill((earlier == hash.eos_token_id).cumsum(1) > 0, hash.eos_token_id)
    terms = torch.cat([latest[:, :1], earlier], dim=1) * hash.multipliers
    hashes: Tensor = torch.stack(list(accumulate(terms.T, torch.bitwise_xor))[1:], dim=1)
    return hashes.repeat_interleave(len(hash.sizes) // (size - 1), dim=1) % hash.sizes + hash.offsets
