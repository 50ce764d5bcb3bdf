"""Chooses the running sequence that must give way. `running` is always in order of arrival."""

from collections.abc import Iterable

from warmstate.cache.arena import CacheLayout
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.runtime.scheduling.sequence import Sequence

LARGE_GROUP_SHARE = 0.25  # of the running sequences; smaller groups are not worth the churn of preemption


def victim_for_memory(running: list[Sequence]) -> Sequence:
    """The youngest of the worst priority, taking a request's further sequences before anyone's only one.

    The oldest is spared whatever its priority, so that it always advances.
    """
    candidates = running[1:] or running
    return max(candidates, key=lambda seq: (seq.priority, seq.group.seats > 1, seq.arrival))


def spare_sequences(running: list[Sequence]) -> list[Sequence]:
    """All but the oldest sequence of the largest group, if that group is large. Others may take their seats."""
    largest = max((seq.group for seq in running), key=lambda group: group.seats, default=None)
    if largest is None or largest.seats <= LARGE_GROUP_SHARE * len(running):
        return []
    return [seq for seq in running if seq.group is largest][1:]


def enough_for(
    seq: Sequence, spares: list[Sequence], cache: LinearStatePrefixCache, spare_pages: int
) -> list[Sequence]:
    """The youngest of `spares`, as many as must leave for `seq` to fit, and at least one."""
    layout = cache.layout
    victims = []
    slots = layout.slots_per_sequence
    pages = layout.pages_for(len(seq.tokens)) + spare_pages
    for spare in reversed(spares):
        victims.append(spare)
        slots -= layout.slots_per_sequence
        pages -= len(spare.pages) - spare.prompt_length // layout.block_size  # its group shares the prompt's
        if cache.could_free(slots, pages):
            break
    return victims


def fits_beside(seq: Sequence, others: Iterable[Sequence], layout: CacheLayout) -> bool:
    """Whether memory could hold `seq` if only `others` ran. Pages that they share count once for each."""
    taken = sum(len(other.pages) + layout.pages_per_slot for other in others)
    return len(seq.tokens) + taken * layout.block_size <= layout.max_tokens
