"""Conversations and tools."""

import random

from warmstate.runtime.synthetic import WORDS

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "F", "1"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
    },
    "required": ["city", "days", "place"],
    "additionalProperties": False,
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {"coast": {"type": "boolean"}},
            "required": ["coast"],
            "additionalProperties": False,
        }
    },
}
CODE = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[a-f]{3}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
SCHEMAS = {"weather": WEATHER, "lookup": CODE, "ping": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
_random = random.Random(0)


def words(count):
    return " ".join(_random.choices(WORDS, k=count))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
