"""A rank's tokens as the API processes see them arrive: since it started, and lately."""

from dataclasses import dataclass, field

from warmstate.api.monitoring.histogram import LONG_BOUNDS, TOKEN_BOUNDS, Histogram

INTERVAL_SECONDS = 5
NUM_INTERVALS = 120


@dataclass(slots=True)
class Tally:
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    def add(self, other: "Tally") -> None:
        self.first_token.add(other.first_token)
        self.between_tokens.add(other.between_tokens)
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.generated_tokens += other.generated_tokens


class Finished:
    """The sequences that ran to their end."""

    def __init__(self) -> None:
        self.seconds = Histogram(bounds=LONG_BOUNDS)
        self.prompt_tokens = Histogram(bounds=TOKEN_BOUNDS)
        self.reply_tokens = Histogram(bounds=TOKEN_BOUNDS)

    def count(self, seconds: float, prompt_tokens: int, reply_tokens: int) -> None:
        self.seconds.observe(seconds)
        self.prompt_tokens.observe(prompt_tokens)
        self.reply_tokens.observe(reply_tokens)

    def add(self, other: "Finished") -> None:
        self.seconds.add(other.seconds)
        self.prompt_tokens.add(other.prompt_tokens)
        self.reply_tokens.add(other.reply_tokens)


class Activity:
    """Counts one rank's outputs, in all and by interval. Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self.queue_seconds = Histogram(bounds=LONG_BOUNDS)
        self.finished = Finished()
        self._earlier = Tally()  # the sum of the intervals that have been dropped
        self._intervals: dict[int, Tally] = {}

    @property
    def total(self) -> Tally:
        total = Tally()
        for tally in self._earlier, *self._intervals.values():
            total.add(tally)
        return total

    def count_first_output(self, at: float, waited: float, tokens: int, prompt_tokens: int, cached_tokens: int) -> None:
        tally = self._interval(int(at // INTERVAL_SECONDS))
        tally.first_token.observe(waited)
        tally.generated_tokens += tokens
        tally.prompt_tokens += prompt_tokens
        tally.cached_tokens += cached_tokens

    def count_later_output(self, at: float, waited: float, tokens: int) -> None:
        number = int(at // INTERVAL_SECONDS)
        tally = self._intervals.get(number) or self._interval(number)
        tally.between_tokens.observe(waited, tokens)
        tally.generated_tokens += tokens

    def add(self, other: "Activity") -> None:
        self.queue_seconds.add(other.queue_seconds)
        self.finished.add(other.finished)
        self._earlier.add(other._earlier)
        for number, tally in other._intervals.items():
            self._interval(number).add(tally)

    def recent(self, now: float) -> list[Tally | None]:
        """The latest intervals, oldest first and up to the one under way. None is an idle one."""
        last = int(now // INTERVAL_SECONDS)
        return [self._intervals.get(number) for number in range(last - NUM_INTERVALS + 1, last + 1)]

    def _interval(self, number: int) -> Tally:
        if number not in self._intervals:
            for old in [n for n in self._intervals if n <= number - NUM_INTERVALS]:
                self._earlier.add(self._intervals.pop(old))
            self._intervals[number] = Tally()
        return self._intervals[number]
