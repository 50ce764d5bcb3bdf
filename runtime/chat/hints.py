"""Finds the places in a prompt that later requests will come back to.

Each is where the prompt parts from that of a conversation which a client might send next, so
nothing here knows a template's tags.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from warmstate.cache.ops import SaveKind
from warmstate.runtime.chat.request import ChatRequest, Message, Part, ToolCall
from warmstate.runtime.chat.template import MARK

MAX_BREAKPOINTS = 6  # the four that clients may set, and two that a dialect may add; each costs a rendering

_OTHER_TEXT = [Part(MARK)]
_USER = Message("user", _OTHER_TEXT)
_ASSISTANT = Message("assistant", _OTHER_TEXT)
_TOOL_ROUND = [
    replace(_ASSISTANT, calls=[ToolCall("call", "probe", {"key": "value"})]),
    Message("tool", _OTHER_TEXT, call_id="call"),
]


def save_hints(
    chat: ChatRequest, text: str, token_ends: Sequence[int], render: Callable[[Sequence[Message]], str]
) -> tuple[tuple[int, SaveKind], ...]:
    """Gives positions in tokens. `token_ends` has the offset in `text` at which each token ends."""
    hints = []
    for kind, variant in _variants(chat):
        shared_tokens = bisect_right(token_ends, _common_length(text, render(variant)))
        hints.append((shared_tokens - 1, kind))  # the last one may merge with what follows
    return tuple(hints)


def _variants(chat: ChatRequest) -> Iterator[tuple[SaveKind, list[Message]]]:
    """Where two of these part at one position, the later gives the save its kind."""
    messages = list(chat.messages)
    preamble = list(takewhile(lambda message: message.role == "system", messages))

    # Clients edit their newest message, or move a reminder on from it.
    newest_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    if newest_user > len(preamble):
        yield SaveKind.USER, _with_parts(messages, newest_user, _OTHER_TEXT)

    # In a tool loop these two differ: the next round keeps this prompt, and the next user rewrites it.
    yield SaveKind.TURN, [*messages, _ASSISTANT, _USER]
    if chat.tools or messages[-1].role == "tool":
        yield SaveKind.TURN, [*messages, *_TOOL_ROUND]

    yield SaveKind.SYSTEM, [*preamble, _USER]

    breakpoints = [
        (i, end) for i, message in enumerate(messages) for end, part in enumerate(message.parts, 1) if part.breakpoint
    ]
    for i, end in breakpoints[-MAX_BREAKPOINTS:]:
        yield SaveKind.BREAKPOINT, _with_parts(messages, i, [*messages[i].parts[:end], *_OTHER_TEXT])


def _with_parts(messages: list[Message], index: int, parts: list[Part]) -> list[Message]:
    return [*messages[:index], replace(messages[index], parts=parts), *messages[index + 1 :]]


def _common_length(a: str, b: str) -> int:
    return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: not a.startswith(b[:n]))
