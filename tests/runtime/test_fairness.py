"""Who goes first, and that nobody holds up the rest or starves. Everything is counted in steps."""

import sys

import pytest

from support.fleet import fresh
from support.rig import Rig
from warmstate.cache.ops import SaveKind
from warmstate.runtime.scheduling.admission import MAX_PASSES

PROMPTLY = 6  # steps: two in flight, and a few of one's own


def steps_to_first_token(rig, request_id, limit=PROMPTLY, each_step=lambda: None):
    return rig.steps_until(lambda: rig.tokens[request_id], limit, each_step)


def advance(rig, steps):
    for _ in range(steps):
        rig.advance()


def finish(rig):
    rig.drain()
    rig.check_books()
    assert all(rig.tokens[request_id] == rig.expected(request_id) for request_id in rig.requests)


def running(rig):
    return [seq.request.id for seq in rig.scheduler.running]


# The budget


def test_a_short_request_and_a_hit_go_ahead_of_a_long_cold_prompt():
    rig, cached = Rig(slabs=512), fresh(1000)
    rig.run(cached)
    long = rig.add(fresh(3000))
    advance(rig, 3)
    short, hit = rig.add(fresh(5)), rig.add(cached)
    assert steps_to_first_token(rig, short) + steps_to_first_token(rig, hit) <= PROMPTLY
    assert not rig.tokens[long]
    finish(rig)


def test_the_oldest_prompt_keeps_a_quarter_of_each_step():
    rig = Rig(slabs=512)
    rig.add(fresh(1000), priority=9)
    rig.schedule()
    rig.add(fresh(500))
    assert [(row.start, row.num_tokens) for row in rig.schedule().rows] == [(0, 48), (64, 16)]


def test_equally_long_prompts_finish_one_after_the_other():
    rig = Rig(slabs=512)
    first, _ = rig.add(fresh(640)), rig.add(fresh(640))
    assert steps_to_first_token(rig, first, 12) == 10


@pytest.mark.parametrize("flood_priority", [0, -1])
@pytest.mark.parametrize("has_started", [False, True])
def test_a_long_prompt_finishes_under_an_endless_flood(flood_priority, has_started):
    rig = Rig(slabs=512, seqs=32, chunk=40)
    long = rig.add(fresh(1000))
    advance(rig, has_started)
    steps_to_first_token(rig, long, 4 * 1000 // 40 + MAX_PASSES, lambda: rig.flood(priority=flood_priority))
    assert len(rig.last) > 500
    finish(rig)


# Priority


def test_seats_go_by_priority_then_by_tokens_left_then_by_age():
    rig = Rig(slabs=256, seqs=1)
    ids = [rig.add(fresh(length), priority=p) for length, p in ((5, 1), (90, 0), (9, 0), (9, 0), (200, -1))]
    finish(rig)
    assert list(rig.last) == [ids[i] for i in (4, 2, 3, 1, 0)]


def test_the_budget_goes_to_a_better_priority_before_a_shorter_prompt():
    rig = Rig(slabs=256)
    short, urgent = rig.add(fresh(5)), rig.add(fresh(300), priority=-1)
    advance(rig, 3)
    assert running(rig) == [urgent] and not rig.tokens[short]


def test_the_oldest_request_is_passed_only_so_often():
    rig = Rig(slabs=256, seqs=1)
    humble = rig.add(fresh(5), priority=1)
    for _ in range(3 * MAX_PASSES):
        rig.add(fresh(5))
    finish(rig)
    assert list(rig.last).index(humble) == MAX_PASSES


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0, 0), 2), ((0, 1, 0), 1), ((5, 1, 0), 1)])
def test_pressure_preempts_the_youngest_of_the_worst_priority_but_never_the_oldest(priorities, victim):
    rig = Rig(slabs=12, policy="sparse")
    ids = [rig.add(fresh(3), 80, priority=priority) for priority in priorities]
    rig.steps_until(lambda: rig.scheduler.report()["preemptions"], 80)
    assert [seq.request.id for seq in rig.scheduler.waiting] == [ids[victim]]
    finish(rig)


# A large n


@pytest.mark.parametrize("options", [{"slabs": 512}, {"slabs": 40, "seqs": 64}], ids=["seats", "memory"])
@pytest.mark.parametrize("length", [5, 100])
def test_a_large_group_gives_way_to_a_newcomer(options, length):
    rig = Rig(**options)
    rig.add_group(40, fresh(21), 60)
    advance(rig, 10)
    assert rig.scheduler.waiting and not any(map(rig.has_ended, rig.requests))
    steps_to_first_token(rig, rig.add(fresh(length)), 2 * PROMPTLY)
    finish(rig)


def test_a_large_group_alone_has_every_seat_and_computes_its_prompt_once():
    rig = Rig(slabs=512)
    rig.add_group(20, fresh(201), 10)
    advance(rig, 9)
    assert len(rig.scheduler.running) == 8 and not rig.scheduler.is_full
    finish(rig)
    assert (rig.worker.tokens_run, rig.scheduler.report()["preemptions"]) == (200 + 20 * 10, 0)


