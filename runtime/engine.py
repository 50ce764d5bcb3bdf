"""A scheduler and its worker in one process."""

from collections import deque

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

    def step(self) -> list[Output]:
        while step := self.scheduler.schedule():
            self._steps.append(step)
        if not self._steps:
            return []
        return self.scheduler.commit(self.worker.execute(self._steps.popleft()))
