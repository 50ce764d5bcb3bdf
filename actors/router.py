"""The actor that hands each request to a rank."""

import contextlib
import os
from dataclasses import replace
from typing import Any, NamedTuple

from warmstate.actors.remote import LostError, Remote
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.request import Request
from warmstate.runtime.scheduling.rank_view import RankReport
from warmstate.runtime.scheduling.router import Router, Routing


class Handover(NamedTuple):
    """Which life of which rank was sent the requests, and whether it answered."""

    rank: int
    epoch: str
    taken: bool


class _Attached(NamedTuple):
    epoch: str
    actor: Remote


class RouterActor:
    def __init__(self, num_ranks: int, config: EngineConfig, routing: Routing) -> None:
        self._router = Router(num_ranks, config.block_size, routing)
        self._ranks: dict[int, _Attached] = {}
        for rank in range(num_ranks):
            self._router.mark_dead(rank)  # until its first snapshot

    async def attach(self, rank: int, epoch: str, handle: Any, own_handle: Any) -> None:
        if previous := self._ranks.get(rank):
            await self.detach(rank, previous.epoch)
        attached = self._ranks[rank] = _Attached(epoch, Remote(handle))
        with contextlib.suppress(LostError):
            await attached.actor.call("report_to", own_handle)

    async def detach(self, rank: int, epoch: str) -> None:
        if self._is_attached(rank, epoch):
            self._ranks.pop(rank).actor.lose("was detached")
            self._router.mark_dead(rank)

    async def submit(self, requests: list[Request]) -> Handover | None:
        """Sends requests that share a prompt to one rank. Returns None if there is no rank."""
        route = self._router.route(requests[0].prompt, len(requests), requests[0].priority)
        if route is None:
            return None
        epoch, rank = self._ranks[route.rank]
        donor = None if route.donor is None else self._ranks[route.donor].actor.handle
        try:
            await rank.call("submit", [replace(request, route=route) for request in requests], donor)
        except LostError:
            await self.detach(route.rank, epoch)
            return Handover(route.rank, epoch, taken=False)
        return Handover(route.rank, epoch, taken=True)

    async def update(self, report: RankReport) -> bool:
        """Applies a rank's report. Returns False if the rank must send a snapshot."""
        if not self._is_attached(report.rank, report.epoch):
            return True  # the rank has been given up
        return self._router.update(report)

    async def stats(self) -> dict[str, Any]:
        return {"pid": os.getpid()} | self._router.report()

    async def beat(self) -> None:
        """Answering is the proof of life."""

    def _is_attached(self, rank: int, epoch: str) -> bool:
        return rank in self._ranks and self._ranks[rank].epoch == epoch
