"""Proposes the drafts of a step of decodes, and learns from what became of them."""

from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from warmstate.kernels.interface import Batch, BatchRow, Event, seconds_between, to_device
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.protocol.config import SpeculativeConfig
from warmstate.runtime.protocol.step import Row, Step
from warmstate.runtime.worker.drafting.ahead import Verdict, move_on
from warmstate.runtime.worker.drafting.ngrams import MAX_MATCH, NgramIndex
from warmstate.runtime.worker.drafting.planner import AcceptanceRate, DraftPlanner, Offer, score_guesses
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.running import ActiveRow, RunningSequence

# Planning costs a look-up for each row, and now and then a probe. So after a few steps without drafts, a batch of n
# rows is planned and timed only in every nth step, which costs what one row does.
STEPS_BEFORE_REST, LONGEST_REST = 4, 8
NO_OFFER = Offer([], needs_head=False)


class HeadGuesses(NamedTuple):
    places: dict[tuple[RunningSequence, int], int]  # in `tokens`, by the place among that sequence's drafts
    tokens: Tensor
    host_tokens: Tensor  # once `end` has been reached
    start: Event
    end: Event
    num_passes: int
    is_ahead: bool  # made before the last step's tokens were read


class Proposal:
    """Gives the rows their drafts. Where the head has guessed, `drafts` holds stand-ins until `reveal`."""

    def __init__(
        self,
        rows: list[ActiveRow],
        drafts: list[list[int]],
        head: HeadGuesses | None = None,
        head_counts: Sequence[int] = (),
    ) -> None:
        self.rows = rows
        self.head = head
        self.has_drafts = any(drafts)
        self._drafts = drafts
        # For each guess of the head that is used: its row's index, its place in that row's drafts and in `head.tokens`.
        self._guessed = [
            (index, depth, head.places[rows[index].seq, depth])
            for index, count in enumerate(head_counts)
            for depth in range(count)
            if head
        ]
        if self.has_drafts:
            for row, own in zip(rows, drafts, strict=True):
                row.drafts = own
                row.batch_row = row.batch_row._replace(token_ids=[*row.batch_row.token_ids, *own], num_kept=0)
                row.result.drafts_proposed = len(own)

    def feed(self, batch: Batch) -> None:
        if self.head:
            starts = list(accumulate((1 + len(own) for own in self._drafts), initial=0))
            links = np.array([(starts[index] + 1 + depth, place) for index, depth, place in self._guessed])
            targets, sources = to_device(links.T.copy(), batch.token_ids.device)
            batch.token_ids.index_copy_(0, targets, self.head.tokens.index_select(0, sources))

    def reveal_to_masks(self) -> None:
        """Waits for the head's guesses if a mask depends on them. The device has the forward to work on."""
        if not self.head:
            return
        guessed = (self.rows[index] for index, depth, _ in self._guessed if depth == 0)
        if any(row.seq.masks_depend_on(len(row.drafts)) for row in guessed):
            self.head.end.synchronize()
            self.reveal()

    def reveal(self) -> None:
        """Puts the head's guesses in place of their stand-ins. The device must have made them."""
        if self.head:
            tokens = self.head.host_tokens.tolist()
            for index, depth, place in self._guessed:
                self._drafts[index][depth] = tokens[place]


@dataclass
class _DraftState:
    """What is kept for one sequence."""

    ngrams: NgramIndex | None
    head_rate: AcceptanceRate = field(default_factory=AcceptanceRate)
    # These describe the step that is running.
    match_length: int = 0
    ngram_guesses: list[int] = field(default_factory=list)  # drafted or not
    is_head_guessing: bool = False


