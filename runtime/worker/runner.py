"""Runs the model on a batch: eagerly, or by launching a captured graph of the next size up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmstate.kernels.checks.selfcheck import FP8_INPUT_TOLERANCE, self_check
from warmstate.kernels.interface import NO_ADAPTER, Batch, BatchRow, Padding, to_device
from warmstate.kernels.reference import CaptureError
from warmstate.runtime.models.adapters.bank import AdapterBank
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.models.draft_head import LAST_HIDDEN
from warmstate.runtime.protocol.config import Capacity
from warmstate.runtime.worker.images import TowerRunner
from warmstate.runtime.worker.memory import DeviceMemory

MAX_EAGER_VERIFIED_TOKENS = 32  # for a back end that captures no graphs
PROBE_PLACES = 5  # in the padding page: four for the tokens of the graph check, and one for padding

Feed = Callable[[Batch], None]  # writes tokens that only the device has into a batch, before it runs
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class Kind(Enum):
    """What a graph runs. The values are for messages."""

    MIXED = "steps with prompt tokens"
    TENTATIVE = "steps with drafts"
    DECODE = "decodes"
    HEAD = "passes of the draft head"


class Forward(NamedTuple):
    """What a run gives. It is good until the next run."""

    hidden: Tensor  # of every token
    token_ids: Tensor
    keep: Callable[[list[int] | Tensor], None] | None = None  # after a tentative run: advances each slot that far


class _Graph(NamedTuple):
    batch: Batch  # views of the inputs that all graphs share
    launch: Callable[[], Forward]


class Runner:
    """It runs everything eagerly until `capture_graphs` is called."""

    def __init__(self, model: Decoder, memory: DeviceMemory, capacity: Capacity) -> None:
        self._model = model
        self.tower = TowerRunner(model.tower) if model.tower else None
        self._memory = memory
        self._capacity = capacity
        self._device = model.kernels.device
        self.block_size = capacity.layout.block_size
        self.max_verified_tokens = min(
            max(model.kernels.graph_sizes, default=MAX_EAGER_VERIFIED_TOKENS),
            capacity.max_num_seqs * (1 + capacity.max_drafts),
            capacity.max_num_batched_tokens,
        )
        self.graphs: dict[Kind, dict[int, _Graph]] = {kind: {} for kind in Kind}  # by their number of tokens
        tokens = max(max(self.sizes(kind), default=0) for kind in Kind)
        rows = min(tokens, capacity.max_num_seqs)
        pages = rows * max(2, capacity.layout.pages_for(capacity.max_model_len))
        self._inputs = torch.zeros(Batch.flat_size(tokens, rows, pages), dtype=torch.int32, device=self._device)
        shape = max(self.sizes(Kind.HEAD), default=0), model.draft_head.width if model.draft_head else 0
        self._previous = torch.zeros(shape, dtype=model.kernels.activation_dtype, device=self._device)
        self._features = self._new_features(max(self.sizes(Kind.MIXED), default=0)) if model.tower else None

    def run(self, rows: list[BatchRow], feed: Feed | None = None) -> Forward:
        tokens = sum(len(row.token_ids) for row in rows)
        kind = Kind.MIXED if self._has_images(rows) else _kind(tokens, len(rows))
        return self._run(kind, rows, tokens, feed)

    def has_graph(self, tokens: int, rows: int) -> bool:
        return self._graph(_kind(tokens, rows), tokens) is not None

    def run_tentatively(self, rows: list[BatchRow], feed: Feed | None = None) -> Forward:
        """Runs decodes with their drafts. The rows must keep no tokens, and `keep` must come before any other run."""
        return self._run(Kind.TENTATIVE, rows, sum(len(row.token_ids) for row in rows), feed)

    def draft(self, rows: list[BatchRow], previous: Tensor, feed: Feed | None = None) -> Tensor:
        """Runs the draft head on one token of each row, given the hidden state of the token before."""
        if self._graph(Kind.HEAD, len(rows)):
            self._previous[: len(rows)] = previous
        return self._run(Kind.HEAD, rows, len(rows), feed, previous).hidden

    def last_hidden(self, rows: list[BatchRow]) -> Tensor:
        """Gives the hidden state of the last token in each row's slot."""
        slots = to_device(np.array([row.slot for row in rows]), self._device)
        return self._memory.tensors[LAST_HIDDEN][0, :, 0].index_select(0, slots).to(self._previous.dtype)

    def sizes(self, kind: Kind) -> tuple[int, ...]:
        """Gives the numbers of tokens at which a kind is worth a graph."""
        kernels, capacity = self._model.kernels, self._capacity
        if kind is Kind.MIXED:
            return _covering(kernels.mixed_graph_sizes if kernels.graph_sizes else (), capacity.max_num_batched_tokens)
        if kind is Kind.TENTATIVE:
            sizes = _covering(kernels.graph_sizes, self.max_verified_tokens)
            return tuple(size for size in sizes if size > 1 and capacity.max_drafts)
        if kind is Kind.HEAD and not self._model.draft_head:
            return ()
        return _covering(kernels.graph_sizes, capacity.max_num_seqs)

    def capture_graphs(self, adapters: AdapterBank | None) -> list[str]:
        """Captures each kind of step, and keeps the graphs that agree with an eager run, with an adapter and without.

        Returns a warning for each fault. A graph pads its batch, so a rank's workers all keep a kind or all drop it.
        """
        kinds_by_fault = defaultdict[str, list[str]](list)
        made_up = adapters.probe() if adapters else None  # its memory goes with this reference
        places = [NO_ADAPTER, made_up.place] if made_up else [NO_ADAPTER]
        for kind in filter(self.sizes, Kind):
            failure = self_check(
                self._model.kernels,
                fast=partial(self._probe_each, kind, places, is_eager=False),
                plain=partial(self._probe_each, kind, places, is_eager=True),
                fall_back=partial(self._drop_graphs, kind),
                mismatch="a graph differs from an eager run",
                set_up=partial(self._capture, kind),
                caught=CaptureError,  # after any other error, this worker's peers may be waiting in a collective
                unanimous=self._model.collectives.unanimous,
                # Any difference at all changes how the next layers' inputs round.
                allowed=2 * FP8_INPUT_TOLERANCE if self._model.kernels.rounds_inputs else None,
            )
            if failure:
                kinds_by_fault[failure.fault].append(failure.fallback)
        return [
            f"GRAPH CHECK FAILED: {fault}; {' and '.join(kinds)} run eagerly" for fault, kinds in kinds_by_fault.items()
        ]

    def _capture(self, kind: Kind) -> None:
        """Captures the largest first, so that the smaller ones fit in the memory that it leaves."""
        graphs = {}
        for size in reversed(self.sizes(kind)):
            longest = {Kind.MIXED: size, Kind.TENTATIVE: 1 + self._capacity.max_drafts}.get(kind, 1)
            batch = Batch.view(self._inputs, size, min(size, self._capacity.max_num_seqs), longest)
            if kind is Kind.MIXED and self._features is not None:
                batch = replace(batch, features=self._features[:size])
            self._fill(batch, [])
            prepare = partial(self._prepare, kind, batch, self._previous[:size], self._model.kernels.capture)
            graphs[size] = _Graph(batch, prepare() if kind is Kind.HEAD else self._with_and_without_adapters(prepare))
        self.graphs[kind] = dict(reversed(graphs.items()))

    def _with_and_without_adapters(self, prepare: Callable[[], Callable[[], Forward]]) -> Callable[[], Forward]:
        """Captures a second graph if the model takes adapters, so that a step without any pays nothing for them."""
        selection = self._model.selection
        if not selection:
            return prepare()
        launches = []
        for is_active in (False, True):
            selection.is_active = is_active
            launches.append(prepare())
        return lambda: launches[selection.is_active]()

    def _drop_graphs(self, kind: Kind) -> str:
        self.graphs[kind] = {}
        return kind.value

    def _probe(self, kind: Kind, adapter: int) -> list[Tensor]:
        """Runs a few tokens in the padding slot and page. Each run reads what the one before it has cached.

        If a page is too small for them all, every run has one token.
        """
        has_room = self.block_size >= PROBE_PLACES
        cold = self._memory.padding_row._replace(token_ids=[1], adapter=adapter)
        warm = cold._replace(token_ids=[2], start=1, has_initial_state=1, pages=[*cold.pages] * 2)
        results = [self.run([cold]).hidden.clone()]
        if kind is Kind.HEAD:
            results.append(self.draft([warm], self.last_hidden([warm])).clone())
        if kind is Kind.MIXED and has_room:
            results.append(self.run([warm._replace(token_ids=[3, 4])]).hidden.clone())
            warm = warm._replace(start=3)
        if kind is Kind.TENTATIVE and has_room:
            hidden, _, keep = self.run_tentatively([warm._replace(token_ids=[3, 4], num_kept=0)])
            assert keep
            results.append(hidden.clone())
            keep([1])
            warm = warm._replace(start=2)
        return [*results, self.run([warm]).hidden.clone()]

    def _probe_long_row(self, size: int, adapter: int) -> list[Tensor]:
        """Fills a graph with a prompt, as far as the padding's slab has pages. Its first takes the padding's KV."""
        padding, layout = self._memory.padding_row, self._capacity.layout
        most = min(layout.pages_per_slab - 1, layout.pages_for(self._capacity.max_model_len))
        pages = [padding.pages[0] + 1 + page for page in range(most)]
        token_ids = [1 + token % 7 for token in range(min(size, most * self.block_size))]
        row = padding._replace(token_ids=token_ids, pages=pages, adapter=adapter)
        return [self.run([row]).hidden.clone()] if token_ids else []

    def _probe_each(self, kind: Kind, adapters: list[int], is_eager: bool) -> list[Tensor]:
        """Probes the smallest graph, or no graph. If other sizes run other code, it then probes at every size.

        There the eager run is padded as the graph is, so that both take the same kernels and round alike.
        """
        graphs = self.graphs[kind]
        self.graphs[kind] = {} if is_eager else graphs
        results = [result for adapter in adapters for result in self._probe(kind, adapter)]
        for size, (batch, launch) in graphs.items() if self._model.kernels.varies_by_size else ():
            run = self._prepare(kind, batch, self._previous[:size], capture=lambda run: run) if is_eager else launch
            self.graphs[kind] = {size: _Graph(batch, run)}
            for adapter in adapters:
                results += self._probe(kind, adapter)
                results += self._probe_long_row(size, adapter) if kind is Kind.MIXED else []
        self.graphs[kind] = graphs
        return results

    def _run(
        self, kind: Kind, rows: list[BatchRow], tokens: int, feed: Feed | None, previous: Tensor | None = None
    ) -> Forward:
        if self._model.selection and kind is not Kind.HEAD:
            self._model.selection.set([row.adapter for row in rows], [len(row.token_ids) for row in rows])
        if graph := self._graph(kind, tokens):
            batch, run = graph
            self._fill(batch, rows)
        else:
            batch = Batch.of(rows, self.block_size, self._device)
            if self._has_images(rows):
                batch = replace(batch, features=self._new_features(tokens))
            run = self._prepare(kind, batch, previous, capture=lambda run: run)
        if batch.features is not None:
            _copy_features(rows, batch.features)
        if feed:
            feed(batch)
        hidden, token_ids, keep = run()
        return Forward(hidden[:tokens], token_ids, keep)

    def _has_images(self, rows: list[BatchRow]) -> bool:
        return self._model.tower is not None and any(row.image_tokens for row in rows)

    def _new_features(self, tokens: int) -> Tensor:
        return self._previous.new_empty(tokens, self._model.head.inputs)

    def _graph(self, kind: Kind, tokens: int) -> _Graph | None:
        return next((graph for size, graph in self.graphs[kind].items() if size >= tokens), None)

    def _fill(self, batch: Batch, rows: list[BatchRow]) -> None:
        """Writes the graphs' input, padded to the size of this batch."""
        last_place = (self._memory.padding_row.pages[0] + 1) * self.block_size - 1
        flat = Batch.flatten(rows, self.block_size, Padding(len(batch.token_ids), batch.num_rows, last_place))
        self._inputs[: len(flat)] = to_device(flat, self._device)

    def _prepare(self, kind: Kind, batch: Batch, previous: Tensor | None, capture: Capture) -> Callable[[], Forward]:
        """Gives the function that runs a batch."""
        if kind is Kind.TENTATIVE:
            return self._prepare_tentative(batch, capture)
        if kind is Kind.HEAD:
            assert previous is not None
            run = capture(partial(self._model.draft, previous, self._memory.tensors, batch))
        else:
            run = capture(partial(self._model.forward, self._memory.tensors, batch))
        return lambda: Forward(run(), batch.token_ids)

    def _prepare_tentative(self, batch: Batch, capture: Capture) -> Callable[[], Forward]:
        """Runs the forward without advancing any slot. `keep` then reruns only the kernels that write slots.

        Their inputs are kept for that. They are far smaller than a state, so rejecting a draft copies no state.
        """
        log: list[Callable[[], object]] = []
        batch = replace(batch, state_log=log)

        def run_model() -> Tensor:
            log.clear()
            return self._model.forward(self._memory.tensors, batch)

        def run_log() -> Tensor:
            for kernel_call in log:
                kernel_call()
            return batch.kept_lengths

        forward, advance = capture(run_model), capture(run_log)
        log.clear()  # no other graph runs between those two, so the others may share the inputs' memory

        def keep(lengths: list[int] | Tensor) -> None:
            given = lengths if isinstance(lengths, Tensor) else to_device(np.array(lengths, np.int32), self._device)
            batch.kept_lengths[: len(lengths)] = given
            advance()

        return lambda: Forward(forward(), batch.token_ids, keep)


def _copy_features(rows: list[BatchRow], to: Tensor) -> None:
    place = 0
    for row in rows:
        for first, features in row.image_tokens:
            to[place + first : place + first + len(features)] = features
        place += len(row.token_ids)


def _kind(tokens: int, rows: int) -> Kind:
    return Kind.DECODE if tokens == rows else Kind.MIXED


def _covering(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Gives the sizes up to the first that holds `most`."""
    return sizes[: bisect_left(sizes, most) + 1]
