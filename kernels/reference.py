"""The kernel interface, and its meaning in plain PyTorch.

A back end is a subclass in a folder of its own that overrides what it can do faster.
Activations are [tokens, width] and may be column slices of a wider tensor.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels.interface import Batch, Draw, Experts, Matrix, Norm, Rotary, Weight

T = TypeVar("T")


class Kernels:
    name = "reference"
    int8 = False  # whether `pack` quantises
    graph_sizes: tuple[int, ...] = ()  # decode batch sizes worth recording with `capture`

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, KV and the conv window
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        """Records `run`, to be replayed on whatever its input tensors hold by then.

        A result is good until the next replay of any recording. Capturing may call `run`.
        """
        return run

    def use_stand_by(self, kernel: str) -> str | None:
        """Switches a kernel that failed its check to a second fast version, and names it."""
        return None

    def pack(self, matrix: Matrix, gated: bool = False) -> Weight:
        *_, outputs, inputs = matrix.values.shape
        data = matrix.widened().to(self.device, self.dtype, copy=True)
        return Weight(data, outputs // (1 + gated), inputs, gated)

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        return F.embedding(token_ids, weight.data).to(self.activation_dtype)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return _product(x, weight.data, weight.gated)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        """Mixes each token's top experts. The last router logit gates `shared`, which is added."""
        shares, chosen = route(router_logits, experts)
        mixed = shared.float() * router_logits[:, -1:].float().sigmoid()
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, place = torch.where(chosen == expert)
            inner = _product(x[tokens], experts.gate_up.data[expert], gated=True)
            mixed[tokens] += _product(inner, experts.down.data[expert], gated=False) * shares[tokens, place, None]
        return mixed.to(x.dtype)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        """Adds `delta` to `residual` in place, and returns the sum's norm."""
        if delta is not None:
            residual += delta
        return _rms_norm(residual, norm).to(residual.dtype)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        """Normalises each head, whose width is the norm's, and multiplies by silu(gate)."""
        normed = _rms_norm(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)
        return (normed * F.silu(gate.float())).to(x.dtype)

    def causal_conv(self, x: Tensor, taps: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """Depthwise `taps` [width, channels], then silu. Updates `state` [slots, width - 1, channels]."""
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        for span, slot, warm in _state_rows(batch):
            past = state[slot] if warm else torch.zeros_like(state[slot])
            window = torch.cat([past, x[span].to(past.dtype)]).float()
            out[span] = F.silu((window.unfold(0, len(taps), 1) * taps.T).sum(-1))
            state[slot] = window[len(window) - len(past) :]
        return out

    def gated_delta(self, qkv: Tensor, ba: Tensor, decay: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """The gated delta rule. Updates `state` [slots, value heads, key width, value width].

        `ba` holds every head's write logit, then its decay logit. `decay` is [-exp(A_log), dt_bias].
        """
        q, k, v, beta, log_decay = delta_inputs(qkv, ba, decay, state)
        out = torch.empty_like(v)
        for span, slot, warm in _state_rows(batch):
            memory = state[slot].clone() if warm else torch.zeros_like(state[slot])
            for t in range(span.start, span.stop):
                memory *= log_decay[t].exp()[:, None, None]
                delta = (v[t] - (k[t, :, None] @ memory)[:, 0]) * beta[t, :, None]
                memory += k[t, :, :, None] * delta[:, None]
                out[t] = (q[t, :, None] @ memory)[:, 0]
            state[slot] = memory
        return (out / math.sqrt(state.shape[2])).flatten(1).to(qkv.dtype)

    def rotate_and_store(
        self, qkv: Tensor, norms: tuple[Norm, Norm] | None, rotary: Rotary, kv: Tensor, batch: Batch
    ) -> Tensor:
        """Norms and rotates q and k, writes k and v to `kv` [pages, 2, heads, block, width], returns q."""
        _, _, kv_heads, block_size, width = kv.shape
        heads = qkv.float().unflatten(1, (-1, width))
        q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norms:
            q, k = _rms_norm(q, norms[0]), _rms_norm(k, norms[1])
        angles = (batch.positions[:, None] * rotary.frequencies)[:, None]
        cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale

        def rotate(x: Tensor) -> Tensor:
            a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

        places = batch.kv_places.long()
        kv[places // block_size, :, :, places % block_size] = torch.stack([rotate(k), v], dim=1).to(kv.dtype)
        return rotate(q).flatten(1).to(qkv.dtype)

    def attention(self, q: Tensor, gate: Tensor | None, kv: Tensor, batch: Batch) -> Tensor:
        """Causal attention over pages, times sigmoid(gate). What lies past a row's end may be NaN."""
        block_size, width = kv.shape[-2:]
        out = torch.empty_like(q)
        rows = zip(_spans(batch), batch.context_lengths.tolist(), batch.page_starts.tolist(), strict=True)
        for span, length, first in rows:
            held = kv[batch.pages[first : first - (-length // block_size)].long()]
            k, v = held.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].to(q.dtype)
            visible = torch.arange(length, device=q.device) <= batch.positions[span, None]
            queries = q[span].unflatten(1, (-1, width)).transpose(0, 1)[None]
            mixed = F.scaled_dot_product_attention(queries, k, v, visible, enable_gqa=True)
            out[span] = mixed[0].transpose(0, 1).flatten(1)
        return out if gate is None else out * gate.sigmoid()

    def copy_slots(self, conv: Tensor, ssm: Tensor, pairs: list[tuple[int, int]]) -> None:
        """Copies each (source, target) in every layer. Both tensors are [layers, slots, ...]."""
        for source, target in pairs:
            conv[:, target] = conv[:, source]
            ssm[:, target] = ssm[:, source]

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        """Picks a token from each row of float32 logits: min-p, top-k, top-p, then a race.

        Each token draws its own noise, so a rounding change in one logit cannot shift the others.
        """
        tokens = logits.argmax(-1)
        for limited in (True, False):  # apart, so that only rows with no top-k pay for a full sort
            if rows := [i for i, draw in enumerate(draws) if draw.temperature and (draw.top_k > 0) == limited]:
                tokens[rows] = _race(logits[rows], [draws[i] for i in rows])
        return tokens


def route(router_logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's shares and experts, both [tokens, top_k]."""
    shares, chosen = router_logits[:, :-1].float().softmax(-1).topk(experts.top_k)
    return shares / shares.sum(-1, keepdim=True) if experts.renormalize else shares, chosen


def delta_inputs(qkv: Tensor, ba: Tensor, decay: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    """Unit q and k, v, beta and the log of the decay: float32, [tokens, value heads, ...]."""
    _, heads, key_width, value_width = state.shape
    qk, v = qkv.float().tensor_split([-heads * value_width], dim=1)
    qk = qk.unflatten(1, (2, -1, key_width))
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    b, a = ba.float().chunk(2, dim=1)
    return q, k, v.unflatten(1, (heads, value_width)), b.sigmoid(), decay[0] * F.softplus(a + decay[1])


def _race(logits: Tensor, draws: list[Draw]) -> Tensor:
    vocab = logits.shape[1]
    draws = [draw._replace(top_k=min(draw.top_k or vocab, vocab)) for draw in draws]
    columns = torch.tensor(draws, dtype=torch.float64).to(logits.device).T[..., None]
    temperature, top_k, top_p, min_p = columns[:4].float()
    best, tokens = logits.topk(max(draw.top_k for draw in draws))
    weights = ((best - best[:, :1]) / temperature).exp()
    weights = weights * (weights >= min_p) * (torch.arange(best.shape[1], device=logits.device) < top_k)
    before = weights.cumsum(-1) - weights
    weights = weights * ((before < top_p * weights.sum(-1, keepdim=True)) | (top_p >= 1))
    uniform = (_mix(_mix(tokens) ^ columns[4].long()).float() + 0.5) * 2.0**-32
    return tokens.gather(1, (weights / -torch.log1p(-uniform)).argmax(-1, keepdim=True))[:, 0]


def _product(x: Tensor, matrix: Tensor, gated: bool) -> Tensor:
    y = F.linear(x.to(matrix.dtype), matrix).to(x.dtype)
    if gated:
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up
    return y


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)


def _spans(batch: Batch) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(batch.query_lengths, initial=0))]


def _state_rows(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    return zip(_spans(batch), batch.slots.tolist(), batch.has_initial_state.tolist(), strict=True)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)
