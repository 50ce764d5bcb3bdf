"""Executes steps: restore, forward, sample.

A step is launched, which only queues work on the device, and later settled, which waits for the
device once and reads its tokens. The next step's forward can be launched in between.
"""

import contextlib
import logging
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from warmstate.cache.slots import NO_SLOT
from warmstate.kernels.interface import BatchRow, Event, Snapshot, seconds_between
from warmstate.runtime.models.adapters.bank import AdapterBank
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.models.parallel.collectives import PeerLostError
from warmstate.runtime.protocol.config import LogprobsMode, WorkerInfo
from warmstate.runtime.protocol.errors import first_line
from warmstate.runtime.protocol.step import Join, Row, RowResult, RowStatus, Step, StepResult
from warmstate.runtime.worker.drafting.ahead import Verdict
from warmstate.runtime.worker.drafting.drafter import Drafter, Proposal
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.images import TowerRunner
from warmstate.runtime.worker.memory import DeviceMemory
from warmstate.runtime.worker.runner import Forward, Runner
from warmstate.runtime.worker.running import ActiveRow, RunningSequence
from warmstate.runtime.worker.sampling import Samples, feed_unread_tokens
from warmstate.runtime.worker.tiers.mover import Mover

log = logging.getLogger(__name__)

UNREAD = array("i", [0])  # stands for a token that only the device has yet


@dataclass
class _Launch:
    """A step, from its launch until its result is collected."""

    step: Step
    start: Event
    end: Event
    tower_end: Event | None = None  # if the step begins with images
    results: list[RowResult] = field(default_factory=list)
    rows: list[ActiveRow] = field(default_factory=list)  # those that can run
    is_overlapped: bool = False  # its forward was queued before the last step's tokens were read
    forward: Forward | None = None
    proposal: Proposal | None = None
    samples: Samples | None = None
    kept: Event | None = None  # once its slots' advance over the accepted drafts has been queued
    outcome: StepResult | None = None  # once it is settled


