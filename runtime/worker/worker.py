"""Executes steps: restore, forward, sample."""

import logging
import time
from itertools import accumulate

import torch

from warmstate.kernels.interface import BatchRow
from warmstate.runtime.config import WorkerInfo
from warmstate.runtime.errors import first_line
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.moving.mover import Mover
from warmstate.runtime.step import Join, Row, RowResult, RowStatus, Step, StepResult
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.memory import DeviceMemory
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sampling import sample, score_prompt
from warmstate.runtime.worker.session import Session

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        model: Decoder,
        memory: DeviceMemory,
        runner: Runner,
        grammars: GrammarCompiler,
        mover: Mover,
        info: WorkerInfo,
    ) -> None:
        self.model, self.memory, self.grammars, self.mover, self.info = model, memory, grammars, mover, info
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
            if runnable := self._prepare(step.rows, results):
                self._forward(runnable)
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

    def _prepare(self, rows: list[Row], results: list[RowResult]) -> list[tuple[Row, BatchRow, RowResult]]:
        """Restores, and returns the rows that can run."""
        live = [
            (row, session, result)
            for row, result in zip(rows, results, strict=True)
            if (session := self._sessions.get(row.session)) and not session.halted
        ]
        warm = [int(row.start > 0) for row, _, _ in live]
        page_copies = [row.page_copy for row, _, _ in live if row.page_copy]
        failed = self.memory.prepare([row.op for row, _, _ in live], warm, page_copies)
        runnable = []
        for i, (row, session, result) in enumerate(live):
            if i in failed:
                session.halted, result.status = True, RowStatus.RESTORE_FAILED
                continue
            result.status = RowStatus.OK
            session.pages.extend(row.new_pages)
            token_ids = session.token_ids[row.start : row.start + row.num_tokens]
            runnable.append(
                (row, BatchRow(token_ids, row.start, row.op.linear_state_id, warm[i], session.pages), result)
            )
        return runnable

    def _forward(self, runnable: list[tuple[Row, BatchRow, RowResult]]) -> None:
        hidden = self._runner([batch_row for _, batch_row, _ in runnable])
        ends = list(accumulate(row.num_tokens for row, _, _ in runnable))
        last = hidden if len(hidden) == len(ends) else hidden[[end - 1 for end in ends]]
        # Any NaN or infinity in a row's state or KV reaches its last hidden state, so this one
        # check keeps every non-finite state from being published.
        finite = last.sum(-1, dtype=torch.float32).isfinite()
        if sampled := [i for i, (row, _, _) in enumerate(runnable) if row.samples]:
            sessions = [self._sessions[runnable[i][0].session] for i in sampled]
            inputs = last if len(sampled) == len(last) else last[sampled]
            sample(self.model, inputs, sessions, [runnable[i][2] for i in sampled])
        for (row, _, result), end, is_finite in zip(runnable, ends, finite.tolist(), strict=True):
            session = self._sessions[row.session]
            if not is_finite:
                session.halted, result.status, result.error = True, RowStatus.FAILED, "the model's state is not finite"
            elif row.scores_prompt:
                result.prompt_logprobs = score_prompt(
                    self.model, hidden[end - row.num_tokens : end], session, row.start
                )
