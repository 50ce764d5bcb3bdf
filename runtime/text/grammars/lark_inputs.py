"""Fits a client's Lark grammar into a call, as the value of a parameter: bare in tags, or escaped in a string.

llguidance's lexer is greedy and never backs up, so a terminal such as /(?s:.+)/ at the grammar's end would swallow
the tag that closes the value. A grammar without recursion is therefore made into one terminal, along with that tag.
Any other keeps its rules, and is refused if the lexer could be led where the call cannot end.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from string import printable
from typing import TYPE_CHECKING

from warmstate.runtime.protocol.errors import RequestError
from warmstate.runtime.text.grammars.rules import Rules, choice, literal
from warmstate.runtime.text.grammars.schemas import describe_fault

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_STRING = r'"(?:[^"\\]|\\.)*"'
_LEXEME = re.compile(
    rf"""
      (?P<dropped> (?://|\#).* | ->\s*\w+ | ^[ \t]*[?!]+ )
    | (?P<terminal> {_STRING} \s*\.\.\s* {_STRING} | {_STRING}i? | /(?:[^/\\]|\\.)+/[a-z]* | _?[A-Z]\w* )
    | (?P<rule> [a-z_][\w-]* )
    | %import.* | %\w+ | \d+
    """,
    re.VERBOSE | re.MULTILINE,
)
_STATEMENT_START = re.compile(r"\n(?!\s*\|)")
_IMPORT = re.compile(r"^[ \t]*%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\((.*?)\))", re.MULTILINE)
_RULE = re.compile(r"(_*[a-z][\w-]*)[^:]*:(.*)", re.DOTALL)
_NEEDED = re.compile(r"T(?!\s*[?*~{])|[][()|]")  # in a rule whose terminals are each a T
_REGEX_PIECE = re.compile(
    r"""
      (?P<flags> \(\?[a-zA-Z-]+[:)] )
    | \\[AbBz]
    | (?P<set> \[\^?\]?(?:\[\^?(?:[^\]\\]|\\.)*\]|[^\]\\]|\\.)*\] | \\[pPxu]\{.*?\} | \\(?:[pP].|x..|u....|U.{8}|.)
        | [."'\t\n\r] )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CONTROLS = "\n\r\t"

# The common terminals that can hold a character which a string escapes.
_COMMON = {
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "CR": r'"\r"',
    "LF": r'"\n"',
    "NEWLINE": r"/(\r?\n)+/",
    "ESCAPED_STRING": r'/"([^"\\]|\\.)*"/',
    "SH_COMMENT": r"/#[^\n]*/",
    "CPP_COMMENT": r"/\/\/[^\n]*/",
    "C_COMMENT": r"/\/\*[^*]*\*+([^\/*][^*]*\*+)*\//",
    "SQL_COMMENT": r"/--[^\n]*/",
}


class LarkInput:
    """One tool's grammar. Its first rule is renamed, so that what surrounds the value can be added."""

    def __init__(self, rules: Rules, tool: str, lark: str) -> None:
        self._rules = rules
        self._tool = tool
        if fault := _fault(lark):
            raise self._refusal(fault)
        self._lark = _IMPORT.sub(_written_out, _LEXEME.sub(_tidied, lark))
        self._statements = [statement.strip() for statement in _STATEMENT_START.split(self._lark)]
        self._ignored = [line.removeprefix("%ignore") for line in self._statements if line.startswith("%ignore")]
        self.is_regular = not self._ignored and not _fault(_as_terminal(self._lark, "RULE__START__"))
        if not self.is_regular:
            self._check_inner_terminals()

    def in_tags(self, allowed: str, ending: str) -> str:
        """`allowed` is a terminal for all the text that a value may hold, and `ending` one for what follows it."""
        if self.is_regular:
            return self._rules.grammar(_as_terminal(self._lark, f"(RULE__START__ & {allowed}) {ending}"))
        for terminal in self._terminals(only_last=True):
            if self._goes_on(terminal, "\n"):
                raise self._too_greedy(terminal, "a line break, and so past the input's end")
        skipped = f"{choice(self._ignored)}*" if self._ignored else ""
        return self._rules.grammar(f"{self._lark}\nstart: start__ END__\nEND__: {skipped} {ending}")

    def in_json(self) -> str:
        return self._quoted('"', '"\\' + _CONTROLS, banned=r'"\\\x00-\x1f')

    def in_python(self) -> str:
        """In either quote, if the grammar can be followed in both. A line break needs no escape."""
        spellings, refusals = [], []
        for quote in "'\"":
            try:
                spellings.append(self._quoted(quote, quote + "\\", banned=quote + r"\\"))
            except RequestError as error:
                refusals.append(error)
        if not spellings:
            raise refusals[0]
        return choice(spellings)

    def _quoted(self, quote: str, needed: str, banned: str) -> str:
        """`needed` has the characters that must be escaped, and `banned` is the class of those that cannot be bare."""
        if found := {lexeme[0] for lexeme in _LEXEME.finditer(self._lark)} & {"%json", "%regex", "%lark"}:
            raise self._refusal(f"this model writes the input as a string, where {min(found)} is not supported")
        escapes = needed + _CONTROLS if self.is_regular else needed
        lark, mark = _LEXEME.sub(lambda lexeme: _escaped(lexeme, escapes, banned), self._lark), literal(quote)
        if self.is_regular:
            return self._rules.grammar(_as_terminal(lark, rf"{mark} (RULE__START__ & /([^{banned}]|\\.)*/) {mark}"))
        self._check_escapes(needed)
        grammar = self._rules.grammar(f"{lark}\nstart: start__ {mark}")
        return f"{mark} {grammar}"

    def _check_inner_terminals(self) -> None:
        last = self._terminals(only_last=True)
        for terminal in self._terminals(only_last=False):
            if terminal not in last and self._goes_on(terminal, printable):
                raise self._too_greedy(terminal, "any text, so that nothing can follow it")

    def _check_escapes(self, characters: str) -> None:
        """A terminal that goes on with one escape takes every backslash, even that of an escape which it lacks."""
        terminals = [*self._terminals(only_last=False), *self._ignored]
        firsts = [c for c in characters if self._has_text(f"{choice(terminals)} & ({literal(c)} /(?s:.*)/)")]
        for terminal in terminals if firsts else ():
            taken = {character for character in characters if self._goes_on(terminal, character)}
            if taken and (lost := set(firsts) - taken):
                raise self._too_greedy(terminal, f"{min(taken)!r} but not {min(lost)!r}, whose escapes start alike")

    def _terminals(self, only_last: bool) -> list[str]:
        """Those that the rules use. With `only_last`, not those that another terminal must follow."""
        bodies = {found[1]: found[2] for line in self._statements if (found := _RULE.match(line))}
        terminals: list[str] = []
        pending = ["start__"]
        while pending:
            body = bodies.pop(pending.pop(), "")
            for lexeme in _LEXEME.finditer(body):
                if not (only_last and _needs_terminal(body[lexeme.end() :])):
                    terminals += filter(None, [lexeme["terminal"]])
                    pending += filter(None, [lexeme["rule"]])
        return list(dict.fromkeys(terminals))

    def _goes_on(self, terminal: str, text: str) -> bool:
        """Whether a text that the terminal matches can be continued so, to a longer one."""
        is_literal = re.fullmatch(f"{_STRING}i?", terminal)
        return not is_literal and self._has_text(f"({terminal}) & (({terminal}) {literal(text)} /(?s:.*)/)")

    def _has_text(self, expression: str) -> bool:
        return _can_start(f"{self._lark}\nstart: PROBE__\nPROBE__: {expression}", "")

    def _too_greedy(self, terminal: str, how: str) -> RequestError:
        return self._refusal(f"it has recursion or %ignore, and its terminal {terminal.strip()} can go on with {how}")

    def _refusal(self, fault: str) -> RequestError:
        return RequestError(f"the grammar of the tool {self._tool!r} cannot be enforced: {fault}", "tools")


def _tidied(lexeme: re.Match[str]) -> str:
    """Aliases and marks shape only the parse tree, and terminals take neither."""
    return "" if lexeme["dropped"] else "start__" if lexeme["rule"] == "start" else lexeme[0]


def _written_out(statement: re.Match[str]) -> str:
    names = re.findall(r"\w+", statement[1] or statement[3])
    aliases = {name: statement[2] or name for name in names}
    return "\n".join(
        f"{alias}: {_COMMON[name]}" if name in _COMMON else f"%import common.{name} -> {alias}"
        for name, alias in aliases.items()
    )


def _needs_terminal(rest: str) -> bool:
    """Whether the rest of a rule, from some place within it, has a terminal that cannot be left out."""
    depth, is_other_branch = 0, False
    for mark in _NEEDED.findall(_LEXEME.sub(lambda lexeme: "T" if lexeme["terminal"] else "r", rest)):
        if mark in "([":
            depth += 1
        elif depth:
            depth -= mark in ")]"
        elif mark != "T":
            is_other_branch = mark == "|"
        elif not is_other_branch:
            return True
    return False


def _as_terminal(lark: str, value: str) -> str:
    """Names each rule as a terminal. `value` is the whole text, in terms of those."""
    renamed = _LEXEME.sub(lambda lexeme: f"RULE__{lexeme[0].upper()}" if lexeme["rule"] else lexeme[0], lark)
    return f"{renamed}\nstart: VALUE__\nVALUE__: {value}"


def _escaped(lexeme: re.Match[str], escapes: str, banned: str) -> str:
    """Rewrites a literal, a range or a regex, to match its text as a string spells it."""
    text = lexeme[0]
    if text.startswith("/"):
        pattern, _, flags = text[1:].rpartition("/")
    elif text.startswith('"') and re.search(r"[\\'\t]|\.\.", text):
        ends = ["".join(rf"\x{{{ord(c):x}}}" for c in _value(string)) for string in re.findall(_STRING, text)]
        pattern, flags = ends[0] if len(ends) == 1 else f"[{'-'.join(ends)}]", text.rpartition('"')[2]
    else:
        return text
    return f"/{''.join(_escaped_pieces(pattern, 's' in flags, escapes, banned))}/{flags}"


def _escaped_pieces(pattern: str, dot_is_all: bool, escapes: str, banned: str) -> Iterator[str]:
    scopes = [dot_is_all]  # for each open group
    for piece in _REGEX_PIECE.finditer(pattern):
        text = piece[0]
        if text == "(" or (piece["flags"] and text.endswith(":")):
            scopes.append(scopes[-1])
        elif text == ")" and len(scopes) > 1:
            scopes.pop()
        if piece["flags"] and "s" in text:
            scopes[-1] = "s" in text.partition("-")[0]
        if piece["set"]:
            text = _escaped_set((r"[\s\S]" if scopes[-1] else r"[^\n]") if text == "." else text, escapes, banned)
        yield text


@cache
def _escaped_set(characters: str, escapes: str, banned: str) -> str:
    held = (c for c in dict.fromkeys(escapes) if _can_start(f"start: /{characters}/", c))
    spelt = (rf"|(?-i:\\{repr(c)[2] if c in _CONTROLS else re.escape(c)})" for c in held)
    return f"(?:[{characters}&&[^{banned}]]{''.join(spelt)})"


def _value(string: str) -> str:
    as_json = re.sub(r"\\.", lambda escape: {r"\x": r"\u00", r"\'": "'"}.get(escape[0], escape[0]), string)
    return str(json.loads(as_json, strict=False))


def _can_start(lark: str, text: str) -> bool:
    """Whether the grammar has any text that starts with this one."""
    from llguidance import LLMatcher

    matcher = LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_lark(lark), log_level=0)
    if text:
        return matcher.consume_tokens(list(text.encode()))
    return any(matcher.compute_bitmask()[:32]) and not matcher.is_error()


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _fault(lark: str) -> str | None:
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return describe_fault(messages[0]) if is_error else None
