"""Drafts put several tokens in one step's output, and change nothing that a client gets."""

import json
import os
import signal

import pytest
from playwright.sync_api import expect

from support.chat import NO_THINKING, WEATHER, say
from support.drafting import DraftingServer
from support.models import token_ids
from support.monitoring import scrape
from support.server import GREEDY, KEY, Server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = GREEDY | {"prompt": token_ids(40), "max_tokens": 60}
QUESTION = GREEDY | {"messages": [say("user", "What is the weather?")], "max_tokens": 60}
SAMPLED = {"temperature": 0.7, "seed": 3}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": WEATHER}}
CASES = {
    "schema": (CHAT, QUESTION | NO_THINKING | {"response_format": SCHEMA, "ignore_eos": False, "max_tokens": 200}),
    "thinking_budget": (CHAT, QUESTION | {"thinking_token_budget": 13}),
    "penalties": (COMPLETIONS, PROMPT | {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.3}),
    "logprobs": (COMPLETIONS, PROMPT | {"logprobs": 3}),
    "chat_logprobs": (CHAT, QUESTION | SAMPLED | {"logprobs": True, "top_logprobs": 2, "n": 2}),
}


@pytest.fixture(scope="module")
def drafting(model):
    with DraftingServer(model("mtp"), "-dp", 2) as server:
        yield server
    assert not any("Traceback" in line for line in server.log), "".join(server.log)


@pytest.fixture(scope="module")
def plain(model):
    with Server(model("mtp"), "--speculative-config", '{"method": "none"}') as server:
        yield server
        assert drafts(server) == {"proposed": 0, "accepted": 0}


def drafts(server):
    return server.stats()["total"]["drafts"]


def answer(server, route, body):
    """The choices and the usage, without what depends on the cache."""
    response = server.post(route, **body)
    del response["usage"]["prompt_tokens_details"]
    return response["choices"], response["usage"]


def stream(server, body, on_first=lambda rank: None):
    """A streamed completion's text and its number of tokens. `on_first` is called once it has begun."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": False}
    chunks = []
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            chunks.append(json.loads(line.removeprefix("data: ")))
            if len(chunks) == 1:
                on_first(int(response.headers["x-warmstate-rank"]))
    usage = chunks.pop()["usage"]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), usage["completion_tokens"]


def total_of(metrics, name):
    return sum(value for key, value in metrics.items() if key[0] == name)


@pytest.mark.parametrize("name", CASES)
def test_a_reply_is_the_same_with_drafts(drafting, plain, name):
    before = drafts(drafting)
    assert answer(drafting, *CASES[name]) == answer(plain, *CASES[name])
    assert drafts(drafting)["accepted"] > before["accepted"]


def test_tokens_past_a_stop_string_are_neither_sent_nor_counted(drafting, plain):
    text = plain.complete(**PROMPT)["choices"][0]["text"]
    before, counted = scrape(drafting), 0
    for start in range(10, 70, 5):  # so that stops fall on every token of a step
        body = PROMPT | {"stop": text[start : start + 6]}
        [choice], usage = wanted = answer(plain, COMPLETIONS, body)
        assert choice["finish_reason"] == "stop"
        assert answer(drafting, COMPLETIONS, body) == wanted
        assert stream(drafting, body) == (choice["text"], usage["completion_tokens"])
        counted += 2 * usage["completion_tokens"]
    assert total_of(scrape(drafting), "generated_tokens_total") - total_of(before, "generated_tokens_total") == counted


def test_stats_metrics_and_the_dashboard_count_drafts(drafting, browser):
    drafting.complete(**PROMPT)
    drafting.await_idle()
    counts, metrics = drafts(drafting), scrape(drafting)
    assert 0 < counts["accepted"] < counts["proposed"]
    assert total_of(metrics, "draft_tokens_total") == counts["proposed"]
    assert total_of(metrics, "draft_accepted_tokens_total") == counts["accepted"]
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{drafting.url}/dashboard")
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button").click()
        expect(page.get_by_text(f"{counts['accepted']:,} of {counts['proposed']:,} tokens")).to_be_visible()


def test_a_stream_goes_on_with_the_same_text_when_its_rank_dies(drafting, plain):
    body = PROMPT | SAMPLED | {"max_tokens": 1000, "frequency_penalty": 0.5}
    before, survivors = drafting.stats()["ranks"], []

    def kill(rank):
        os.kill(before[rank]["worker_pid"], signal.SIGKILL)
        survivors.append(1 - rank)

    assert stream(drafting, body, kill) == stream(plain, body)
    [survivor] = survivors
    after = drafting.http.get(f"/v1/cache/stats/{survivor}").json()
    assert after["prompt_tokens"] - before[survivor]["prompt_tokens"] > len(body["prompt"]), "it did not take over"
    assert after["drafts"]["accepted"] > before[survivor]["drafts"]["accepted"]
