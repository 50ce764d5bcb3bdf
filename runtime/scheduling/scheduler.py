"""Continuous batching for one rank: `schedule` a step, have it run, `commit` its result.

Up to two steps may be in flight. Nothing that one of them names is freed or unpinned: a sequence
that must go is marked with an `Exit`, and leaves when its last row has been committed.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from warmstate.cache.ops import CachedSequence, Promotion, SaveKind, SavePoint
from warmstate.cache.planner import SavePlanner
from warmstate.cache.policies import CachePolicy
from warmstate.cache.tiers.hierarchy import Hierarchy
from warmstate.cache.tiers.messages import Order
from warmstate.runtime.config import Capacity
from warmstate.runtime.request import Output, Request
from warmstate.runtime.scheduling.admission import Admission
from warmstate.runtime.scheduling.backlog import Backlog, Band
from warmstate.runtime.scheduling.budget import PrefillBudget
from warmstate.runtime.scheduling.pacing import Pacer
from warmstate.runtime.scheduling.preemption import victim_for_memory
from warmstate.runtime.scheduling.sequence import Exit, Group, Sequence
from warmstate.runtime.scheduling.suspects import Suspects
from warmstate.runtime.step import Join, Row, RowResult, RowStatus, Step, StepResult

MAX_STEPS_IN_FLIGHT = 2
SPARE_TOKENS = 512  # for each running sequence to grow by while a store pins memory
PARTING_SAVES = {Exit.FINISHED: SaveKind.REPLY_END, Exit.PREEMPTED: SaveKind.PREEMPTED}


@dataclass
class _Flight:
    """A step, from when it is built until it is committed."""

    decode_tokens: int
    rows: list[tuple[Sequence, Row]] = field(default_factory=list)
    chunks: list[tuple[int, int]] = field(default_factory=list)  # the start and length of each prefill row
    saves: list[tuple[Sequence, SavePoint]] = field(default_factory=list)
    promotions: list[Promotion] = field(default_factory=list)
    is_trial: bool = False


class Scheduler:
    def __init__(self, capacity: Capacity, policy: CachePolicy) -> None:
        self.caches = Hierarchy(policy, capacity.host_cache_bytes, capacity.has_disk_cache)
        self.cache, self.tiers = self.caches.device, self.caches.tiers
        self._planner = SavePlanner(self.cache, capacity.max_num_batched_tokens)
        self._admission = Admission(
            self.caches, self._planner, capacity.max_num_seqs, self._open_session, self._preempt
        )
        self._pacer = Pacer(capacity.max_num_batched_tokens)
        self._suspects = Suspects()
        self.step_tokens = capacity.max_num_batched_tokens
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self._sequences: dict[str, Sequence] = {}
        self._flights: deque[_Flight] = deque()
        self._joins: dict[Sequence, Join] = {}  # each goes out with its sequence's first row
        self._leaves: list[int] = []
        self._serials, self._step_numbers = itertools.count(), itertools.count()
        self._preemptions = 0

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    @property
    def backlog(self) -> Backlog:
        bands = Counter(self.waiting.backlog)
        for seq in self.running:
            if tokens := seq.tokens_to_prefill:
                bands[Band.of(seq.priority, tokens)] += tokens
        return dict(bands)

    @property
    def is_full(self) -> bool:
        return self._admission.is_full

    def add(self, *requests: Request) -> None:
        """Queues one request, or several that share a prompt and count as one: its `n` choices."""
        group, sequences = Group(next(self._serials)), []
        for request in requests:
            arrival = next(self._serials)
            seq = Sequence(request=request, group=group, tokens=request.prompt, hints=request.hints, arrival=arrival)
            seq.extend(request.reply)
            self._sequences[request.id] = seq
            sequences.append(seq)
        self._admission.arrive(sequences)

    def abort(self, request_id: str) -> None:
        """The request gets no more outputs. An unknown or finished id is ignored."""
        seq = self._sequences.pop(request_id, None)
        if seq and seq.pages:
            self._exit(seq, Exit.DROPPED)
        elif seq:
            self._admission.dequeue(seq)

    def schedule(self, decode_tokens: int = 1) -> Step | None:
        """The next step, or None if there is nothing to do before a commit or an arrival.

        A simulated worker can advance each decoding row by several `decode_tokens` at once.
        """
        if not self._may_schedule or not self._make_room(decode_tokens):
            return None
        flight = _Flight(decode_tokens)
        if not self._suspects.is_trial_due or not self._add_trial(flight):
            self._add_decodes(flight)
            self._add_prefills(flight)
        if not flight.rows and not self._add_trial(flight):
            return None
        self._suspects.is_trial_due = not flight.is_trial

        self.cache.reclaim(flight.saves)
        flight.promotions = self.cache.resolve_cache_ops([(seq, row.op) for seq, row in flight.rows])
        self._flights.append(flight)
        joins = [self._joins.pop(seq) for seq, _ in flight.rows if seq in self._joins]
        leaves, self._leaves = self._leaves, []
        return Step(next(self._step_numbers), [row for _, row in flight.rows], joins, leaves)

    def commit(self, result: StepResult) -> list[Output]:
        """Takes the result of the oldest step in flight."""
        flight = self._flights.popleft()
        if result.error is None:
            self._pacer.record(flight.chunks, flight.decode_tokens, result.seconds)
            self.tiers.speeds.seconds_per_token = self._pacer.seconds_per_token
            rows = zip(flight.rows, result.rows, strict=True)
            outputs = [self._commit_row(seq, row, outcome) for (seq, row), outcome in rows]
        else:
            outputs = [self._fail_row(seq, row, flight.is_trial, result.error) for seq, row in flight.rows]
            for seq, _ in self._flights[0].rows if self._flights else ():
                self._taint(seq)

        for promotion in flight.promotions:
            promotion.void |= promotion.sequence.num_computed != promotion.length
        self.cache.commit_reservations(flight.promotions)
        for seq, _ in flight.rows:
            seq.rows_in_flight -= 1
            self._planner.settle(seq)
            if seq.exit:
                self._exit(seq, seq.exit)
        self._store()
        return [output for output in outputs if output]

    def take_orders(self) -> list[Order]:
        """What is to be done beside the steps. `caches.hear` takes the outcomes."""
        self._store()
        orders, self.tiers.orders = self.tiers.orders, []
        return orders

    def lendable(self, asker: CachedSequence) -> int | None:
        """How much of another rank's prompt can be lent; None while more of it is about to be saved here."""
        length = self.tiers.lendable(asker.tokens)
        return None if self._admission.will_save(asker, length) else length

    def report(self) -> dict[str, Any]:
        counts = {"running": len(self.running), "waiting": len(self.waiting), "preemptions": self._preemptions}
        return counts | self.cache.report() | self.tiers.report()

    def _store(self) -> None:
        """It follows each commit too, before an admission can evict what has just been saved."""
        if not self.caches.storer.has_backlog:
            return
        if self._admission.is_blocked and not self.running:
            return  # one store after another would keep the oldest request out
        growth = (min(seq.max_length - len(seq.tokens), SPARE_TOKENS) + 1 for seq in self.running)
        self.caches.storer.advance(sum(map(self.cache.layout.pages_for, growth)))

    @property
    def _may_schedule(self) -> bool:
        """Nothing follows a trial until it is back, because a failed step voids its successor."""
        return len(self._flights) < MAX_STEPS_IN_FLIGHT and not any(flight.is_trial for flight in self._flights)

    def _make_room(self, decode_tokens: int) -> bool:
        """Finds pages for every decode, oldest first, by preemption if need be."""
        for seq in self.running[:]:
            while not self.cache.grow(seq, seq.num_scheduled + min(seq.decodes_left, decode_tokens)):
                if self.caches.make_way():
                    continue
                if self._flights or (len(self.running) == 1 and self.tiers.holds_device_memory):
                    return False
                self._preempt(victim_for_memory(self.running))
        return True

    def _preempt(self, seq: Sequence) -> None:
        self._preemptions += 1
        self._exit(seq, Exit.PREEMPTED)

    def _add_decodes(self, flight: _Flight) -> None:
        for seq in self.running:
            if count := min(seq.decodes_left, flight.decode_tokens):
                flight.rows.append((seq, self._build_row(seq, count, count, None)))

    def _add_prefills(self, flight: _Flight) -> None:
        """Gives each prompt in turn all that it can use, and the oldest its share at least."""
        decodes = len(flight.rows)
        if decodes >= self.step_tokens:
            return
        self._admission.begin_step()
        prefilling = [seq for seq in self.running if _wants_chunk(seq)]
        oldest = prefilling[0] if prefilling else None
        budget = PrefillBudget(self._pacer, decodes, oldest)
        turns = filter(_wants_chunk, self._admission.in_turn(prefilling))
        while not budget.is_spent and (seq := next(turns, None)):
            self._add_chunk(flight, seq, budget)
        if budget.is_owed and oldest and _wants_chunk(oldest):
            self._add_chunk(flight, oldest, budget)

    def _add_trial(self, flight: _Flight) -> bool:
        """Makes the step a trial, if a suspect is running."""
        if suspect := self._suspects.pick(self.running):
            flight.is_trial = True
            held_up = sum(seq.decodes_left > 0 for seq in self.running)
            self._add_chunk(flight, suspect, PrefillBudget(self._pacer, held_up, suspect))
        return flight.is_trial

    def _add_chunk(self, flight: _Flight, seq: Sequence, budget: PrefillBudget) -> None:
        start = seq.num_scheduled
        end, save = min(len(seq.tokens), start + budget.grant(seq)), None
        if not seq.setbacks:  # after one, a sequence takes no more chances with restores of its own
            end, save = self._planner.cut(seq, end)
        budget.spend(seq, end - start)
        seq.decoding = end == len(seq.tokens)
        samples = int(seq.decoding and end < seq.max_length)
        row = self._build_row(seq, end - start, samples, save)
        row.scores_prompt = seq.scores_prompt
        flight.rows.append((seq, row))
        flight.chunks.append((start, end - start))
        if save:
            flight.saves.append((seq, save))

    def _open_session(self, seq: Sequence) -> None:
        self._joins[seq] = seq.join(next(self._serials))

    def _build_row(self, seq: Sequence, num_tokens: int, samples: int, save: SavePoint | None) -> Row:
        op = self.cache.build_cache_op(seq, save.key.hash if save else None)
        page_copy = None
        if seq.tail_source_page is not None and not seq.rows_in_flight:
            page_copy = seq.tail_source_page, seq.pages[seq.num_scheduled // seq.tokens.block_size]
        row = Row(seq.session, seq.num_scheduled, num_tokens, op, seq.pages[seq.pages_sent :], page_copy, samples)
        seq.pages_sent = len(seq.pages)
        seq.num_scheduled += num_tokens
        seq.rows_in_flight += 1
        return row

    def _commit_row(self, seq: Sequence, row: Row, result: RowResult) -> Output | None:
        if seq.tainted or result.status is RowStatus.SKIPPED:
            return None
        if result.status is RowStatus.RESTORE_FAILED:
            self.cache.fail_restore(seq)
            self._taint(seq)
            return None
        if result.status is RowStatus.FAILED:
            return self._give_up(seq, result.error)
        self.cache.commit_row(seq, row.op, row.num_tokens)
        output = seq.accept(result) if seq.exit in (None, Exit.PREEMPTED) else None
        if output and output.finish_reason:
            seq.exit = Exit.FINISHED
            del self._sequences[seq.request.id]
        return output

    def _fail_row(self, seq: Sequence, row: Row, is_trial: bool, error: str) -> Output | None:
        """Only a sequence that fails again, alone, is blamed. A tainted row was void before its step failed."""
        if not seq.tainted:
            if is_trial:
                return self._give_up(seq, error)
            self._suspects.accuse(seq, row)
        self._taint(seq)
        return None

    def _give_up(self, seq: Sequence, error: str | None) -> Output | None:
        seq.tainted, seq.exit = True, Exit.DROPPED
        return seq.failure(error) if self._sequences.pop(seq.request.id, None) else None

    def _taint(self, seq: Sequence) -> None:
        """Starts the sequence again from a position where state and KV agree, unless it has ended."""
        seq.setbacks += not seq.tainted
        seq.tainted = True
        seq.exit = Exit.RESTART if seq.request.id in self._sequences else Exit.DROPPED

    def _exit(self, seq: Sequence, why: Exit) -> None:
        seq.exit = why
        if seq.rows_in_flight:
            return
        self.cache.release(seq, self._planner.leave(seq, PARTING_SAVES.get(why)))
        self._admission.unseat(seq)
        if not self._joins.pop(seq, None):
            self._leaves.append(seq.session)
        if why in (Exit.PREEMPTED, Exit.RESTART):
            self._admission.requeue(seq)


def _wants_chunk(seq: Sequence) -> bool:
    """In an ordinary step, that is: a suspect waits for its trial."""
    return seq.is_prefilling and not seq.is_suspect
