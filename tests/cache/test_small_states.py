"""A state that is smaller than a page shares a slab with others, and is saved more often."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fleet import fresh
from support.rig import Rig
from warmstate.cache.arena import SLOT_ALIGNMENT, CacheLayout
from warmstate.cache.planner import stride_tokens

KIB = 1024


def rig_of(pages, **options):
    return Rig(slabs=pages, pages_per_slab=1, slots_per_slab=4, **options)


@pytest.mark.parametrize(("state", "slot"), [(40, 48), (60, 64), (96, 96), (97, 192), (19_000, 19_008)])
def test_a_slot_is_the_smallest_even_part_of_a_slab_that_holds_a_state(state, slot):
    assert CacheLayout(1 << 30, state * KIB, 12 * KIB, 16).slot_bytes == slot * KIB


@given(st.integers(0, 1 << 16), st.integers(1, 1 << 12), st.integers(1, 64))
def test_slots_and_pages_tile_a_slab(state, kv, block_size):
    layout = CacheLayout(1 << 20, state, kv, block_size)
    assert layout.slot_bytes >= state
    assert layout.slots_per_slab * layout.slot_bytes == layout.slab_bytes == layout.pages_per_slab * layout.page_bytes
    assert layout.slots_per_slab == 1 or (layout.pages_per_slab == 1 and layout.slot_bytes % SLOT_ALIGNMENT == 0)


@pytest.mark.parametrize(("state", "stride"), [(0, 2048), (60, 512), (19_000, 2048), (36_864, 3072)])
def test_only_a_light_state_has_a_short_stride(state, stride):
    assert stride_tokens(CacheLayout(1 << 30, state * KIB, 12 * KIB, 16)) == stride


def test_checkpoints_share_slabs():
    """Sixteen prompts of a page each fit in 24 pages. With a page for each state, they would need 32."""
    rig, prompts = rig_of(24, policy="lru"), [fresh(5) for _ in range(16)]
    assert [rig.run(prompt) for prompt in prompts * 2] == [0] * 16 + [4] * 16
    assert rig.scheduler.report()["state_bytes"] == 4 * rig.layout.page_bytes
    rig.check_books()


def test_a_long_prompt_can_be_resumed_near_any_edit():
    rig, prompt = rig_of(1024, chunk=512), fresh(1800)
    rig.run(prompt)
    assert [rig.run(prompt[:at] + fresh(1)) for at in (1700, 1100, 600)] == [1536, 1024, 512]


def test_the_longest_request_wins_back_every_slab_of_slots():
    rig = rig_of(24)
    for _ in range(40):
        rig.run(fresh(5))
    rig.run(fresh(rig.layout.max_tokens - 3), 3)
    assert rig.scheduler.report()["preemptions"] == 0
    rig.check_books()


def test_adaptive_prices_a_state_by_its_slot():
    """Without its KV a checkpoint weighs a quarter of a page, so it is worth five times one that frees a page too."""
    rig, prompt = rig_of(24), fresh(5)
    rig.run(prompt)
    policy, checkpoint = rig.cache.policy, rig.cache.checkpoints.get(rig.hashed(prompt).key(4).hash)
    record = policy._records.get(checkpoint.key.hash)
    assert policy._value(record, 4, is_leaf=False) == pytest.approx(5 * policy._value(record, 4, is_leaf=True))