class Worker:
    def __init__(
        self,
        model: Decoder,
        memory: DeviceMemory,
        runner: Runner,
        drafter: Drafter,
        grammars: GrammarCompiler,
        mover: Mover,
        info: WorkerInfo,
        logprobs_mode: LogprobsMode,
        adapters: AdapterBank | None = None,
    ) -> None:
        self.model, self.memory, self.grammars, self.mover, self.info = model, memory, grammars, mover, info
        self.kernels, self.collectives = model.kernels, model.collectives  # which outlast a model
        self.drafter = drafter
        self.adapters = adapters
        self._runner = runner
        self._logprobs_mode = logprobs_mode
        self._sequences: dict[int, RunningSequence] = {}
        self._launches: deque[_Launch] = deque()

    @property
    def is_device_busy(self) -> bool:
        """Whether the device has yet to finish the oldest step that was launched."""
        return bool(self._launches) and not self._launches[0].end.query()

    def close(self) -> None:
        """Ends its threads. Its memory goes with the last reference to it."""
        self.mover.close()
        self.grammars.close()

    def drop_model(self) -> None:
        """Lets go of all that refers to the weights. No step may run until `take_model`."""
        for name in ("model", "drafter", "_runner"):
            vars(self).pop(name, None)
        self._sequences.clear()
        self._launches.clear()

    def take_model(self, model: Decoder, runner: Runner, drafter: Drafter) -> None:
        self.model, self._runner, self.drafter = model, runner, drafter

    def is_quick_to_launch(self, step: Step) -> bool:
        if self._runner.tower and any(row.images for row in step.rows):
            return False
        return self._runner.has_graph(sum(row.num_tokens for row in step.rows), len(step.rows))

    def execute(self, step: Step, successor: Step | None = None) -> StepResult:
        """Gives a step's result. A `successor` is launched first, so that the device need not wait for the host.

        Steps must come in order. One that fails is reported, unless it has left the device unusable.
        """
        self.launch(step)
        if successor:
            self.launch(successor)
        launch = self._launches.popleft()
        self._settle(launch)
        assert launch.outcome
        return launch.outcome

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        """Queues a step on the device, unless that has been done."""
        if any(launch.step is step for launch in self._launches):
            return
        previous = self._launches[-1] if self._launches else None
        now = self.model.kernels.record_event()
        launch = _Launch(step, now, now)
        self._launches.append(launch)
        with self._reporting_failure(launch):
            if not self._can_overlap(previous, step):
                self._draft_ahead(previous, step)
                self._settle(previous)
                launch.start = self.model.kernels.record_event()
            self._queue_forward(launch, previous.samples if previous else None)
        self._settle(previous)  # while the forward runs. Sampling needs those tokens, for penalties and grammars
        with self._reporting_failure(launch):
            self._queue_sampling(launch)
        launch.end = self.model.kernels.record_event()

    def _can_overlap(self, previous: _Launch | None, step: Step) -> bool:
        """Whether a step's forward can be queued before the last one's tokens are read. Drafts need them."""
        is_unread = previous is not None and previous.outcome is None
        has_drafts = previous is not None and previous.proposal is not None and previous.proposal.has_drafts
        can = is_unread and not has_drafts and not self.drafter.expects_drafts(step.rows)
        return self.model.collectives.unanimous(can)  # a step may reach one worker early and another late

    def _draft_ahead(self, previous: _Launch | None, step: Step) -> None:
        """Queues the head's passes for a step behind the last one. They run while the host reads that and plans."""
        if not self.kernels.is_asynchronous or not self.drafter.expects_head(step.rows):
            return
        samples, forward = (previous.samples, previous.forward) if previous and not previous.outcome else (None, None)
        if self.collectives.unanimous(bool(samples and forward and forward.keep)):
            assert previous and samples and forward and forward.keep
            verdict = Verdict.of(previous.rows, samples, forward.token_ids)
            forward.keep(verdict.accepted + 1)
            previous.kept = self.kernels.record_event()
            self.drafter.guess_ahead(previous.rows, verdict, step)

    def _join(self, joins: list[Join]) -> dict[int, RowResult]:
        """Returns a failed result for each sequence that could not join. Its first row is in this step."""
        refusals = {}
        for join in joins:
            try:
                assert self.adapters or not join.adapter, "adapters are not enabled"
                adapter = self.adapters[join.adapter] if self.adapters and join.adapter else None
                self._sequences[join.seq_id] = RunningSequence(join, self.grammars, adapter)
            except Exception as error:
                log.exception("sequence %d could not join", join.seq_id)
                refusals[join.seq_id] = RowResult(RowStatus.FAILED, error=first_line(error))
        return refusals

    def _prepare(self, launch: _Launch) -> list[ActiveRow]:
        """Lets sequences leave and join, restores, and returns the rows that can run."""
        for seq_id in launch.step.leaves:
            self._sequences.pop(seq_id, None)
        refusals = self._join(launch.step.joins)
        live = []
        for row in launch.step.rows:
            result = refusals.get(row.seq_id) or RowResult(RowStatus.SKIPPED, [])
            launch.results.append(result)
            seq = self._sequences.get(row.seq_id)
            if seq and not seq.halted and row.samples <= seq.tokens_left:
                live.append((row, seq, result))
        warm = [int(row.start > 0) for row, _, _ in live]
        page_copies = [row.page_copy for row, _, _ in live if row.page_copy]
        failed = self.memory.prepare([row.op for row, _, _ in live], warm, page_copies)
        active = []
        for i, (row, seq, result) in enumerate(live):
            if i in failed:
                seq.halted, result.status = True, RowStatus.RESTORE_FAILED
            else:
                active.append(ActiveRow(row, seq, _batch_row(row, seq, warm[i]), result))
        return self._add_images(launch, active, self._runner.tower) if self._runner.tower else active

    def _add_images(self, launch: _Launch, rows: list[ActiveRow], tower: TowerRunner) -> list[ActiveRow]:
        """Runs the tower as far as the rows order. Returns those that have tokens."""
        for row in rows:
            if images := row.seq.images:
                start = row.batch_row.start
                tokens = tower.tokens_for(row.order, images, row.result)
                shifts = images.rotary_shifts(start, start + row.order.num_tokens)
                row.batch_row = row.batch_row._replace(rotary_shifts=shifts, image_tokens=tokens)
            if not row.order.num_tokens:
                row.result.status = RowStatus.OK
        if any(row.order.images for row in rows):
            launch.tower_end = self.model.kernels.record_event()
        return [row for row in rows if row.order.num_tokens]

    def _queue_forward(self, launch: _Launch, unread: Samples | None) -> None:
        """`unread` has the last step's tokens if only the device knows them yet. They are fed in there."""
        launch.rows = rows = self._prepare(launch)
        if not rows:
            return
        if unread:
            launch.is_overlapped = True
            feed = feed_unread_tokens(rows, unread)
            launch.forward = self._runner.run([row.batch_row for row in rows], feed)
            return
        launch.proposal = proposal = self.drafter.propose(rows)
        batch_rows = [row.batch_row for row in rows]  # now with any drafts
        if proposal and proposal.has_drafts:
            launch.forward = self._runner.run_tentatively(batch_rows, proposal.feed)
            proposal.reveal_to_masks()
        else:
            launch.forward = self._runner.run(batch_rows)

    def _queue_sampling(self, launch: _Launch) -> None:
        if launch.outcome or not launch.forward:  # the step has failed, or has no row to run
            return
        if launch.is_overlapped:
            launch.proposal = self.drafter.observe(launch.rows)
        launch.samples = Samples(self.model, launch.forward, launch.rows, self._logprobs_mode, self.info.capacity)

    @torch.inference_mode()
    def _settle(self, launch: _Launch | None) -> None:
        """Waits for a step, gives its tokens to the sequences, and keeps the drafts that they agree with."""
        if launch is None or launch.outcome:
            return
        with self._reporting_failure(launch):
            launch.end.synchronize()
            if launch.proposal:
                launch.proposal.reveal()
            if launch.samples:
                launch.samples.deliver()
            if launch.proposal:
                self._conclude_drafts(launch, launch.proposal)
            launch.outcome = StepResult(launch.results, seconds_between(launch.start, launch.end))
            if launch.tower_end:
                launch.outcome.tower_seconds = seconds_between(launch.start, launch.tower_end)
        launch.forward = launch.samples = None

    def _conclude_drafts(self, launch: _Launch, proposal: Proposal) -> None:
        """Advances each slot over the tokens that were accepted: never a rejected draft, nor one past a stop."""
        if launch.forward and launch.forward.keep and not launch.kept:
            launch.forward.keep([len(row.result.token_ids) for row in proposal.rows])
            launch.kept = self.model.kernels.record_event()
        self.drafter.learn(proposal, launch.tower_end or launch.start, launch.kept or launch.end)

    @contextlib.contextmanager
    def _reporting_failure(self, launch: _Launch) -> Iterator[None]:
        """Makes an error the step's result, and drops its sequences."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, PeerLostError):
                log.exception("step %d failed", launch.step.number)
                self.model.kernels.record_event().synchronize()  # raises if the device is lost, which ends the rank
            for row in launch.step.rows:
                if seq := self._sequences.pop(row.seq_id, None):
                    seq.halted = True
            launch.outcome = StepResult([], 0.0, first_line(error))


def _batch_row(row: Row, seq: RunningSequence, has_initial_state: int) -> BatchRow:
    """Also moves the sequence past the row."""
    start = max(row.start, seq.num_computed)
    end = seq.num_computed = start + row.num_tokens
    if row.new_pages:
        seq.pages.extend(row.new_pages)
    token_ids = seq.token_ids[start:end] if start < len(seq.token_ids) else UNREAD
    snapshots: Sequence[Snapshot] = ()
    if row.op.snapshots:
        snapshots = [Snapshot(save.length - start, save.slot) for save in row.op.snapshots if save.slot != NO_SLOT]
    return BatchRow(
        token_ids, start, row.op.linear_state_id, has_initial_state, seq.pages, snapshots, adapter=seq.adapter_place
    )
