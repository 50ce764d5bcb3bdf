"""What the grammars of all call styles share: a tool's schema unfolded into plain shapes, and its call as JSON."""

import json
import re
from typing import Any, NamedTuple

from warmstate.runtime.protocol.errors import RequestError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.text.conversation import CUSTOM_INPUT, GrammarSpec, ToolSchema
from warmstate.runtime.text.grammars.lark_inputs import LarkInput
from warmstate.runtime.text.grammars.rules import MAX_TRACKED_ITEMS, Rules, choice, literal
from warmstate.runtime.text.grammars.schemas import (
    CONSTRAINTS,
    JSON_TYPES,
    enforceable,
    is_unsatisfiable,
    json_type,
    literals,
    refuse_mistaken,
    resolve,
    type_of,
)
from warmstate.runtime.text.grammars.strict import strictly_enforceable

MAX_FORCED_CALLS = 8
MAX_EXPANSIONS = 256  # references, unions and type lists that are unfolded for one schema

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern", "format"}
# Each of these applies to the keys or items that its partners do not list, so merging two schemas can change it.
_LEFTOVERS = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
    "additionalItems": ("items",),
}

_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w%+'-]+(\.[\w%+'-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}


class InexpressibleError(Exception):
    """The schema says more than these rules can."""


class Shape(NamedTuple):
    """One kind of object that a call's arguments may be."""

    properties: Json
    required: list[str]
    others: Any  # the schema of further keys, or False


class ToolRules:
    """Writes the rules for a call to one tool, in JSON. A style of call adds its own spelling."""

    def __init__(self, rules: Rules, tool: ToolSchema) -> None:
        self._rules = rules
        self._tool = tool
        self._lark = None if tool.lark is None else LarkInput(rules, tool.name, tool.lark)
        schema = tool.parameters or {}
        if tool.strict:
            refuse_mistaken(schema, "tools")
        self._root: Json = strictly_enforceable(schema, "tools") if tool.strict else enforceable(schema, False, "tools")

    def json(self) -> str:
        """The whole object, with its name and its arguments. Falcon's template prints no space before those."""
        head = literal(f'{{"name": {literal(self._tool.name)}, "arguments":')
        return self._rules.rule(f'{head} " "? {self.json_arguments()} "}}"')

    def json_arguments(self) -> str:
        try:
            if self._tool.parameters is None:
                return self._rules.json({"type": "object"})
            if self._lark:
                return " ".join([literal(f'{{"{CUSTOM_INPUT}": '), self._lark.in_json(), '"}"'])
            return choice([self._json_object(shape) for shape in self._objects()])
        except InexpressibleError:  # llguidance keeps the schema's order
            return self._rules.json({"type": "object"} | self._root)

    def _objects(self) -> list[Shape]:
        shapes, schemas = [], self._alternatives(self._root)
        objects = [schema for schema in schemas if stated_type(schema) not in JSON_TYPES - {"object"}]
        if self._tool.strict and not objects:
            raise RequestError(f"the parameters of the strict tool {self._tool.name!r} must be an object", "tools")
        for schema in objects or schemas:
            properties, required = schema.get("properties", {}), schema.get("required", [])
            is_plain = isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= _OBJECT_KEYWORDS
            if not is_plain or len(required) > MAX_TRACKED_ITEMS or any(str(key) not in properties for key in required):
                raise InexpressibleError
            # A model is held to the parameters that are listed, unless the schema invites others.
            others = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
            allowed = {key: value for key, value in properties.items() if value is not False}
            if any(others is not False or key in required for key in properties.keys() - allowed.keys()):
                raise InexpressibleError
            shapes.append(Shape(allowed, required, others))
        return shapes

    def _json_object(self, shape: Shape) -> str:
        items = {key: f"{literal(f'{literal(key)}: ')} {self._json_value(s)}" for key, s in shape.properties.items()}
        others = []
        if shape.others is not False:
            name = other_than(r'/[^"\\\x00-\x1f]+/', list(items))
            key = self._rules.terminal(rf'"\"" {name} "\": "')
            others = [f"{key} {self._json_value(shape.others)}"]
        return f'"{{" {self._any_order(shape, items, others, ", ")} "}}"'

    def _any_order(self, shape: Shape, items: dict[str, str], others: list[str], separator: str) -> str:
        required = [item for key, item in items.items() if key in shape.required]
        optional = [item for key, item in items.items() if key not in shape.required]
        return self._rules.any_order(required, optional, others, separator)

    def _json_value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._rules.json({})
        references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema))
        if any(not reference.startswith(("#/$defs/", "#/definitions/")) for reference in references):
            raise InexpressibleError
        definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root and references}
        return self._rules.json(schema | definitions)

    def _alternatives(self, schema: Any) -> list[Json]:
        """The plain schemas that `schema` is a choice of, through references, unions and type lists."""
        found: list[Json] = []
        pending = [schema]
        for _ in range(MAX_EXPANSIONS):
            if not pending:
                return found
            rest = _constraints(pending.pop())
            if "$ref" in rest:
                branches = [resolve(str(rest.pop("$ref")), self._root)]
            elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
                branches = rest.pop("allOf")
            elif union := next((key for key in ("anyOf", "oneOf") if key in rest), None):
                branches = rest.pop(union)
            elif isinstance(rest.get("type"), list):
                branches = [{"type": name} for name in rest.pop("type")]
            else:
                found.append(rest)
                continue
            if not isinstance(branches, list) or not 0 < len(branches) <= MAX_EXPANSIONS:
                break
            pending += [_merged(rest, branch) for branch in reversed(branches)]
        raise InexpressibleError


