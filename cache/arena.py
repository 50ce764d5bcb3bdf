"""One memory budget, cut into equal slabs. A slab is either a state slot or a run of KV pages."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class CacheLayout:
    """The geometry that the scheduler's ids and the worker's tensors agree on.

    Slot `s` is slab `s`; page `p` starts at byte `p * page_bytes`. A slab is a whole number of
    pages, so both have a uniform stride.
    """

    budget_bytes: int
    state_bytes: int  # 0 for a model with no linear layers
    kv_bytes_per_token: int
    block_size: int

    @cached_property
    def page_bytes(self) -> int:
        return self.block_size * self.kv_bytes_per_token

    @cached_property
    def pages_per_slab(self) -> int:
        return max(1, -(-self.state_bytes // self.page_bytes))

    @cached_property
    def slab_bytes(self) -> int:
        return self.pages_per_slab * self.page_bytes

    @cached_property
    def num_slabs(self) -> int:
        return self.budget_bytes // self.slab_bytes

    @cached_property
    def has_state(self) -> bool:
        return self.state_bytes > 0

    @property
    def max_tokens(self) -> int:
        """The longest sequence that can always run alone: the oldest request must advance."""
        return max(0, self.num_slabs * self.pages_per_slab - self._spare_pages) * self.block_size

    @property
    def min_budget_bytes(self) -> int:
        return (self._spare_pages + self.pages_per_slab) * self.page_bytes

    @property
    def _spare_pages(self) -> int:
        """Besides its KV a sequence holds a live slot, a pinned source, and a page to copy from."""
        return 2 * self.has_state * self.pages_per_slab + 1

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class Arena:
    """The free slabs."""

    def __init__(self, num_slabs: int) -> None:
        self.num_slabs = num_slabs
        self._free = list(reversed(range(num_slabs)))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        return self._free.pop()

    def give_back(self, slab: int) -> None:
        self._free.append(slab)
