"""The running actors, as the API process uses them."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any

import ray
from ray.exceptions import RayError

from warmstate.actors.channel import Address, Channel
from warmstate.actors.subscription import OverloadedError, Subscription, UnavailableError
from warmstate.cache.hashing import HashedTokens
from warmstate.runtime.config import WorkerInfo
from warmstate.runtime.errors import RequestError
from warmstate.runtime.request import Output, Request

log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, router: Any, ranks: list[Any], started: list[tuple[WorkerInfo, Address]]) -> None:
        self.num_ranks = len(ranks)
        self.workers = [worker for worker, _ in started]
        self.capacity = min((worker.capacity for worker in self.workers), key=lambda capacity: capacity.max_model_len)
        self._addresses = [address for _, address in started]
        self._router = router
        self._alive = dict(enumerate(ranks))
        self._subscriptions: dict[str, Subscription] = {}  # for each unfinished request
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def can_serve(self) -> bool:
        return bool(self._alive)

    def room(self, max_queued: int) -> int:
        """How many sequences may be unfinished at once."""
        return self.capacity.max_num_seqs * len(self._alive) + max_queued

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for rank, address in enumerate(self._addresses):
            self._spawn(self._attend(rank, await Channel.connect(address)))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()

    @contextlib.asynccontextmanager
    async def submit(self, groups: list[list[Request]], max_queued: int) -> AsyncIterator[Subscription]:
        """Each group shares a prompt, and goes to one rank. Leaving aborts whatever is unfinished."""
        ids = [request.id for group in groups for request in group]
        if not self.can_serve:
            raise UnavailableError("no rank can serve")
        room = self.room(max_queued)
        if len(ids) > room:
            raise RequestError(f"{len(ids)} sequences can never fit: the limit, with the queue, is {room}", "n")
        if len(self._subscriptions) + len(ids) > room:
            raise OverloadedError(f"the queue's limit of {max_queued} requests would be passed")
        subscription = Subscription(ids)
        self._subscriptions.update(dict.fromkeys(ids, subscription))
        try:
            # A hand-over runs to its end even if the client leaves, so that it can be undone.
            await asyncio.wait([self._spawn(self._hand_over(group, subscription)) for group in groups])
            if subscription.failure:
                raise UnavailableError(subscription.failure)
            yield subscription
        finally:
            self.abort(subscription, subscription.unfinished)

    def abort(self, subscription: Subscription, request_ids: Iterable[str]) -> None:
        by_rank = defaultdict(list)
        for request_id in subscription.unfinished.intersection(request_ids):
            self._forget(request_id)
            by_rank[subscription.ranks.get(request_id, -1)].append(request_id)
        for rank in by_rank.keys() & self._alive.keys():
            self._alive[rank].abort.remote(by_rank[rank])

    def shut_down(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.fail("the server is shutting down")

    async def match(self, prompt: HashedTokens) -> dict[int, int]:
        return await self._ask_ranks("match", prompt)

    async def reset(self) -> None:
        await self._ask_ranks("reset")

    async def rank_stats(self) -> dict[int, dict[str, Any]]:
        return await self._ask_ranks("stats")

    async def router_stats(self) -> dict[str, Any]:
        with contextlib.suppress(RayError):
            return dict(await self._router.stats.remote())
        raise UnavailableError("the router has died")

    async def _ask_ranks(self, method: str, *arguments: object) -> dict[int, Any]:
        calls = {rank: getattr(actor, method).remote(*arguments) for rank, actor in self._alive.items()}
        answers = await asyncio.gather(*calls.values(), return_exceptions=True)
        return {rank: answer for rank, answer in zip(calls, answers, strict=True) if not isinstance(answer, RayError)}

    async def _hand_over(self, group: list[Request], subscription: Subscription) -> None:
        rank = None
        with contextlib.suppress(RayError):
            rank = await self._router.submit.remote(group)
        if rank is None or rank not in self._alive:
            subscription.fail("no rank could take the request")
            return
        subscription.ranks.update({request.id: rank for request in group})
        if gone := [request.id for request in group if request.id not in subscription.unfinished]:
            self._alive[rank].abort.remote(gone)

    async def _attend(self, rank: int, channel: Channel) -> None:
        """Relays a rank's outputs until it dies, and then fails what it was working on."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                for output in await channel.receive():
                    self._deliver(output)
        log.error("rank %d or its worker has died", rank)
        ray.kill(self._alive.pop(rank))
        self._router.mark_dead.remote(rank)
        for request_id, subscription in self._subscriptions.items():
            if subscription.ranks.get(request_id) == rank:
                subscription.fail(f"rank {rank} has died")

    def _deliver(self, output: Output) -> None:
        if subscription := self._subscriptions.get(output.request_id):
            subscription.put(output)
            if output.finish_reason:
                self._forget(output.request_id)
            if subscription.failure:
                self.abort(subscription, subscription.unfinished)

    def _forget(self, request_id: str) -> None:
        self._subscriptions.pop(request_id).unfinished.remove(request_id)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
