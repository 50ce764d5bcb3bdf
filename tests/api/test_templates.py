"""Prompts against transformers' own rendering, on Qwen's real templates."""

import json

import pytest

from support.chat import TOOLS, call, say
from support.models import qwen_template
from warmstate.api.chat.template import ChatTemplate
from warmstate.api.schemas import ChatBody
from warmstate.cache.ops import SaveKind
from warmstate.runtime.synthetic import CHATML
from warmstate.runtime.tokenizer import Tokenizer

QWEN = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "qwen3"]
ARGUMENTS = {"city": "Å\nb", "days": 3, "place": {"coast": True}, "note": None}
AS_SENT = [
    say("developer", [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]),
    say("user", "Weather?"),
    say(
        "assistant", None, reasoning="Ask twice.", tool_calls=[call("weather", json.dumps(ARGUMENTS)), call("ping", "")]
    ),
    say("tool", [{"type": "text", "text": "rain"}], tool_call_id="call_1"),
    say("tool", "pong", tool_call_id="call_1"),
    say("assistant", "It rains.", reasoning_content="Now I know.", tool_calls=None),
    say("user", "And tomorrow?"),
]
AS_TEMPLATES_EXPECT = [
    say("system", "Be brief."),
    say("user", "Weather?"),
    say("assistant", "", reasoning_content="Ask twice.", tool_calls=[call("weather", ARGUMENTS), call("ping", {})]),
    say("tool", "rain"),
    say("tool", "pong"),
    say("assistant", "It rains.", reasoning_content="Now I know."),
    say("user", "And tomorrow?"),
]


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(model())


def render(tokenizer, source, messages, **fields):
    return ChatTemplate(tokenizer, source).render(ChatBody(messages=messages, **fields), 10**6)


@pytest.mark.parametrize("name", QWEN)
@pytest.mark.parametrize(
    "options", [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}]
)
@pytest.mark.parametrize("length", [2, 5, 7])
def test_prompts_equal_transformers_token_for_token(tokenizer, name, options, length):
    source = qwen_template(name)
    wanted = tokenizer.hf.apply_chat_template(
        AS_TEMPLATES_EXPECT[:length],
        TOOLS,
        chat_template=source,
        add_generation_prompt=True,
        return_dict=False,
        **options,
    )
    assert render(tokenizer, source, AS_SENT[:length], tools=TOOLS, chat_template_kwargs=options).token_ids == wanted


@pytest.mark.parametrize(
    ("name", "tool_format", "opens", "may_think"),
    [
        ("qwen3_5_think", "tags", True, True),
        ("qwen3_5_nothink", "tags", False, False),
        ("qwen3_8", "tags", True, True),
        ("qwen3", "json", False, True),
        ("qwen2_5", "json", False, False),
        (None, None, False, False),
    ],
)
def test_a_templates_habits_are_found_without_a_flag(tokenizer, name, tool_format, opens, may_think):
    source = qwen_template(name) if name else CHATML
    chat = render(tokenizer, source, AS_SENT[:2])
    assert (ChatTemplate(tokenizer, source).tool_format, chat.opens_thinking, chat.may_think) == (
        tool_format,
        opens,
        may_think,
    )


@pytest.mark.parametrize("name", QWEN)
def test_a_system_message_inside_a_tool_loop_keeps_the_prefix(tokenizer, name):
    def text(messages):
        return tokenizer.decode(render(tokenizer, qwen_template(name), messages, tools=TOOLS).token_ids)

    before, after = text(AS_SENT[:5]), text([*AS_SENT[:5], say("system", "A new rule.")])
    assert after.startswith(before[: before.index("pong")]) and "A new rule." in after


def test_save_points_come_from_rendering_and_not_from_known_tags(tokenizer):
    source = "{% for m in messages %}[{{ m.role }}] {{ m.content }};{% endfor %}[assistant] (hmm)"
    chat = render(tokenizer, source, AS_SENT[:2])
    assert {kind: tokenizer.decode(chat.token_ids[: at + 1]) for at, kind in chat.hints} == {
        SaveKind.SYSTEM: "[system] Be brief.;[user] ",
        SaveKind.TURN: "[system] Be brief.;[user] Weather?;[assistant] ",
    }


@pytest.mark.parametrize("effort", ["high", "max"])
def test_an_effort_that_the_template_lacks_becomes_the_next_one_up_or_its_highest(tokenizer, effort):
    chat = render(tokenizer, qwen_template("qwen3_8"), AS_SENT[:2], reasoning_effort=effort)
    assert "xhigh" in tokenizer.decode(chat.token_ids)
