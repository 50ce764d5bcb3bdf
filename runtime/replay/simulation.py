"""Runs a trace on simulated time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import HashedTokens, root_hash
from warmstate.cache.stats import add_up
from warmstate.kernels.dims import Dims
from warmstate.runtime.config import Capacity, EngineConfig
from warmstate.runtime.errors import StartupError
from warmstate.runtime.replay.cost import ITEMSIZE, CostModel
from warmstate.runtime.replay.movers import Links, Movers
from warmstate.runtime.replay.trace import BLOCK_TOKENS, Record, ceiling
from warmstate.runtime.request import Request, SamplingParams
from warmstate.runtime.scheduling.reporter import Reporter
from warmstate.runtime.scheduling.router import Router, Routing
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.sizes import format_size

MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS = 256, 8192  # a GPU worker's defaults


@dataclass(frozen=True)
class Scenario:
    ranks: int
    cache_bytes: int
    policy: str = "adaptive"
    routing: Routing = "prefix"
    serial: bool = False
    tflops: float = 400
    gigabytes_per_second: float = 2500
    host_bytes: int = 0  # for each rank
    disk_bytes: int = 0  # for all ranks together
    links: Links = field(default_factory=Links)

    def layout(self, dims: Dims) -> CacheLayout:
        """The cache's geometry, with a large state rounded to the nearest page.

        A server rounds it up to small pages. The trace's pages are so large that the nearest is truer.
        """
        state, kv = dims.state_bytes(ITEMSIZE), dims.kv_bytes_per_token(ITEMSIZE)
        page = kv * BLOCK_TOKENS
        if pages := round(state / page):
            state = pages * page
        return CacheLayout(self.cache_bytes, state, kv, BLOCK_TOKENS)

    def check(self, dims: Dims) -> None:
        EngineConfig(cache_policy=self.policy)
        if self.cache_bytes < (least := self.layout(dims).min_budget_bytes):
            raise StartupError(
                f"a cache of {format_size(self.cache_bytes)} is below the {format_size(least)} of one request"
            )


@dataclass(frozen=True)
class Result:
    ranks: int
    cache_bytes: int
    host_cache_bytes: int
    disk_cache_bytes: int
    policy: str
    hit_rate: float  # of all prompt tokens, those of refused requests included
    ceiling: float
    busiest_over_mean: float  # in computed tokens
    requests: int
    refused: int  # too long for the budget
    prompt_tokens: int
    ttft_p50_seconds: float
    ttft_p99_seconds: float
    total: dict[str, Any]  # as in /v1/cache/stats


class _Rank:
    def __init__(self, number: int, capacity: Capacity, policy: str) -> None:
        self.scheduler = Scheduler(capacity, EngineConfig(cache_policy=policy).policy(capacity.layout))
        self.reporter = Reporter(number, self.scheduler)
        self.number, self.clock = number, 0.0
        self.is_blocked = False  # the last step admitted nobody, and nothing has changed since


class Simulation:
    def __init__(self, dims: Dims, scenario: Scenario) -> None:
        layout = scenario.layout(dims)
        self._scenario = scenario
        self._capacity = Capacity(
            layout,
            layout.max_tokens,
            MAX_NUM_SEQS,
            MAX_NUM_BATCHED_TOKENS,
            scenario.host_bytes,
            scenario.disk_bytes > 0,
        )
        self._cost = CostModel(dims, scenario.tflops, scenario.gigabytes_per_second)
        self._router = Router(scenario.ranks, BLOCK_TOKENS, scenario.routing)
        self._ranks = [_Rank(i, self._capacity, scenario.policy) for i in range(scenario.ranks)]
        schedulers = [rank.scheduler for rank in self._ranks]
        self._movers = Movers(layout, schedulers, scenario.links, scenario.disk_bytes)
        self._arrivals: dict[str, float] = {}  # of requests that have no token yet
        self._first_token_seconds: list[float] = []

    def run(self, records: list[Record], advance: Callable[[], None] = lambda: None) -> Result:
        refused, root, params = 0, root_hash("replay"), SamplingParams()
        for number, record in enumerate(records):
            self._run_until(math.inf if self._scenario.serial else record.seconds)
            max_tokens = max(1, record.output_length)
            if record.input_length + max_tokens > self._capacity.max_model_len:
                refused += 1
            else:
                prompt = HashedTokens(root, BLOCK_TOKENS, record.token_ids())
                self._submit(Request(str(number), prompt, params, max_tokens), record.seconds)
            advance()
        self._run_until(math.inf)
        return self._result(records, refused)

    def _submit(self, request: Request, seconds: float) -> None:
        route = self._router.route(request.prompt)
        assert route, "simulated ranks do not die"
        rank = self._ranks[route.rank]
        rank.clock = max(rank.clock, seconds)
        self._arrivals[request.id] = rank.clock if self._scenario.serial else seconds
        rank.scheduler.add(replace(request, route=route))
        rank.reporter.requests_received += 1
        rank.is_blocked = False

    def _run_until(self, seconds: float) -> None:
        for rank in self._ranks:
            while rank.clock < seconds and (self._step(rank, seconds) or self._wait_for_move(rank, seconds)):
                pass
        for rank in self._ranks:
            if report := rank.reporter.news():
                self._router.update(report)

    def _step(self, rank: _Rank, until: float) -> bool:
        rank.is_blocked &= not self._movers.deliver(rank.number, rank.clock)
        step = rank.scheduler.schedule(self._bulk(rank, min(until, self._movers.next_due(rank.number))))
        self._movers.start(rank.number, rank.clock)
        if not step:
            return False
        result = self._cost.execute(step)
        rank.clock += result.seconds
        outputs = rank.scheduler.commit(result)
        self._movers.start(rank.number, rank.clock)
        decoded = all(row.num_tokens == row.samples for row in step.rows)
        rank.is_blocked = decoded and not any(output.finish_reason for output in outputs)
        for output in outputs:
            if output.request_id in self._arrivals:
                self._first_token_seconds.append(rank.clock - self._arrivals.pop(output.request_id))
        return True

    def _wait_for_move(self, rank: _Rank, until: float) -> bool:
        if (due := self._movers.next_due(rank.number)) < until:
            rank.clock = max(rank.clock, due)
        return due < until

    def _bulk(self, rank: _Rank, until: float) -> int:
        """How many decodes can pass as one: up to the next finish, arrival or chance of admission."""
        scheduler = rank.scheduler
        if not scheduler.running or any(seq.is_prefilling for seq in scheduler.running):
            return 1
        if scheduler.waiting and not rank.is_blocked:
            return 1
        forward = self._cost.forward_seconds([(seq.num_computed, 1) for seq in scheduler.running])
        return max(1, int(min((until - rank.clock) / forward, *(seq.decodes_left for seq in scheduler.running))))

    def _result(self, records: list[Record], refused: int) -> Result:
        reports = [rank.scheduler.report() for rank in self._ranks]
        computed = [report["prompt_tokens"] - report["cached_tokens"] for report in reports]
        total, prompt_tokens = (
            add_up([report | {"tiers": {}} for report in reports]),
            sum(record.input_length for record in records),
        )
        del total["tiers"]
        waits = sorted(self._first_token_seconds) or [0.0]
        return Result(
            ranks=self._scenario.ranks,
            cache_bytes=self._scenario.cache_bytes,
            host_cache_bytes=self._scenario.host_bytes,
            disk_cache_bytes=self._scenario.disk_bytes,
            policy=self._scenario.policy,
            hit_rate=total["cached_tokens"] / prompt_tokens,
            ceiling=ceiling(records) / prompt_tokens,
            busiest_over_mean=max(computed) * len(computed) / sum(computed) if any(computed) else 1,
            requests=len(records),
            refused=refused,
            prompt_tokens=prompt_tokens,
            ttft_p50_seconds=waits[len(waits) // 2],
            ttft_p99_seconds=waits[len(waits) * 99 // 100],
            total=total,
        )
