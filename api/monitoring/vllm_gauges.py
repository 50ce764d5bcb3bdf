"""The gauges that gateways and autoscalers scrape from vLLM, under its names and labels. A rank is an engine."""

from collections.abc import Callable

from prometheus_client.core import GaugeMetricFamily, Metric

from warmstate.api.monitoring.overview import share_in_use
from warmstate.cache.arena import CacheLayout
from warmstate.runtime.scheduling.stats import RankStats

GAUGES: list[tuple[str, Callable[[RankStats], float], str]] = [
    ("num_requests_running", lambda rank: rank["running"], "Sequences in the batch."),
    ("num_requests_waiting", lambda rank: rank["waiting"], "Sequences in the queue."),
    ("kv_cache_usage_perc", share_in_use, "The share of the cache that cannot be evicted now, from 0 to 1."),
    ("gpu_cache_usage_perc", share_in_use, "The older name of vllm:kv_cache_usage_perc."),
]


def vllm_gauges(ranks: list[RankStats], model: str, layout: CacheLayout) -> list[Metric]:
    families: list[Metric] = []
    for name, read, meaning in GAUGES:
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name", "engine"])
        for rank in ranks:
            family.add_metric([model, str(rank["dp_rank"])], read(rank))
        families.append(family)
    labels = ["engine", "block_size", "num_gpu_blocks"]
    sizes = GaugeMetricFamily("vllm:cache_config_info", "The cache's size, as if it held only KV pages.", labels=labels)
    for rank in ranks:
        sizes.add_metric(
            [str(rank["dp_rank"]), str(layout.block_size), str(layout.num_slabs * layout.pages_per_slab)], 1
        )
    return [*families, sizes]
