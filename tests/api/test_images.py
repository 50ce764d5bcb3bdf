"""Images over HTTP, through the router to two ranks."""

import contextlib
import json
import shutil

import pytest
import torch
from playwright.sync_api import expect

from support.adapters import write_adapter
from support.chat import say, words
from support.images import (
    SHOOT,
    asking,
    base64_of,
    image_block,
    image_part,
    noise,
    oracle_error,
    saved,
    text_part,
    tool_round,
    url_of,
)
from support.models import retrained, without_fla
from support.mortal import MortalServer
from support.server import GREEDY, KEY, cached
from support.tower import END, PAD, START

SAMPLING = {"temperature": 0, "ignore_eos": True, "logit_bias": {str(PAD): -100}, "enable_thinking": False}


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """The folders of an adapter, and of the model with it merged in."""
    from transformers import AutoModelForImageTextToText

    with without_fla():
        whole = AutoModelForImageTextToText.from_pretrained(model("vision"), dtype=torch.float32)
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), whole, target_modules=["q_proj", "down_proj"])
    adapter.merged.save_pretrained(merged := tmp_path_factory.mktemp("merged"))
    shutil.copy(model("vision") / "preprocessor_config.json", merged)
    return adapter.folder, merged


@pytest.fixture(scope="module")
def server(model, tuned, tmp_path_factory):
    flags = "-dp", 2, "--max-model-len", 8192, "--max-body-size", "32MiB", "--lora-modules", f"tuned={tuned[0]}"
    flags += "--enable-weight-updates", "--updates-dir", tmp_path_factory.mktemp("copies")
    with MortalServer(tmp_path_factory.mktemp("cues"), model("vision"), *flags) as server:
        yield server
    assert not any("Traceback" in line for line in server.log), "".join(server.log)


def tower_runs(server):
    return server.stats()["total"]["tower_runs"]


def error_of(folder, answer, seeds):
    [choice] = answer["choices"]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    return oracle_error(folder, answer["prompt_token_ids"], seeds, choice["token_ids"], logprobs)


def test_the_dialects_share_one_prompt_and_count_its_image(model, server):
    image, question, before = noise(100), words(40), tower_runs(server)
    chat = server.chat(asking(image, question), logprobs=True, **SAMPLING)
    count, text = chat["usage"]["prompt_tokens"], chat["choices"][0]["message"]["content"]
    assert chat["prompt_token_ids"].count(PAD) == 40 and error_of(model("vision"), chat, [100]) < 2e-3
    assert server.post("/tokenize", messages=asking(image, question), **SAMPLING)["tokens"] == chat["prompt_token_ids"]

    blocks = [say("user", [image_block(image), text_part(question)])]
    assert server.post("/v1/messages/count_tokens", messages=blocks, **SAMPLING)["input_tokens"] == count
    message = server.post("/v1/messages", messages=blocks, max_tokens=4, **SAMPLING)
    assert message["usage"]["cache_read_input_tokens"] >= count - 16 and message["content"][0]["text"] == text

    webp = f"data:image/webp;base64,{base64_of(saved(image, 'WEBP', lossless=True))}"
    parts = [{"type": "input_image", "image_url": webp}, {"type": "input_text", "text": question}]
    response = server.post("/v1/responses", input=[say("user", parts)], max_output_tokens=4, **SAMPLING)
    assert response["usage"]["input_tokens"] == count and response["output"][0]["content"][0]["text"] == text
    later = server.post("/v1/responses", input="And?", previous_response_id=response["id"], max_output_tokens=1)
    assert later["usage"]["input_tokens_details"]["cached_tokens"] > 60 and tower_runs(server) == before + 1


def test_an_image_and_an_adapter_go_together_in_every_dialect(model, tuned, server):
    image, question, fields = noise(101), "What is it?", SAMPLING | {"model": "tuned"}
    base = server.chat(asking(image, question), logprobs=True, **SAMPLING)
    chat = server.chat(asking(image, question), logprobs=True, **fields)
    assert (chat["model"], cached(chat), chat["prompt_token_ids"]) == ("tuned", 0, base["prompt_token_ids"])
    assert error_of(tuned[1], chat, [101]) < 2e-3 < error_of(model("vision"), chat, [101])
    text, reusable = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"] - 16
    assert text != base["choices"][0]["message"]["content"]

    blocks = [say("user", [image_block(image), text_part(question)])]
    message = server.post("/v1/messages", messages=blocks, max_tokens=4, **fields)
    assert message["usage"]["cache_read_input_tokens"] >= reusable and message["content"][0]["text"] == text

    parts = [{"type": "input_image", "image_url": url_of(image)}, {"type": "input_text", "text": question}]
    response = server.post("/v1/responses", input=[say("user", parts)], max_output_tokens=4, **fields)
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= reusable
    assert response["output"][0]["content"][0]["text"] == text


