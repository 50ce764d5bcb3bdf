"""Writes llguidance grammars for JSON replies and for forced tool calls."""

import json
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from warmstate.api.chat.template import THINK_CLOSE, ToolFormat
from warmstate.api.chat.tools import CALL_CLOSE, CALL_OPEN, alternatives, literals
from warmstate.api.schemas import Json
from warmstate.runtime.errors import RequestError
from warmstate.runtime.intake import Intake
from warmstate.runtime.request import Grammar
from warmstate.runtime.worker.grammar import grammar_tokenizer

MAX_SCHEMA_BYTES = 256 << 10
MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_BYTES = 4 << 20
MAX_FORCED_CALLS = 8

# Whitespace is fixed, or a model could pad a bounded reply without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions", "type"}
_PARAMETER_END = json.dumps("\n</parameter>\n")


class GrammarWriter:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    def write(
        self,
        schema: Json | None,
        tools: dict[str, Json] | None = None,
        tool_format: ToolFormat | None = None,
        parallel: bool = False,
        after_thinking: bool = False,
    ) -> Grammar | None:
        """A reply that is JSON under `schema`, or calls to `tools`. None if neither is given."""
        if schema is None and not tools:
            return None
        param = "tools" if tools else "response_format"
        _check_limits([schema, tools], param)
        rules = _Rules(param)
        replies = [] if schema is None else [rules.json(schema)]
        if tools:
            bodies = [(tool_format == "tags" and rules.tags(*tool)) or rules.json_call(*tool) for tool in tools.items()]
            call = rules.add(f"{self._tag(CALL_OPEN)} ({' | '.join(bodies)}) {self._tag(CALL_CLOSE)}")
            replies.append(call + (f' ("\\n" {call}){{0,{MAX_FORCED_CALLS - 1}}}' if parallel else ""))
        lead = '"\\n\\n"? ' if after_thinking else ""
        text = LLMatcher.grammar_from_lark("\n".join([f"start: {lead}({' | '.join(replies)})", *rules.lines]))

        failed, messages = LLMatcher.validate_grammar_with_warnings(text, self._tokenizer)
        if failed:
            raise RequestError(f"the schema in {param} cannot be enforced: {messages[0].splitlines()[0]}", param)
        after = self._intake.tokenizer.added_token_id(THINK_CLOSE) if after_thinking else None
        if after_thinking and after is None:
            raise RequestError(f"{param} needs thinking off, because {THINK_CLOSE} is not one token here", param)
        return Grammar(text, self._intake.end_token_ids, after)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        spec = self._intake.spec
        try:
            return grammar_tokenizer(spec.folder, spec.dims.vocab, self._intake.end_token_ids)
        except ValueError as error:
            raise RequestError(f"this model's tokenizer does not support constrained decoding: {error}") from error

    def _tag(self, text: str) -> str:
        token = self._intake.tokenizer.added_token_id(text)
        return json.dumps(text) if token is None else f"<[{token}]>"


class _Rules:
    """Lark rules. Each method returns an expression for what it describes."""

    def __init__(self, param: str) -> None:
        self.lines: list[str] = []
        self._param = param
        self._bytes = 0

    def add(self, expression: str, prefix: str = "r") -> str:
        self._bytes += len(expression)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{self._param} expands to a grammar of over {MAX_GRAMMAR_BYTES} bytes", self._param)
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name}: {expression}")
        return name

    def json(self, schema: Json) -> str:
        return self.add("%json " + json.dumps(schema | {"x-guidance": _LAYOUT}))

    def json_call(self, name: str, schema: Json) -> str:
        head = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
        arguments = self.json({"type": "object"} | (schema or {"additionalProperties": False}))
        return f'{_literal(head)} {arguments} "}}\\n"'

    def tags(self, name: str, schema: Json) -> str | None:
        """None if tags cannot express the schema. The call is then JSON, which the parser reads too."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return None
        known = _NOTES | {"properties", "required", "additionalProperties"}
        if schema.keys() - known or any(str(key) not in properties for key in required):
            return None
        parts = [_literal(f"\n<function={name}>\n")]
        for key, value_schema in properties.items():
            values = [self._raw_value(choice, schema) for choice in alternatives(value_schema, schema)]
            if not (key and values and all(values)) or set(key) & set(">\n"):
                return None
            opening = _literal(f"<parameter={key}>\n")
            parts.append(f"({opening} ({' | '.join(filter(None, values))})){'' if key in required else '?'}")
        return " ".join([*parts, _literal("</function>\n")])

    def _raw_value(self, schema: Json, root: Json) -> str | None:
        """A value and its closing tag. Text and tag are one terminal, since the lexer never backs up."""
        if values := literals(schema):
            texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
            return self.add(f"({' | '.join(map(_literal, texts))}) {_PARAMETER_END}", "T")
        if schema.get("type") not in ("string", None):
            if '"$ref": "#"' in (spelt := json.dumps(schema)):
                return None
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root and "$ref" in spelt}
            return f"{self.json(schema | definitions)} {_PARAMETER_END}"
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
        if schema.keys() - _NOTES - {"minLength", "maxLength"} or not f"{shortest}{longest}".isdecimal():
            return None
        text = rf"/(?s:.){{{shortest},{longest}}}/ & ~/(?s:.*)<\/parameter>(?s:.*)/"
        return self.add(f"({text}) {_PARAMETER_END}", "T")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _check_limits(schemas: list[Any], param: str) -> None:
    if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
        raise RequestError(f"the schemas in {param} are over the limit of {MAX_SCHEMA_BYTES} bytes", param)
    level = schemas
    for _ in range(MAX_SCHEMA_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in nested for item in items]
    if any(isinstance(item, dict | list) for item in level):
        raise RequestError(f"a schema in {param} is nested over the limit of {MAX_SCHEMA_DEPTH} levels", param)
