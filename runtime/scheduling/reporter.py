"""A rank's side of the conversation with the router."""

from warmstate.cache.events import CacheEvent
from warmstate.runtime.scheduling.backlog import Backlog
from warmstate.runtime.scheduling.rank_view import RankReport
from warmstate.runtime.scheduling.scheduler import MAX_STEPS_IN_FLIGHT, Scheduler


class Reporter:
    def __init__(self, rank: int, scheduler: Scheduler, epoch: str = "first") -> None:
        self._rank = rank
        self._scheduler = scheduler
        self._epoch = epoch
        self._events: list[CacheEvent] = []
        self._next_event = 0
        self._load: tuple[int, Backlog, int, bool] = 0, {}, 0, False
        self.requests_received = 0
        self.owes_snapshot = True
        scheduler.tiers.listen(self._events)

    def news(self) -> RankReport | None:
        """What has changed since the last call. A step of decodes changes nothing."""
        scheduler = self._scheduler
        streams = len(scheduler.running) + len(scheduler.waiting)
        load = self.requests_received, scheduler.backlog, streams, scheduler.is_full
        if not (self._events or self.owes_snapshot or load != self._load):
            return None
        events = scheduler.tiers.snapshot() if self.owes_snapshot else self._events[:]
        prices = scheduler.tiers.speeds.prices()
        header = self._rank, self._epoch, self._next_event, events, self.owes_snapshot
        report = RankReport(*header, *load, prices, MAX_STEPS_IN_FLIGHT * scheduler.step_tokens)
        self._events.clear()
        self._next_event += len(events)
        self._load, self.owes_snapshot = load, False
        return report
