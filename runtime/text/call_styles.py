"""The styles in which models write tool calls. A new one is a file in styles/, and a row here."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from warmstate.runtime.protocol.reply_format import ANY_TAG, NO_TAGS, ReplyFormat, TagPair
from warmstate.runtime.text.conversation import GrammarSpec, Tool
from warmstate.runtime.text.grammars.calls import write_calls
from warmstate.runtime.text.grammars.python_calls import write_call_lines, write_call_list
from warmstate.runtime.text.grammars.rules import Rules
from warmstate.runtime.text.replies.calls import Outcome, QwenCallReader
from warmstate.runtime.text.replies.events import Event
from warmstate.runtime.text.replies.python_calls import PythonCallReader
from warmstate.runtime.text.replies.scanner import Lexeme, Reading, Scanner
from warmstate.runtime.text.styles import pairs, sections

if TYPE_CHECKING:
    from llguidance import LLTokenizer

TAG_NAME = r"[\w:.-]+"
LFM_CALL = TagPair("<|tool_call_start|>", "<|tool_call_end|>")


class CallReader(Protocol):
    """Reads the calls in one reply's think block, or those in its answer."""

    def may_start(self, lexeme: Lexeme) -> bool:
        """Whether a call may start at this lexeme. It is asked of every lexeme, so it must be quick."""

    def read(self, events: list[Event]) -> Reading[Outcome]:
        """Reads on from such a lexeme, which it takes even if no call starts there."""


class CallStyle(NamedTuple):
    # Takes a template's rendering of the call probe(key="value"). Gives the format with its tags, if it is this style.
    find: Callable[[str, ReplyFormat], ReplyFormat | None]
    # Takes the scanner, the tools, whether only those may be called, and whether it reads a think block.
    reader: Callable[[Scanner, Mapping[str, Tool], bool, bool], CallReader]
    # Adds the rules for a reply's calls, and gives the expression that stands for them.
    grammar: Callable[[Rules, GrammarSpec, "LLTokenizer"], str]


def _find_tags(rendered: str, base: ReplyFormat) -> ReplyFormat | None:
    found = re.search(rf"<({TAG_NAME})>\s*<({TAG_NAME})=probe>\s*<({TAG_NAME})=key>", rendered)
    if not found:
        return None
    function, parameter = (TagPair(f"<{name}=", f"</{name}>") for name in found.group(2, 3))
    return base._replace(call=TagPair(f"<{found[1]}>", f"</{found[1]}>"), function=function, parameter=parameter)


def _find_json(rendered: str, base: ReplyFormat) -> ReplyFormat | None:
    found = re.search(rf'<({TAG_NAME})>\s*\{{.*"name": ?"probe"(?s:.*)</\1>', rendered)
    return base._replace(call=TagPair(f"<{found[1]}>", f"</{found[1]}>")) if found else None


def _find_python_list(rendered: str, base: ReplyFormat) -> ReplyFormat | None:
    found = re.search(rf"{ANY_TAG}\s*\[probe\(key=.value.\)\]\s*{ANY_TAG}", rendered)
    return with_python_calls(base, TagPair(found[1], found[2])) if found else None


def _find_python_lines(rendered: str, base: ReplyFormat) -> ReplyFormat | None:
    found = re.search(rf"{ANY_TAG}\s*probe\(key=.value.\)\s*{ANY_TAG}", rendered)
    return with_python_calls(base, TagPair(found[1], found[2])) if found else None


def find_described(listing: str, base: ReplyFormat) -> ReplyFormat | None:
    """Takes a template's list of tools. Falcon's says there that calls are JSON, and prints none."""
    found = re.search(rf"<({TAG_NAME})>\s*\{{(?=.*\Warguments\W)(?=.*\Wname\W).*\}}\s*</\1>", listing)
    return base._replace(call=TagPair(f"<{found[1]}>", f"</{found[1]}>"), call_style="json") if found else None


def with_python_calls(base: ReplyFormat, tags: TagPair) -> ReplyFormat:
    return base._replace(call=tags, function=NO_TAGS, parameter=NO_TAGS)


# Qwen's two styles share their reader and their grammar: its models mix them up, and some schemas need JSON.
CALL_STYLES = {
    "tags": CallStyle(_find_tags, QwenCallReader, write_calls),
    "json": CallStyle(_find_json, QwenCallReader, write_calls),
    "python_list": CallStyle(_find_python_list, PythonCallReader, write_call_list),  # LFM's
    "python_lines": CallStyle(_find_python_lines, PythonCallReader, write_call_lines),  # Olmo's
    "pairs": CallStyle(pairs.find, pairs.PairReader, pairs.write_grammar),  # Ling's
    "sections": CallStyle(sections.find, sections.SectionReader, sections.write_grammar),  # Kimi's
}
