"""The prefill that a rank has yet to do, summed up so that the router can tell who would wait for what."""

from collections.abc import Mapping
from typing import NamedTuple


class Band(NamedTuple):
    """Prompts of one priority whose tokens left lie in one octave. Bands sort in the order of service."""

    priority: int
    octave: int

    @classmethod
    def of(cls, priority: int, tokens: int) -> "Band":
        return cls(priority, tokens.bit_length())


Backlog = Mapping[Band, int]  # the tokens left in each band
