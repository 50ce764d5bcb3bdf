"""Which hosts a reset has reached, for ranks that are away or that move to another host."""

import asyncio
from types import SimpleNamespace

import pytest

from warmstate.actors.peer import LostError
from warmstate.actors.resets import Resets
from warmstate.actors.subscription import UnavailableError


class Rank:
    """Stands in for a replica. Its resets return `outcome`, or raise it."""

    def __init__(self, number, node, outcome=None):
        self.number, self.placement, self.outcome = number, SimpleNamespace(node=node), outcome
        self.info = SimpleNamespace(capacity=SimpleNamespace(has_disk_cache=True))
        self.resets = 0

    async def call(self, method):
        self.resets += 1
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


def resets_at_start(resets, rank):
    asyncio.run(resets.catch_up(rank))
    return rank.resets


@pytest.mark.parametrize(("outcome", "cause"), [("I/O error", "I/O error"), (LostError("died"), "rank 0 died")])
def test_any_rank_that_starts_on_a_host_where_the_reset_failed_repeats_it_once(outcome, cause):
    resets = Resets(has_disk=True)
    with pytest.raises(UnavailableError, match=cause):
        asyncio.run(resets.reset([Rank(0, "a", outcome), Rank(1, "a"), Rank(2, "b")]))
    assert resets_at_start(resets, Rank(0, "b")) == 0
    assert resets_at_start(resets, Rank(2, "a", "I/O error")) == 1
    assert resets_at_start(resets, Rank(2, "a")) == 1
    assert resets_at_start(resets, Rank(1, "a")) == 0


def test_a_rank_that_is_away_fails_a_reset_only_if_no_other_reaches_its_disk():
    resets, ranks = Resets(has_disk=True), [Rank(0, "a"), Rank(1, "a"), Rank(2, "b")]
    assert [resets_at_start(resets, rank) for rank in ranks] == [0, 0, 0]
    asyncio.run(resets.reset(ranks[1:]))
    assert resets_at_start(resets, Rank(0, "a")) == 0
    with pytest.raises(UnavailableError, match="rank 2 is restarting"):
        asyncio.run(resets.reset(ranks[:2]))
    assert resets_at_start(resets, Rank(2, "b")) == 1


def test_without_a_disk_a_lost_rank_leaves_nothing_behind():
    ranks = [Rank(0, "a", LostError("died")), Rank(1, "a")]
    asyncio.run(Resets(has_disk=False).reset(ranks))
    assert [rank.resets for rank in ranks] == [1, 1]
