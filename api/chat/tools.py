"""Reads the body of a tool call: Qwen3.5's tags, whose raw values the tool's schema types, or JSON."""

import json
import re
from typing import Any, NamedTuple

from warmstate.api.schemas import Json
from warmstate.api.serving.guards import parse_json

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
MAX_REFERENCES = 64

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>\s*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates print these
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
    type(None): {"null"},
}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def parameter_schemas(tools: list[Json]) -> dict[str, Json]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The plain schemas that `schema` is a choice of, through unions, type lists and local references."""
    found: list[Json] = []
    pending, references = [schema], 0
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            found.append({})
        elif isinstance(reference := schema.get("$ref"), str) and references < MAX_REFERENCES:
            references += 1
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
        elif isinstance(union := schema.get("anyOf", schema.get("oneOf")), list):
            pending += reversed(union)
        elif isinstance(schema.get("type"), list):
            found += [schema | {"type": kind} for kind in schema["type"]]
        else:
            found.append(schema)
    return found


def parse_call(body: str, schemas: dict[str, Json]) -> Call | None:
    """None unless `body`, the text between the outer tags, is one whole call."""
    try:
        name, arguments = _from_json(body) if body.lstrip().startswith("{") else _from_tags(body, schemas)
        return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except ValueError:
        return None


def _from_json(body: str) -> tuple[str, Json]:
    call = parse_json(body)
    arguments = call.get("arguments", {})
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(call.get("name"), str) and isinstance(arguments, dict)):
        raise ValueError("no name, or no arguments")
    return call["name"], arguments


def _from_tags(body: str, schemas: dict[str, Json]) -> tuple[str, Json]:
    if not (function := _FUNCTION.match(body)):
        raise ValueError("no function tag")
    name, at, arguments = function[1].strip(), function.end(), {}
    root = schemas.get(name, {})
    properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
    while parameter := _PARAMETER.match(body, at):
        key, at = parameter[1], parameter.end()
        arguments[key] = _typed(parameter[2], alternatives(properties.get(key), root))
    if not _FUNCTION_END.fullmatch(body, at):
        raise ValueError("the function tag is not closed")
    return name, arguments


def _typed(raw: str, choices: list[Json]) -> Any:
    """The value that `raw` spells, if the schema allows its type, and otherwise the text itself."""
    word = raw.strip()
    try:
        value = parse_json(_PYTHON_WORDS.get(word, word))
    except ValueError:
        return raw
    if isinstance(value, str) or any(raw in literals(choice) for choice in choices):
        return raw
    names = _TYPE_NAMES[type(value)] | ({"integer"} if isinstance(value, float) and value.is_integer() else set())
    for choice in choices:
        if value in literals(choice) if literals(choice) else "type" not in choice or str(choice["type"]) in names:
            return value
    return raw


def literals(schema: Json) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []
