"""What changes between an agent's requests without changing their meaning costs no prefix."""

from itertools import pairwise

from support import claude_code


def test_claude_codes_requests_resume_within_two_blocks_of_ideal(scripted):
    session = claude_code.replay(scripted)
    assert session.calls[-1] == ("Fetch", {"url": "page", "depth": "2"}), "a deferred tool's schema types its call"
    turns = scripted.turns()
    assert len(turns) == 9 and all(turn["ideal"] - turn["reused"] <= 32 for turn in turns[1:])
    for before, after in pairwise(turns):
        if after is not turns[3] and after is not turns[6]:  # within a tool loop, nothing is computed twice
            assert after["reused"] == len(before["prompt"]) + len(before["reply"]) - 1
    assert turns[6]["reused"] >= len(turns[0]["prompt"]) - 150, "a new session shares all but its own request"
