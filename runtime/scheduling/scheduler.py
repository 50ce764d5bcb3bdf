"""Continuous batching for one rank: `schedule` a step, have it run, `commit` its result.

Up to two steps may be in flight. Nothing that one of them names is freed or unpinned: a sequence
that must go is marked with an `Exit`, and leaves when its last row has been committed.
"""

import itertools
from collections import deque
from typing import Any, NamedTuple

from warmstate.cache.ops import CachedSequence, Promotion, SaveKind, SavePoint
from warmstate.cache.planner import SavePlanner
from warmstate.cache.policies import CachePolicy
from warmstate.cache.tiers.hierarchy import Hierarchy
from warmstate.cache.tiers.messages import Order
from warmstate.runtime.config import Capacity
from warmstate.runtime.request import Output, Request
from warmstate.runtime.scheduling.admission import Admission
from warmstate.runtime.scheduling.pacing import Pacer
from warmstate.runtime.scheduling.sequence import Exit, Sequence
from warmstate.runtime.step import Join, Row, RowResult, RowStatus, Step, StepResult

MAX_STEPS_IN_FLIGHT = 2
SPARE_TOKENS = 512  # for each running sequence to grow by while a store pins memory
PARTING_SAVES = {Exit.FINISHED: SaveKind.REPLY_END, Exit.PREEMPTED: SaveKind.PREEMPTED}


class _Flight(NamedTuple):
    rows: list[tuple[Sequence, Row]]
    promotions: list[Promotion]
    prefill_tokens: int
    decode_tokens: int


class Scheduler:
    def __init__(self, capacity: Capacity, policy: CachePolicy) -> None:
        self.caches = Hierarchy(policy, capacity.host_cache_bytes, capacity.has_disk_cache)
        self.cache, self.tiers = self.caches.device, self.caches.tiers
        self._planner = SavePlanner(self.cache)
        self._admission = Admission(self.caches, self._planner, capacity.max_num_seqs)
        self._pacer = Pacer(capacity.max_num_batched_tokens)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self._sequences: dict[str, Sequence] = {}
        self._flights: deque[_Flight] = deque()
        self._joins: list[Join] = []
        self._leaves: list[int] = []
        self._serials, self._step_numbers = itertools.count(), itertools.count()
        self._preemptions = 0

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    @property
    def queued_tokens(self) -> int:
        return sum(seq.tokens_to_prefill for seq in (*self.waiting, *self.running))

    @property
    def is_full(self) -> bool:
        return self._admission.is_full

    def add(self, request: Request) -> None:
        seq = Sequence(request=request, tokens=request.prompt.copy(), hints=request.hints, arrival=next(self._serials))
        seq.tokens.extend(request.reply)
        self._sequences[request.id] = seq
        self._admission.arrive(seq)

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
        if len(self._flights) == MAX_STEPS_IN_FLIGHT or not self._make_room(decode_tokens):
            return None
        decodes = [(seq, count) for seq in self.running if (count := min(seq.decodes_left, decode_tokens))]
        rows = [(seq, self._build_row(seq, count, count, None)) for seq, count in decodes]
        budget = full_budget = self._pacer.prefill_budget(len(rows))
        saves = []
        prefills = itertools.chain([seq for seq in self.running if seq.is_prefilling], self._admit())
        while budget > 0 and (seq := next(prefills, None)):
            row, save = self._build_chunk(seq, budget)
            rows.append((seq, row))
            saves += [(seq, save)] if save else []
            budget -= row.num_tokens
        if not rows:
            return None

        self.cache.reclaim(saves)
        promotions = self.cache.resolve_cache_ops([(seq, row.op) for seq, row in rows])
        self._flights.append(_Flight(rows, promotions, full_budget - budget, decode_tokens))
        step = Step(next(self._step_numbers), [row for _, row in rows], self._joins, self._leaves)
        self._joins, self._leaves = [], []
        return step

    def commit(self, result: StepResult) -> list[Output]:
        """Takes the result of the oldest step in flight."""
        flight = self._flights.popleft()
        if result.error is None:
            self._pacer.record(flight.prefill_tokens, flight.decode_tokens, result.seconds)
            self.tiers.speeds.seconds_per_token = self._pacer.seconds_per_token
            rows = zip(flight.rows, result.rows, strict=True)
            outputs = [self._commit_row(seq, row, outcome) for (seq, row), outcome in rows]
        else:
            outputs = [self._fail_row(seq, result.error) for seq, _ in flight.rows]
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

    def _make_room(self, decode_tokens: int) -> bool:
        """Finds pages for every decode, oldest first, by preempting the youngest if need be."""
        for seq in self.running[:]:
            while not self.cache.grow(seq, seq.num_scheduled + min(seq.decodes_left, decode_tokens)):
                if self.caches.make_way():
                    continue
                if self._flights or (len(self.running) == 1 and self.tiers.holds_device_memory):
                    return False
                self._preemptions += 1
                self._exit(self.running[-1], Exit.PREEMPTED)
        return True

    def _admit(self) -> "map[Sequence]":
        return map(self._join, self._admission.admit())

    def _join(self, seq: Sequence) -> Sequence:
        self._joins.append(seq.join(next(self._serials)))
        return seq

    def _build_chunk(self, seq: Sequence, budget: int) -> tuple[Row, SavePoint | None]:
        end, save = min(len(seq.tokens), seq.num_scheduled + budget), None
        if not seq.setbacks:  # after one, a sequence takes no more chances with restores of its own
            end, save = self._planner.cut(seq, end)
        seq.decoding = end == len(seq.tokens)
        samples = int(seq.decoding and end < seq.max_length)
        row = self._build_row(seq, end - seq.num_scheduled, samples, save)
        row.scores_prompt = seq.scores_prompt
        return row, save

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
        output = None if seq.exit else seq.accept(result)
        if output and output.finish_reason:
            seq.exit = Exit.FINISHED
            del self._sequences[seq.request.id]
        return output

    def _fail_row(self, seq: Sequence, error: str) -> Output | None:
        """A sequence survives one failed step. A second suggests that it is the cause."""
        seq.failed_steps += not seq.tainted
        if seq.failed_steps > 1:
            return self._give_up(seq, error)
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
        self.running.remove(seq)
        self._leaves.append(seq.session)
        if why in (Exit.PREEMPTED, Exit.RESTART):
            self._admission.enqueue(seq)
