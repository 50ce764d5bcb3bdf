"""The actor for one data-parallel rank: its scheduler, its prefix cache and its workers."""

import asyncio
import contextlib
import logging
import math
import os
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from warmstate.actors.lending import Borrower, Lender
from warmstate.actors.rank_clients import Clients
from warmstate.actors.rpc.channel import Address, Channel, Server
from warmstate.actors.rpc.link import Link, LostError
from warmstate.actors.rpc.loop import background, calm_collector
from warmstate.actors.worker import WorkerActor
from warmstate.actors.worker_group import WorkerGroup
from warmstate.cache.checkpoints import Tier
from warmstate.cache.hashing import HashedTokens
from warmstate.cache.stats import MissCause
from warmstate.cache.tiers.messages import Inquiry, Loan, Move, Notice, Order, Rescan
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.protocol.adapters import AdapterFiles
from warmstate.runtime.protocol.config import EngineConfig, WorkerInfo
from warmstate.runtime.protocol.errors import first_line
from warmstate.runtime.protocol.grammar import Grammar
from warmstate.runtime.protocol.request import Output, Request
from warmstate.runtime.protocol.step import Step
from warmstate.runtime.protocol.versions import PauseMode, Version
from warmstate.runtime.routing.reports import Reporter
from warmstate.runtime.scheduling.driver import Driver
from warmstate.runtime.scheduling.patches import PatchOrder
from warmstate.runtime.scheduling.pausing import Pause
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.scheduling.stats import STEP_BOUNDS, RankIdentity, RankStats, StepCounts
from warmstate.runtime.worker.joining import OutOfStepError
from warmstate.runtime.worker.sizing.topology import Seat

log = logging.getLogger(__name__)

RESCAN_SECONDS = 1
POLL_SECONDS = 0.01


