"""Starts the router and the ranks, and replaces each one that dies or hangs.

A scheduler's books describe its worker's memory, so the two are replaced together.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmstate.actors.backoff import Backoff
from warmstate.actors.placement import Placer
from warmstate.actors.plan import Plan
from warmstate.actors.remote import LostError, Remote, spawn_actor
from warmstate.actors.replica import STARTING_PATIENCE_SECONDS, Deliver, Replica
from warmstate.actors.resets import Resets
from warmstate.actors.router import RouterActor
from warmstate.actors.subscription import UnavailableError
from warmstate.actors.tasks import background
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.scheduling.stats import RankStatus, RouterStatus, SupervisorStatus

log = logging.getLogger(__name__)

RANKS, ROUTER = "ranks", "router"


class Supervisor:
    def __init__(self, plan: Plan, deliver: Deliver) -> None:
        if plan.config.device == "auto":
            device: Any = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
            plan = replace(plan, config=replace(plan.config, device=device))
        self._plan = plan
        self._deliver = deliver
        self._placer = Placer(plan.cpus_per_rank, plan.gpus_per_rank, plan.placement_timeout)
        self._restarts: Counter[int | str] = Counter()
        self._last_loss: dict[str, float] = {}
        self._resets = Resets(has_disk=bool(plan.config.disk_cache))
        self._keepers: list[asyncio.Task[None]] = []
        self.failure: str | None = None  # why it has given up for good
        self._router: Remote | None = None  # from its birth, where `router` waits for its index
        self.router: Remote | None = None
        self.replicas: dict[int, Replica] = {}  # those that serve

    async def start(self, progress: Callable[[float], object]) -> None:
        """Starts the router and the ranks, and returns once all serve. A failure here is final."""
        plan = self._plan
        try:
            placements = await asyncio.gather(*(self._placer.place(number) for number in range(plan.num_ranks)))
            replicas = [Replica(plan, number, placement) for number, placement in enumerate(placements)]
            router = await self._start_router()
            # All ranks look at the free memory once every process is up, and before any starts to fill it.
            await asyncio.gather(*(r.call("prepare") for r in replicas))
            sharing = self._placer.ranks_on
            configs = await asyncio.gather(
                *(r.call("settle", plan.spec, plan.config, sharing[r.placement.node]) for r in replicas)
            )
            starts = asyncio.gather(*map(self._start_replica, replicas, configs))
            await _show_progress(starts, replicas, progress)
            starts.result()
        except LostError as error:
            raise StartupError(f"a rank {error} while starting; the usual cause is too little memory") from error
        except Exception as error:
            raise StartupError(first_line(error)) from error
        self._keepers.append(background(self._keep_router(router)))
        for replica, config in zip(replicas, configs, strict=True):
            # Requests were checked against this capacity, so a successor must have the same.
            same_size = replace(config, cache_memory=replica.info.capacity.layout.budget_bytes)
            self._keepers.append(background(self._keep_rank(replica, same_size)))

    def give_up(self, why: str) -> None:
        """Restarts nothing more, and fails the calls that are under way. It makes no call into Ray."""
        self.failure = why
        for keeper in self._keepers:
            keeper.cancel()
        for actor in (self._router, *self.replicas.values()):
            if actor:
                actor.lose("was given up")
        self.replicas.clear()
        self.router = None

    @property
    def down_since(self) -> float:
        """When the last rank or the router was lost; infinity while requests can be served."""
        parts = {RANKS: self.replicas, ROUTER: self.router}
        return min((self._last_loss[name] for name, part in parts.items() if not part), default=math.inf)

    def status(self) -> SupervisorStatus:
        ranks = [
            RankStatus(dp_rank=number, serving=number in self.replicas, restarts=self._restarts[number])
            for number in range(self._plan.num_ranks)
        ]
        router = RouterStatus(serving=self.router is not None, restarts=self._restarts[ROUTER])
        return SupervisorStatus(ranks=ranks, router=router)

    async def ask_ranks(self, method: str, *arguments: object) -> dict[int, Any]:
        """The answers of the ranks that serve, and live long enough to give one."""
        answers = {}

        async def ask(replica: Replica) -> None:
            with contextlib.suppress(LostError):
                answers[replica.number] = await replica.call(method, *arguments)

        await asyncio.gather(*map(ask, self.replicas.values()))
        self.raise_if_given_up()
        return dict(sorted(answers.items()))

    async def reset(self) -> None:
        """Empties every rank's caches. Raises UnavailableError if entries may be left on a disk."""
        try:
            await self._resets.reset(list(self.replicas.values()))
        finally:
            self.raise_if_given_up()

    def raise_if_given_up(self) -> None:
        if self.failure:
            raise UnavailableError(self.failure)

    async def _keep_rank(self, replica: Replica, config: EngineConfig) -> None:
        number, backoff = replica.number, Backoff()
        while True:
            why = await asyncio.shield(replica.lost)
            del self.replicas[number]
            self._last_loss[RANKS] = time.monotonic()
            log.error("rank %d or its worker %s; restarting it", number, why)
            await self._end(replica)
            replica = await self._revive(number, config, backoff)
            self._restarts[number] += 1
            backoff.born()
            for warning in replica.info.warnings:
                log.warning("warning: rank %d: %s", number, warning)
            log.info("rank %d serves again", number)

    async def _revive(self, number: int, config: EngineConfig, backoff: Backoff) -> Replica:
        while True:
            await asyncio.sleep(backoff.next_delay())
            replica = None
            try:
                replica = Replica(self._plan, number, await self._placer.place(number))
                await self._start_replica(replica, config, is_restart=True)
            except Exception as error:
                log.error("rank %d could not restart: %s", number, first_line(error))
                if replica:
                    await self._end(replica)
            else:
                return replica

    async def _start_replica(self, replica: Replica, config: EngineConfig, is_restart: bool = False) -> None:
        await replica.start(config, self._deliver, is_restart)
        await self._resets.catch_up(replica)
        self.replicas[replica.number] = replica
        await self._introduce(replica)

    async def _end(self, replica: Replica) -> None:
        if self._router:
            self._router.handle.detach.remote(replica.number, replica.epoch)
        await replica.kill()
        await self._placer.release(replica.placement)

    async def _keep_router(self, router: Remote) -> None:
        backoff = Backoff()
        while True:
            await router.watch(self._plan.heartbeat_timeout)
            self.router = None
            self._last_loss[ROUTER] = time.monotonic()
            log.error("the router %s; restarting it", router.lost.result())
            await router.kill()
            await asyncio.sleep(backoff.next_delay())
            router = await self._start_router()
            self._restarts[ROUTER] += 1
            backoff.born()

    async def _start_router(self) -> Remote:
        """Starts a router on this host. It builds its index from the ranks' snapshots."""
        plan = self._plan
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        router = self._router = Remote(spawn_actor(RouterActor, here, plan.num_ranks, plan.config, plan.routing))
        watching = background(router.watch(STARTING_PATIENCE_SECONDS))
        await asyncio.gather(*map(self._introduce, self.replicas.values()))
        watching.cancel()
        self.router = router
        return router

    async def _introduce(self, replica: Replica) -> None:
        """Attaches a rank to the router. If either is lost meanwhile, its successor will be introduced."""

        async def attach(router: Remote) -> None:
            with contextlib.suppress(LostError):
                await router.call("attach", replica.number, replica.epoch, replica.handle, router.handle)

        if self._router:
            await replica.unless_lost(background(attach(self._router)))


async def _show_progress(
    starts: asyncio.Future[Any], replicas: list[Replica], progress: Callable[[float], object]
) -> None:
    """Reports the ranks' mean share of their loading, until `starts` is done."""
    while True:
        await asyncio.wait([starts], timeout=0.2)
        if starts.done():
            return
        with contextlib.suppress(LostError):
            shares = await asyncio.gather(*(replica.call("progress") for replica in replicas))
            progress(sum(shares) / len(shares))
