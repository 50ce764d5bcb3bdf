"""The actor for one data-parallel rank: its scheduler, its prefix cache and its worker."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmstate.actors.worker import WorkerActor
from warmstate.cache.hashing import HashedTokens
from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.request import Output, Request
from warmstate.runtime.scheduling.reporter import Reporter
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.spec import ModelSpec
from warmstate.runtime.step import StepResult


class RankActor:
    def __init__(self, dp_rank: int, num_gpus: int, worker_class: type[WorkerActor] = WorkerActor) -> None:
        placement = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group())
        remote: Any = ray.remote(worker_class)
        self._dp_rank = dp_rank
        self._worker = remote.options(num_cpus=0, num_gpus=num_gpus, scheduling_strategy=placement).remote()
        self._in_flight: asyncio.Queue[Awaitable[StepResult]] = asyncio.Queue()
        self._outbox: list[Output] = []
        self._has_outputs, self._has_news = asyncio.Event(), asyncio.Event()

    async def worker(self) -> Any:
        return self._worker

    async def start(self, spec: ModelSpec, config: EngineConfig) -> WorkerInfo:
        self._info: WorkerInfo = await self._worker.start.remote(spec, config)
        self._scheduler = Scheduler(self._info.capacity, config.policy(self._info.capacity.layout))
        self._reporter = Reporter(self._dp_rank, self._scheduler)
        return self._info

    async def run(self, router: Any) -> None:
        """Never returns. The call fails when the rank can no longer serve."""
        await asyncio.gather(self._commit_steps(), self._report_to(router), self._worker.outlive.remote())

    async def outputs(self) -> AsyncIterator[list[Output]]:
        """One message for each step, or fewer if the reader lags."""
        while await self._has_outputs.wait():
            self._has_outputs.clear()
            batch, self._outbox = self._outbox, []
            yield batch

    async def submit(self, requests: list[Request]) -> None:
        if grammar := requests[0].grammar:
            await self._worker.compile.remote(grammar)
        for request in requests:
            self._scheduler.add(request)
        self._reporter.requests_received += len(requests)
        self._advance()

    async def abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._scheduler.abort(request_id)
        self._advance()

    async def match(self, prompt: HashedTokens) -> int:
        hit = self._scheduler.cache.checkpoints.find(prompt)
        return hit.key.length if hit else 0

    async def reset(self) -> None:
        self._scheduler.cache.reset()
        self._advance()

    async def stats(self) -> dict[str, Any]:
        info = self._info
        identity = {"dp_rank": self._dp_rank, "pid": os.getpid(), "worker_pid": info.pid, "backend": info.backend}
        return identity | self._scheduler.report() | {"kernel_faults": info.kernel_faults}

    def _advance(self) -> None:
        while step := self._scheduler.schedule():
            self._in_flight.put_nowait(self._worker.execute.remote(step))
        self._has_news.set()

    async def _commit_steps(self) -> None:
        while True:
            outputs = self._scheduler.commit(await (await self._in_flight.get()))
            self._advance()
            if outputs:
                self._outbox += outputs
                self._has_outputs.set()

    async def _report_to(self, router: Any) -> None:
        while True:
            self._has_news.clear()
            if report := self._reporter.news():
                self._reporter.owes_snapshot = not await router.update.remote(report)
            else:
                await self._has_news.wait()
