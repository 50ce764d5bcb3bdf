"""Learns how likely each kind of position is to be come back to, and when.

Time is counted in admitted requests, and ages are binned by octave. A position is watched whether
or not it was saved, so what the policy declines or evicts still teaches it.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from warmstate.cache.hashing import PrefixKey
from warmstate.cache.ops import SaveKind

OCTAVES = 24
MAX_RETURNS = 4
REFIT_EVERY = 16
HALF_LIFE = 4096  # requests, after which what was learnt counts half

# Where learning starts: the chance of a hit in each octave of age. Equal chances in every octave
# rank by recency, so with no evidence this is LRU weighted by kind and size.
PRIOR_CHANCE = defaultdict(
    lambda: 0.05, {SaveKind.PREEMPTED: 0.5, SaveKind.BREAKPOINT: 0.2, SaveKind.PASSED: 0.002, SaveKind.STRIDE: 0.001}
)
PRIOR_WATCHES = 16  # how many watches the prior chance counts for
PRIOR_HITS = 4  # and how many hits the prior for returning conversations counts for


@dataclass(eq=False, slots=True)
class Watch:
    key: PrefixKey
    kind: SaveKind
    returns: int
    born: int
    octave: int = 0


class _Tally:
    """What became of the watches of one kind and count of returns, by octave."""

    def __init__(self) -> None:
        self.exposure = [0.0] * OCTAVES  # half a watch on entering an octave, half on leaving it
        self.hits = [0.0] * OCTAVES


class ReuseModel:
    """Proportional hazards: each kind has a curve over age, which a count of returns scales."""

    def __init__(self) -> None:
        self.now = 0
        self._by_octave: list[OrderedDict[Watch, None]] = [OrderedDict() for _ in range(OCTAVES)]
        self._tallies = {kind: [_Tally() for _ in range(MAX_RETURNS + 1)] for kind in SaveKind}
        self._curves: dict[SaveKind, list[float]] = {}
        self._scales: dict[SaveKind, list[float]] = {}
        self._stale = set(SaveKind)
        self._refit()

    def open(self, key: PrefixKey, kind: SaveKind, returns: int) -> Watch:
        watch = Watch(key, kind, min(returns, MAX_RETURNS), self.now)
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
            for tally in (tally for tallies in self._tallies.values() for tally in tallies):
                tally.exposure = [count / 2 for count in tally.exposure]
                tally.hits = [count / 2 for count in tally.hits]
        if self.now % REFIT_EVERY == 0:
            self._refit()

    def hit_rate(self, kind: SaveKind, returns: int, born: int) -> float:
        """Expected hits for each request's time that the position is kept from now on."""
        age = max(self.now - born, 1)
        octave = min(age.bit_length() - 1, OCTAVES - 2)
        start, end = self._curves[kind][octave : octave + 2]
        return self._scales[kind][returns] * (start + (end - start) * min(age / (1 << octave) - 1, 1))

    def _enter(self, watch: Watch) -> None:
        self._by_octave[watch.octave][watch] = None
        self._tallies[watch.kind][watch.returns].exposure[watch.octave] += 0.5

    def _leave(self, watch: Watch) -> _Tally:
        self._stale.add(watch.kind)
        tally = self._tallies[watch.kind][watch.returns]
        tally.exposure[watch.octave] += 0.5
        return tally

    def _refit(self) -> None:
        for kind in self._stale:
            tallies = self._tallies[kind]
            hits = map(sum, zip(*(tally.hits for tally in tallies), strict=True))
            exposure = map(sum, zip(*(tally.exposure for tally in tallies), strict=True))
            prior = PRIOR_CHANCE[kind] * PRIOR_WATCHES
            chances = [(h + prior) / (n + PRIOR_WATCHES) for h, n in zip(hits, exposure, strict=True)]
            self._curves[kind] = [_best_rate(chances, octave) for octave in range(OCTAVES)]
            self._scales[kind] = [_scale(tally, chances, returns) for returns, tally in enumerate(tallies)]
        self._stale.clear()


def _scale(tally: _Tally, chances: list[float], returns: int) -> float:
    """Hits seen over hits expected. The prior is that what has come back will come back again."""
    expected = sum(n * chance for n, chance in zip(tally.exposure, chances, strict=True))
    return (sum(tally.hits) + PRIOR_HITS * (1 + returns / 2)) / (expected + PRIOR_HITS)


def _best_rate(chances: list[float], first: int) -> float:
    """Hits over time held, for the best age at which to give up: a reply may be slow but sure."""
    alive, hits, held, best = 1.0, 0.0, 0.0, 0.0
    for octave in range(first, OCTAVES):
        hits += alive * chances[octave]
        held += alive * (1 - chances[octave] / 2) * (1 << octave)
        alive *= 1 - chances[octave]
        best = max(best, hits / held)
    return best
