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
from warmstate.actors.lending import Borrower, Lender
from warmstate.actors.remote import spawn_actor
from warmstate.actors.tasks import background
from warmstate.actors.worker import WorkerActor
from warmstate.cache.events import Tier
from warmstate.cache.hashing import HashedTokens
from warmstate.cache.tiers.messages import Inquiry, Loan, Move, Notice, Order, Rescan
from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.request import Request
from warmstate.runtime.scheduling.driver import Driver
from warmstate.runtime.scheduling.rank_view import RankReport
from warmstate.runtime.scheduling.reporter import Reporter
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.scheduling.stats import RankIdentity, RankStats

log = logging.getLogger(__name__)

RESCAN_SECONDS = 1
RETRY_SECONDS = 1
POLL_SECONDS = 0.01


class RankActor:
    def __init__(self, dp_rank: int, epoch: str, num_gpus: int, worker_class: type[WorkerActor] = WorkerActor) -> None:
        group = ray.util.get_current_placement_group()
        assert group, "a rank is started in a placement group, which its worker shares"
        self._dp_rank = dp_rank
        self._epoch = epoch
        self._worker = spawn_actor(worker_class, PlacementGroupSchedulingStrategy(group), num_gpus=num_gpus)
        self._has_news = asyncio.Event()
        self._reporting: asyncio.Task[None] | None = None

    async def prepare(self) -> None:
        await self._worker.prepare.remote()

    async def settle(self, spec: ModelSpec, config: EngineConfig, ranks_here: int) -> Any:
        return await self._worker.settle.remote(spec, config, ranks_here)

    async def progress(self) -> Any:
        return await self._worker.progress.remote()

    async def beat(self) -> None:
        await self._worker.beat.remote()

    async def start(self, spec: ModelSpec, config: EngineConfig, is_restart: bool) -> tuple[WorkerInfo, Address]:
        """Starts the worker and the scheduler.

        The channel at the returned address takes aborts, and gives each step's outputs until the rank fails.
        """
        self._spec = spec
        self._config = config
        self._info: WorkerInfo
        self._info, address = await self._worker.start.remote(spec, config, is_restart)
        self._steps = await Channel.connect(address)
        self._scheduler = Scheduler(self._info.capacity, config.policy(self._info.capacity.layout))
        self._reporter = Reporter(self._dp_rank, self._scheduler, self._epoch)
        self._driver = Driver(self._scheduler, self._steps.send, self._send_order)
        self._lender = Lender(self._scheduler, self._advance)
        self._borrower = Borrower(self._worker, self._on_notice)
        if self._info.capacity.has_disk_cache:
            self._on_notice(await self._steps.receive())
            background(self._rescan_disk())
        gc.freeze()
        listener = Listener(ray.util.get_node_ip_address())
        background(self._run(listener))
        return self._info, listener.address

    async def report_to(self, router: Any) -> None:
        """Sends reports to this router, and to no earlier one. Returns once it has a snapshot."""
        if self._reporting:
            self._reporting.cancel()
        self._reporter.owes_snapshot = True
        sent = asyncio.Event()
        self._reporting = background(self._keep_reporting(router, sent))
        await sent.wait()

    async def submit(self, requests: list[Request], donor: Any) -> None:
        route = requests[0].route
        if route.donor is not None:
            self._borrower.peers[route.donor] = donor
        if grammar := requests[0].grammar:
            await self._worker.compile.remote(grammar)
        self._scheduler.add(*requests)
        self._reporter.requests_received += len(requests)
        self._advance()

    async def answer_inquiry(self, tokens: HashedTokens) -> int:
        return await self._lender.answer_inquiry(tokens)

    async def lend(self, tokens: HashedTokens) -> tuple[Loan | None, Any]:
        """Pins a checkpoint for another rank. Returns the loan, and the worker to read it from."""
        return self._lender.lend(tokens), self._worker

    async def take_back(self, loan_id: int) -> bool:
        return self._lender.take_back(loan_id)

    async def match(self, prompt: HashedTokens) -> dict[Tier, int]:
        return self._scheduler.caches.depths(prompt)

    async def reset(self) -> str | None:
        """Empties every tier. Returns the cause if entries are left on disk; this rank will not use them."""
        self._scheduler.caches.reset()
        self._advance()
        while self._scheduler.caches.is_clearing:
            await asyncio.sleep(POLL_SECONDS)
        cause = self._scheduler.caches.clear_error
        if self._config.disk_cache and not self._info.capacity.has_disk_cache:
            cause = await self._worker.clear_disk.remote(self._spec, self._config)
        return cause

    async def flush(self) -> None:
        """Returns once all that is worth keeping is on disk."""
        while self._info.capacity.has_disk_cache and not self._scheduler.caches.is_flushed:
            await asyncio.sleep(POLL_SECONDS)

    async def stats(self) -> RankStats:
        identity = RankIdentity(
            dp_rank=self._dp_rank,
            host=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            worker_pid=self._info.pid,
            backend=self._info.backend,
            slot_bytes=self._info.capacity.layout.slot_bytes,
            kernel_faults=self._info.kernel_faults,
        )
        return {**identity, **self._scheduler.report(), "restarts": 0}

    def _advance(self) -> None:
        self._driver.advance()
        self._has_news.set()

    def _send_order(self, order: Order) -> None:
        """Gives the borrower what concerns another rank, and the worker the rest."""
        if isinstance(order, Inquiry):
            self._borrower.inquire(order)
        elif isinstance(order, Move) and order.source.tier is Tier.PEER:
            self._borrower.borrow(order)
        else:
            self._steps.send(order)

    def _on_notice(self, notice: Notice) -> None:
        self._driver.receive(notice)
        self._advance()

    async def _rescan_disk(self) -> None:
        while True:
            await asyncio.sleep(RESCAN_SECONDS)
            self._steps.send(Rescan())

    async def _run(self, listener: Listener) -> None:
        api = await Channel.accept(listener)
        try:
            await asyncio.gather(self._take_results(api), self._take_aborts(api))
        except (EOFError, OSError):
            pass  # the worker or the API has gone
        except Exception:
            log.exception("rank %d has failed", self._dp_rank)
        api.close()

    async def _take_results(self, api: Channel) -> None:
        while True:
            outputs = self._driver.receive(await self._steps.receive())
            self._advance()
            if outputs:
                api.send(outputs)

    async def _take_aborts(self, api: Channel) -> None:
        while True:
            for request_id in await api.receive():
                self._scheduler.abort(request_id)
            self._advance()

    async def _keep_reporting(self, router: Any, sent: asyncio.Event) -> None:
        try:
            while True:
                self._has_news.clear()
                if report := self._reporter.take_report():
                    self._reporter.owes_snapshot = not await _send_report(router, report)
                    sent.set()
                else:
                    await self._has_news.wait()
        finally:
            sent.set()


async def _send_report(router: Any, report: RankReport) -> bool:
    """Sends a report, and returns whether the router took it.

    An error need not mean that the router is dead. If it is, its successor will ask for the reports.
    """
    with contextlib.suppress(RayError):
        return bool(await router.update.remote(report))
    await asyncio.sleep(RETRY_SECONDS)
    return False
