"""Executes steps: restore, forward, sample."""

import logging
import time
from itertools import accumulate

import torch

from warmstate.cache.slots import NO_SLOT
from warmstate.kernels.interface import BatchRow, Snapshot
from warmstate.runtime.config import WorkerInfo
from warmstate.runtime.errors import first_line
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.moving.mover import Mover
from warmstate.runtime.parallel.collectives import PeerLostError
from warmstate.runtime.step import Join, Row, RowResult, RowStatus, Step, StepResult
from warmstate.runtime.worker.drafting.drafter import Drafter
from warmstate.runtime.worker.drafting.verification import verify
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.memory import DeviceMemory
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sampling import fail_non_finite, sample, score_prompt
from warmstate.runtime.worker.session import ActiveRow, Session

log = logging.getLogger(__name__)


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
    ) -> None:
        self.model, self.memory, self.grammars, self.mover, self.info = model, memory, grammars, mover, info
        self.drafter = drafter
        self._runner = runner
        self._sessions: dict[int, Session] = {}

    @torch.inference_mode()
    def execute(self, step: Step) -> StepResult:
        """Steps must come in order. One that fails is reported, unless it has left the device unusable."""
        started = time.perf_counter()
        try:
            for session in step.leaves:
                self._sessions.pop(session, None)
            refusals = self._open_sessions(step.joins)
            results = [refusals.get(row.session) or RowResult(RowStatus.SKIPPED) for row in step.rows]
            if active := self._prepare(step.rows, results):
                self._run(active)
        except PeerLostError as error:
            return StepResult([], time.perf_counter() - started, str(error))
        except Exception as error:
            log.exception("step %d failed", step.number)
            if self.model.kernels.device.type == "cuda":
                torch.cuda.synchronize()  # raises again if the device is lost, which ends the rank
            for row in step.rows:
                self._sessions.pop(row.session, None)
            return StepResult([], time.perf_counter() - started, first_line(error))
        return StepResult(results, time.perf_counter() - started)

    def _open_sessions(self, joins: list[Join]) -> dict[int, RowResult]:
        """Returns a failed result for each session that could not be opened. Its first row is in this step."""
        refusals = {}
        for join in joins:
            try:
                self._sessions[join.session] = Session(join, self.grammars)
            except Exception as error:
                log.exception("session %d could not be opened", join.session)
                refusals[join.session] = RowResult(RowStatus.FAILED, error=first_line(error))
        return refusals

    def _prepare(self, rows: list[Row], results: list[RowResult]) -> list[ActiveRow]:
        """Restores, and returns the rows that can run."""
        live = [
            (row, session, result)
            for row, result in zip(rows, results, strict=True)
            if (session := self._sessions.get(row.session))
            and not session.halted
            and row.samples <= session.tokens_left
        ]
        warm = [int(row.start > 0) for row, _, _ in live]
        page_copies = [row.page_copy for row, _, _ in live if row.page_copy]
        failed = self.memory.prepare([row.op for row, _, _ in live], warm, page_copies)
        active = []
        for i, (row, session, result) in enumerate(live):
            if i in failed:
                session.halted, result.status = True, RowStatus.RESTORE_FAILED
                continue
            result.status = RowStatus.OK
            session.pages.extend(row.new_pages)
            active.append(ActiveRow(row, session, _batch_row(row, session, warm[i]), result))
        return active

    def _run(self, rows: list[ActiveRow]) -> None:
        if self.drafter.can_draft(rows):
            self._speculate(rows)
        else:
            self._forward(rows)
        for row in rows:
            row.session.num_computed = row.batch_row.start + row.order.num_tokens + row.result.drafts_accepted

    def _speculate(self, rows: list[ActiveRow]) -> None:
        drafts = self.drafter.propose(rows)
        started = time.perf_counter()
        if any(drafts):
            verify(self.model, self._runner, rows, drafts)
        else:
            self._forward(rows)
        self.drafter.learn(rows, time.perf_counter() - started)

    def _forward(self, rows: list[ActiveRow]) -> None:
        hidden = self._runner([row.batch_row for row in rows])
        ends = list(accumulate(row.order.num_tokens for row in rows))
        last = hidden if len(hidden) == len(ends) else hidden[[end - 1 for end in ends]]
        if sampled := [i for i, row in enumerate(rows) if row.order.samples]:
            logits = self.model.logits(last if len(sampled) == len(last) else last[sampled])
            sample(self.model, logits, [rows[i] for i in sampled])
        fail_non_finite(last, rows)
        for (order, session, _, result), end in zip(rows, ends, strict=True):
            if order.scores_prompt and result.status is RowStatus.OK:
                own = hidden[end - order.num_tokens : end]
                result.prompt_logprobs = score_prompt(self.model, own, session, order.start)


def _batch_row(row: Row, session: Session, has_initial_state: int) -> BatchRow:
    start = max(row.start, session.num_computed)
    token_ids = session.token_ids[start : start + row.num_tokens]
    snapshots = [Snapshot(save.length - start, save.slot) for save in row.op.snapshots if save.slot != NO_SLOT]
    return BatchRow(token_ids, start, row.op.linear_state_id, has_initial_state, session.pages, snapshots)
