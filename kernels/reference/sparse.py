"""The meaning of indexed sparse attention's own steps, in plain PyTorch. `Kernels` calls them.

Consecutive tokens form groups, and each whole group has one index key. It lies in the page of the group's last
token, so a page's bytes depend on no later token. A query attends to the groups whose index keys score highest,
and to the tokens after the last whole group.

A slot holds the open group: the sum of its raw keys, and then its first token's `BatchRow.rotary_shifts`.
"""

import torch
from torch import Tensor

from warmstate.kernels.interface import AXES, NO_SNAPSHOT, Batch
from warmstate.kernels.params import Groups
from warmstate.kernels.reference.rows import paged_rows, state_rows

NO_GROUP = -1


def pool(k: Tensor, groups: Groups, open_groups: Tensor, batch: Batch, advances: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the tokens that close a group, with each group's mean key and the RoPE positions of its first token."""
    width, positions, snapshot_slots = k.shape[1], batch.positions.tolist(), batch.snapshot_slots.tolist()
    shifts = batch.rotary_positions.view(-1, AXES) - batch.positions[:, None]
    states = open_groups.new_zeros(len(k), open_groups.shape[1])
    closing = []
    for span, slot, is_warm, kept in state_rows(batch):
        state = open_groups[slot].clone() if is_warm else torch.zeros_like(open_groups[0])
        for t in range(span.start, span.stop):
            if positions[t] >= groups.first:
                place = (positions[t] - groups.first) % groups.size
                if place == 0:
                    state[:width], state[width : width + AXES] = 0, shifts[t]
                state[:width] += k[t]
                if place == groups.size - 1:
                    closing.append(t)
                    states[t], state[:width] = state, 0
            if advances and snapshot_slots[t] != NO_SNAPSHOT:
                open_groups[snapshot_slots[t]] = state
            if advances and t + 1 - span.start == kept:
                open_groups[slot] = state
    tokens = torch.tensor(closing, dtype=torch.long, device=k.device)
    firsts = batch.positions[tokens, None] - (groups.size - 1) + states[tokens, width : width + AXES].int()
    return tokens, states[tokens, :width] / groups.size, firsts


def pick(q: Tensor, groups: Groups, keys: Tensor, batch: Batch) -> Tensor:
    picks = torch.full((len(q), groups.top_k), NO_GROUP, dtype=torch.int32, device=q.device)
    for span, length, pages in paged_rows(batch, keys.shape[1] * groups.size):
        count = (length - groups.first) // groups.size
        own = keys[pages].flatten(0, 1)[groups.first : groups.first + count].float()
        scores = (q[span].float().unflatten(1, (-1, keys.shape[2])) @ own.T).relu().sum(1)
        whole = _whole_groups(batch.positions[span], groups)
        scores[torch.arange(count, device=q.device) >= whole] = -torch.inf
        best = scores.sort(descending=True, stable=True).indices[:, : groups.top_k].sort().values
        picks[span, : best.shape[1]] = best.where(best < whole, NO_GROUP)
    return picks


def visible(picks: Tensor, groups: Groups, positions: Tensor, length: int) -> Tensor:
    """Gives a mask [tokens, length] of the keys that lie in a picked group, or after the last whole one."""
    group = (torch.arange(length, device=picks.device) - groups.first) // groups.size
    is_picked = torch.zeros(len(picks), length + 1, dtype=torch.bool, device=picks.device)
    is_picked.scatter_(1, picks.long() - NO_GROUP, True)
    return is_picked[:, group - NO_GROUP] | (group >= _whole_groups(positions, groups))


def _whole_groups(positions: Tensor, groups: Groups) -> Tensor:
    return (positions[:, None] + 1 - groups.first) // groups.size
