"""Stand-ins for the workers, which only take time.

A step takes as long as its arithmetic or its memory traffic, and a move as long as its bytes do on their link.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from warmstate.cache.arena import CacheLayout
from warmstate.cache.checkpoints import Tier
from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.scores import record_bytes
from warmstate.cache.tiers.messages import Answer, DiskNews, Inquiry, Move, MoveResult, Notice, Order, Touch
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.step import Row, RowResult, Step, StepResult
from warmstate.runtime.scheduling.scheduler import Scheduler
from warmstate.runtime.worker.sizing.budget import WeightFormat, bytes_per_weight, cache_layout

STEP_OVERHEAD_SECONDS = 1e-3
LATENCY_SECONDS = 1e-3


class CostModel:
    """A rank's workers share all work equally, and lose no time in talking to each other."""

    def __init__(
        self, dims: Dims, config: EngineConfig, weights: WeightFormat, tflops: float, gigabytes_per_second: float
    ) -> None:
        layout = cache_layout(config, dims, 0)
        self._flops = 1e12 * tflops * layout.shards
        self._bandwidth = 1e9 * gigabytes_per_second * layout.shards
        self._active = dims.body_parameters(active=True)
        self._all = dims.body_parameters(active=False)
        self._head_bytes = dims.vocab * dims.hidden * config.itemsize
        self._dims = dims
        self._bytes_per_weight = bytes_per_weight(config, weights)
        self._state_bytes = layout.state_bytes
        self._kv_bytes = layout.kv_bytes_per_token
        self._block_size = layout.block_size
        self._hidden = bytes(dims.hidden * config.itemsize)
        self._scored_lengths: dict[int, int] = {}  # for each sequence that found scores
        self.replies: dict[int, Sequence[int]] = {}  # those that are known, by their request's seed
        self._sequences: dict[int, tuple[int, Sequence[int]]] = {}  # the same, each with its prompt's length

    def forward_seconds(self, rows: list[tuple[int, int]]) -> float:
        """The time of one forward over rows of (tokens already computed, new tokens)."""
        tokens = sum(new for _, new in rows)
        attention = sum(new * self._dims.attention_flops(past + new // 2) for past, new in rows)
        flops = 2 * self._active * tokens + attention
        weights = self._bytes_per_weight * min(self._all, self._active * tokens)  # each token may wake other experts
        kv = self._kv_bytes * sum(self._dims.kv_tokens_read(past, new) for past, new in rows)
        traffic = weights + self._head_bytes + 2 * self._state_bytes * len(rows) + kv
        return STEP_OVERHEAD_SECONDS + max(flops / self._flops, traffic / self._bandwidth)

    def execute(self, step: Step) -> StepResult:
        """Times a step, and gives its tokens."""
        for seq_id in step.leaves:
            self._sequences.pop(seq_id, None)
            self._scored_lengths.pop(seq_id, None)
        for join in step.joins:
            if join.scored_length:
                self._scored_lengths[join.seq_id] = join.scored_length
            if join.seed in self.replies:
                self._sequences[join.seq_id] = join.prompt_length, self.replies[join.seed]
        forwards = max(1, *(row.samples for row in step.rows))
        rows = [(row.start, 1 if row.samples > 1 else row.num_tokens) for row in step.rows]
        results = [self._result(row) for row in step.rows]
        return StepResult(results, forwards * self.forward_seconds(rows))

    def _result(self, row: Row) -> RowResult:
        """A scored prompt gets blank scores for each block that the row ends."""
        result = RowResult(token_ids=self._tokens(row))
        if row.scores_prompt:
            first, size = max(row.start, self._scored_lengths.get(row.seq_id, 0)), self._block_size
            blocks = max(0, (row.start + row.num_tokens) // size - first // size)
            result.prompt_records = bytes(blocks * size * record_bytes(0))
            result.block_hiddens = [self._hidden] * blocks
        return result

    def _tokens(self, row: Row) -> list[int]:
        """A reply that is not known has negative ids, which no prompt has."""
        if row.seq_id not in self._sequences:
            return [-1 - row.seq_id] * row.samples
        prompt_length, reply = self._sequences[row.seq_id]
        end = row.start + row.num_tokens + 1 - prompt_length
        return list(reply[end - row.samples : end])


@dataclass(frozen=True)
class Links:
    """In GB/s."""

    host: float = 25  # for each GPU
    disk: float = 2
    peer: float = 2


class _Disk:
    """One folder for all ranks, which stores a page once and drops what was used longest ago."""

    def __init__(self, layout: CacheLayout, limit: int) -> None:
        self._layout = layout
        self._limit = limit
        self._users: Counter[PrefixHash] = Counter()
        self.entries: OrderedDict[PrefixHash, tuple[PrefixKey, list[PrefixHash]]] = OrderedDict()

    @property
    def _size(self) -> int:
        return len(self.entries) * self._layout.state_bytes + len(self._users) * self._layout.page_bytes

    def touch(self, prefix_hash: PrefixHash) -> None:
        if prefix_hash in self.entries:
            self.entries.move_to_end(prefix_hash)

    def save(self, tokens: HashedTokens) -> tuple[int, DiskNews]:
        """Stores a checkpoint. Returns the bytes written, and what has changed."""
        key = tokens.key(len(tokens))
        before = self._size
        if key.hash not in self.entries:
            pages = list({*tokens.hashes[1:], key.hash})
            self.entries[key.hash] = key, pages
            self._users.update(pages)
        self.touch(key.hash)
        written = self._size - before
        removed = []
        while self._size > self._limit:
            _, (oldest, pages) = self.entries.popitem(last=False)
            removed.append(oldest)
            for page in pages:
                self._users[page] -= 1
                if not self._users[page]:
                    del self._users[page]
        added = [key] if key.hash in self.entries else []
        return written, DiskNews(added, removed, self._size, self._limit, [])


class Movers:
    """Carries out all ranks' orders. The ranks' clocks differ, so a donor answers at once with what it has."""

    def __init__(self, layout: CacheLayout, links: Links, disk_bytes: int) -> None:
        self._layout = layout
        self._schedulers: list[Scheduler] = []
        self._speeds = {Tier.HOST: layout.shards * links.host, Tier.DISK: links.disk, Tier.PEER: links.peer}
        self._disk = _Disk(layout, disk_bytes)
        self._due: list[list[tuple[float, int, Notice]]] = []
        self._busy_until: defaultdict[tuple[int, Tier, Tier], float] = defaultdict(float)
        self._serials = itertools.count()

    def join(self, scheduler: Scheduler) -> None:
        """Takes on the next rank."""
        self._schedulers.append(scheduler)
        self._due.append([])

    def next_due(self, rank: int) -> float:
        return self._due[rank][0][0] if self._due[rank] else math.inf

    def take_due(self, rank: int, now: float) -> list[Notice]:
        """Returns the notices that have reached a rank by now."""
        notices = []
        while self.next_due(rank) <= now:
            _, _, notice = heapq.heappop(self._due[rank])
            notices.append(notice)
        return notices

    def submit(self, rank: int, now: float, order: Order) -> None:
        match order:
            case Touch():
                self._disk.touch(order.hash)
            case Inquiry():
                length = self._schedulers[order.rank].caches.tiers.lendable(order.tokens)
                self._notify(rank, now + LATENCY_SECONDS, Answer(order.id, length))
            case Move():
                self._move(rank, now, order)

    def _move(self, rank: int, now: float, move: Move) -> None:
        source = move.source.tier
        target = move.target.tier
        layout = self._layout
        size = layout.state_bytes + (layout.pages_for(len(move.tokens)) - move.first_page) * layout.page_bytes
        if target is Tier.DISK:
            size, news = self._disk.save(move.tokens)
            for scheduler in self._schedulers:
                scheduler.caches.on_notice(news)
        elif source is Tier.DISK:
            self._disk.touch(move.tokens.key(len(move.tokens)).hash)
        link = source if target is Tier.DEVICE else target
        seconds = LATENCY_SECONDS + size / (1e9 * self._speeds[link])
        lane = rank, source, target
        self._busy_until[lane] = max(self._busy_until[lane], now) + seconds
        self._notify(rank, self._busy_until[lane], MoveResult(move.id, size, seconds))

    def _notify(self, rank: int, when: float, notice: Notice) -> None:
        heapq.heappush(self._due[rank], (when, next(self._serials), notice))
