"""From hidden states to tokens and logprobs, on the model's device."""

import torch
from torch import Tensor

from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.request import MAX_LOGPROBS, TokenLogprob
from warmstate.runtime.worker.session import ActiveRow, Session

SCORED_AT_ONCE = 32  # a position's logits can be a megabyte


def sample(model: Decoder, logits: Tensor, rows: list[ActiveRow]) -> None:
    """Gives each row's session its next token, and adds it to the row's result. Changes `logits`."""
    scored = [i for i, row in enumerate(rows) if row.session.params.logprobs is not None]
    logprobs = logits[scored].log_softmax(-1) if scored else None
    for i, row in enumerate(rows):
        if row.session.adjusts:
            row.session.adjust(logits[i])
    tokens = model.sample(logits, [row.session.draw() for row in rows])
    if logprobs is not None:
        counts = [rows[i].session.params.logprobs or 0 for i in scored]
        chosen = torch.tensor([tokens[i] for i in scored], device=logits.device)
        for i, score in zip(scored, _scores(logprobs, chosen, counts), strict=True):
            rows[i].result.logprobs = [*rows[i].result.logprobs, score]
    for row, token in zip(rows, tokens, strict=True):
        row.result.token_ids.append(token)
        row.session.append(token)
        if row.session.constraint and (error := row.session.constraint.error):
            row.fail(f"the grammar failed: {error}")


def fail_non_finite(last_hidden: Tensor, rows: list[ActiveRow]) -> None:
    """Fails the rows whose last hidden state is not finite.

    Any NaN or infinity in a row's state or KV reaches it, so this keeps every such state from being published.
    """
    finite = last_hidden.sum(-1, dtype=torch.float32).isfinite()
    for row, is_finite in zip(rows, finite.tolist(), strict=True):
        if not is_finite:
            row.fail("the model's state is not finite")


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
    # The order of ties depends on how many are asked for, so that must not depend on the other rows.
    best = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]) if any(counts) else 0)
    values, ids = (part.tolist() for part in best)
    return [
        TokenLogprob(chosen[row], list(zip(ids[row][:count], values[row][:count], strict=True)))
        for row, count in enumerate(counts)
    ]
