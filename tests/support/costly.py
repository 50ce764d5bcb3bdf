"""Requests that are within the limits on size and costly in some other way, for a test and a benchmark."""

import json
from typing import NamedTuple

from support.chat import NO_THINKING, say

LONGEST_TOKEN = 1  # <|im_start|>


class Costly(NamedTuple):
    route: str
    content: bytes


def completion(**body):
    return Costly(
        "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 2} | body, separators=(",", ":")).encode()
    )


def chat(**body):
    body = {"messages": [say("user", "a")], "max_tokens": 2, **NO_THINKING} | body
    return Costly("/v1/chat/completions", json.dumps(body).encode())


def under(schema):
    return completion(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def reference_chain(length=3000):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return under({"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}})


def chain_that_overflows_the_stack():
    return reference_chain(7200)


def pattern_properties(serial=0):
    return under({"type": "object", "patternProperties": {f"^{serial}a{i}$": {} for i in range(1000)}})


def type_list():
    value = {"type": ["null"] * 8000} | {f"{i:x}": 0 for i in range(8000)}
    tool = {"function": {"name": "f", "parameters": {"type": "object", "properties": {"v": value}}}}
    return chat(tools=[tool], tool_choice="required")


def large_enum(serial=0):
    return under({"enum": [f"{serial}-{i * 7919 % 100003:05}-{i:x}" for i in range(14_500)]})


def bad_biases():
    return completion(logit_bias={f"x{i}": "y" for i in range(200_000)})


def empty_lists():
    return completion(unknown=[[]] * ((14 << 20) // 3))


def half_matching_stops():
    stops = [" w900" * 203 + f" {i:08}" for i in range(64)]
    return completion(stop=stops, logit_bias={"900": 100}, max_tokens=1000)


def system_messages():
    return chat(messages=[*[say("system", "a" * 900)] * 16_000, say("user", "a")])


def many_logprobs():
    return completion(n=128, max_tokens=8000, logprobs=20, ignore_eos=True)


def long_echo():
    return completion(prompt=[LONGEST_TOKEN] * 27_000, echo=True, n=128)
