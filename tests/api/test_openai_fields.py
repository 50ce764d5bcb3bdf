"""The fields and routes that the `openai` package's types describe."""

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, completion_create_params
from openai.types.completion_create_params import CompletionCreateParamsStreaming

from support.chat import NO_THINKING, TOOLS, say, words
from support.server import cached
from warmstate.api.dialects.foreign import UNSUPPORTED
from warmstate.api.dialects.openai_chat import ChatBody
from warmstate.api.dialects.openai_completions import CompletionBody

QUESTION = [say("user", "What is the weather in the harbour?")]
IGNORED = {"metadata", "safety_identifier", "service_tier", "store", "user", "verbosity"}
IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (CompletionCreateParamsStreaming, CompletionBody),
        (completion_create_params.CompletionCreateParamsStreaming, ChatBody),
    ],
)
def test_every_request_field_is_served_refused_or_known_to_be_harmless(theirs, ours):
    assert theirs.__annotations__.keys() - ours.model_fields.keys() - UNSUPPORTED.keys() <= IGNORED


def test_answers_fit_the_clients_types_which_it_does_not_check_itself(server):
    forced = {"tools": TOOLS, "tool_choice": {"function": {"name": "ping"}}, "max_tokens": 99, **NO_THINKING}
    chat = ChatCompletion.model_validate(server.chat(QUESTION, logprobs=True, top_logprobs=2, **forced), strict=True)
    assert chat.choices[0].message.tool_calls[0].function.name == "ping"
    assert Completion.model_validate(server.complete("a", logprobs=2), strict=True).usage.completion_tokens == 4
    assert Model.model_validate(server.http.get("/v1/models/tiny").json(), strict=True).id == "tiny"


def test_a_model_is_retrieved_by_a_name_that_may_hold_a_slash(server):
    assert [server.openai.models.retrieve("tiny")] == server.openai.models.list().data
    with pytest.raises(openai.NotFoundError, match="'someone/else' is not served"):
        server.openai.models.retrieve("someone/else")


def test_required_calls_keep_to_the_allowed_tools_and_the_prompt_keeps_all(server):
    request = {"tools": TOOLS, "n": 12, "temperature": 1, "seed": 1, "max_tokens": 1500, **NO_THINKING}
    answer = server.chat(QUESTION, tool_choice=allowed("required", "ping", "lookup"), **request)
    calls = [call for choice in answer["choices"] for call in choice["message"]["tool_calls"]]
    assert {call["function"]["name"] for call in calls} == {"ping", "lookup"}
    free = server.chat(QUESTION, tools=TOOLS, tool_choice=allowed("auto", "ping"), **NO_THINKING)
    assert free["choices"][0]["message"]["content"]
    assert answer["prompt_token_ids"] == free["prompt_token_ids"]
    assert answer["prompt_token_ids"] == server.post("/tokenize", messages=QUESTION, **request)["tokens"]


@pytest.mark.parametrize(
    "refusal", [say("assistant", None, refusal="No."), say("assistant", [{"type": "refusal", "refusal": "No."}])]
)
def test_a_refusal_in_the_history_is_what_the_assistant_said(server, refusal):
    given, plain = ([*QUESTION, reply, *QUESTION] for reply in (refusal, say("assistant", "No.")))
    assert server.post("/tokenize", messages=given) == server.post("/tokenize", messages=plain)


@pytest.mark.parametrize("mark", [None, {"mode": "explicit"}])
def test_a_marked_part_serves_the_very_next_question(server, mark):
    document = {"type": "text", "text": words(300), "prompt_cache_breakpoint": mark}
    first, second = (
        server.chat([say("user", [document, {"type": "text", "text": f"\n{n} {words(100)}"}])]) for n in "12"
    )
    assert cached(first) == 0
    assert cached(second) >= 288 if mark else cached(second) == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "'other', which is not in tools"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "no tools"),
        ({"tools": TOOLS, "tool_choice": allowed("often", "ping")}, "allowed_tools.mode"),
        ({"moderation": {"model": "any"}}, "moderation is not supported"),
        ({"messages": [*QUESTION, say("assistant", None, function_call={"name": "old"})]}, "function_call"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai.chat.completions.create(model="tiny", messages=QUESTION, max_tokens=1, extra_body=body)