def test_the_router_and_match_tell_images_apart(server):
    question = words(600)
    ranks = {seed: server.chat(asking(noise(seed), question))["rank"] for seed in range(200, 206)}
    assert set(ranks.values()) == {"0", "1"}
    for seed, rank in ranks.items():
        again = server.chat(asking(noise(seed), question))
        assert again["rank"] == rank and cached(again) > 600
    for seed, hits in (200, 1), (206, 0):
        match = server.post("/v1/cache/match", messages=asking(noise(seed), question))
        assert sum(rank["cached_tokens"] > 0 for rank in match["ranks"]) == hits


def test_an_agent_that_carries_its_screenshots_in_user_messages_pays_for_each_once(model, server):
    messages, before, previous = [say("user", "Book a table.")], tower_runs(server), 0
    for turn in range(20):
        carrier = say("user", [text_part("Attached media from tool result:"), image_part(noise(turn))])
        messages += [*tool_round(text_part(words(turn % 5))), carrier]
        answer = server.chat(messages, tools=[SHOOT], logprobs=True, **SAMPLING | {"enable_thinking": True})
        assert cached(answer) >= previous - 16
        previous = answer["usage"]["prompt_tokens"]
    assert tower_runs(server) == before + 20 and error_of(model("vision"), answer, range(20)) < 2e-3


def test_images_may_fill_a_body_up_to_the_flags_limit(server):
    def status(count):
        heavy = [image_part(saved(noise(300)) + bytes(3 << 20))] * count  # 4 MiB each, in base64
        return server.http.post("/v1/chat/completions", json={"messages": [say("user", heavy)], "max_tokens": 1})

    assert status(5).is_success
    assert status(8).status_code == 413
    no_image = server.http.post(
        "/tokenize", json={"messages": asking(noise(0)), "documents": [{"url": "a" * (17 << 20)}]}
    )
    assert no_image.status_code == 413 and "16MiB" in no_image.text
    refused = server.http.post("/v1/messages", json={"messages": [say("user", [image_block(b"text")])]})
    assert refused.status_code == 400 and "image 1" in refused.json()["error"]["message"]


def test_a_reply_that_a_pause_keeps_has_its_image_seen_by_the_new_tower(model, server, tmp_path):
    newer, messages = retrained(model("vision"), tmp_path / "newer"), asking(noise(500), words(40))
    prompt = server.chat(messages, **SAMPLING)["prompt_token_ids"]  # so the image lies inside the next hit
    body = GREEDY | SAMPLING | {"messages": messages, "max_tokens": 150, "logprobs": True, "stream": True}
    body["logit_bias"] = dict.fromkeys(map(str, (PAD, START, END)), -100)  # the oracle would take these for an image
    with contextlib.ExitStack() as stack:
        with server.crawling():
            response = stack.enter_context(server.http.stream("POST", "/v1/chat/completions", json=body))
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            chunks = (chunk for chunk in chunks if chunk["choices"][0].get("token_ids"))
            first = next(chunks)
            server.post("/pause?mode=keep&clear_cache=false")
        server.post("/update_weights_from_disk", model_path=str(newer), weight_version="newer")
        server.post("/resume")
        chunks = [first, *chunks]
    server.post("/update_weights_from_disk", model_path=str(model("vision")))
    ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    late = [chunk["choices"][0]["logprobs"]["content"] for chunk in chunks if chunk["weight_version"] == "newer"]
    logprobs = [token["logprob"] for tokens in late for token in tokens]
    assert 0 < (kept := len(ids) - len(logprobs)) < len(ids)
    assert oracle_error(newer, prompt + ids[:kept], [500], ids[kept:], logprobs) < 2e-3


PASTE = """(box, data) => {
  const clipboardData = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  clipboardData.items.add(new File([bytes], "shot.png", { type: "image/png" }));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def test_the_chat_page_sends_a_pasted_image(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"max_tokens": 2}))
        page.goto(server.url)
        page.locator("#key").fill(KEY)
        page.locator("#key").press("Enter")
        box = page.get_by_label("Message")
        box.fill("What is it?")
        for seed in 400, 401:
            box.evaluate(PASTE, base64_of(noise(seed)))
            expect(page.locator("#pasted img")).to_have_count(seed - 399)
        page.locator("#pasted button").first.click()
        with page.expect_request("**/completions") as sent:
            box.press("Enter")
        [message] = sent.value.post_data_json["messages"]
        assert message["content"] == [image_part(url_of(noise(401))), text_part("What is it?")]
        expect(page.locator("article small")).to_contain_text("generated")
        assert page.locator("article img").evaluate("image => image.naturalWidth") == 256
        expect(page.locator("#pasted img")).to_have_count(0)
