"""Proposes the drafts of a step of decodes, and learns from what became of them."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.speculative import SpeculativeConfig
from warmstate.runtime.worker.drafting.acceptance import AcceptanceRate, trials
from warmstate.runtime.worker.drafting.ngrams import MAX_MATCH, NgramIndex
from warmstate.runtime.worker.drafting.planner import DraftPlanner, Offer
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.session import ActiveRow, Session


@dataclass
class _History:
    """What is kept for one session."""

    ngrams: NgramIndex | None
    head_rate: AcceptanceRate = field(default_factory=AcceptanceRate)
    # These describe the step that is running.
    match_length: int = 0
    ngram_guesses: list[int] = field(default_factory=list)  # drafted or not
    head_guesses: list[int] = field(default_factory=list)


class Drafter:
    """Each row's drafts come from the source that promises more: the MTP head, or n-grams of its context."""

    def __init__(self, config: SpeculativeConfig, model: Decoder, runner: Runner) -> None:
        self.planner = DraftPlanner(runner.max_verified_tokens)
        self._config = config
        self._model = model
        self._runner = runner
        self._uses_ngrams = not (model.draft_head and config.names_head)
        self._histories = WeakKeyDictionary[Session, _History]()
        self._head_rate = AcceptanceRate()  # of all sessions
        self._ngram_rates = defaultdict[int, AcceptanceRate](AcceptanceRate)  # by the octave of the match's length

    def can_draft(self, rows: list[ActiveRow]) -> bool:
        """Whether the step has only decodes, and room for more. Beside a prompt's chunk, drafts would gain little."""
        has_room = self.planner.has_room(len(rows)) and any(row.max_drafts for row in rows)
        return has_room and all(row.is_decode for row in rows)

    def propose(self, rows: list[ActiveRow]) -> list[list[int]]:
        """Gives each row's drafts."""
        histories = [self._history(row.session) for row in rows]
        offers = [self._offer(history, row.max_drafts) for history, row in zip(histories, rows, strict=True)]
        counts = self._model.collectives.broadcast(self.planner.plan(offers))  # each worker has its own clock
        head_counts = [count if offer.needs_head else 0 for offer, count in zip(offers, counts, strict=True)]
        if passes := max(head_counts):
            started = time.perf_counter()
            self._run_head(rows, histories, head_counts)
            self.planner.record_head(len(rows), (time.perf_counter() - started) / passes)
        return [
            history.head_guesses or history.ngram_guesses[:count]
            for history, count in zip(histories, counts, strict=True)
        ]

    def learn(self, rows: list[ActiveRow], seconds: float) -> None:
        """Takes the rows' results, and the time that the model took to run and sample them."""
        self.planner.record_model(len(rows), sum(row.result.drafts_proposed for row in rows), seconds)
        for row in rows:
            history, sampled = self._histories[row.session], row.result.token_ids
            for depth, is_right in enumerate(trials(history.ngram_guesses, sampled)):
                self._ngram_rate(history.match_length + depth).record(is_right)
            for is_right in trials(history.head_guesses, sampled):
                history.head_rate.record(is_right)
                self._head_rate.record(is_right)

    def _history(self, session: Session) -> _History:
        if session not in self._histories:
            sizes = self._config.shortest_ngram, self._config.longest_ngram
            self._histories[session] = _History(NgramIndex(session.token_ids, *sizes) if self._uses_ngrams else None)
        return self._histories[session]

    def _offer(self, history: _History, most: int) -> Offer:
        """Looks for a match, and gives the better source's offer."""
        history.ngram_guesses, history.head_guesses = [], []
        offers = [Offer([], needs_head=False)]
        if history.ngrams and (match := history.ngrams.find()):
            history.match_length = match.length
            history.ngram_guesses = history.ngrams.continuation(match, most)
            rates = [self._ngram_rate(match.length + depth).estimate() for depth in range(most)]
            offers.append(Offer(list(accumulate(rates, mul)), needs_head=False))
        if self._model.draft_head:
            rate = history.head_rate.estimate(prior=self._head_rate.estimate())
            offers.append(Offer(list(accumulate([rate] * most, mul)), needs_head=True))
        return max(offers, key=lambda offer: sum(offer.chances))

    def _ngram_rate(self, match_length: int) -> AcceptanceRate:
        return self._ngram_rates[min(match_length, MAX_MATCH).bit_length()]

    def _run_head(self, rows: list[ActiveRow], histories: list[_History], counts: list[int]) -> None:
        """Fills in the head's guesses. Each is sampled with the noise that its position will have in the model."""
        chosen = [i for i, count in enumerate(counts) if count]
        hidden = self._runner.last_hidden([rows[i].batch_row for i in chosen])
        for depth in range(max(counts)):
            hidden = hidden[[place for place, i in enumerate(chosen) if counts[i] > depth]]
            chosen = [i for i in chosen if counts[i] > depth]
            batch_rows = []
            for i in chosen:
                row = rows[i].batch_row
                token_ids = histories[i].head_guesses[-1:] or row.token_ids
                batch_rows.append(row._replace(token_ids=token_ids, start=row.start + depth))
            hidden = self._runner.draft(batch_rows, hidden)
            draws = [rows[i].session.draw(ahead=depth) for i in chosen]
            tokens = self._model.sample(self._model.draft_logits(hidden), draws)
            for i, token in zip(chosen, tokens, strict=True):
                histories[i].head_guesses.append(token)
