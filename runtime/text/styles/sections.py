"""Kimi's calls: one section with all of them, each an id such as functions.NAME:0 and its arguments as JSON."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from warmstate.runtime.protocol.reply_format import ANY_TAG, NO_TAGS, ReplyFormat, TagPair
from warmstate.runtime.text.conversation import GrammarSpec, Tool
from warmstate.runtime.text.grammars.parameters import ToolRules, among_text, forced
from warmstate.runtime.text.grammars.rules import Rules, choice, literal, tag_expression
from warmstate.runtime.text.replies.arguments import ArgumentWriter
from warmstate.runtime.text.replies.calls import Outcome
from warmstate.runtime.text.replies.events import CallBegun, CallEnded, Event
from warmstate.runtime.text.replies.json_calls import JsonCallReader
from warmstate.runtime.text.replies.scanner import CALL_OPEN, Lexeme, Reading, Scanner

if TYPE_CHECKING:
    from llguidance import LLTokenizer

CALL_ID = "functions.{name}:{number}"
_NAME_IN_ID = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?")


def find(rendered: str, base: ReplyFormat) -> ReplyFormat | None:
    pieces = ANY_TAG, ANY_TAG, r"functions\.probe:0", ANY_TAG, r'\{"key": ?"value"\}', ANY_TAG, ANY_TAG
    found = re.search(r"\s*".join(pieces), rendered)
    if not found:
        return None
    # The code of Kimi's tokenizer sorts the tools' keys, before the template sees them.
    section, inner = TagPair(found[1], found[5]), found.group(2, 3, 4)
    return base._replace(
        call=section, function=NO_TAGS, parameter=NO_TAGS, inner=inner, call_id=CALL_ID, sorts_tool_keys=True
    )


class SectionReader:
    """Reads a section at a time. Where a section stops making sense, the rest of it is text."""

    def __init__(self, scanner: Scanner, tools: Mapping[str, Tool], only_these_tools: bool, in_thinking: bool) -> None:
        self._scanner = scanner
        self._tools = tools
        self._only_these_tools = only_these_tools
        self._call_open, self._arguments_open, self._call_close = scanner.reply_format.inner

    def may_start(self, lexeme: Lexeme) -> bool:
        return lexeme.kind == CALL_OPEN

    def read(self, events: list[Event]) -> Reading[Outcome]:
        scanner, has_called = self._scanner, False
        scanner.position += 1
        while True:
            start = scanner.position
            outcome = yield from self._read_call(events)
            if outcome is not Outcome.COMPLETE:
                break
            events.append(CallEnded())
            has_called = True
        if outcome is Outcome.NO_CALL:
            scanner.position = start
        if not has_called:
            return outcome
        if outcome is Outcome.UNFINISHED:  # the parser ends only a section's first call
            events.append(CallEnded(scanner.text_between(start, scanner.position)))
        else:
            yield from scanner.take_tag(scanner.reply_format.call.close)
        return Outcome.COMPLETE

    def _read_call(self, events: list[Event]) -> Reading[Outcome]:
        scanner = self._scanner
        if not (yield from scanner.take_tag(self._call_open)):
            return Outcome.NO_CALL
        scanner.position, call_id = yield from scanner.name_from(scanner.position)
        name = found[1] if (found := _NAME_IN_ID.fullmatch(call_id)) else ""
        if not (self._accepts(name) and (yield from scanner.take_tag(self._arguments_open))):
            return Outcome.NO_CALL
        if (yield from scanner.take_tag(self._call_close)):
            events.append(CallBegun(name))
            ArgumentWriter(events).close()
            return Outcome.COMPLETE
        if (yield from scanner.skip_space()).text != "{":
            return Outcome.NO_CALL
        if not (yield from JsonCallReader(scanner, events, self._accepts).read_arguments(name)):
            return Outcome.UNFINISHED
        yield from scanner.take_tag(self._call_close)
        return Outcome.COMPLETE

    def _accepts(self, name: str) -> bool:
        return name in self._tools or (bool(name) and not self._only_these_tools)


def write_grammar(rules: Rules, spec: GrammarSpec, tokenizer: "LLTokenizer") -> str:
    """The model numbers its calls itself, as it does where nothing is enforced."""
    opening, closing = (tag_expression(tag, tokenizer) for tag in spec.reply_format.call)
    call_open, arguments_open, call_close = (tag_expression(tag, tokenizer) for tag in spec.reply_format.inner)
    bodies = []
    for tool in spec.tools:
        call_id = rules.terminal(literal(CALL_ID.format(name=tool.name, number="")) + " /0|[1-9][0-9]{0,5}/")
        bodies.append(f"{call_id} {arguments_open} {ToolRules(rules, tool).json_arguments()}")
    call = rules.rule(f"{call_open} {choice(bodies)} {call_close}")
    if spec.allows_text:
        return among_text(rules, spec, opening, f"{call}+ {closing}")
    return f"{opening} {forced(call, '', spec)} {closing}"
