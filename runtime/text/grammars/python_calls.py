"""Writes the grammar of Python-style tool calls, with their parameters in any order.

A value may be JSON or a Python literal, but a dict with a schema is JSON, as the models' templates print it.
The quotes in a string must be escaped, so the parser has nothing to guess.
"""

import contextlib
import json
from typing import TYPE_CHECKING, Any

from warmstate.runtime.protocol.values import Json
from warmstate.runtime.text.conversation import CUSTOM_INPUT, GrammarSpec, ToolSchema
from warmstate.runtime.text.grammars.parameters import (
    InexpressibleError,
    Shape,
    ToolRules,
    allowed_literals,
    among_text,
    forced,
    other_than,
    string_conditions,
)
from warmstate.runtime.text.grammars.rules import Rules, choice, literal, tag_expression
from warmstate.runtime.text.replies.arguments import to_python
from warmstate.runtime.text.replies.python_calls import NAME

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_DEPTH = 2  # of the lists whose items may be spelt as in Python; deeper ones are JSON

_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_CHARACTER = r"""([^'\\]|\\[\\'"nrt])"""  # of a string in single quotes
_STRING = rf"""/'{_CHARACTER}*'/ | /"([^"\\]|\\[\\'"nrt]|\\u[0-9a-fA-F]{{4}})*"/"""
_SCALAR = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?|[Tt]rue|[Ff]alse|None|null/"
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"


def write_call_list(rules: Rules, spec: GrammarSpec, tokenizer: "LLTokenizer") -> str:
    """[f(a=1), g()], in one block or in several."""
    opening, closing = (tag_expression(tag, tokenizer) for tag in spec.reply_format.call)
    call = _any_call(rules, spec)
    if spec.allows_text:
        return among_text(rules, spec, opening, f'"[" {call} (", " {call})* "]" {closing}')
    separator = choice(['", "', f'"]" {closing} {opening} "["'])
    return f'{opening} "[" {forced(call, separator, spec)} "]" {closing}'


def write_call_lines(rules: Rules, spec: GrammarSpec, tokenizer: "LLTokenizer") -> str:
    """A call on each line of a block."""
    opening, closing = (tag_expression(tag, tokenizer) for tag in spec.reply_format.call)
    call, separator = _any_call(rules, spec), literal("\n")
    if spec.allows_text:
        return among_text(rules, spec, opening, f"{call} ({separator} {call})* {closing}")
    return f"{opening} {forced(call, separator, spec)} {closing}"


def _any_call(rules: Rules, spec: GrammarSpec) -> str:
    """A call that Python's syntax cannot express is JSON, which the parser reads too."""
    string, scalar = rules.terminal(_STRING), rules.terminal(_SCALAR)

    def any_value(value: str) -> str:
        member = f'{string} ": " {value}'
        return f'{string} | {scalar} | "[" ({value} (", " {value})*)? "]" | "{{" ({member} (", " {member})*)? "}}"'

    anything = rules.recursive(any_value)
    calls = [_PythonRules(rules, tool, anything) for tool in spec.tools]
    return rules.rule(choice([call.python() or call.json() for call in calls]))


class _PythonRules(ToolRules):
    """Writes the rules for a call to one tool, as in Python. `anything` is the rule for a value of any type."""

    def __init__(self, rules: Rules, tool: ToolSchema, anything: str) -> None:
        super().__init__(rules, tool)
        self._anything = anything

    def python(self) -> str | None:
        """From the name to the closing parenthesis. None if this style cannot express the schema."""
        try:
            shapes = [Shape({}, [], True)] if self._tool.parameters is None else self._objects()
            if not all(map(NAME.fullmatch, [self._tool.name, *(key for shape in shapes for key in shape.properties)])):
                raise InexpressibleError
            arguments = choice([self._arguments(shape) for shape in shapes])
        except InexpressibleError:
            return None
        return self._rules.rule(f'{literal(f"{self._tool.name}(")} {arguments} ")"')

    def _arguments(self, shape: Shape) -> str:
        if self._lark:
            return f"{literal(f'{CUSTOM_INPUT}=')} {self._lark.in_python()}"
        items = {key: f"{literal(f'{key}=')} {self._value(schema, 0)}" for key, schema in shape.properties.items()}
        others = []
        if shape.others is not False:
            key = self._rules.terminal(f'{other_than(_OTHER_KEY, list(items))} "="')
            others = [f"{key} {self._value(shape.others, 0)}"]
        return self._any_order(shape, items, others, ", ")

    def _value(self, schema: Any, depth: int) -> str:
        with contextlib.suppress(InexpressibleError):
            found = [spelling for plain in self._alternatives(schema) for spelling in self._spellings(plain, depth)]
            if found:
                return self._rules.rule(choice(found))
        return self._json_value(schema)

    def _spellings(self, plain: Json, depth: int) -> list[str]:
        """The ways to write a value of a schema that is no union."""
        if not plain:
            return [self._anything]
        if "const" in plain or "enum" in plain:
            return self._constants(allowed_literals(plain))
        kind = plain.get("type")
        if kind == "array" and depth < MAX_DEPTH and _is_simple_list(plain):
            return [self._list(plain, depth)]
        spellings = [self._json_value(plain)]
        if plain.keys() == {"type"}:
            spellings += _WORDS.get(str(kind), [])
        with contextlib.suppress(InexpressibleError):
            if kind == "string" and "allOf" not in plain:
                spellings.append(self._single_quoted(plain))
        return spellings

    def _constants(self, values: list[Any]) -> list[str]:
        texts = {text: None for value in values for text in (json.dumps(value, ensure_ascii=False), to_python(value))}
        return [self._rules.terminal(choice([literal(text) for text in texts]))] if texts else []

    def _list(self, plain: Json, depth: int) -> str:
        item = self._value(plain.get("items", {}), depth + 1)
        fewest, most = plain.get("minItems", 0), plain.get("maxItems")
        more = "" if most == 1 else f'(", " {item}){{{max(fewest - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _single_quoted(self, plain: Json) -> str:
        conditions = string_conditions(plain)
        if "pattern" in plain or "format" in plain:  # these are about the value, which equals a text with no escapes
            text = " & ".join([*conditions, r"/[^'\\]*/"])
        else:
            text = f"/{_CHARACTER}{{{plain.get('minLength', 0)},{plain.get('maxLength', '')}}}/"
        quote = literal("'")
        return self._rules.terminal(f"{quote} ({text}) {quote}")


def _is_simple_list(plain: Json) -> bool:
    fewest, most = plain.get("minItems", 0), plain.get("maxItems", 1 << 16)
    is_counted = type(fewest) is int and type(most) is int and 0 <= fewest <= most and most > 0
    has_one_kind = isinstance(plain.get("items", {}), dict)
    return is_counted and has_one_kind and plain.keys() <= {"type", "items", "minItems", "maxItems"}
