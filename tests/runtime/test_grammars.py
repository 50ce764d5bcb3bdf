"""Which replies a grammar lets through, token by token."""

import itertools
import json

import pytest

from support.chat import NOTE, WEATHER, tagged
from warmstate.runtime.errors import RequestError
from warmstate.runtime.grammars.spec import GrammarSpec, OutputFormat, ToolSchema, Vocabulary
from warmstate.runtime.grammars.writer import check_compiled, compile_grammar, load_tokenizer, write_grammar
from warmstate.runtime.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def grammar(model):
    ours, theirs = Tokenizer(model()), load_tokenizer(Vocabulary(model(), 1000, frozenset({2})))

    def make(*arguments, **fields):
        spec = GrammarSpec(*arguments, **fields)
        compiled = compile_grammar(write_grammar(spec, theirs), theirs)
        check_compiled(compiled, spec)

        def accepts(reply):
            matcher = compiled.deep_copy()
            return matcher.consume_tokens(ours.encode(reply, 9999).ids) and matcher.is_accepting()

        return accepts

    return make


def in_json(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def one(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


@pytest.mark.parametrize(("tool_format", "write"), [("tags", tagged), ("json", in_json)])
def test_parameters_come_in_any_order_once_each_with_the_required_ones(grammar, tool_format, write):
    accepts = grammar(tools=(ToolSchema("f", WEATHER),), tool_format=tool_format)
    place = {"coast": True} if tool_format == "json" else '{"coast": true}'
    values = {"city": "Oslo", "days": 3, "place": place, "unit": "C"}
    for count in range(5):
        for keys in itertools.permutations(values, count):
            assert accepts(write("f", **{key: values[key] for key in keys})) == ({"city", "days", "place"} <= set(keys))
    assert not accepts(write("f", **values | {"days": 10}))
    assert not accepts(write("f", **values | {"other": 1}))
    assert not accepts(write("f", **values | {"again": "C"}).replace("again", "unit"))


@pytest.mark.parametrize(("tool_format", "write"), [("tags", tagged), ("json", in_json)])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#/$defs/a", "$defs": {"a": one({"type": "integer"})}}, {"v": 1}, {"v": "x"}),
        ({"type": "object", "oneOf": [one({"const": "a"}), NOTE]}, {"body": "b", "title": "t"}, {"v": "b"}),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "x"}),
        (one({"type": "string", "pattern": "^[a-c]+/\\d$"}), {"v": "ab/1"}, {"v": "ab/12"}),
        (one({"type": "string", "pattern": "b"}), {"v": "abc"}, {"v": "ac"}),
        (one({"type": "string", "format": "date"}), {"v": "2024-02-29"}, {"v": "2024-02-30"}),
        (one({"type": "integer", "nullable": True}), {"v": None}, {"v": "x"}),
        (one({"type": "string", "maxLength": 3, "pattern": "^(?!_)"}), {"v": "_a"}, {"v": "abcd"}),
        (
            {"properties": {f"k{i}": {"type": "integer"} for i in range(99)}, "required": ["k98"]},
            {"k98": 1, "k80": 2},
            {},
        ),
    ],
)
def test_a_schema_is_enforced_in_the_models_own_format(grammar, tool_format, write, schema, good, bad):
    accepts = grammar(tools=(ToolSchema("f", schema),), tool_format=tool_format)
    assert accepts(write("f", **good)) and not accepts(write("f", **bad))


def test_a_schema_that_tags_cannot_express_is_enforced_as_json(grammar):
    accepts = grammar(tools=(ToolSchema("f", one({"type": "string", "format": "ipv4"})),), tool_format="tags")
    assert accepts(in_json("f", v="127.0.0.1")) and not accepts(in_json("f", v="x"))


@pytest.mark.parametrize("strict", [False, True])
def test_a_value_may_hold_its_closing_tag(grammar, strict):
    accepts = grammar(tools=(ToolSchema("f", NOTE, strict),), tool_format="tags")
    assert accepts(tagged("f", title="", body='<job>\n  <parameter name="a">3</parameter>\n</job>'))
    assert accepts(tagged("f", title="a\n<parameter=body>\nb", body="c")) is not strict


def test_a_free_reply_may_say_anything_but_a_wrong_call_to_a_strict_tool(grammar):
    tools = ToolSchema("f", one({"type": "integer"}), True), ToolSchema("loose", None)
    accepts = grammar(tools=tools, tool_format="tags", allows_text=True)
    assert accepts("") and accepts("Use <function=f> here.")
    assert accepts(f"First\n\n{tagged('f', v=1)}\n{tagged('loose', any='thing')}\nlast")
    for lead in ("", "So:\n"):
        right, wrong = (lead + tagged("f", v=v) for v in (1, "x"))
        assert accepts(right) and accepts(right.replace("<tool_call>\n", ""))
        assert not accepts(wrong) and not accepts(wrong.replace("<tool_call>\n", ""))


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "string", "maxLength": 2, "pattern": "(?=a)"}, "pattern", "b", "abc"),
        ({"type": "string", "format": "path"}, "format", "b", 1),
        ({"type": "array", "maxItems": 2, "uniqueItems": True}, "uniqueItems", [1, 1], [1, 2, 3]),
        ({"additionalProperties": {"type": "null"}, "propertyNames": {}}, "propertyNames", {"a": None}, {"a": 1}),
        (
            {"type": "object", "patternProperties": {"(?!a)": {}}, "additionalProperties": False},
            "patternP",
            {"b": 1},
            1,
        ),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_dropped_alone_or_refused_by_name(grammar, schema, keyword, good, bad):
    accepts = grammar(OutputFormat("json", one(schema), "response_format"))
    assert accepts(json.dumps({"v": good})) and not accepts(json.dumps({"v": bad}))
    with pytest.raises(RequestError, match=f"keyword '{keyword}"):
        grammar(OutputFormat("json", one(schema), "response_format", strict=True))
    with pytest.raises(RequestError, match=f"keyword '{keyword}"):
        grammar(tools=(ToolSchema("f", one(schema), strict=True),), tool_format="tags")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", r"a/\d"),
        ("choice", ["a/1", 'b"']),
        ("grammar", 'root ::= "a/" digit\ndigit ::= [0-9]'),
        ("grammar", 'start: "a/" /[0-9]/'),
    ],
)
def test_the_other_formats(grammar, kind, value):
    accepts = grammar(OutputFormat(kind, value, "structured_outputs"), after_thinking=True)
    assert accepts("a/1") and accepts("\n\na/1") and not accepts("a/x")
