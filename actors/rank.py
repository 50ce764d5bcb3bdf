"""The actor for one data-parallel rank: its scheduler, its prefix cache and its worker."""

import asyncio
import gc
import logging
import os
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmstate.actors.channel import Address, Channel, Listener
from warmstate.actors.worker import WorkerActor
from warmstate.cache.hashing import HashedTokens
from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.request import Request
from warmstate.runtime.scheduling.reporter import Reporter
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.spec import ModelSpec

log = logging.getLogger(__name__)


class RankActor:
    def __init__(self, dp_rank: int, num_gpus: int, worker_class: type[WorkerActor] = WorkerActor) -> None:
        group = ray.util.get_current_placement_group()
        assert group, "a rank is started in a placement group, which its worker shares"
        placement = PlacementGroupSchedulingStrategy(group)
        remote: Any = ray.remote(worker_class)
        self._dp_rank = dp_rank
        self._worker = remote.options(num_cpus=0, num_gpus=num_gpus, scheduling_strategy=placement).remote()
        self._has_news = asyncio.Event()

    async def worker(self) -> Any:
        return self._worker

    async def start(self, spec: ModelSpec, config: EngineConfig, router: Any) -> tuple[WorkerInfo, Address]:
        """Outputs come from the channel at this address, a message a step. It closes if the rank fails."""
        self._info: WorkerInfo
        self._info, address = await self._worker.start.remote(spec, config)
        self._steps = await Channel.connect(address)
        self._scheduler = Scheduler(self._info.capacity, config.policy(self._info.capacity.layout))
        self._reporter = Reporter(self._dp_rank, self._scheduler)
        gc.freeze()
        listener = Listener(ray.util.get_node_ip_address())
        self._running = asyncio.create_task(self._run(listener, router))
        return self._info, listener.address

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
            self._steps.send(step)
        self._has_news.set()

    async def _run(self, listener: Listener, router: Any) -> None:
        api = await Channel.accept(listener)
        try:
            await asyncio.gather(self._commit_steps(api), self._report_to(router))
        except (EOFError, OSError):
            pass  # the worker has died, which the API reports
        except Exception:
            log.exception("rank %d has failed", self._dp_rank)
        api.close()

    async def _commit_steps(self, api: Channel) -> None:
        while True:
            outputs = self._scheduler.commit(await self._steps.receive())
            self._advance()
            if outputs:
                api.send(outputs)

    async def _report_to(self, router: Any) -> None:
        while True:
            self._has_news.clear()
            if report := self._reporter.news():
                self._reporter.owes_snapshot = not await router.update.remote(report)
            else:
                await self._has_news.wait()
