"""The ranks as the API uses them: requests go in and outputs come back, whatever dies meanwhile."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from enum import Enum, auto
from typing import Any

from warmstate.actors.plan import Plan
from warmstate.actors.remote import LostError
from warmstate.actors.replica import Replica
from warmstate.actors.retry_state import RetryState, original_id
from warmstate.actors.subscription import OverloadedError, Subscription, UnavailableError
from warmstate.actors.supervisor import Supervisor
from warmstate.actors.tasks import background
from warmstate.cache.hashing import HashedTokens
from warmstate.runtime.errors import RequestError, first_line
from warmstate.runtime.request import Output, Request
from warmstate.runtime.scheduling.stats import COUNT_KEYS, RankStats, ServerStats, SupervisorStatus, add_up

log = logging.getLogger(__name__)

RESTART_PATIENCE_SECONDS = 300  # for which a request waits while nothing can serve it
POLL_SECONDS = 0.1


class _NotTaken(Enum):
    """Why a hand-over has left no rank at work."""

    NOBODY = auto()  # nothing was sent
    RANK_LOST = auto()
    ROUTER_LOST = auto()


class Cluster:
    """Sees requests through to their end. It needs a Ray session, and one event loop from `start` on."""

    def __init__(self, plan: Plan) -> None:
        self.num_ranks = plan.num_ranks
        self._supervisor = Supervisor(plan, self._deliver)
        self._retry_states: dict[str, RetryState] = {}  # for each unfinished request
        self._probation = asyncio.Lock()

    async def start(self, progress: Callable[[float], object] = lambda share: None) -> None:
        await self._supervisor.start(progress)
        self.workers = [replica.info for replica in self._supervisor.replicas.values()]
        self.capacity = min((worker.capacity for worker in self.workers), key=lambda capacity: capacity.max_model_len)

    @property
    def can_serve(self) -> bool:
        return bool(self._supervisor.replicas)

    def room(self, max_queued: int) -> int:
        """How many sequences may be unfinished at once."""
        return self.capacity.max_num_seqs * self.num_ranks + max_queued

    @contextlib.asynccontextmanager
    async def submit(self, groups: list[list[Request]], max_queued: int) -> AsyncIterator[Subscription]:
        """Sends each group, which shares a prompt, to one rank. Leaving the block aborts what is unfinished."""
        self._supervisor.raise_if_given_up()
        ids = [request.id for group in groups for request in group]
        room = self.room(max_queued)
        if len(ids) > room:
            raise RequestError(f"{len(ids)} sequences can never fit: the limit, with the queue, is {room}", "n")
        if len(self._retry_states) + len(ids) > room:
            raise OverloadedError(f"the queue's limit of {max_queued} requests would be passed")
        subscription = Subscription(ids)
        retry_states = [RetryState(group, subscription) for group in groups]
        self._retry_states |= {request_id: state for state in retry_states for request_id in state.unfinished}
        tasks = [background(self._see_through(state)) for state in retry_states]
        try:
            await retry_states[0].placed.wait()
            if subscription.failure:
                raise UnavailableError(subscription.failure)
            yield subscription
        finally:
            self.abort(subscription, subscription.unfinished)
            for task in tasks:
                task.cancel()

    def abort(self, subscription: Subscription, request_ids: Iterable[str]) -> None:
        by_rank = defaultdict(list)
        for request_id in subscription.unfinished.intersection(request_ids):
            if request_id in subscription.ranks:
                alias = self._retry_states[request_id].alias(request_id)
                by_rank[subscription.ranks[request_id]].append(alias)
            self._forget(request_id)
        for rank in by_rank.keys() & self._supervisor.replicas.keys():
            self._supervisor.replicas[rank].abort(by_rank[rank])

    def shut_down(self) -> None:
        for state in list(self._retry_states.values()):
            self._fail(state, "the server is shutting down")

    def give_up(self, cause: str) -> None:
        """Fails every request, open or yet to come, because Ray is lost."""
        why = f"the server is shutting down: {cause}"
        for state in list(self._retry_states.values()):
            self._fail(state, why)
        self._supervisor.give_up(why)

    def status(self) -> SupervisorStatus:
        return self._supervisor.status()

    async def match(self, prompt: HashedTokens) -> dict[int, Any]:
        return await self._supervisor.ask_ranks("match", prompt)

    async def reset(self) -> None:
        await self._supervisor.reset()

    async def flush(self) -> None:
        with contextlib.suppress(UnavailableError):  # without Ray, the last writes are lost
            await self._supervisor.ask_ranks("flush")

    async def rank_stats(self) -> dict[int, RankStats]:
        """The stats of the ranks that serve."""
        ranks: dict[int, RankStats] = await self._supervisor.ask_ranks("stats")
        statuses = self.status()["ranks"]
        for number, stats in ranks.items():
            stats["restarts"] = statuses[number]["restarts"]
        return ranks

    async def stats(self) -> ServerStats:
        ranks = list((await self.rank_stats()).values())
        total = add_up(ranks, (*COUNT_KEYS, "restarts"))
        router = await self._router_stats()
        router["actual_cached_tokens"] = total.get("cached_tokens", 0)
        return ServerStats(ranks=ranks, total=total, router=router, supervisor=self.status())

    async def _router_stats(self) -> dict[str, Any]:
        """The router's counts, or none while it is being replaced."""
        with contextlib.suppress(LostError):
            if router := self._supervisor.router:
                return dict(await router.call("stats"))
        return {}

    async def _see_through(self, state: RetryState) -> None:
        """Hands a group over, and again each time that its rank is lost, until this task is cancelled."""
        try:
            while state.unfinished:
                on_probation = state.is_suspect
                async with self._probation if on_probation else contextlib.nullcontext():
                    outcome = await self._hand_over(state)
                    if isinstance(outcome, Replica) and on_probation:
                        await outcome.unless_lost(background(state.cleared.wait()))
                if isinstance(outcome, Replica):
                    await asyncio.wait([outcome.lost])
                if state.unfinished:
                    state.count_setback(rank_was_lost=outcome is not _NotTaken.ROUTER_LOST)
                    if why := state.reason_to_give_up:
                        self._fail(state, why)
        except UnavailableError as error:
            self._fail(state, str(error))
        except Exception as error:
            log.exception("a request could not be handed over")
            self._fail(state, f"no rank could take the request: {first_line(error)}")

    async def _hand_over(self, state: RetryState) -> Replica | _NotTaken:
        """Sends a new try, waiting while nothing can serve."""
        started = time.monotonic()
        requests = state.next_try()
        if not requests:
            return _NotTaken.NOBODY
        while True:
            # Sending runs on if the client leaves, so that it can be undone.
            outcome = await asyncio.shield(background(self._send(state, requests)))
            if outcome is not _NotTaken.NOBODY:
                return outcome
            if time.monotonic() - min(started, self._supervisor.down_since) > RESTART_PATIENCE_SECONDS:
                raise UnavailableError(f"no rank has been able to serve for {RESTART_PATIENCE_SECONDS} s")
            await asyncio.sleep(POLL_SECONDS)

    async def _send(self, state: RetryState, requests: list[Request]) -> Replica | _NotTaken:
        router = self._supervisor.router
        replicas = self._supervisor.replicas
        if not (router and replicas) or router.lost.done():
            return _NotTaken.NOBODY
        try:
            handover = await router.call("submit", requests)
        except LostError:  # any rank may have them, or none
            for other in replicas.values():
                other.abort([request.id for request in requests])
            return _NotTaken.ROUTER_LOST
        if handover is None:
            return _NotTaken.NOBODY
        replica = replicas.get(handover.rank)
        if not replica or replica.epoch != handover.epoch:
            return _NotTaken.RANK_LOST
        if not handover.taken:
            replica.lose("did not answer the router")
        state.set_rank(replica.number)
        replica.abort([request.id for request in requests if not self._state_of_try(request.id)])
        return replica

    def _deliver(self, replica: Replica, outputs: list[Output]) -> None:
        """Passes a step's outputs on to their clients, and aborts the tries that nobody waits for."""
        strays = []
        for output in outputs:
            state = self._state_of_try(output.request_id)
            if state is None:
                strays.append(output.request_id)
                continue
            state.set_rank(replica.number)  # the router's word may come later, or never
            state.accept(output)
            if output.finish_reason:
                self._forget(output.request_id)
            if state.subscription.failure:
                self.abort(state.subscription, state.subscription.unfinished)
        replica.abort(strays)

    def _state_of_try(self, alias: str) -> RetryState | None:
        """The state of the request that goes by this id, unless it has ended or moved on to another try."""
        request_id = original_id(alias)
        state = self._retry_states.get(request_id)
        if state and state.alias(request_id) == alias:
            return state
        return None

    def _forget(self, request_id: str) -> None:
        state = self._retry_states.pop(request_id)
        state.subscription.unfinished.remove(request_id)
        if not state.unfinished:
            state.cleared.set()

    def _fail(self, state: RetryState, why: str) -> None:
        subscription = state.subscription
        subscription.fail(why)
        for request_id in subscription.unfinished:
            self._retry_states[request_id].placed.set()
        self.abort(subscription, subscription.unfinished)
