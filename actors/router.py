"""The actor that hands each request to a rank."""

from typing import Any

from ray.exceptions import RayActorError

from warmstate.runtime.request import Request
from warmstate.runtime.scheduling.router import RankReport, Router, Routing


class RouterActor:
    def __init__(self, ranks: list[Any], block_size: int, routing: Routing) -> None:
        self._ranks = ranks
        self._router = Router(len(ranks), block_size, routing)

    async def submit(self, requests: list[Request]) -> int | None:
        """Returns the rank that has taken these requests, which share a prompt; None if none can."""
        while route := self._router.route(requests[0].prompt, len(requests)):
            routed = [request.routed(route.expected_hit, route.best_hit_elsewhere) for request in requests]
            try:
                await self._ranks[route.rank].submit.remote(routed)
            except RayActorError:
                self._router.mark_dead(route.rank)
            else:
                return route.rank
        return None

    async def update(self, report: RankReport) -> bool:
        return self._router.update(report)

    async def mark_dead(self, rank: int) -> None:
        self._router.mark_dead(rank)

    async def stats(self) -> dict[str, Any]:
        return self._router.report()
