"""What the API process measures itself. It takes the same memory however long the server runs."""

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
