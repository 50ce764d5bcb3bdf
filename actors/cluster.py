"""The router and the ranks as a whole: starts them, and answers what concerns them all."""

import contextlib
from collections.abc import Callable
from typing import Any

from warmstate.actors.peer import LostError
from warmstate.actors.plan import Plan
from warmstate.actors.roster import Roster
from warmstate.actors.subscription import UnavailableError
from warmstate.actors.supervisor import Supervisor
from warmstate.cache.hashing import HashedTokens
from warmstate.runtime.scheduling.stats import COUNT_KEYS, RankStats, ServerStats, SupervisorStatus, add_up


class Cluster:
    """It needs a Ray session, and one event loop from `start` on. Requests go through a `Dispatcher`."""

    def __init__(self, plan: Plan) -> None:
        self.num_ranks = plan.num_ranks
        self._supervisor = Supervisor(plan)

    async def start(self, progress: Callable[[float], object] = lambda share: None) -> None:
        await self._supervisor.start(progress)
        self.workers = [replica.info for replica in self._supervisor.replicas.values()]
        self.capacity = min((worker.capacity for worker in self.workers), key=lambda capacity: capacity.max_model_len)

    def publish_to(self, follow: Callable[[Roster], None]) -> None:
        """Gives `follow` the roster now, and again whenever that changes."""
        self._supervisor.publish_to(follow)

    def give_up(self, why: str) -> None:
        """Restarts nothing more, and fails every call, because Ray is lost."""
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