def test_a_large_group_waits_its_turn_as_one_long_prompt():
    rig = Rig(slabs=512, chunk=16)
    rig.add_group(500, fresh(3))
    advance(rig, 3)
    steps_to_first_token(rig, rig.add(fresh(11)))


def test_two_large_groups_come_to_share_the_seats():
    rig = Rig(slabs=512)
    rig.add_group(20, fresh(5), 60)
    advance(rig, 5)
    second = rig.add_group(20, fresh(5), 60)
    advance(rig, 30)
    assert len(set(running(rig)) & set(second)) == 4 and rig.scheduler.report()["preemptions"] == 4
    finish(rig)


def test_a_large_group_keeps_its_seats_against_a_worse_priority():
    rig = Rig(slabs=512)
    rig.add_group(8, fresh(5), 30)
    advance(rig, 5)
    rig.add(fresh(5), priority=1)
    finish(rig)
    assert rig.scheduler.report()["preemptions"] == 0


# Waiting for a prefix, or for memory


def test_those_who_wait_for_a_shared_prefix_let_others_by():
    rig, shared = Rig(slabs=1024), fresh(2000)
    for _ in range(200):
        rig.add(shared + fresh(3))
    advance(rig, 3)
    steps_to_first_token(rig, rig.add(fresh(30)))


def test_a_prompt_is_as_urgent_as_those_who_wait_for_its_prefix():
    rig, system = Rig(slabs=1024), fresh(200)
    rig.add(fresh(3000))
    rig.schedule()
    rig.add(system + fresh(1000), priority=-1, hints=((200, SaveKind.SYSTEM),))
    rig.schedule()
    rig.add(fresh(900), priority=-2)
    urgent = rig.add(system + fresh(5), priority=-3)
    steps_to_first_token(rig, urgent, 200 // 48 + PROMPTLY)
    assert rig.last[urgent].cached_tokens == 200


def crowded():
    """A stream holds memory for a long time, and a large request does not fit beside it."""
    rig = Rig(slabs=40)
    stream = rig.add(fresh(300), 150)
    steps_to_first_token(rig, stream, 10)
    return rig, stream, rig.add(fresh(400))


def test_a_request_that_lacks_memory_holds_nobody_up_while_older_ones_have_it():
    rig, stream, large = crowded()
    for _ in range(2 * MAX_PASSES):
        steps_to_first_token(rig, rig.add(fresh(5)))
    assert not rig.has_ended(stream) and large not in running(rig)
    finish(rig)


def test_a_request_that_lacks_memory_does_not_starve():
    rig = Rig(slabs=40)
    rig.flood(9)
    advance(rig, 3)
    large = rig.add(fresh(rig.layout.max_tokens - 1))
    steps_to_first_token(rig, large, 120, lambda: rig.flood(9))
    finish(rig)


def test_a_hit_that_lacks_memory_lets_a_prompt_with_more_to_compute_by():
    rig, cached = Rig(slabs=40, host_slabs=200), fresh(401)
    rig.run(cached)
    steps_to_first_token(rig, rig.add(fresh(300), 100), 20)
    hit = rig.add(cached)
    steps_to_first_token(rig, rig.add(fresh(20)))
    assert not rig.tokens[hit]
    finish(rig)


def test_a_worse_priority_does_not_take_the_memory_that_a_better_one_waits_for():
    rig = Rig(slabs=40)
    steps_to_first_token(rig, rig.add(fresh(300), 20, priority=1), 10)
    urgent, humble = rig.add(fresh(400)), rig.add(fresh(5), priority=1)
    rig.steps_until(lambda: urgent in running(rig), 30)
    assert not rig.tokens[humble]


# Work for each step


def calls_made(action):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("options", [{"slabs": 512}, {"slabs": 12}], ids=["seats", "memory"])
@pytest.mark.parametrize("as_a_group", [False, True])
def test_a_step_and_its_report_cost_the_same_however_long_the_queue(options, as_a_group):
    def cost(queued):
        rig = Rig(**options)
        for n in [queued] if as_a_group else [1] * queued:
            rig.add_group(n, fresh(21), 5)
        return calls_made(lambda: [(rig.advance(), rig.scheduler.backlog) for _ in range(20)])

    assert cost(3000) < 1.2 * cost(300)


def test_a_queued_group_holds_and_hashes_its_prompt_once():
    def cost(length):
        rig, prompt = Rig(slabs=1024), fresh(length)
        rig.add_group(1, prompt)
        calls = calls_made(lambda: rig.add_group(500, prompt)) - calls_made(lambda: rig.add_group(1, prompt))
        assert len({id(seq.tokens) for seq in rig.scheduler.waiting}) == 3
        return calls

    assert cost(4000) < 1.2 * cost(40)
