"""Products and experts in plain PyTorch. `Kernels` says what each takes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels.params import (
    Activation,
    ExpertGroups,
    Experts,
    Routing,
    Weight,
)


def experts(x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
    up, down, routing = experts
    logits, shared_logit = router_logits.float().tensor_split([len(down.data)], dim=1)
    shares, chosen = _route(logits, routing)
    mixed = torch.zeros_like(x, dtype=torch.float32)
    if shared is not None:
        mixed += shared * shared_logit.sigmoid() if shared_logit.numel() else shared
    for expert in sorted(set(chosen.flatten().tolist())):
        tokens, place = torch.where(chosen == expert)
        intermediate = matmul(x[tokens], up, expert, tokens)
        output = matmul(intermediate, down, expert, tokens)
        mixed[tokens] += output * shares[tokens, place, None]
    return mixed.to(x.dtype)


def matmul(x: Tensor, weight: Weight, expert: int | None = None, tokens: Tensor | None = None) -> Tensor:
    """For an expert, `x` has the rows of these `tokens`."""
    matrix, activation = weight.data if expert is None else weight.data[expert], weight.activation
    y = F.linear(x.to(matrix.dtype), matrix).to(x.dtype)
    if deltas := weight.active_deltas:
        deltas.add_to(y, x, tokens, expert or 0)
    if activation is Activation.SWIGLU:
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate).clamp(max=weight.limit) * up.clamp(-weight.limit, weight.limit)
    return y.relu().square() if activation is Activation.RELU2 else y


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Gives each token's shares and experts, both [tokens, top_k]."""
    if routing.bias is None:
        shares, chosen = logits.softmax(-1).topk(routing.top_k)
    else:
        scores = logits.sigmoid()
        chosen = _in_best_groups(scores + routing.bias, routing.groups).topk(routing.top_k).indices
        shares = scores.gather(1, chosen)
    if routing.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + routing.eps)
    return shares * routing.scale, chosen


def _in_best_groups(ranks: Tensor, groups: ExpertGroups) -> Tensor:
    """Gives -inf for the experts of other groups."""
    if groups.chosen == groups.total:
        return ranks
    grouped: Tensor = ranks.unflatten(1, (groups.total, -1))
    order = grouped.topk(2).values.sum(-1).argsort(descending=True, stable=True)
    return grouped.masked_fill(order.argsort()[:, :, None] >= groups.chosen, -math.inf).flatten(1)
