import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat import SCHEMAS
from warmstate.api.chat.parser import ReplyParser


def tagged(name="weather", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(chunks, opens=False, may_think=True, tools=SCHEMAS, only=False):
    parser = ReplyParser(opens, may_think, tools, only)
    parts = [parser.feed(chunk, last=i == len(chunks) - 1) for i, chunk in enumerate(chunks)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=ping>", "</function>", "<parameter=city>"),
    *("</parameter>", "<", "</", "<tool", "\n", " ", "\n\n", "text", "é", "{", '{"name": "ping"}'),
    tagged(city="a</tool_call>b", days=2),
    '<tool_call>\n{"name": "lookup", "arguments": {"code": "abc"}}\n</tool_call>',
]


@settings(max_examples=1500)
@given(
    reply=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    cuts=st.lists(st.integers(0, 300), max_size=12).map(sorted),
    opens=st.booleans(),
    tools=st.sampled_from([SCHEMAS, SCHEMAS, None]),
)
def test_any_chunking_adds_up_to_the_unstreamed_reply(reply, cuts, opens, tools):
    whole = parse([reply], opens, tools=tools)
    assert parse([reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], opens, tools=tools) == whole
    assert parse([*reply, ""], opens, tools=tools) == whole


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        ("  plain text \n", ("", "  plain text \n", [])),
        ("<think>\nso\n</think>\n\nyes", ("so", "yes", [])),
        ("not <think> here", ("", "not <think> here", [])),
        (f"<think>maybe {tagged('ping')}</think>no", (f"maybe {tagged('ping')}", "no", [])),
        (f"Looking.\n\n{tagged('ping')}\n{tagged(days=2)}", ("", "Looking.", [("ping", {}), ("weather", {"days": 2})])),
        ('<tool_call>{"name": "x", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", [("x", {"a": 1})])),
        ("a <tool_call>\n<function=weather>\n<param", ("", "a <tool_call>\n<function=weather>\n<param", [])),
        (f"<tool_call>oops</tool_call>{tagged('ping')}", ("", "<tool_call>oops</tool_call>", [("ping", {})])),
    ],
)
def test_replies(reply, wanted):
    assert parse([reply]) == wanted


def test_a_call_outside_the_allowed_tools_stays_text():
    reply = tagged(days=2) + tagged("ping")
    assert parse([reply], tools={"ping": {}}, only=True) == ("", tagged(days=2), [("ping", {})])


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("city", "007", "007"),
        ("city", "12", "12"),
        ("city", " two\nlines\n", " two\nlines\n"),
        ("city", "a</function></tool_call>", "a</function></tool_call>"),
        ("days", "3", 3),
        ("days", "soon", "soon"),
        ("days", "NaN", "NaN"),
        ("unit", "1", "1"),
        ("note", "None", None),
        ("note", "12", "12"),
        ("place", '{"coast": true}', {"coast": True}),
        ("unlisted", "True", True),
    ],
)
def test_raw_values_are_typed_by_the_tools_schema(key, raw, value):
    assert parse([tagged(**{key: raw})])[2] == [("weather", {key: value})]
