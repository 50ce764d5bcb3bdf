"""Times the outputs of one request."""

from warmstate.api.monitoring.monitor import Monitor
from warmstate.api.monitoring.request_record import RequestRecord
from warmstate.runtime.request import Output, Request


class Stopwatch:
    def __init__(self, monitor: Monitor, record: RequestRecord) -> None:
        self._ranks = monitor.ranks
        self._record = record
        self._previous: dict[str, float] = {}  # when each sequence's last output came

    def lap(self, request: Request, output: Output, rank: int, at: float) -> None:
        record, tokens = self._record, len(output.token_ids)
        if rank not in record.ranks:
            record.ranks.append(rank)
        if (previous := self._previous.get(request.id)) is None:
            waited = at - record.started
            self._ranks[rank].began(at, waited, tokens, len(request.prompt), output.cached_tokens)
            record.first_token_seconds = record.first_token_seconds or waited
        elif tokens:
            self._ranks[rank].went_on(at, at - previous, tokens)
        self._previous[request.id] = at
