"""The stats and the monitor's figures, as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from warmstate.api.monitoring.histogram import BOUNDS
from warmstate.api.monitoring.monitor import Monitor
from warmstate.api.monitoring.overview import memory_of
from warmstate.runtime.json_types import Json

Reader = Callable[[Json], int | dict[str, int]]


def _by_tier(section: str, field: str) -> Reader:
    return lambda report: {tier: figures[field] for tier, figures in report[section].items()}


def _slots(report: Json) -> dict[str, int]:
    """Without the pinned ones, which are checkpoints too and would spoil a sum."""
    return {state: count for state, count in report["slots"].items() if state != "pinned"}


# What is read from a rank's stats: the name, the label beside `rank`, how to read it, and the help.
FROM_REPORTS: list[tuple[str, str | None, Reader, str]] = [
    ("sequences_running", None, itemgetter("running"), "Sequences in the batch."),
    ("sequences_waiting", None, itemgetter("waiting"), "Sequences in the queue."),
    ("preemptions_total", None, itemgetter("preemptions"), "Sequences sent back to the queue for lack of memory."),
    ("prompt_tokens_total", None, itemgetter("prompt_tokens"), "Prompt tokens of admitted sequences."),
    ("cache_hit_tokens_total", None, itemgetter("cached_tokens"), "Prompt tokens that were reused."),
    ("cache_miss_tokens_total", "cause", itemgetter("computed_tokens"), "Prompt tokens that were computed."),
    ("cache_slots", "state", _slots, "State slots."),
    ("cache_pinned_slots", None, lambda report: report["slots"]["pinned"], "Checkpoints that are in use."),
    ("cache_bytes", "use", memory_of, "The cache's memory on the device."),
    ("cache_promotions_total", None, itemgetter("promotions"), "Live states that became checkpoints."),
    ("cache_restores_total", None, itemgetter("restores"), "Resumptions from a checkpoint."),
    ("cache_restore_failures_total", None, itemgetter("restore_failures"), "Resumptions that failed."),
    ("cache_evictions_total", None, itemgetter("evictions"), "Checkpoints evicted from the device."),
    ("cache_saves_skipped_total", "reason", itemgetter("saves_skipped"), "Checkpoints that were not saved."),
    ("tier_checkpoints", "tier", _by_tier("tiers", "checkpoints"), "Checkpoints in a tier."),
    ("tier_bytes", "tier", _by_tier("tiers", "bytes"), "Bytes in a tier. A host's ranks share its disk."),
    ("tier_limit_bytes", "tier", _by_tier("tiers", "limit_bytes"), "The most that a tier may hold."),
    ("tier_fetches_total", "tier", _by_tier("moves", "fetches"), "Checkpoints fetched from a tier."),
    ("tier_fetched_tokens_total", "tier", _by_tier("moves", "fetched_tokens"), "Tokens fetched from a tier."),
    ("tier_fetched_bytes_total", "tier", _by_tier("moves", "fetched_bytes"), "Bytes fetched from a tier."),
    ("tier_stores_total", "tier", _by_tier("moves", "stores"), "Checkpoints stored in a tier."),
    ("tier_stored_bytes_total", "tier", _by_tier("moves", "stored_bytes"), "Bytes stored in a tier."),
    ("tier_failures_total", "tier", _by_tier("moves", "failures"), "Fetches and stores that failed."),
]
LATENCIES = [
    ("time_to_first_token_seconds", attrgetter("first_token"), "From a request's arrival to a sequence's first token."),
    ("time_between_tokens_seconds", attrgetter("between_tokens"), "From each token of a sequence to its next."),
]


class Metrics(Collector):
    """One scrape."""

    def __init__(self, stats: Json, monitor: Monitor) -> None:
        self._stats = stats
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        yield from self._supervision()
        for name, label, read, meaning in FROM_REPORTS:
            values: dict[tuple[object, ...], int] = {}
            for report in self._stats["ranks"]:
                rank, value = report["dp_rank"], read(report)
                values |= {(rank, key): n for key, n in value.items()} if isinstance(value, dict) else {(rank,): value}
            yield _family(name, meaning, ["rank", label] if label else ["rank"], values)

    def _traffic(self) -> Iterator[Metric]:
        totals = [activity.total for activity in self._monitor.ranks]
        for name, read, meaning in LATENCIES:
            family = HistogramMetricFamily(f"warmstate_{name}", meaning, labels=["rank"])
            for rank, histogram in enumerate(map(read, totals)):
                buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)
                family.add_metric([str(rank)], list(buckets), histogram.seconds)
            yield family
        generated = {(rank,): total.generated_tokens for rank, total in enumerate(totals)}
        yield _family("generated_tokens_total", "Tokens of replies.", ["rank"], generated)
        yield _family("requests_total", "Generation requests that ended.", ["route", "status"], self._monitor.ended)

    def _supervision(self) -> Iterator[Metric]:
        ranks, router = itemgetter("ranks", "router")(self._stats["supervisor"])
        for name, key, meaning in [
            ("serving", "serving", "Whether the {} is serving."),
            ("restarts_total", "restarts", "Restarts of the {}."),
        ]:
            yield _family(f"rank_{name}", meaning.format("rank"), ["rank"], {(r["dp_rank"],): r[key] for r in ranks})
            yield _family(f"router_{name}", meaning.format("router"), [], {(): router[key]})
        places = {(report["dp_rank"], report["host"], report["backend"]): 1 for report in self._stats["ranks"]}
        yield _family("rank_info", "Where a rank runs, and on what.", ["rank", "host", "backend"], places)


def _family(name: str, meaning: str, labels: list[str], values: Mapping[Any, int]) -> Metric:
    """A counter if its name says so, and otherwise a gauge. The keys of `values` are tuples that fill the labels."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"warmstate_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric([str(part) for part in key], value)
    return family
