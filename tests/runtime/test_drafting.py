"""The n-gram index, and the planner on a made-up clock."""

import random
from array import array

import pytest

from warmstate.runtime.worker.drafting.ngrams import MAX_MATCH, NgramIndex
from warmstate.runtime.worker.drafting.planner import DraftPlanner, Offer


def guess(ids, count=3):
    index = NgramIndex(array("i", ids), 2, 8)
    match = index.find()
    return match and (match.length, index.continuation(match, count))


def test_the_longest_match_wins_over_the_latest():
    assert guess([1, 2, 3, 4, 50, 51, 52, 9, 3, 4, 60, 1, 2, 3, 4]) == (4, [50, 51, 52])


def test_a_run_that_reaches_the_end_repeats():
    assert guess([9, 1, 2, 1, 2], count=5) == (2, [1, 2, 1, 2, 1])


@pytest.mark.parametrize("ids", [[0], [0, 0], [1, 2, 3, 2], list(range(5000))])
def test_less_than_the_shortest_ngram_is_no_match(ids):
    assert guess(ids) is None


def test_a_copy_is_followed_past_an_edit_a_repeated_line_and_the_tables_growth():
    rng, line = random.Random(0), list(range(12))
    text = [*rng.choices(range(100, 50_000), k=200), *line, 7, *rng.choices(range(100, 50_000), k=200), *line, 8]
    copy = [*text[:100], 99, *text[101:]]
    ids = array("i", text)
    index, missed = NgramIndex(ids, 2, 8), []
    for position, token in enumerate(copy):
        match = index.find()
        if not match or index.continuation(match, 1) != [token]:
            missed.append(position)
        ids.append(token)
    assert (missed, match.length) == ([0, 1, 100, 101, 102], MAX_MATCH)


def efficiency(planner, rows, rate, seconds_of, head_seconds=0.0, steps=600, jitter=0.05):
    """The planner's tokens a second over those of the best fixed number of drafts a row, with a noisy clock."""
    rng, chances = random.Random(0), [rate ** (depth + 1) for depth in range(7)]

    def outcome(counts):
        tokens = rows + sum(sum(chances[:count]) for count in counts)
        return tokens, seconds_of(rows + sum(counts)) + head_seconds * max(counts)

    outcomes = []
    for _ in range(steps):
        counts = planner.plan([Offer(chances, needs_head=bool(head_seconds))] * rows)
        noise = rng.uniform(1 - jitter, 1 + jitter) * (3 if rng.random() < 0.02 else 1)
        tokens, seconds = outcome(counts)
        planner.record_outcome(rows, sum(counts), tokens, noise * seconds)
        planner.record_model(rows, sum(counts), noise * seconds_of(rows + sum(counts)))
        if max(counts):
            planner.record_head(rows, head_seconds)
        outcomes.append((tokens, seconds))
    tokens, seconds = map(sum, zip(*outcomes, strict=True))
    fixed = [outcome([count] * rows) for count in range(8) if rows * (1 + count) <= 256]
    return tokens / seconds / max(tokens / seconds for tokens, seconds in fixed)


MACHINES = {
    "bound by memory": lambda tokens: 1 + tokens / 400,
    "bound by memory up to four tokens": lambda tokens: max(1, tokens / 4),
    "bound by compute": lambda tokens: tokens,
    "experts": lambda tokens: tokens**0.6,
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize("rate", [0.01, 0.5, 0.8, 0.97])
@pytest.mark.parametrize("head_seconds", [0, 0.2])
def test_the_planner_comes_close_to_the_best_fixed_number_of_drafts(machine, rows, rate, head_seconds):
    assert efficiency(DraftPlanner(256), rows, rate, MACHINES[machine], head_seconds, steps=300) > 0.93


def test_the_planner_follows_a_change_of_costs():
    planner = DraftPlanner(256)
    for machine in ("bound by compute", "bound by memory", "bound by compute"):
        assert efficiency(planner, 1, 0.8, MACHINES[machine]) > 0.85


def test_one_slow_step_without_drafts_does_not_make_drafts_seem_to_pay():
    planner = DraftPlanner(256)
    planner.record_model(8, 0, 1.4 * 8)
    assert efficiency(planner, 8, 0.8, MACHINES["bound by compute"], steps=60) > 0.95


def test_a_very_noisy_clock_does_not_make_drafts_lose_much():
    assert efficiency(DraftPlanner(256), 8, 0.8, MACHINES["bound by compute"], 2, jitter=0.3) > 0.96


def test_one_slow_step_does_not_make_drafts_look_cheap():
    planner, offers = DraftPlanner(32), [Offer([0.8, 0.64], needs_head=False)] * 8
    drafted = 0
    for step in range(30):
        drafts = sum(planner.plan(offers))
        seconds = 0.005 * (8 + drafts) * (5 if step == 0 else 1)  # every token costs the same, so no draft pays
        planner.record_outcome(8, drafts, round(8 + 0.7 * drafts), seconds)
        planner.record_model(8, drafts, seconds)
        drafted += drafts
    assert drafted <= 16


@pytest.mark.parametrize("swing", [1.2, 1.5])
def test_a_machine_whose_speed_swings_does_not_make_drafts_look_cheap(swing):
    planner, offers = DraftPlanner(32), [Offer([0.8, 0.64], needs_head=False)] * 8
    drafted = 0
    for step in range(200):
        drafts = sum(planner.plan(offers))
        seconds = (8 + 0.85 * drafts) * (swing if step // 10 % 2 else 1)  # drafts just fail to pay
        planner.record_outcome(8, drafts, round(8 + 0.8 * drafts), seconds)
        planner.record_model(8, drafts, seconds)
        drafted += drafts
    assert drafted <= 16  # one try for every row, and the probes
