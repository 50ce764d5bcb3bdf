"""How a row of logits is edited and sampled, and what that means in plain PyTorch."""

from array import array
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Draw(NamedTuple):
    """How to sample one row."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    key: int  # 32 bits that decide the noise, in the same way on every back end


class Edit(NamedTuple):
    """What is done to one row of logits before it is sampled: penalties, then biases, then a mask."""

    counts: "array[int]" = array("i")  # pairs of a penalised token and how often it has been generated
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    drafts: range = range(0)  # places in the batch whose tokens count as generated too
    biases: Mapping[int, float] = {}
    mask: bytes | None = None  # whole 32-bit words with a bit for each allowed token; none past its end is allowed


NO_EDIT = Edit()


def draw_table(draws: list[Draw]) -> NDArray[np.float64]:
    return np.fromiter(chain.from_iterable(draws), np.float64).reshape(len(draws), -1)


def edit_row(logits: Tensor, edit: Edit, token_ids: Tensor) -> None:
    if edit.counts or edit.drafts:
        _penalize(logits, edit, token_ids[edit.drafts.start : edit.drafts.stop].tolist())
    if edit.biases:
        logits[list(edit.biases)] += logits.new_tensor(list(edit.biases.values()))
    if edit.mask is not None:
        bits = np.unpackbits(np.frombuffer(edit.mask, np.uint8), count=len(logits), bitorder="little")
        logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def gumbel_sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    vocab = logits.shape[1]
    draws = [draw._replace(top_k=min(draw.top_k or vocab, vocab)) for draw in draws]
    columns = torch.from_numpy(draw_table(draws)).to(logits.device).T[..., None]
    temperature, top_k, top_p, min_p = columns[:4].float()
    best, tokens = logits.topk(max(draw.top_k for draw in draws))
    weights = ((best - best[:, :1]) / temperature).exp()
    weights = weights * (weights >= min_p) * (torch.arange(best.shape[1], device=logits.device) < top_k)
    before = weights.cumsum(-1) - weights
    weights = weights * ((before < top_p * weights.sum(-1, keepdim=True)) | (top_p >= 1))
    uniform = (_mix(_mix(tokens) ^ columns[4].long()).float() + 0.5) * 2.0**-32
    return tokens.gather(1, (weights / -torch.log1p(-uniform)).argmax(-1, keepdim=True))[:, 0]


def _penalize(logits: Tensor, edit: Edit, drafts: list[int]) -> None:
    tokens, counts = np.array(edit.counts, np.int64).reshape(-1, 2).T
    if drafts:
        tokens, places = np.unique(np.append(tokens, drafts), return_inverse=True)
        counts = np.bincount(places, np.append(counts, [1] * len(drafts)))
    at, times = torch.tensor(tokens, device=logits.device), logits.new_tensor(counts)
    seen = logits[at]
    seen = torch.where(seen > 0, seen / edit.repetition_penalty, seen * edit.repetition_penalty)
    logits[at] = seen - (edit.presence_penalty * (times > 0) + edit.frequency_penalty * times)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)
