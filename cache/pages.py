"""KV pages, shared by reference count and carved from the arena's slabs."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from warmstate.cache.arena import Arena


class PagePool:
    """A page lives while a sequence *uses* it or the prefix tree *keeps* it.

    The two are counted apart because only what is merely kept can be won back by eviction.
    """

    def __init__(self, arena: Arena, pages_per_slab: int) -> None:
        self._arena = arena
        self._per_slab = pages_per_slab
        self._users: dict[int, int] = {}
        self._kept: set[int] = set()
        self._holes: OrderedDict[int, list[int]] = OrderedDict()  # free pages of partly filled slabs
        self._used_in_slab: Counter[int] = Counter()
        self._num_holes = 0
        self.num_allocated = 0

    @property
    def num_free(self) -> int:
        return self._num_holes + self._arena.num_free * self._per_slab

    @property
    def num_used(self) -> int:
        return len(self._users)

    @property
    def num_used_slabs(self) -> int:
        """Slabs that eviction cannot free: one page in use holds a whole slab."""
        return len(self._used_in_slab)

    def allocate(self) -> int:
        """A page with one user. Holes are filled first, to leave whole slabs for states."""
        if not self._holes:
            slab = self._arena.take()
            self._holes[slab] = list(reversed(range(slab * self._per_slab, (slab + 1) * self._per_slab)))
            self._num_holes += self._per_slab
        slab, holes = next(iter(self._holes.items()))
        page = holes.pop()
        if not holes:
            del self._holes[slab]
        self._num_holes -= 1
        self.num_allocated += 1
        self.retain([page])
        return page

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] = users = self._users.get(page, 0) + 1
            if users == 1:
                self._used_in_slab[page // self._per_slab] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            slab = page // self._per_slab
            self._used_in_slab[slab] -= 1
            if not self._used_in_slab[slab]:
                del self._used_in_slab[slab]
            if page not in self._kept:
                self._free(page)

    def keep(self, page: int) -> None:
        self._kept.add(page)

    def drop(self, page: int) -> None:
        self._kept.remove(page)
        if page not in self._users:
            self._free(page)

    def _free(self, page: int) -> None:
        slab = page // self._per_slab
        holes = self._holes.setdefault(slab, [])
        holes.append(page)
        self._num_holes += 1
        self.num_allocated -= 1
        if len(holes) == self._per_slab:
            del self._holes[slab]
            self._num_holes -= self._per_slab
            self._arena.give_back(slab)