def forced(call: str, separator: str, spec: GrammarSpec) -> str:
    """The calls of a reply that must have one."""
    return f"{call} ({separator} {call}){{0,{MAX_FORCED_CALLS - 1}}}" if spec.parallel else call


def forced_blocks(block: str, spec: GrammarSpec) -> str:
    """The same, where each call has its own tags. A model that ends on a line break is not made to call again."""
    between, after = spec.reply_format.between_calls, spec.reply_format.after_calls
    return forced(block, literal(between), spec) + (f" {literal(after)}?" if after else "")


def among_text(rules: Rules, spec: GrammarSpec, opening: str, rest: str) -> str:
    """Text runs up to an opening tag, be that a token or spelt out. `rest` is what must follow the tag."""
    text, rest = rules.terminal("/(?s:.+)/"), rules.rule(rest)
    spelt = rules.rule(f"/(?s:.*){re.escape(spec.reply_format.call.open)}/", "[lazy]")
    blocks = [f"{spelt} {rest}"]
    if opening != literal(spec.reply_format.call.open):
        blocks.append(f"{text}? {opening} {rest}")
    return f"{choice(blocks)}* {text}?"


def _constraints(schema: Any) -> Json:
    """A copy of the schema without its annotations."""
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise InexpressibleError
    return {key: value for key, value in schema.items() if key in CONSTRAINTS}


def stated_type(schema: Json) -> str:
    return json_type(schema.get("type"))


def allowed_literals(schema: Json) -> list[Any]:
    """The values of `const` or `enum` that the schema's other keywords allow."""
    options = [option for option in literals(schema) if stated_type(schema) not in JSON_TYPES - {type_of(option)}]
    if schema.get("type") == "integer":
        options = [option for option in options if option % 1 == 0]
    if len(schema.keys() - {"type"}) == 1:
        return options
    if '"$ref"' in json.dumps(schema):
        raise InexpressibleError
    rest = {keyword: value for keyword, value in schema.items() if keyword != "enum" or "const" in schema}
    return [option for option in options if not is_unsatisfiable(json.dumps(rest | {"const": option}))]


def _merged(outer: Json, branch: Any) -> Json:
    """One schema for what both say, where that takes no more than joining their keywords."""
    merged, inner = dict(outer), _constraints(branch)
    if _widens(outer, inner) or _widens(inner, outer):
        raise InexpressibleError
    for keyword, value in inner.items():
        ours = merged.setdefault(keyword, value)
        if ours == value:
            continue
        if keyword == "required" and isinstance(ours, list) and isinstance(value, list):
            merged[keyword] = ours + value
        elif keyword == "properties" and isinstance(ours, dict) and isinstance(value, dict):
            shared = {key: _merged(_constraints(ours[key]), value[key]) for key in ours.keys() & value.keys()}
            merged[keyword] = ours | value | shared
        else:
            raise InexpressibleError
    return merged


def _widens(schema: Json, other: Json) -> bool:
    """Whether `other` lists keys or items that `schema` takes for leftovers, and so governs."""
    for keyword, partners in _LEFTOVERS.items():
        for partner in partners if schema.get(keyword, True) is not True else ():
            ours, theirs = schema.get(partner, {}), other.get(partner, {})
            are_listed = isinstance(ours, dict) and isinstance(theirs, dict) and theirs.keys() <= ours.keys()
            if theirs and theirs != ours and not are_listed:
                return True
    return False


def string_conditions(schema: Json) -> list[str]:
    """The patterns that a string's text must all match."""
    if "type" not in schema and schema.keys() - STRING_KEYWORDS:
        raise InexpressibleError
    conditions = []
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise InexpressibleError
        conditions.append(_regex(_FORMATS[schema["format"]]))
    if "pattern" in schema:
        conditions.append(_regex(_whole_match(schema["pattern"])))
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
    if shortest or longest != "":
        conditions.append(rf"/(?s:.){{{shortest},{longest}}}/")
    return conditions


def other_than(pattern: str, words: list[str]) -> str:
    return f"({pattern} & ~{choice([literal(word) for word in words])})" if words else pattern


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
    body = (pattern[:-1] if is_anchored_at_end else pattern).removeprefix("^")
    return f"{'' if pattern.startswith('^') else '(?s:.*)'}({body}){'' if is_anchored_at_end else '(?s:.*)'}"


def _regex(pattern: str) -> str:
    from llguidance import LLMatcher, regex_to_lark

    expression = f"/{regex_to_lark(pattern, 'dw')}/"
    if LLMatcher.validate_grammar_with_warnings(f"start: {expression}")[0]:
        raise InexpressibleError
    return expression
