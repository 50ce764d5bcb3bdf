"""What the API processes measure themselves. It takes the same memory however long the server runs.

Each has a monitor, whose figures the main process keeps taking and adding to its own.
"""

import logging
import time
from collections import Counter, deque

from warmstate.api.monitoring.activity import Activity
from warmstate.api.monitoring.request_record import RequestRecord

NUM_LATEST = 20

log = logging.getLogger("warmstate.requests")


class Monitor:
    def __init__(self, num_ranks: int) -> None:
        self.started = time.monotonic()
        self.ranks = [Activity() for _ in range(num_ranks)]
        self.latest: deque[RequestRecord] = deque(maxlen=NUM_LATEST)  # the last to end comes first
        self.ended: Counter[tuple[str, int | None]] = Counter()  # by route and status

    def end(self, record: RequestRecord) -> None:
        record.seconds = time.monotonic() - record.started
        self.latest.appendleft(record)
        self.ended[record.route, record.status] += 1
        log.info("%s", record)

    def log_refusal(self, record: RequestRecord) -> None:
        """Logs a failed request to another route. It is in no metric, where any path would become a label."""
        record.seconds = time.monotonic() - record.started
        log.info("%s", record)

    def take(self) -> "Monitor":
        """Moves the figures into a new monitor, and leaves this one empty."""
        taken = Monitor(len(self.ranks))
        taken.ranks, self.ranks = self.ranks, taken.ranks
        taken.latest, self.latest = self.latest, taken.latest
        taken.ended, self.ended = self.ended, taken.ended
        return taken

    def add(self, other: "Monitor") -> None:
        for ours, theirs in zip(self.ranks, other.ranks, strict=True):
            ours.add(theirs)
        records = sorted([*self.latest, *other.latest], key=lambda record: record.started + record.seconds)
        self.latest.clear()
        self.latest.extendleft(records)
        self.ended += other.ended
