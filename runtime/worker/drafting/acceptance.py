"""Estimates how often drafts are right."""

from collections.abc import Sequence

DECAY = 0.97  # so about the last 30 guesses count
PRIOR_GUESSES = 3  # the weight of what was expected before any guess


class AcceptanceRate:
    def __init__(self) -> None:
        self._right = self._tried = 0.0

    def estimate(self, prior: float = 0.5) -> float:
        return (self._right + PRIOR_GUESSES * prior) / (self._tried + PRIOR_GUESSES)

    def record(self, is_right: bool) -> None:
        self._right = DECAY * self._right + is_right
        self._tried = DECAY * self._tried + 1


def score_guesses(guesses: Sequence[int], sampled: list[int]) -> list[bool]:
    """Says of each guess whether it was right, up to the first that was wrong."""
    outcomes = []
    for guess, token in zip(guesses, sampled, strict=False):
        outcomes.append(guess == token)
        if guess != token:
            break
    return outcomes
