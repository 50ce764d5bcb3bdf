"""Finds the cause of a failed step: each of its sequences computes its row again in a step of its own, a trial."""

import itertools

from warmstate.runtime.scheduling.sequence import Sequence
from warmstate.runtime.step import Row


class Suspects:
    """Hands out the trials. They alternate with ordinary steps, so that neither kind holds up the other."""

    def __init__(self) -> None:
        self.is_trial_due = False
        self._trial_numbers = itertools.count(1)

    def accuse(self, seq: Sequence, row: Row) -> None:
        """Makes a sequence run alone until it is past this row, which was in a step that failed."""
        seq.suspect_until = max(seq.suspect_until, row.start + row.num_tokens)

    def pick(self, running: list[Sequence]) -> Sequence | None:
        """Takes the suspect that has gone longest without a trial."""
        candidates = [seq for seq in running if seq.is_suspect and seq.is_prefilling]
        suspect = min(candidates, key=lambda seq: seq.last_trial, default=None)
        if suspect:
            suspect.last_trial = next(self._trial_numbers)
        return suspect
