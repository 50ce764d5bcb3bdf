"""The adapters that a worker holds, and the one place where they meet the model: each weight's `deltas`."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from warmstate.kernels.deltas import ENTRY_WORDS, RANK_STEP, Deltas, Factors, Piece, Selection, upload
from warmstate.kernels.interface import NO_ADAPTER
from warmstate.kernels.params import Weight
from warmstate.runtime.models.adapters.layout import LabelledWeight, Layout
from warmstate.runtime.models.adapters.matching import Match, Part, Update, kind_of
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.protocol.adapters import AdapterFiles
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.errors import StartupError, first_line
from warmstate.runtime.weights.peft import LoraConfig, read_tensors

T = TypeVar("T")
Updates = Mapping[str, Sequence[Update]]  # by the projection's name
MOST_JOINED = 4  # modules in one weight, such as q, k, v and z
SPARE_PLACES = 64  # for adapters that have been unloaded or replaced, and that replies still use
PROBE_PLACE = NO_ADAPTER + 1
PROBE_SCALE = 0.3


@dataclass(eq=False)
class LoadedAdapter:
    """Its memory and its place are held for as long as the bank or a running sequence refers to it."""

    place: int


class AdapterBank:
    """`load` and `unload` may be called while another thread runs steps, but by one thread at a time."""

    def __init__(self, model: Decoder, dims: Dims, config: EngineConfig) -> None:
        """Gives the model's weights their `deltas`. `config` has been fitted, and comes from `with_adapters`."""
        assert config.max_loras and config.max_lora_rank and config.max_num_batched_tokens
        kernels = self._kernels = model.kernels
        self._dims, self._shard = dims, model.collectives.shard
        self._layout = Layout(dims, self._shard, kernels.quantization)
        self._max_rank = config.max_lora_rank
        most_rows = max(config.max_num_batched_tokens, *kernels.graph_sizes, *kernels.mixed_graph_sizes, 1)
        self._selection = Selection(most_rows, kernels.device)
        self._loaded: dict[str, LoadedAdapter] = {}  # by digest
        self._taken: set[int] = set()  # places
        self._sites: list[tuple[LabelledWeight, Deltas]] = []  # each weight's labels and deltas
        shape = 1 + PROBE_PLACE + config.max_loras + SPARE_PLACES, len(self._layout.projections), ENTRY_WORDS
        self._tables = torch.zeros(shape, dtype=torch.int64, device=kernels.device)
        self.attach(model)

    def attach(self, model: Decoder) -> None:
        """Gives a model's weights the deltas. That of a later version of the weights takes the same ones."""
        numbers = itertools.count()

        def adapted(weight: Weight, labelled: LabelledWeight) -> Weight:
            if (number := next(numbers)) == len(self._sites):
                most_rank = MOST_JOINED * self._max_rank + RANK_STEP
                self._sites.append((labelled, Deltas(self._selection, self._tables[:, number], most_rank)))
            return replace(weight, deltas=self._sites[number][1])

        pairs = zip(model.blocks, self._layout.blocks, strict=True)
        model.blocks = [_map_weights(adapted, block, labelled) for block, labelled in pairs]
        model.read_out = _map_weights(adapted, model.read_out, self._layout.read_out)
        model.head = _map_weights(adapted, model.head, self._layout.head)
        model.selection = self._selection

    def __getitem__(self, digest: str) -> LoadedAdapter:
        if adapter := self._loaded.get(digest):
            return adapter
        raise LookupError("the request's adapter has been unloaded")

    def load(self, files: AdapterFiles) -> None:
        """Raises StartupError, and leaves all as it was, if it cannot. An adapter that is loaded already stays."""
        adapter, config = files.adapter, LoraConfig(files.config)
        if config.digest(files.weights) != adapter.digest:
            raise StartupError(f"the content of the adapter {adapter.name} is not what was checked")
        if adapter.digest in self._loaded:
            return
        match = Match(self._dims, self._layout.projections, config, read_tensors(files.weights))
        if match.rank > self._max_rank:
            raise StartupError(f"the adapter {adapter.name} has rank {match.rank}, above {self._max_rank}")
        place = next((place for place in range(1 + PROBE_PLACE, len(self._tables)) if place not in self._taken), None)
        if place is None:
            raise StartupError(f"replies are using {SPARE_PLACES} adapters more than max_loras, so no other fits")
        try:
            by_site = self._upload(match.updates)
        except (torch.OutOfMemoryError, MemoryError, OSError) as error:
            raise StartupError(f"too little memory for the adapter {adapter.name}: {first_line(error)}") from error
        self._loaded[adapter.digest] = self._put(place, by_site)

    def unload(self, digest: str) -> None:
        """No sequence can join with it any more. Those that are running go on with it."""
        self._loaded.pop(digest, None)

    def probe(self) -> LoadedAdapter:
        """Makes up an adapter for the check of graphs. It has rank 1, and changes one projection of each kind."""
        random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        updates = {}
        for projection in {kind_of(projection.name): projection for projection in self._layout.projections}.values():
            name, experts, outputs, inputs = projection
            a, b = random(max(experts, 1), 1, inputs), random(max(experts, 1), outputs, 1)
            updates[name] = [Update(Part(projection, 0, outputs), a / inputs**0.5, b, torch.tensor(PROBE_SCALE))]
        return self._put(PROBE_PLACE, self._upload(updates))

    def _upload(self, updates: Updates) -> dict[int, Factors]:
        """Gives the factors of each site that these updates change, on the device."""
        packed = {site: own for site, (labels, _) in enumerate(self._sites) if (own := self._factors(labels, updates))}
        return dict(zip(packed, upload(list(packed.values()), self._kernels.device), strict=True))

    def _put(self, place: int, by_site: Mapping[int, Factors]) -> LoadedAdapter:
        entries = [by_site[site].entry if site in by_site else [0] * ENTRY_WORDS for site in range(len(self._sites))]
        self._tables[place, : len(entries)] = torch.tensor(entries)
        for site, factors in by_site.items():
            self._sites[site][1].factors[place] = factors
        self._taken.add(place)
        loaded = LoadedAdapter(place)
        weakref.finalize(loaded, _free, place, self._sites, self._taken).atexit = False
        return loaded

    def _factors(self, labels: LabelledWeight, updates: Updates) -> Factors | None:
        """Packs this shard of what an adapter does to one weight."""
        owners, rows, is_sliced = labels.data.long().T
        pieces = []
        for owner in owners.unique().tolist():
            projection = self._layout.projections[owner]
            inputs = self._shard.slice(projection.inputs) if is_sliced[0] else slice(None)
            for (_, first, count), a, b, scale in updates.get(projection.name, ()):
                [own] = torch.where((owners == owner) & (rows >= first) & (rows < first + count))
                if len(own):
                    pieces.append(labels.arranged(Piece(own, a[..., inputs], b[:, rows[own] - first].float() * scale)))
        if not pieces:
            return None
        return Factors.pack(pieces, len(pieces[0].rows if labels.head_rows else owners), self._kernels.dtype)


def _free(place: int, sites: list[tuple[LabelledWeight, Deltas]], taken: set[int]) -> None:
    for _, deltas in sites:
        deltas.factors.pop(place, None)
    taken.remove(place)


def _map_weights(change: Callable[[Weight, Any], Weight], node: T, twin: Any) -> T:
    """Copies a block, with each of its weights changed. `twin` has the same structure, and gives `change` its own."""
    own: Any = node
    if isinstance(own, Weight):
        own = change(own, twin)
    elif isinstance(own, tuple) and twin is not None:  # it lacks RoPE's tables
        items = [_map_weights(change, *pair) for pair in zip(own, twin, strict=True)]
        own = getattr(own, "_make", tuple)(items)
    elif is_dataclass(own) and not isinstance(own, type):
        names = [field.name for field in fields(own)]
        own = replace(own, **{name: _map_weights(change, getattr(own, name), getattr(twin, name)) for name in names})
    copy: T = own
    return copy
