"""Writes the grammar of arguments whose values stand bare between tags, and get their types from the schema."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from warmstate.runtime.protocol.values import Json
from warmstate.runtime.text.conversation import CUSTOM_INPUT, ToolSchema
from warmstate.runtime.text.grammars.lark_inputs import LarkInput
from warmstate.runtime.text.grammars.parameters import (
    STRING_KEYWORDS,
    InexpressibleError,
    Shape,
    ToolRules,
    allowed_literals,
    other_than,
    stated_type,
    string_conditions,
)
from warmstate.runtime.text.grammars.rules import Rules, choice, literal
from warmstate.runtime.text.grammars.schemas import JSON_TYPES, literals, type_of

# A number, and any lines after it: otherwise the lexer would carry on with a string where the number ends.
_NUMBER = r"/\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*(\n(?s:.*))?/"
# Text that the parser reads as each type, if the parameter may have that type.
_READ_AS = {
    "array": r"/\s*[\[(](?s:.*)/",
    "object": r"/\s*\(*\{(?s:.*)/",
    "number": _NUMBER,
    "integer": _NUMBER,
    "boolean": r"/\s*(?i:true|false)\s*/",
    "null": r"/\s*(?i:null|none)\s*/",
}


class RawValueRules(ToolRules, ABC):
    """Writes the rules for one tool's arguments, in any order. A style of call gives the tags."""

    def __init__(self, rules: Rules, tool: ToolSchema, value_end: str, safe_text: str) -> None:
        """`value_end` is what closes a value, and `safe_text` a pattern for text in which the parser sees no tag."""
        super().__init__(rules, tool)
        self._value_end = value_end
        self._safe_text = safe_text
        self._types: dict[str | None, set[str]] = {}

    def raw_arguments(self) -> str:
        """Raises InexpressibleError if tags cannot express the schema."""
        if self._tool.parameters is None:
            return f"({self._argument(self._other_key([]), self._raw_string({}))})*"
        if self._lark:
            return self._argument(literal(CUSTOM_INPUT), self._lark_value(self._lark))
        shapes = self._objects()
        return choice([self._arguments_of(shape, shapes) for shape in shapes])

    @abstractmethod
    def _argument(self, key: str, value: str) -> str:
        """Takes a terminal for the key, and an expression for the value with its closing tag."""

    @abstractmethod
    def _lark_value(self, lark: LarkInput) -> str:
        """A custom tool's input, with its closing tag."""

    def _closed(self, text: str) -> str:
        """Text and tag are one terminal, since the lexer never backs up."""
        return self._rules.terminal(f"{text} {self._value_end}")

    def _loose_string(self, conditions: list[str]) -> str:
        """A string of a tool that is not strict."""
        return self._closed(f"({' & '.join([*conditions, self._safe_text])})")

    def _arguments_of(self, shape: Shape, shapes: list[Shape]) -> str:
        if any(not key or key != key.strip() or set(key) & set("<>\n") for key in shape.properties):
            raise InexpressibleError
        items = {
            key: self._argument(literal(key), self._raw_value(schema, self._types_of(key, shapes)))
            for key, schema in shape.properties.items()
        }
        others = []
        if shape.others is not False:
            keys = {None, *(key for other in shapes for key in other.properties if key not in items)}
            value = self._raw_value(shape.others, {kind for key in keys for kind in self._types_of(key, shapes)})
            others = [self._argument(self._other_key(list(items)), value)]
        return self._any_order(shape, items, others, "")

    def _types_of(self, key: str | None, shapes: list[Shape]) -> set[str]:
        """The types that the parser may give a strict tool's parameter: it cannot tell which shape a call has."""
        if not self._tool.strict:
            return set()
        if key not in self._types:
            schemas = [shape.properties[key] for shape in shapes if key in shape.properties]
            self._types[key] = set()
            for schema in schemas or [shape.others for shape in shapes if shape.others is not False]:
                for plain in self._alternatives(schema):
                    stated = {str(plain["type"])} if "type" in plain else JSON_TYPES
                    self._types[key].update(map(type_of, literals(plain)) if literals(plain) else stated)
        return self._types[key]

    def _other_key(self, known: list[str]) -> str:
        return other_than(r"/[^<>\s]{1,64}/", known)

    def _raw_value(self, schema: Any, read_as: set[str]) -> str:
        """A value and its closing tag."""
        values, plains = [], self._alternatives(schema)
        # A string may spell a value of another type only if every value of that type would do.
        if any("type" not in plain and plain.keys() <= STRING_KEYWORDS for plain in plains):
            read_as = set()
        mistakable = read_as - {str(plain["type"]) for plain in plains if plain.keys() == {"type"}}
        for plain in plains:
            if "allOf" in plain and stated_type(plain) in ("string", "boolean", "null"):
                raise InexpressibleError
            if "const" in plain or "enum" in plain:
                texts = [
                    option if isinstance(option, str) else json.dumps(option) for option in allowed_literals(plain)
                ]
                if texts:
                    values.append(self._closed(choice([literal(text) for text in texts])))
            elif plain.get("type") in ("string", None):
                values.append(self._raw_string(plain, mistakable))
            else:
                # Some templates print Python's words in the history, and models copy them.
                words = {"boolean": ['"True"', '"False"'], "null": ['"None"']}.get(str(plain["type"]), [])
                values.append(f"{choice([self._json_value(plain), *words])} {self._value_end}")
        if not values:
            raise InexpressibleError
        return choice(values)

    def _raw_string(self, schema: Json, mistakable: Collection[str] = ()) -> str:
        conditions = string_conditions(schema)
        if not self._tool.strict:
            return self._loose_string(conditions)
        kinds = [kind for kind in _READ_AS if kind in mistakable and "format" not in schema]
        if conditions and set(kinds) - {"array", "object"}:
            raise InexpressibleError  # the lexer would run out of fuel
        bans = [f"~{_READ_AS[kind]}" for kind in kinds]
        return self._closed(f"({' & '.join([*conditions, self._safe_text, *bans])})")


def not_starting_with(words: Collection[str], stop: str, banned: str = "") -> str:
    """A pattern for text up to a `stop` character, which starts with none of the words and with no `banned` one.

    As a complement, it would run the lexer out of fuel.
    """
    initials = sorted({word[0] for word in words})
    branches = [f"[^{re.escape(''.join(initials))}{banned}{stop}][^{stop}]*"]
    for initial in initials:
        rests = [word[1:] for word in words if word[0] == initial]
        if all(rests):
            branches.append(re.escape(initial) + not_starting_with(rests, stop))
    return f"({'|'.join(branches)})?"
