"""From hidden states to tokens and logprobs, on the model's device."""

import torch
from torch import Tensor

from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.request import TokenLogprob
from warmstate.runtime.step import RowResult, RowStatus
from warmstate.runtime.worker.session import Session

SCORED_AT_ONCE = 32  # a position's logits can be a megabyte


def sample(model: Decoder, hidden: Tensor, sessions: list[Session], results: list[RowResult]) -> None:
    """Gives each session its next token, and writes it to the session's result."""
    logits = model.logits(hidden)
    scored = [i for i, session in enumerate(sessions) if session.params.logprobs is not None]
    logprobs = logits[scored].log_softmax(-1) if scored else None
    for i, session in enumerate(sessions):
        if session.adjusts:
            session.adjust(logits[i])
    tokens = model.kernels.sample(logits, [session.draw() for session in sessions])
    if logprobs is not None:
        counts = [sessions[i].params.logprobs or 0 for i in scored]
        for i, score in zip(scored, _scores(logprobs, tokens[scored], counts), strict=True):
            results[i].logprobs = [score]
    for session, result, token in zip(sessions, results, tokens.tolist(), strict=True):
        result.token_ids = [token]
        session.append(token)
        if session.constraint and (error := session.constraint.error):
            session.halted, result.status, result.error = True, RowStatus.FAILED, f"the grammar failed: {error}"


def score_prompt(model: Decoder, hidden: Tensor, session: Session, start: int) -> list[TokenLogprob]:
    """Gives the logprob of the prompt token that follows each of these positions."""
    targets = session.token_ids[start + 1 : min(start + 1 + len(hidden), session.prompt_length)].tolist()
    scores = []
    for first in range(0, len(targets), SCORED_AT_ONCE):
        part = torch.tensor(targets[first : first + SCORED_AT_ONCE], device=hidden.device)
        logprobs = model.logits(hidden[first : first + len(part)]).log_softmax(-1)
        scores += _scores(logprobs, part, [session.params.prompt_logprobs or 0] * len(part))
    return scores


def _scores(logprobs: Tensor, tokens: Tensor, counts: list[int]) -> list[TokenLogprob]:
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(max(counts)))
    return [
        TokenLogprob(chosen[row], list(zip(ids[row][:count], values[row][:count], strict=True)))
        for row, count in enumerate(counts)
    ]
