"""Splits a reply into reasoning, content and tool calls. How it is chunked makes no difference."""

from collections.abc import Callable
from dataclasses import dataclass, field

from warmstate.api.chat.template import THINK_CLOSE, THINK_OPEN
from warmstate.api.chat.tools import CALL_CLOSE, CALL_OPEN, Call, parse_call
from warmstate.api.schemas import Json
from warmstate.runtime.detokenizer import unfinished_marker


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """Whitespace beside a tag is dropped. A call that does not parse is kept, as content.

    Each state consumes what it can of the buffer, and returns True if it has handed over to another.
    """

    def __init__(
        self, opens_thinking: bool, may_think: bool, tools: dict[str, Json] | None, only: bool = False
    ) -> None:
        """`tools` maps names to parameter schemas. With None, tool syntax is ordinary text.

        With `only`, so is a call to any other name.
        """
        self._tools = tools
        self._only = only
        self._state: Callable[[Parsed, bool], bool] = self._start if may_think else self._content
        if opens_thinking:
            self._state = self._thinking
        self._buffer = ""
        self._after_tag = opens_thinking
        self._gap = ""  # the whitespace before the call that is open
        self._searched = 0  # how much of that call holds no closing tag worth trying

    def feed(self, text: str, last: bool = False) -> Parsed:
        parsed = Parsed()
        self._buffer += text
        while self._state(parsed, last):
            pass
        return parsed

    def _start(self, parsed: Parsed, last: bool) -> bool:
        head = self._buffer.lstrip()
        if head.startswith(THINK_OPEN):
            self._buffer, self._after_tag, self._state = head.removeprefix(THINK_OPEN), True, self._thinking
        elif last or not THINK_OPEN.startswith(head):
            self._state = self._content
        else:
            return False
        return True

    def _thinking(self, parsed: Parsed, last: bool) -> bool:
        text, closed = self._take_until(THINK_CLOSE, last)
        parsed.reasoning += text.rstrip() if closed else text
        if closed:
            self._after_tag, self._state = True, self._content
        return closed

    def _content(self, parsed: Parsed, last: bool) -> bool:
        text, opened = self._take_until(None if self._tools is None else CALL_OPEN, last)
        kept = text.rstrip() if opened else text
        parsed.content += kept
        if opened:
            self._gap, self._searched, self._state = text[len(kept) :], 0, self._call
        return opened

    def _call(self, parsed: Parsed, last: bool) -> bool:
        # A value may hold the closing tag, so each one is tried until the call is whole.
        while (end := self._buffer.find(CALL_CLOSE, self._searched)) >= 0:
            self._searched = end + 1
            if self._accept(parsed, end, end + len(CALL_CLOSE)):
                return True
        if not last:
            self._searched = max(self._searched, len(self._buffer) - len(CALL_CLOSE))
            return False
        if not self._accept(parsed, len(self._buffer), len(self._buffer)):
            parsed.content += self._gap + CALL_OPEN
            self._after_tag, self._state = False, self._content
        return True

    def _accept(self, parsed: Parsed, end: int, rest: int) -> bool:
        tools = self._tools or {}
        call = parse_call(self._buffer[:end], tools)
        if call is None or (self._only and call.name not in tools):
            return False
        parsed.calls.append(call)
        self._buffer, self._after_tag, self._state = self._buffer[rest:], True, self._content
        return True

    def _take_until(self, tag: str | None, last: bool) -> tuple[str, bool]:
        """The text that is certain to come before `tag`, and whether the tag has come."""
        if self._after_tag:
            self._buffer = self._buffer.lstrip()
            self._after_tag = not self._buffer
        text = self._buffer
        if tag and tag in text:
            text, _, self._buffer = text.partition(tag)
            return text, True
        if tag and not last:
            text = text[: unfinished_marker(text, [tag])].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, False
