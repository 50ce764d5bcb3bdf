"""Cuts a reply into tags, white space and text as it arrives, for the parsers to read and look ahead in."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar

from warmstate.runtime.protocol.reply_format import NO_TAGS, ReplyFormat

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses whenever it needs more of the reply, and returns a T

# The kinds of lexeme. A model's `ReplyFormat` says how the tags are spelt.
SPACE, TEXT, END = "space", "text", "end"
THINK_OPEN, THINK_CLOSE = "think_open", "think_close"
CALL_OPEN, CALL_CLOSE = "call_open", "call_close"
FUNCTION_OPEN, FUNCTION_CLOSE = "function_open", "function_close"
PARAMETER_OPEN, PARAMETER_CLOSE = "parameter_open", "parameter_close"
INNER = "inner"  # any of a style's further tags

MAX_NAME_CHARACTERS = 256
_NAME = rf"[^<>\n]{{1,{MAX_NAME_CHARACTERS}}}"
_WORD = r"""[^\s<{}()\[\],:="'\\]+"""


@dataclass(slots=True)
class Lexeme:
    """A run of text or of white space may come as any number of lexemes. The punctuation of calls stands alone."""

    kind: str
    text: str
    starts_line: bool = False  # only white space stands before it on its line

    @property
    def name(self) -> str:
        """The name in a function's or a parameter's opening tag."""
        return self.text.partition("=")[2][:-1].strip()


class Scanner:
    def __init__(self, reply_format: ReplyFormat, *, call_tags: bool) -> None:
        """`call_tags` says whether to look for the tags of calls. Think tags come through `feed_tag`."""
        self.reply_format = reply_format
        self._tags: dict[str, str] = {}  # spellings, by kind
        self._named_tags: dict[str, str] = {}  # those that a name and ">" complete
        if call_tags:
            self._tags[CALL_OPEN], self._tags[CALL_CLOSE] = reply_format.call
        if call_tags and reply_format.function != NO_TAGS:
            self._named_tags[FUNCTION_OPEN], self._tags[FUNCTION_CLOSE] = reply_format.function
            self._named_tags[PARAMETER_OPEN], self._tags[PARAMETER_CLOSE] = reply_format.parameter
        tags = [f"(?P<{kind}>{re.escape(tag)})" for kind, tag in self._tags.items()]
        tags += [f"(?P<{kind}>{re.escape(tag)}{_NAME}>)" for kind, tag in self._named_tags.items()]
        self._inner_tags = reply_format.inner if call_tags else ()
        if self._inner_tags:
            tags.append(f"(?P<{INNER}>{'|'.join(map(re.escape, self._inner_tags))})")
        self._pattern = re.compile("|".join([_WORD, rf"(?P<{SPACE}>\s+)", *tags, "."]))
        self._unfinished = ""  # what may yet become a tag
        self._starts_line = True
        self._lexemes: list[Lexeme] = []
        self.position = 0
        self.ends_at: str | None = None  # a kind of tag that reads as END, so that no reader looks past it
        self.ended = False
        self.cut = False  # the reply was ended by a limit, and not by the model

    def feed(self, text: str) -> None:
        text, self._unfinished = self._unfinished + text, ""
        start = text.rfind("<")
        if start >= 0 and self._may_become_tag(text[start:]):
            text, self._unfinished = text[:start], text[start:]
        self._scan(text)

    def feed_tag(self, kind: str) -> None:
        """Adds a tag that was found among the tokens."""
        self._flush()
        self._lexemes.append(Lexeme(kind, "", self._starts_line))
        self._starts_line = False

    def end(self, cut: bool) -> None:
        self._flush()
        self.ended, self.cut = True, cut

    @property
    def is_waiting(self) -> bool:
        """Whether all that has come is read, and more will follow."""
        return self.position == len(self._lexemes) and not self.ended

    def lexeme(self, index: int) -> Reading[Lexeme]:
        while index >= len(self._lexemes):
            if self.ended:
                return Lexeme(END, "")
            yield
        lexeme = self._lexemes[index]
        return Lexeme(END, "") if lexeme.kind == self.ends_at else lexeme

    def peek(self) -> Reading[Lexeme]:
        return self.lexeme(self.position)

    def take(self) -> Reading[Lexeme]:
        lexeme = yield from self.peek()
        if lexeme.kind != END:
            self.position += 1
        return lexeme

    def take_until(self, is_wanted: Callable[[Lexeme], bool]) -> str:
        """Takes the text that has come, up to a wanted lexeme. If that is all, earlier indices become void."""
        text = ""
        while self.position < len(self._lexemes):
            lexeme = self._lexemes[self.position]
            if lexeme.kind == self.ends_at or is_wanted(lexeme):
                return text
            text += lexeme.text
            self.position += 1
        self._lexemes.clear()
        self.position = 0
        return text

    def past_space(self, index: int) -> Reading[tuple[int, Lexeme]]:
        """The first lexeme from `index` on that is not white space, and its index."""
        while (lexeme := (yield from self.lexeme(index))).kind == SPACE:
            index += 1
        return index, lexeme

    def before_space(self, index: int) -> int:
        """The index at which the white space before `index` starts."""
        while self._lexemes[index - 1].kind == SPACE:
            index -= 1
        return index

    def skip_space(self) -> Reading[Lexeme]:
        """Moves to the next lexeme that is not white space, and gives it without taking it."""
        self.position, lexeme = yield from self.past_space(self.position)
        return lexeme

    def take_tag(self, tag: str) -> Reading[bool]:
        """Takes this tag, if it comes next after any white space."""
        index, lexeme = yield from self.past_space(self.position)
        if lexeme.text == tag:
            self.position = index + 1
        return lexeme.text == tag

    def name_from(self, start: int) -> Reading[tuple[int, str]]:
        """The index of the next tag, and the name that stands before it. If that text is no name, `start` and ""."""
        index, text = start, ""
        while len(text) <= MAX_NAME_CHARACTERS and (lexeme := (yield from self.lexeme(index))).kind in (TEXT, SPACE):
            index, text = index + 1, text + lexeme.text
        is_name = len(text) <= MAX_NAME_CHARACTERS and "\n" not in text.strip()
        return (index, text.strip()) if is_name else (start, "")

    def spells(self, text: str) -> Reading[bool]:
        """Whether the reply goes on with `text`."""
        index = self.position
        while text:
            lexeme = yield from self.lexeme(index)
            if lexeme.kind == END or not text.startswith(lexeme.text[: len(text)]):
                return False
            index, text = index + 1, text[len(lexeme.text) :]
        return True

    def text_between(self, start: int, stop: int) -> str:
        return "".join(lexeme.text for lexeme in self._lexemes[start:stop])

    def _may_become_tag(self, text: str) -> bool:
        for tag in self._named_tags.values():
            if tag.startswith(text) or (text.startswith(tag) and re.fullmatch(_NAME, text[len(tag) :])):
                return True
        return any(tag.startswith(text) and tag != text for tag in (*self._tags.values(), *self._inner_tags))

    def _flush(self) -> None:
        self._scan(self._unfinished)
        self._unfinished = ""

    def _scan(self, text: str) -> None:
        for match in self._pattern.finditer(text):
            kind, spelling = match.lastgroup or TEXT, match[0]
            self._lexemes.append(Lexeme(kind, spelling, self._starts_line))
            self._starts_line = kind == SPACE and (self._starts_line or "\n" in spelling)
