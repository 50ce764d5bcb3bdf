"""What the worker keeps of a running sequence, and how that bends its logits."""

from array import array
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from warmstate.kernels.interface import BatchRow, Draw
from warmstate.runtime.step import Join, Row, RowResult, RowStatus
from warmstate.runtime.worker.grammar import Constraint, GrammarCompiler
from warmstate.runtime.worker.thinking import ThinkingState

GREEDY_BELOW = 1e-5
LAST_RESORT = -1e6  # a logit that is drawn only if a grammar leaves nothing else


class Session:
    def __init__(self, join: Join, grammars: GrammarCompiler) -> None:
        self.params = join.params
        self.prompt_length = join.prompt_length
        self.token_ids = array("i", join.token_ids[: join.prompt_length])
        self.pages = array("i")
        self.num_computed = 0  # after the last row that ran
        self.halted = False  # rows that are already on their way are skipped
        self.constraint = Constraint(join.grammar, grammars.compile(join.grammar).result()) if join.grammar else None
        self._thinking = ThinkingState(join.think_block) if join.think_block else None
        p = self.params
        is_penalised = p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1
        self.adjusts = any((join.grammar, join.think_block, p.logit_bias, p.min_tokens, is_penalised))
        self._max_length = join.max_length
        self._seed = join.seed
        self._stop_ids = join.stop_ids
        self._generated: Counter[int] = Counter()
        self._present = array("q", set(self.token_ids) if p.repetition_penalty != 1 else ())  # a repeat is harmless
        for token in join.token_ids[join.prompt_length :]:
            self.append(token)

    @property
    def tokens_left(self) -> int:
        """How many more may be sampled."""
        return self._max_length - len(self.token_ids)

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        if token not in self._generated:
            self._present.append(token)
        self._generated[token] += 1
        if token in self._stop_ids:
            self.halted = True
        elif self._thinking and self._thinking.advance(token):
            if self.constraint:
                self.constraint.advance_in_thinking(token, token == self._thinking.block.call_token)
        elif self.constraint:
            self.constraint.advance(token)

    def draw(self, ahead: int = 0) -> Draw:
        """Says how to sample the next token, or the one `ahead` of it.

        The noise depends on the seed and the position alone, so a restart or a draft repeats it.
        """
        p = self.params
        key = xxh32_intdigest(b"%d@%d" % (self._seed, len(self.token_ids) + ahead))
        greedy = p.temperature < GREEDY_BELOW or p.top_p == 0
        return Draw(0 if greedy else p.temperature, min(max(p.top_k, 0), 1 << 30), p.top_p, p.min_p, key)

    def adjust(self, logits: Tensor) -> None:
        """Applies penalties, biases and masks to one row, in place."""
        p = self.params

        def vector(values: Collection[float], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(list(values), dtype=dtype, device=logits.device)

        if p.repetition_penalty != 1:
            present = torch.frombuffer(self._present[:], dtype=torch.int64).to(logits.device)
            seen = logits[present]
            logits[present] = torch.where(seen > 0, seen / p.repetition_penalty, seen * p.repetition_penalty)
        if p.presence_penalty or p.frequency_penalty:
            counts = vector(self._generated.values(), logits.dtype)
            logits[vector(self._generated)] -= p.presence_penalty + p.frequency_penalty * counts
        if p.logit_bias:
            logits[vector(p.logit_bias)] += vector(p.logit_bias.values(), logits.dtype)
        if len(self.token_ids) - self.prompt_length < p.min_tokens:
            logits[vector(self._stop_ids)] = LAST_RESORT
        self._mask(logits)

    def _mask(self, logits: Tensor) -> None:
        thinking, constraint = self._thinking, self.constraint
        if thinking and (forced := thinking.forced_token) is not None:
            logits.fill_(-torch.inf)
            logits[forced] = 0
        elif constraint and thinking and thinking.is_open:
            constraint.mask_in_thinking(logits)
        elif constraint and thinking and thinking.may_open:
            opening = logits[thinking.block.open_token].clone()
            constraint.mask(logits)
            logits[thinking.block.open_token] = opening
        elif constraint:
            constraint.mask(logits)


class ActiveRow(NamedTuple):
    """A row that is being run, with all that belongs to it."""

    order: Row
    session: Session
    batch_row: BatchRow
    result: RowResult

    @property
    def is_decode(self) -> bool:
        return self.order.num_tokens == self.order.samples == 1 and not self.order.scores_prompt

    @property
    def max_drafts(self) -> int:
        return min(self.order.max_drafts, self.session.tokens_left - 1)

    def fail(self, error: str) -> None:
        self.session.halted = True
        self.result.status = RowStatus.FAILED
        self.result.error = error