class RankActor:
    def __init__(
        self, dp_rank: int, epoch: str, num_workers: int, num_gpus: int, worker_class: type[WorkerActor]
    ) -> None:
        self._dp_rank = dp_rank
        self._epoch = epoch
        self._workers = WorkerGroup(num_workers, num_gpus, worker_class)
        self._has_news = asyncio.Event()
        self._reporting: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._clients = Clients(self._abort)
        self._links: set[Link] = set()
        self._steps = StepCounts(tokens=0, by_size=dict.fromkeys(map(str, STEP_BOUNDS), 0))

    async def prepare(self) -> None:
        await self._workers.prepare()

    async def refuse_unusable_gpu(self) -> None:
        await self._workers.call("refuse_unusable_gpu")

    async def fit_config(self, spec: ModelSpec, config: EngineConfig, ranks_here: int, api_processes: int) -> Any:
        return await self._workers.handles[0].fit_config.remote(spec, config, ranks_here, api_processes)

    async def take_seat(self, seat: Seat, threads: int) -> None:
        """Takes the rank's seat on its host, and the threads of each worker."""
        workers = self._workers.handles
        seats = (Seat(index, len(workers)).within(seat) for index in range(len(workers)))
        await asyncio.gather(*(w.take_seat.remote(own, threads) for w, own in zip(workers, seats, strict=True)))

    async def progress(self) -> Any:
        return min(await self._workers.call("progress"))

    async def beat(self) -> None:
        await self._workers.call("beat")

    async def start(
        self, spec: ModelSpec, version: Version | None, config: EngineConfig, max_queue_wait: float, is_restart: bool
    ) -> tuple[WorkerInfo, Address]:
        """Starts the workers and the scheduler.

        The router and the API processes link to the returned address. A rank that fails closes every link.
        """
        self._spec, self._version = spec, version
        self._config = config
        self._info = await self._workers.start(spec, config, is_restart)
        policy = config.policy(self._info.capacity.layout)
        self._scheduler = Scheduler(self._info.capacity, policy, max_queue_wait)
        self._pause = Pause(self._scheduler, self._info.capacity.tag)
        self._reporter = Reporter(self._dp_rank, self._scheduler, self._epoch)
        self._driver = Driver(self._scheduler, self._send_step, self._send_order)
        self._lender = Lender(self._scheduler, self._advance)
        self._borrower = Borrower(self._workers, self._on_notice)
        if self._info.capacity.has_disk_cache:
            self._on_notice(await self._workers.receive())
            background(self._rescan_disk())
        calm_collector()
        self._server = await Server.start(ray.util.get_node_ip_address(), self._on_connection)
        background(self._run())
        return self._info, self._server.address

    async def load_adapter(self, files: AdapterFiles) -> None:
        await self._workers.load_adapter(files)

    async def unload_adapter(self, digest: str) -> None:
        """Running sequences keep it. One that is still queued, or is preempted later, would fail."""
        await self._workers.call("unload_adapter", digest)

    async def add_peer(self, number: int, handle: Any) -> None:
        self._borrower.peers[number] = handle

    async def drain(self) -> None:
        self._scheduler.gate.drain()
        self._advance()

    async def is_idle(self) -> bool:
        return self._scheduler.is_idle

    async def pause(self, mode: PauseMode | None) -> bool:
        """Pauses, or with None resumes. Returns whether the rank is at rest."""
        self._deliver(self._pause.set_mode(mode))
        self._advance()
        return self._pause.is_quiet

    async def can_read(self, folder: Path) -> bool:
        return await asyncio.to_thread(os.path.isdir, folder)

    async def replace_weights(self, spec: ModelSpec, version: Version) -> bytes:
        """Returns the tag of the new weights. After an error the rank cannot serve."""
        self._pause.begin_change()
        while not self._pause.is_quiet:
            await asyncio.sleep(POLL_SECONDS)
        tag, *_ = await self._workers.call("replace_weights", spec, self._config)
        self._spec, self._version = spec, version
        self._pause.end_change(tag)
        self._advance()
        return self._pause.tag

    async def answer_inquiry(self, tokens: HashedTokens) -> int:
        return await self._lender.answer_inquiry(tokens)

    async def lend(self, tokens: HashedTokens) -> tuple[Loan | None, Any]:
        """Pins a checkpoint for another rank. Returns the loan, and the workers to read it from."""
        return self._lender.lend(tokens), self._workers.handles

    async def take_back(self, loan_id: int) -> bool:
        return self._lender.take_back(loan_id)

    async def match(
        self, prompt: HashedTokens, alternatives: int | None = None
    ) -> tuple[dict[Tier, int], Counter[MissCause]]:
        return self._scheduler.caches.foresee(prompt, alternatives)

    async def reset(self) -> str | None:
        """Empties every tier. Returns the cause if entries are left on disk; this rank will not use them."""
        self._scheduler.reset()
        self._advance()
        while self._scheduler.caches.tiers.is_clearing:
            await asyncio.sleep(POLL_SECONDS)
        cause = self._scheduler.caches.tiers.clear_error
        if self._config.disk_cache and not self._info.capacity.has_disk_cache:
            cause = next(filter(None, await self._workers.call("clear_disk", self._spec, self._config)), None)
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
            worker_pids=self._workers.pids,
            backend=self._info.backend,
            slot_bytes=self._info.capacity.layout.slot_bytes,
            kernel_faults=self._info.kernel_faults,
        )
        return {**identity, **self._scheduler.report(), "steps": self._steps, "restarts": 0}

    def _advance(self) -> None:
        self._driver.advance()
        self._has_news.set()
        for order in self._scheduler.patches.take_orders():
            background(self._fill(order))
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (seconds := self._scheduler.wake_at - time.monotonic()) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(max(seconds, 0), self._wake)

    def _deliver(self, outputs: list[Output]) -> None:
        if self._version:
            for output in outputs:
                output.version = self._version
        self._clients.deliver(outputs)

    def _wake(self) -> None:
        """Lets an idle rank end a lease, rotate, or start a prompt whose images have come."""
        with self._failing_on_error():
            self._advance()

    async def _fill(self, order: PatchOrder) -> None:
        """Gets a sequence's images one at a time, so that none piles up in a connection's buffer."""
        desk = self._scheduler.patches
        try:
            for index in order.images:
                if desk.is_open(order):
                    desk.deliver(order, index, await self._clients.patches(order.request.id, index))
        except LostError:
            return  # its requests are aborted, and a process that is still there sends them again
        except Exception as error:
            self._clients.fail(order.request.id, f"an image did not reach the rank: {first_line(error)}")
        self._wake()

    @contextlib.contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            log.exception("rank %d has failed", self._dp_rank)
            self._fail()

    def _send_step(self, step: Step) -> None:
        self._workers.send(step)
        if tokens := sum(row.num_tokens for row in step.rows):
            self._steps["tokens"] += tokens
            self._steps["by_size"][str(STEP_BOUNDS[bisect_left(STEP_BOUNDS, tokens)])] += 1

    def _send_order(self, order: Order) -> None:
        """Gives the borrower what concerns another rank, and the workers the rest."""
        if isinstance(order, Inquiry):
            background(self._borrower.inquire(order))
        elif isinstance(order, Move) and order.source.tier is Tier.PEER:
            background(self._borrower.borrow(order))
        else:
            self._workers.send(order)

    def _on_notice(self, notice: Notice) -> None:
        self._driver.receive(notice)
        self._advance()

    async def _rescan_disk(self) -> None:
        while True:
            await asyncio.sleep(RESCAN_SECONDS)
            self._workers.send(Rescan())

    async def _run(self) -> None:
        """Commits each step's result and sends its outputs on, until a worker has gone."""
        try:
            while True:
                outputs = self._driver.receive(await self._workers.receive())
                self._advance()
                self._deliver(outputs)
        except (EOFError, OSError):
            pass
        except OutOfStepError as error:
            log.error("rank %d cannot go on: %s", self._dp_rank, error)
        except Exception:
            log.exception("rank %d has failed", self._dp_rank)
        self._fail()

    def _fail(self) -> None:
        """Closes every link, which has the supervisor replace this rank and the API processes move its requests."""
        self._server.close()
        for link in list(self._links):
            link.lose("was given up")

    def _on_connection(self, channel: Channel) -> None:
        """Serves a link. An API process uses the first two methods, and the router the others."""
        link = Link(channel)
        self._links.add(link)
        link.lost.add_done_callback(lambda _: self._links.discard(link))
        link.serve(
            join=partial(self._clients.join, link),
            abort=self._clients.abort,
            submit=self._submit,
            report=partial(self._report_to, link),
        )

    async def _submit(self, client: str, requests: list[Request]) -> bool:
        """Queues requests that share a prompt. Returns False if paused, or their API process is not connected."""
        if grammar := requests[0].grammar:
            await self._compile(grammar)
        is_taken = self._pause.takes(requests) and self._clients.add(client, requests)
        if is_taken:
            self._pause.add(requests)
        self._reporter.requests_received += len(requests)
        self._advance()
        return is_taken

    async def _compile(self, grammar: Grammar) -> None:
        try:
            await self._workers.call("compile", grammar)
        except RayError as error:
            self._fail()
            raise LostError("died") from error

    def _abort(self, request_ids: list[str]) -> None:
        with self._failing_on_error():
            for request_id in request_ids:
                self._scheduler.abort(request_id)
            self._advance()

    def _report_to(self, router: Link) -> None:
        """Sends reports to this router from now on, and to no earlier one."""
        if self._reporting:
            self._reporting.cancel()
        self._reporter.owes_snapshot = True
        self._reporting = background(self._keep_reporting(router))

    async def _keep_reporting(self, router: Link) -> None:
        with contextlib.suppress(LostError):  # the router, or its successor, will ask again
            while True:
                self._has_news.clear()
                if report := self._reporter.take_report():
                    self._reporter.owes_snapshot = not await router.call("update", report)
                else:
                    await self._has_news.wait()
