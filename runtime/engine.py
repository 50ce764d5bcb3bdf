"""A scheduler and its worker in one process."""

from collections import deque
from queue import SimpleQueue

from warmstate.cache.tiers.messages import Inquiry, Notice
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.request import Output
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.step import Step
from warmstate.runtime.worker.worker import Worker


class Engine:
    """It keeps a step ahead just as a rank does, so both run the same paths."""

    def __init__(self, worker: Worker, config: EngineConfig) -> None:
        capacity = worker.info.capacity
        self.worker = worker
        self.scheduler = Scheduler(capacity, config.policy(capacity.layout))
        self._steps: deque[Step] = deque()
        self._notices = SimpleQueue[Notice]()
        worker.mover.report_to(self._notices.put)

    def step(self) -> list[Output]:
        """Runs a step or, if there is none, waits for a move."""
        self._advance()
        if self._steps:
            return self.scheduler.commit(self.worker.execute(self._steps.popleft()))
        if not self.scheduler.caches.is_settled:
            self.scheduler.caches.hear(self._notices.get())
        return []

    def settle(self) -> None:
        """Runs until no request or move is left."""
        while not (self.scheduler.is_idle and self.scheduler.caches.is_settled):
            self.step()

    def _advance(self) -> None:
        while not self._notices.empty():
            self.scheduler.caches.hear(self._notices.get())
        while step := self.scheduler.schedule():
            self._steps.append(step)
        for order in self.scheduler.take_orders():
            assert not isinstance(order, Inquiry), "no router has named another rank"
            self.worker.mover.submit(order)
