"""Learns how likely each kind of position is to be come back to, and when.

Time is counted in admitted requests, and ages are binned by octave. A position is watched whether
or not it was saved, so what the policy declines or evicts still teaches it.
"""

import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from operator import mul, truediv

from warmstate.cache.hashing import PrefixKey
from warmstate.cache.ops import SaveKind, Traits

OCTAVES = 24
MAX_RETURNS = 4
REFIT_EVERY = 16
SURVIVAL = 0.75  # a hit an octave later counts for less: a burst may have emptied the cache by then
HALF_LIFE = 4096  # requests, after which what was learnt counts half

# Where learning starts: the chance of a hit in each octave of age. Equal chances in every octave
# rank by recency, so with no evidence this is LRU weighted by kind and size.
PRIOR_CHANCE = defaultdict(
    lambda: 0.05, {SaveKind.PREEMPTED: 0.5, SaveKind.BREAKPOINT: 0.2, SaveKind.PASSED: 0.002, SaveKind.STRIDE: 0.001}
)
PRIOR_WATCHES = 16  # how many watches the prior chance counts for
PRIOR_HITS = 2.0  # and how many hits the prior for a position's traits counts for


@dataclass(eq=False, slots=True)
class Watch:
    key: PrefixKey
    kind: SaveKind
    traits: Traits
    born: int
    octave: int = 0


class _Tally:
    """What became of the watches of one kind and traits, by octave."""

    def __init__(self) -> None:
        self.exposure = [0.0] * OCTAVES  # half a watch on entering an octave, half on leaving it
        self.hits = [0.0] * OCTAVES


class _Scales:
    """Hits seen over hits expected: by returns, and then what novelty explains of the rest."""

    def __init__(self, tallies: dict[Traits, _Tally], chances: list[float]) -> None:
        cells = [(traits, sum(t.hits), sum(map(mul, t.exposure, chances))) for traits, t in tallies.items()]
        # The prior is that what has come back will come back again.
        self._by_returns = {returns: [PRIOR_HITS * (1 + returns), PRIOR_HITS] for returns in range(MAX_RETURNS + 1)}
        self._by_novelty: defaultdict[tuple[bool, int], list[float]] = defaultdict(lambda: [PRIOR_HITS, PRIOR_HITS])
        for traits, hits, expected in cells:
            self._by_returns[traits.returns][0] += hits
            self._by_returns[traits.returns][1] += expected
        for traits, hits, expected in cells:
            for neighbour, share in ((-1, 0.5), (0, 1), (1, 0.5)):
                ratio = self._by_novelty[traits.returns > 0, traits.novelty + neighbour]
                ratio[0] += share * hits
                ratio[1] += share * expected * truediv(*self._by_returns[traits.returns])

    def of(self, traits: Traits) -> float:
        ratios = self._by_returns[traits.returns], self._by_novelty[traits.returns > 0, traits.novelty]
        return math.prod(hits / expected for hits, expected in ratios)


class ReuseModel:
    """Proportional hazards: each kind has a curve over age, which a position's traits scale."""

    def __init__(self) -> None:
        self.now = 0
        self._by_octave: list[OrderedDict[Watch, None]] = [OrderedDict() for _ in range(OCTAVES)]
        self._tallies = {kind: defaultdict[Traits, _Tally](_Tally) for kind in SaveKind}
        self._curves: dict[SaveKind, list[float]] = {}
        self._scales: dict[SaveKind, _Scales] = {}
        self._stale = set(SaveKind)
        self._refit()

    def open(self, key: PrefixKey, kind: SaveKind, traits: Traits) -> Watch:
        watch = Watch(key, kind, traits._replace(returns=min(traits.returns, MAX_RETURNS)), self.now)
        self._enter(watch)
        return watch

    def close(self, watch: Watch, hit: bool = False) -> None:
        del self._by_octave[watch.octave][watch]
        if hit:
            self._leave(watch).hits[watch.octave] += 1

    def tick(self) -> None:
        self.now += 1
        for octave, watches in enumerate(self._by_octave[:-1]):
            while watches and self.now - next(iter(watches)).born >= 2 << octave:
                watch, _ = watches.popitem(last=False)
                self._leave(watch)
                watch.octave += 1
                self._enter(watch)
        if self.now % HALF_LIFE == 0:
            for tally in (tally for tallies in self._tallies.values() for tally in tallies.values()):
                tally.exposure = [count / 2 for count in tally.exposure]
                tally.hits = [count / 2 for count in tally.hits]
        if self.now % REFIT_EVERY == 0:
            self._refit()

    def scale(self, watch: Watch) -> float:
        """How much likelier a hit is for this position than for others of its kind."""
        return self._scales[watch.kind].of(watch.traits)

    def hit_rate(self, kind: SaveKind, born: int) -> float:
        """Expected hits for each request's time that a position of this kind is kept from now on."""
        age = max(self.now - born, 1)
        octave = min(age.bit_length() - 1, OCTAVES - 2)
        start, end = self._curves[kind][octave : octave + 2]
        return start + (end - start) * min(age / (1 << octave) - 1, 1)

    def _tally(self, watch: Watch) -> _Tally:
        return self._tallies[watch.kind][Traits(watch.traits.returns, watch.traits.novelty)]

    def _enter(self, watch: Watch) -> None:
        self._by_octave[watch.octave][watch] = None
        self._tally(watch).exposure[watch.octave] += 0.5

    def _leave(self, watch: Watch) -> _Tally:
        self._stale.add(watch.kind)
        tally = self._tally(watch)
        tally.exposure[watch.octave] += 0.5
        return tally

    def _refit(self) -> None:
        for kind in self._stale:
            tallies = self._tallies[kind].values()
            hits = [sum(tally.hits[octave] for tally in tallies) for octave in range(OCTAVES)]
            exposure = [sum(tally.exposure[octave] for tally in tallies) for octave in range(OCTAVES)]
            # An octave with little evidence leans on the kind's record over all of them.
            overall = (sum(hits) + 1) / (sum(exposure) + 1 / PRIOR_CHANCE[kind])
            chances = [(h + overall * PRIOR_WATCHES) / (n + PRIOR_WATCHES) for h, n in zip(hits, exposure, strict=True)]
            self._curves[kind] = [_best_rate(chances, octave) for octave in range(OCTAVES)]
            self._scales[kind] = _Scales(self._tallies[kind], chances)
        self._stale.clear()


def _best_rate(chances: list[float], first: int) -> float:
    """Hits over time held, for the best age at which to give up: a reply may be slow but sure."""
    alive, hits, held, best = 1.0, 0.0, 0.0, 0.0
    for octave in range(first, OCTAVES):
        hits += alive * chances[octave]
        held += alive * (1 - chances[octave] / 2) * (1 << octave)
        alive *= (1 - chances[octave]) * SURVIVAL
        best = max(best, hits / held)
    return best
