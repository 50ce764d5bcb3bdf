"""Equal units of memory, carved from the arena's slabs and shared by reference count."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from warmstate.cache.arena import Arena


class SlabPool:
    """Hands out the ids of KV pages, or of state slots.

    A unit lives while a sequence *uses* it or the cache *keeps* it. The two are counted apart because
    only what is merely kept can be won back by eviction. A slab goes back with its last unit.
    """

    def __init__(self, arena: Arena, units_per_slab: int) -> None:
        self._arena = arena
        self._per_slab = units_per_slab
        self._users: dict[int, int] = {}
        self._kept: set[int] = set()
        self._holes: OrderedDict[int, list[int]] = OrderedDict()  # the free units of partly filled slabs
        self._used_in_slab: Counter[int] = Counter()
        self.num_holes = 0
        self.num_allocated = 0

    @property
    def num_free(self) -> int:
        return self.num_holes + self._arena.num_free * self._per_slab

    @property
    def num_used(self) -> int:
        return len(self._users)

    @property
    def num_used_slabs(self) -> int:
        """How many slabs eviction cannot free. One unit in use holds a whole slab."""
        return len(self._used_in_slab)

    def is_used(self, unit: int) -> bool:
        return unit in self._users

    def ref_count(self, unit: int) -> int:
        """How many use the unit, plus one if it is kept."""
        users = self._users.get(unit, 0)
        return users + 1 if unit in self._kept else users

    def allocate(self) -> int:
        """Returns a unit with one user. Holes are filled first, to leave whole slabs for the other pool."""
        if not self._holes:
            self._open_slab()
        slab, holes = next(iter(self._holes.items()))
        unit = holes.pop()
        if not holes:
            del self._holes[slab]
        self.num_holes -= 1
        self.num_allocated += 1
        self.retain([unit])
        return unit

    def retain(self, units: Iterable[int]) -> None:
        for unit in units:
            users = self._users.get(unit, 0)
            self._users[unit] = users + 1
            if not users:
                self._used_in_slab[unit // self._per_slab] += 1

    def release(self, units: Iterable[int]) -> None:
        for unit in units:
            self._users[unit] -= 1
            if self._users[unit]:
                continue
            del self._users[unit]
            slab = unit // self._per_slab
            self._used_in_slab[slab] -= 1
            if not self._used_in_slab[slab]:
                del self._used_in_slab[slab]
            if unit not in self._kept:
                self._free(unit)

    def keep(self, unit: int) -> None:
        self._kept.add(unit)

    def drop(self, unit: int) -> None:
        self._kept.remove(unit)
        if unit not in self._users:
            self._free(unit)

    def _open_slab(self) -> None:
        slab = self._arena.take()
        first = slab * self._per_slab
        self._holes[slab] = list(reversed(range(first, first + self._per_slab)))
        self.num_holes += self._per_slab

    def _free(self, unit: int) -> None:
        slab = unit // self._per_slab
        holes = self._holes.setdefault(slab, [])
        holes.append(unit)
        self.num_holes += 1
        self.num_allocated -= 1
        if len(holes) == self._per_slab:
            del self._holes[slab]
            self.num_holes -= self._per_slab
            self._arena.give_back(slab)
