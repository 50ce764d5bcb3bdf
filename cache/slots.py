"""State slots. One holds a sequence's recurrent state for all linear layers."""

from warmstate.cache.arena import Arena

NO_SLOT = -1


class SingleBlockManager:
    """Slot ids `[0, num_slots)`, drawn from the arena.

    A *live* slot has an owner and one reference. A *checkpoint* has no owner, one reference while
    it is listed, and one for each pin. A slot with no reference is *free*.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._refs: dict[int, int] = {}
        self._owners: dict[int, object] = {}

    @property
    def num_slots(self) -> int:
        return self._arena.num_slabs

    @property
    def num_free(self) -> int:
        return self._arena.num_free

    @property
    def num_live(self) -> int:
        return len(self._owners)

    @property
    def num_checkpoints(self) -> int:
        return len(self._refs) - len(self._owners)

    def owner(self, slot: int) -> object | None:
        return self._owners.get(slot)

    def ref_count(self, slot: int) -> int:
        return self._refs.get(slot, 0)

    def allocate(self, owner: object) -> int:
        """Makes a free slot live. Its content is whatever the slab last held."""
        slot = self._arena.take()
        self._refs[slot] = 1
        self._owners[slot] = owner
        return slot

    def disown(self, slot: int) -> None:
        """Freezes a live slot where it lies. The owner's reference passes to the caller."""
        del self._owners[slot]

    def retain(self, slot: int) -> None:
        self._refs[slot] += 1

    def release(self, slot: int) -> None:
        self._refs[slot] -= 1
        if not self._refs[slot]:
            del self._refs[slot]
            self._owners.pop(slot, None)
            self._arena.give_back(slot)