class Drafter:
    """Each row's drafts come from the source that promises more: the MTP head, or n-grams of its context."""

    def __init__(self, config: SpeculativeConfig, model: Decoder, runner: Runner) -> None:
        self.planner = DraftPlanner(runner.max_verified_tokens)
        self._config = config
        self._model = model
        self._runner = runner
        self._uses_ngrams = not (model.draft_head and config.names_head)
        self._histories = WeakKeyDictionary[RunningSequence, _DraftState]()
        self._head_rate = AcceptanceRate()  # of all sequences
        self._ngram_rates = defaultdict[int, AcceptanceRate](AcceptanceRate)  # by the octave of the match's length
        self._untimed: deque[tuple[Proposal, Event, Event]] = deque()  # steps whose end the planner has yet to learn
        self._plain_steps = 0  # in a row, that were planned without drafts
        self._ahead: HeadGuesses | None = None  # for the step that is being launched

    def expects_drafts(self, orders: list[Row]) -> bool:
        """Whether a step should wait for the tokens of the one before it, so that it can have drafts."""
        return not self._plain_steps and self._can_draft(orders)

    def expects_head(self, orders: list[Row]) -> bool:
        return self._model.draft_head is not None and self.expects_drafts(orders)

    def guess_ahead(self, rows: list[ActiveRow], verdict: Verdict, step: Step) -> None:
        """Has the head guess as much for `step` as it did for `rows`, which are the unread step's."""
        orders = {order.seq_id: order for order in step.rows if order.seq_id not in step.leaves and not order.page_copy}
        batch_rows, counts = [], []
        for row in rows:
            order, last = orders.get(row.order.seq_id), row.batch_row
            pages = row.seq.pages + array("i", order.new_pages if order else ())
            room = len(pages) * self._runner.block_size - last.start - len(last.token_ids)  # if every draft is accepted
            is_wanted = self._histories[row.seq].is_head_guessing
            counts.append(min(len(row.drafts), order.max_drafts, room) if order and is_wanted else 0)
            batch_rows.append(last._replace(token_ids=[0], start=last.start + 1, pages=pages, num_kept=None))
        if any(counts):
            self._ahead = self._run_head(rows, batch_rows, counts, verdict)

    def propose(self, rows: list[ActiveRow]) -> Proposal | None:
        """Gives the rows their drafts. Returns None for a step that is not planned."""
        head, self._ahead = self._ahead, None
        if not self._has_choice(rows) or self._rest(rows):
            return None
        histories, offers, counts = self._plan(rows)
        drafts = []
        for history, offer, count in zip(histories, offers, counts, strict=True):
            history.is_head_guessing = offer.needs_head and count > 0
            drafts.append([0] * count if offer.needs_head else history.ngram_guesses[:count])
        head_counts = [count if offer.needs_head else 0 for offer, count in zip(offers, counts, strict=True)]
        deepest = [(row.seq, count - 1) for row, count in zip(rows, head_counts, strict=True) if count]
        if not deepest:
            return Proposal(rows, drafts)
        if not head or not all(guess in head.places for guess in deepest):
            head = self._run_head(rows, [row.batch_row for row in rows], head_counts)
        return Proposal(rows, drafts, head, head_counts)

    def observe(self, rows: list[ActiveRow]) -> Proposal | None:
        """Plans for a step that has been launched without drafts, to see whether the next should have some."""
        rows = [row for row in rows if not row.seq.halted]
        if not self._has_choice(rows) or self._rest(rows):
            return None
        self._plan(rows)
        if not self._plain_steps:
            self.planner.postpone()
        return Proposal(rows, [])

    def learn(self, proposal: Proposal, start: Event, end: Event) -> None:
        """Takes a step whose rows have their results, and the events around its work."""
        self._untimed.append(
            (proposal, proposal.head.start if proposal.head and proposal.head.is_ahead else start, end)
        )
        for row in proposal.rows:
            history, sampled = self._histories[row.seq], row.result.token_ids
            for depth, is_right in enumerate(score_guesses(history.ngram_guesses, sampled)):
                self._ngram_rate(history.match_length + depth).record(is_right)
            for is_right in score_guesses(row.drafts if history.is_head_guessing else (), sampled):
                history.head_rate.record(is_right)
                self._head_rate.record(is_right)

    def _can_draft(self, orders: list[Row]) -> bool:
        """Whether the step has only decodes, and room for more. Beside a prompt's chunk, drafts would gain little."""
        has_room = self.planner.has_room(len(orders)) and any(order.max_drafts for order in orders)
        return has_room and all(order.num_tokens == order.samples == 1 and not order.scores_prompt for order in orders)

    def _has_choice(self, rows: list[ActiveRow]) -> bool:
        return self._can_draft([row.order for row in rows]) and any(row.max_drafts for row in rows)

    def _rest(self, rows: list[ActiveRow]) -> bool:
        """Lets the step pass without a plan, if it is one of those."""
        rests = self._plain_steps > STEPS_BEFORE_REST and self._plain_steps % min(len(rows), LONGEST_REST) > 0
        self._plain_steps += rests
        return rests

    def _plan(self, rows: list[ActiveRow]) -> tuple[list[_DraftState], list[Offer], list[int]]:
        while self._untimed and self._untimed[0][2].query():
            self._record_times(*self._untimed.popleft())
        histories = [self._history(row.seq) for row in rows]
        for history in histories:
            history.ngram_guesses, history.is_head_guessing = [], False
        offers = [self._offer(history, row.max_drafts) for history, row in zip(histories, rows, strict=True)]
        counts = self._model.collectives.broadcast(self.planner.plan(offers))  # each worker has its own clock
        self._plain_steps = 0 if any(counts) else self._plain_steps + 1
        return histories, offers, counts

    def _record_times(self, proposal: Proposal, start: Event, end: Event) -> None:
        rows, seconds = proposal.rows, seconds_between(start, end)
        drafts = sum(len(row.drafts) for row in rows)
        self.planner.record_outcome(len(rows), drafts, sum(len(row.result.token_ids) for row in rows), seconds)
        if head := proposal.head:
            head_seconds = seconds_between(head.start, head.end)
            self.planner.record_head(len(rows), head_seconds / head.num_passes)
            seconds -= head_seconds
        self.planner.record_model(len(rows), drafts, seconds)

    def _history(self, seq: RunningSequence) -> _DraftState:
        if seq not in self._histories:
            sizes = self._config.shortest_ngram, self._config.longest_ngram
            self._histories[seq] = _DraftState(NgramIndex(seq.token_ids, *sizes) if self._uses_ngrams else None)
        return self._histories[seq]

    def _offer(self, history: _DraftState, most: int) -> Offer:
        """Looks for a match, and gives the better source's offer."""
        offers = [NO_OFFER]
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

    def _run_head(
        self, rows: list[ActiveRow], batch_rows: list[BatchRow], counts: list[int], verdict: Verdict | None = None
    ) -> HeadGuesses:
        """Queues the head's guesses. Each is sampled with the noise that its position will have in the model.

        With a `verdict`, the batch's rows are as if no draft had been accepted, and the device moves them on.
        """
        kernels = self._model.kernels
        start = kernels.record_event()
        # Those with most drafts go first, so that each pass takes a first run of the last one's rows.
        chosen = sorted((index for index, count in enumerate(counts) if count), key=lambda index: -counts[index])
        hidden = self._runner.last_hidden([batch_rows[index] for index in chosen])
        accepted = tokens = None
        if verdict:
            order = to_device(np.array(chosen), kernels.device)
            accepted, tokens = (field.index_select(0, order) for field in verdict)
        places: dict[tuple[RunningSequence, int], int] = {}
        guesses: list[Tensor] = []
        for depth in range(max(counts)):
            chosen = [index for index in chosen if counts[index] > depth]
            passed = [batch_rows[index]._replace(start=batch_rows[index].start + depth) for index in chosen]
            hidden = self._runner.draft(
                passed, hidden[: len(chosen)], partial(self._feed, len(chosen), tokens, accepted)
            )
            tokens = self._sample(self._model.draft_logits(hidden), [rows[index] for index in chosen], depth, accepted)
            guesses.append(tokens)
            places |= {(rows[index].seq, depth): place for place, index in enumerate(chosen, len(places))}
        tokens = torch.cat(guesses).int()
        host_tokens = kernels.to_host(tokens)
        return HeadGuesses(
            places, tokens, host_tokens, start, kernels.record_event(), len(guesses), verdict is not None
        )

    def _feed(self, rows: int, tokens: Tensor | None, accepted: Tensor | None, batch: Batch) -> None:
        if tokens is not None:
            batch.token_ids[:rows] = tokens[:rows]
        if accepted is not None:
            move_on(batch, accepted[:rows], self._runner.block_size)

    def _sample(self, logits: Tensor, rows: list[ActiveRow], depth: int, accepted: Tensor | None) -> Tensor:
        """If only the device knows a row's position, it samples for each that the row may have, and picks one."""
        if accepted is None:
            return self._model.sample(logits, [row.seq.draw(ahead=depth) for row in rows])
        spans = np.array([1 + len(row.drafts) for row in rows])
        draws = [row.seq.draw(ahead=1 + kept + depth) for row in rows for kept in range(1 + len(row.drafts))]
        table = to_device(np.concatenate([spans.cumsum() - spans, np.arange(len(rows)).repeat(spans)]), logits.device)
        firsts, owners = table.tensor_split([len(rows)])
        return self._model.sample(logits.index_select(0, owners), draws).index_select(0, firsts + accepted[: len(rows)])
