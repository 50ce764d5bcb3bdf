"""The actor that holds a model and its device memory."""

import asyncio
import gc
import sys
from concurrent.futures import Future, ThreadPoolExecutor

from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.request import Grammar
from warmstate.runtime.spec import ModelSpec
from warmstate.runtime.step import Step, StepResult


class WorkerActor:
    """Steps run on one thread of their own, so the next is received while the last is computed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "steps")
        self._progress = 0.0
        self._next_step = 0
        self._early: dict[int, tuple[Step, Future[StepResult]]] = {}
        sys.setswitchinterval(2e-4)  # the steps' thread must not wait long for the GIL

    async def settle(self, spec: ModelSpec, config: EngineConfig, ranks_here: int) -> EngineConfig:
        from warmstate.runtime.worker.sizing import settle

        return settle(config, spec, ranks_here)

    async def start(self, spec: ModelSpec, config: EngineConfig) -> WorkerInfo:
        from warmstate.runtime.worker.startup import start_worker

        loading = self._thread.submit(start_worker, spec, config, lambda share: setattr(self, "_progress", share))
        self._worker = await asyncio.wrap_future(loading)
        gc.freeze()
        return self._worker.info

    async def progress(self) -> float:
        return self._progress

    async def compile(self, grammar: Grammar) -> None:
        await asyncio.wait([asyncio.wrap_future(self._worker.grammars.compile(grammar))])

    async def execute(self, step: Step) -> StepResult:
        """Ray does not keep an async actor's calls in order, so the steps' numbers do."""
        result: Future[StepResult] = Future()
        self._early[step.number] = step, result
        while self._next_step in self._early:
            self._thread.submit(self._run, *self._early.pop(self._next_step))
            self._next_step += 1
        return await asyncio.wrap_future(result)

    async def outlive(self) -> None:
        """Never returns. The call fails when this actor dies."""
        await asyncio.Event().wait()

    def _run(self, step: Step, result: Future[StepResult]) -> None:
        result.set_result(self._worker.execute(step))
