"""The API processes' part of the stats."""

from typing import TypedDict

from warmstate.runtime.scheduling.stats import ServerStats


class ProcessStatus(TypedDict):
    pid: int
    serving: bool
    restarts: int


class WholeStats(ServerStats):
    api_processes: list[ProcessStatus]
