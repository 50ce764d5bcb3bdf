"""A rank's tokens as the API process sees them arrive: since it started, and lately."""

from dataclasses import dataclass, field

from warmstate.api.monitoring.histogram import Histogram

INTERVAL_SECONDS = 5
NUM_INTERVALS = 120


@dataclass(slots=True)
class Tally:
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Activity:
    """Counts one rank's outputs, in all and by interval. Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self.total = Tally()
        self._intervals: dict[int, Tally] = {}

    def count_first_output(self, at: float, waited: float, tokens: int, prompt_tokens: int, cached_tokens: int) -> None:
        for tally in self.total, self._interval(at):
            tally.first_token.observe(waited)
            tally.generated_tokens += tokens
            tally.prompt_tokens += prompt_tokens
            tally.cached_tokens += cached_tokens

    def count_later_output(self, at: float, waited: float, tokens: int) -> None:
        for tally in self.total, self._interval(at):
            tally.between_tokens.observe(waited, tokens)
            tally.generated_tokens += tokens

    def recent(self, now: float) -> list[Tally | None]:
        """The latest intervals, oldest first and up to the one under way. None is an idle one."""
        last = int(now // INTERVAL_SECONDS)
        return [self._intervals.get(number) for number in range(last - NUM_INTERVALS + 1, last + 1)]

    def _interval(self, at: float) -> Tally:
        number = int(at // INTERVAL_SECONDS)
        if number not in self._intervals:
            self._intervals = {n: tally for n, tally in self._intervals.items() if n > number - NUM_INTERVALS}
            self._intervals[number] = Tally()
        return self._intervals[number]
