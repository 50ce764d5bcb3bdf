"""Whether fetching a checkpoint is quicker than computing it, by this rank's own measurements."""

from typing import NamedTuple

from warmstate.cache.arena import CacheLayout
from warmstate.cache.events import Tier

FIRST_GUESSES = {Tier.HOST: 5e9, Tier.DISK: 1e9, Tier.PEER: 1e9}  # bytes a second
MEMORY = 0.7  # what earlier moves still count for after one more
DOUBT = 0.9  # a tier that is passed over looks quicker next time, or one slow move would shut it out


class Price(NamedTuple):
    """The time of a fetch, in the prompt tokens that could be computed meanwhile."""

    state: float = 0
    per_token: float = 0

    def of(self, kv_tokens: int) -> float:
        return self.state + self.per_token * kv_tokens


class Speeds:
    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self._seconds = {tier: 1 / speed for tier, speed in FIRST_GUESSES.items()}
        self._bytes = dict.fromkeys(FIRST_GUESSES, 1.0)  # so the first move outweighs the guess
        self.seconds_per_token = 0.0  # of prefill; until it is known, every fetch is taken to pay

    def record(self, tier: Tier, num_bytes: int, seconds: float) -> None:
        self._seconds[tier] = MEMORY * self._seconds[tier] + seconds
        self._bytes[tier] = MEMORY * self._bytes[tier] + num_bytes

    def pass_over(self, tier: Tier) -> None:
        self._seconds[tier] *= DOUBT

    def price(self, tier: Tier) -> Price:
        if not self.seconds_per_token:
            return Price()
        per_byte = self._seconds[tier] / self._bytes[tier] / self.seconds_per_token
        return Price(per_byte * self._layout.state_bytes, per_byte * self._layout.kv_bytes_per_token)

    def prices(self) -> dict[Tier, Price]:
        return {tier: self.price(tier) for tier in FIRST_GUESSES}
