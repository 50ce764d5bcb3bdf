"""Ling's calls: a bare name, then <arg_key>KEY</arg_key> and <arg_value>VALUE</arg_value> for each argument.

Values are not escaped, so a value's closing tag is real only if another key or the call's end follows it.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from warmstate.runtime.protocol.reply_format import ANY_TAG, NO_TAGS, ReplyFormat, TagPair
from warmstate.runtime.text.conversation import GrammarSpec, Tool, ToolSchema
from warmstate.runtime.text.grammars.lark_inputs import LarkInput
from warmstate.runtime.text.grammars.parameters import InexpressibleError, among_text, forced_blocks
from warmstate.runtime.text.grammars.raw_values import RawValueRules, not_starting_with
from warmstate.runtime.text.grammars.rules import Rules, choice, literal, tag_expression
from warmstate.runtime.text.replies.arguments import ArgumentWriter, Parameters, RawValue
from warmstate.runtime.text.replies.calls import Outcome, QwenCallReader
from warmstate.runtime.text.replies.events import CallBegun, CallEnded, Event
from warmstate.runtime.text.replies.python_calls import NAME
from warmstate.runtime.text.replies.scanner import CALL_CLOSE, CALL_OPEN, END, Lexeme, Reading, Scanner

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# The template prints no line break between two arguments, and the model is said to write one.
_ANY_BREAK = '"\\n"?'


def find(rendered: str, base: ReplyFormat) -> ReplyFormat | None:
    pieces = ANY_TAG, "probe", ANY_TAG, "key", ANY_TAG, ANY_TAG, "value", ANY_TAG, ANY_TAG
    found = re.search(r"\s*".join(pieces), rendered)
    if not found:
        return None
    call, inner = TagPair(found[1], found[6]), found.group(2, 3, 4, 5)
    return base._replace(call=call, function=NO_TAGS, parameter=NO_TAGS, inner=inner)


class PairReader:
    """A call may also be JSON, as it is under a schema that tags cannot express."""

    def __init__(self, scanner: Scanner, tools: Mapping[str, Tool], only_these_tools: bool, in_thinking: bool) -> None:
        self._scanner = scanner
        self._tools = tools
        self._only_these_tools = only_these_tools
        self._json = QwenCallReader(scanner, tools, only_these_tools, in_thinking)
        self._key_open, self._key_close, self._value_open, self._value_close = scanner.reply_format.inner
        self._parameters: dict[str, Parameters] = {}

    def may_start(self, lexeme: Lexeme) -> bool:
        return lexeme.kind == CALL_OPEN

    def read(self, events: list[Event]) -> Reading[Outcome]:
        scanner = self._scanner
        _, first = yield from scanner.past_space(scanner.position + 1)
        if first.text == "{":
            return (yield from self._json.read(events))
        scanner.position += 1
        index, name = yield from scanner.name_from(scanner.position)
        if not (self._accepts(name) and self._goes_on((yield from scanner.lexeme(index)))):
            return Outcome.NO_CALL
        scanner.position = index
        events.append(CallBegun(name))
        if not (yield from self._read_arguments(name, ArgumentWriter(events))):
            return Outcome.UNFINISHED
        events.append(CallEnded())
        return Outcome.COMPLETE

    def _read_arguments(self, name: str, writer: ArgumentWriter) -> Reading[bool]:
        """Reads to the call's end. Returns whether the call is complete."""
        scanner = self._scanner
        if name not in self._parameters:
            tool = self._tools.get(name)
            self._parameters[name] = Parameters(tool.parameters or {} if tool else {})
        while (yield from scanner.take_tag(self._key_open)):
            index, key = yield from scanner.name_from(scanner.position)
            if not key:
                return False
            scanner.position = index
            if not ((yield from scanner.take_tag(self._key_close)) and (yield from scanner.take_tag(self._value_open))):
                return False
            writer.begin(key)
            if not (yield from self._read_value(RawValue(writer, self._parameters[name].allowed(key)))):
                return False
        if not (yield from scanner.take_tag(scanner.reply_format.call.close)) and scanner.cut:
            return False
        writer.close()
        return True

    def _read_value(self, value: RawValue) -> Reading[bool]:
        """Reads through the value's closing tag. Returns whether there was one."""
        scanner = self._scanner
        while (lexeme := (yield from scanner.take())).kind != END:
            if lexeme.text == self._value_close:
                _, following = yield from scanner.past_space(scanner.position)
                if following.kind == END or self._goes_on(following):
                    value.close()
                    return True
            value.write(lexeme.text)
        return False

    def _goes_on(self, lexeme: Lexeme) -> bool:
        """Whether a call goes on like this, after its name or a value."""
        return lexeme.kind == CALL_CLOSE or lexeme.text == self._key_open

    def _accepts(self, name: str) -> bool:
        return name in self._tools or (bool(NAME.fullmatch(name)) and not self._only_these_tools)


def write_grammar(rules: Rules, spec: GrammarSpec, tokenizer: "LLTokenizer") -> str:
    opening, closing = (tag_expression(tag, tokenizer) for tag in spec.reply_format.call)
    bodies = [_PairRules(rules, tool, spec.reply_format, tokenizer).body() for tool in spec.tools]
    rest = rules.rule(f"{choice(bodies)} {_ANY_BREAK} {closing}")
    return among_text(rules, spec, opening, rest) if spec.allows_text else forced_blocks(f"{opening} {rest}", spec)


class _PairRules(RawValueRules):
    """Writes the rules for a call to one tool. Each tag may be a token of its own, which no terminal can hold."""

    def __init__(self, rules: Rules, tool: ToolSchema, reply_format: ReplyFormat, tokenizer: "LLTokenizer") -> None:
        *self._tags, value_end = (tag_expression(tag, tokenizer) for tag in reply_format.inner)
        super().__init__(rules, tool, value_end, _without(reply_format.inner[-1]))
        self._is_end_spelt = value_end == literal(reply_format.inner[-1])

    def body(self) -> str:
        """What stands between the call's tags."""
        try:
            return self._rules.rule(f"{literal(self._tool.name)} {_ANY_BREAK} {self.raw_arguments()}")
        except InexpressibleError:
            return f"{_ANY_BREAK} {self.json()}"

    def _argument(self, key: str, value: str) -> str:
        key_open, key_close, value_open = self._tags
        return f"{key_open} {self._rules.terminal(key)} {key_close} {_ANY_BREAK} {value_open} {value} {_ANY_BREAK}"

    def _lark_value(self, lark: LarkInput) -> str:
        if not lark.is_regular:  # nothing could keep the closing tag out of it
            raise InexpressibleError
        if self._is_end_spelt:
            return lark.in_tags(self._safe_text, self._value_end)
        return f"{lark.in_tags(self._safe_text, '')} {self._value_end}"

    def _closed(self, text: str) -> str:
        return super()._closed(text) if self._is_end_spelt else f"{self._rules.terminal(text)} {self._value_end}"


@cache
def _without(tag: str) -> str:
    """Text that does not spell this tag."""
    from llguidance import regex_to_lark

    return "/" + regex_to_lark(f"[^<]*(<{not_starting_with([tag[1:]], '<')})*") + "/"
