"""Shares one step's prefill among the prompts that want it."""

from fractions import Fraction

from warmstate.runtime.scheduling.pacing import Pacer
from warmstate.runtime.scheduling.sequence import Sequence

OLDEST_SHARE = Fraction(1, 4)  # of every step, for the oldest running prompt


class PrefillBudget:
    """Counts in fractions of a step, because a token deep in a prompt takes more of one than an early token.

    A share is kept back for `oldest`, which must be granted its chunk whatever else is.
    """

    def __init__(self, pacer: Pacer, decodes: int, oldest: Sequence | None) -> None:
        self._pacer = pacer
        self._decodes = decodes
        self._room = pacer.max_tokens - decodes
        self._oldest = oldest
        self._reserved = Fraction(0)
        if oldest:
            whole = self._whole_step(oldest)
            share = max(1, int(OLDEST_SHARE * whole))
            self._reserved = Fraction(min(oldest.tokens_to_schedule, share), whole)
        self._left = 1 - self._reserved

    @property
    def is_owed(self) -> bool:
        """Whether the oldest prompt has yet to get its chunk."""
        return self._reserved > 0

    @property
    def is_spent(self) -> bool:
        """Whether nothing is left but the oldest prompt's share."""
        return self._left * self._room < 1

    def grant(self, seq: Sequence) -> int:
        """The most tokens that the sequence may have now."""
        share = self._left + self._reserved if seq is self._oldest else self._left
        return max(1, int(share * self._whole_step(seq)))

    def spend(self, seq: Sequence, tokens: int) -> None:
        """Charges for a chunk. Call it before the chunk is scheduled, while the sequence is at its start."""
        took_all = tokens == self.grant(seq)
        if seq is self._oldest:
            self._left += self._reserved
            self._reserved = Fraction(0)
        self._left -= Fraction(tokens, self._whole_step(seq))
        if took_all:
            self._left = Fraction(0)  # what rounding leaves is not worth admitting a request for

    def _whole_step(self, seq: Sequence) -> int:
        return self._pacer.chunk_tokens(self._decodes, seq.num_scheduled)
