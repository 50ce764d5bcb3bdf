"""Writes the grammar of tool calls in Qwen's two styles, with their parameters in any order."""

import re
from functools import cache
from typing import TYPE_CHECKING

from warmstate.runtime.protocol.reply_format import ReplyFormat
from warmstate.runtime.text.conversation import GrammarSpec, ToolSchema
from warmstate.runtime.text.grammars.lark_inputs import LarkInput
from warmstate.runtime.text.grammars.parameters import InexpressibleError, forced_blocks
from warmstate.runtime.text.grammars.raw_values import RawValueRules, not_starting_with
from warmstate.runtime.text.grammars.rules import Rules, choice, literal, tag_expression

if TYPE_CHECKING:  # `LLM.generate` runs without it, so functions import it
    from llguidance import LLTokenizer


def write_calls(rules: Rules, spec: GrammarSpec, tokenizer: "LLTokenizer") -> str:
    """A call that tags cannot express is JSON, which the parser reads too."""
    reply_format = spec.reply_format
    in_tags, in_json = [], []
    for tool in spec.tools:
        call = _QwenRules(rules, tool, reply_format)
        if reply_format.call_style == "tags" and (tags := call.tags()):
            in_tags.append(tags)
        else:
            in_json.append(call.json())
    call_open, function_open = reply_format.call.open, reply_format.function.open
    opening, closing = (
        tag_expression(call_open, tokenizer),
        f'"\\n" {tag_expression(reply_format.call.close, tokenizer)}',
    )
    bodies = [f"{literal(function_open)} {choice(in_tags)}"] if in_tags else []
    rest = rules.rule(f'"\\n" {choice(bodies + in_json)} {closing}')
    if not spec.allows_text:
        return forced_blocks(f"{opening} {rest}", spec)

    # Text runs up to anything that the parser would take for the start of a call.
    text = rules.terminal("/(?s:.+)/")
    spelt = rules.rule(f"/(?s:.*){re.escape(call_open)}/", "[lazy]")
    bare = rules.rule(rf"/((?s:.*)\n)?[^\S\n]*{re.escape(function_open)}/", "[lazy]")
    calls = [f"{spelt} {rest}"]
    if opening != literal(call_open):
        calls.append(f"{text}? {opening} {rest}")
    # With no call in tags, a line break leaves the tag without a name.
    calls.append(f"{bare} {choice(in_tags)} {closing}" if in_tags else f'{bare} "\\n"')
    return f"{choice(calls)}* {text}?"


class _QwenRules(RawValueRules):
    """Writes the rules for a call to one tool, in tags."""

    def __init__(self, rules: Rules, tool: ToolSchema, reply_format: ReplyFormat) -> None:
        value_end = literal(f"\n{reply_format.parameter.close}\n")
        super().__init__(rules, tool, value_end, _without_tag_lines(reply_format))
        self._format = reply_format

    def tags(self) -> str | None:
        """From the function's name to its closing tag. None if tags cannot express the schema."""
        try:
            arguments = self.raw_arguments()
        except InexpressibleError:
            return None
        name, end = literal(f"{self._tool.name}>\n"), literal(self._format.function.close)
        return self._rules.rule(f"{name} {arguments} {end}")

    def _argument(self, key: str, value: str) -> str:
        name = self._rules.terminal(key + ' ">\\n"')
        return f"{literal(self._format.parameter.open)} {name} {value}"

    def _lark_value(self, lark: LarkInput) -> str:
        return lark.in_tags(self._safe_text, self._value_end)

    def _loose_string(self, conditions: list[str]) -> str:
        """It may have lines that look like other tags."""
        return self._rules.rule(f"({' & '.join(conditions) or '/(?s:.*)/'}) {self._value_end}", "[lazy]")


@cache
def _without_tag_lines(reply_format: ReplyFormat) -> str:
    """Text with no line that the parser could take for a tag."""
    from llguidance import regex_to_lark

    tags = *reply_format.call, *reply_format.function, *reply_format.parameter
    line = r"[^\S\n]*" + not_starting_with(tags, "\n", banned=r"\s")
    return "/" + regex_to_lark(f"({line}\n)*{line}") + "/"
