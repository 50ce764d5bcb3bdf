"""Times the outputs of one request."""

from warmstate.api.monitoring.monitor import Monitor
from warmstate.api.monitoring.request_record import RequestRecord
from warmstate.runtime.request import Output, Request


class Stopwatch:
    def __init__(self, monitor: Monitor, record: RequestRecord) -> None:
        self._monitor = monitor
        self._record = record
        self._previous: dict[str, float] = {}  # when each sequence's last output came

    def lap(self, request: Request, output: Output, rank: int, at: float) -> None:
        """Counts an output that came from this rank at this time."""
        record, tokens = self._record, len(output.token_ids)
        if rank not in record.ranks:
            record.ranks.append(rank)
        activity = self._monitor.ranks[rank]
        previous = self._previous.get(request.id)
        if previous is None:
            waited = at - record.started
            activity.count_first_output(at, waited, tokens, len(request.prompt), output.cached_tokens)
            record.first_token_seconds = record.first_token_seconds or waited
        elif tokens:
            activity.count_later_output(at, at - previous, tokens)
        self._previous[request.id] = at
