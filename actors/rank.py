"""The actor for one data-parallel rank: its scheduler, its prefix cache and its worker."""

import asyncio
import contextlib
import gc
import logging
import os
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from warmstate.actors.channel import Address, Channel, Listener
from warmstate.actors.remote import spawn_actor
from warmstate.actors.tasks import background
from warmstate.actors.worker import WorkerActor
from warmstate.cache.hashing import HashedTokens
from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.request import Request
from warmstate.runtime.scheduling.reporter import Reporter
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.spec import ModelSpec

log = logging.getLogger(__name__)


class RankActor:
    def __init__(self, dp_rank: int, epoch: str, num_gpus: int, worker_class: type[WorkerActor] = WorkerActor) -> None:
        group = ray.util.get_current_placement_group()
        assert group, "a rank is started in a placement group, which its worker shares"
        self._dp_rank, self._epoch = dp_rank, epoch
        self._worker = spawn_actor(worker_class, PlacementGroupSchedulingStrategy(group), num_gpus=num_gpus)
        self._has_news = asyncio.Event()
        self._reporting: asyncio.Task[None] | None = None

    async def settle(self, spec: ModelSpec, config: EngineConfig, ranks_here: int) -> Any:
        return await self._worker.settle.remote(spec, config, ranks_here)

    async def progress(self) -> Any:
        return await self._worker.progress.remote()

    async def beat(self) -> None:
        await self._worker.beat.remote()

    async def start(self, spec: ModelSpec, config: EngineConfig) -> tuple[WorkerInfo, Address]:
        """The channel at this address takes aborts, and gives a message of outputs a step until the rank fails."""
        self._info: WorkerInfo
        self._info, address = await self._worker.start.remote(spec, config)
        self._steps = await Channel.connect(address)
        self._scheduler = Scheduler(self._info.capacity, config.policy(self._info.capacity.layout))
        self._reporter = Reporter(self._dp_rank, self._scheduler, self._epoch)
        gc.freeze()
        listener = Listener(ray.util.get_node_ip_address())
        background(self._run(listener))
        return self._info, listener.address

    async def report_to(self, router: Any) -> None:
        """Returns once this router has a snapshot. An earlier one hears no more."""
        if self._reporting:
            self._reporting.cancel()
        self._reporter.owes_snapshot = True
        with contextlib.suppress(RayError):
            await router.update.remote(self._reporter.news())
            self._reporting = background(self._keep_reporting(router))

    async def submit(self, requests: list[Request]) -> None:
        if grammar := requests[0].grammar:
            await self._worker.compile.remote(grammar)
        for request in requests:
            self._scheduler.add(request)
        self._reporter.requests_received += len(requests)
        self._advance()

    async def match(self, prompt: HashedTokens) -> int:
        hit = self._scheduler.cache.checkpoints.find(prompt)
        return hit.key.length if hit else 0

    async def reset(self) -> None:
        self._scheduler.cache.reset()
        self._advance()

    async def stats(self) -> dict[str, Any]:
        info = self._info
        identity = {"dp_rank": self._dp_rank, "host": ray.util.get_node_ip_address(), "pid": os.getpid()}
        identity |= {"worker_pid": info.pid, "backend": info.backend, "slot_bytes": info.capacity.layout.slab_bytes}
        return identity | self._scheduler.report() | {"kernel_faults": info.kernel_faults}

    def _advance(self) -> None:
        while step := self._scheduler.schedule():
            self._steps.send(step)
        self._has_news.set()

    async def _run(self, listener: Listener) -> None:
        api = await Channel.accept(listener)
        try:
            await asyncio.gather(self._commit_steps(api), self._take_aborts(api))
        except (EOFError, OSError):
            pass  # the worker or the API has gone
        except Exception:
            log.exception("rank %d has failed", self._dp_rank)
        api.close()

    async def _commit_steps(self, api: Channel) -> None:
        while True:
            outputs = self._scheduler.commit(await self._steps.receive())
            self._advance()
            if outputs:
                api.send(outputs)

    async def _take_aborts(self, api: Channel) -> None:
        while True:
            for request_id in await api.receive():
                self._scheduler.abort(request_id)
            self._advance()

    async def _keep_reporting(self, router: Any) -> None:
        with contextlib.suppress(RayError):  # its successor will ask for a snapshot
            while True:
                self._has_news.clear()
                if report := self._reporter.news():
                    self._reporter.owes_snapshot = not await router.update.remote(report)
                else:
                    await self._has_news.wait()
