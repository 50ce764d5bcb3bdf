"""Reads a call in the style of older Qwen models: {"name": ..., "arguments": {...}}.

It is read an argument at a time, so that strings can stream and a Python literal can still be mended.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from warmstate.runtime.text.replies.arguments import ArgumentWriter, parse_literal, to_json
from warmstate.runtime.text.replies.events import ArgumentText, CallBegun, Event
from warmstate.runtime.text.replies.scanner import (
    CALL_CLOSE,
    CALL_OPEN,
    END,
    INNER,
    SPACE,
    TEXT,
    Lexeme,
    Reading,
    Scanner,
)

_ARGUMENT_KEYS = ("arguments", "parameters")
_QUOTES = ("'", '"')
_ESCAPE = re.compile(r"""(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])|\\(')|\\""")


class JsonCallReader:
    """Reads one call. Its private methods raise ValueError where the text stops making sense."""

    def __init__(self, scanner: Scanner, events: list[Event], accepts: Callable[[str], bool]) -> None:
        self._scanner = scanner
        self._events = events
        self._accepts = accepts
        self._name: str | None = None
        self._arguments: Any = {}  # those that could not stream: they came before the name, or as a string
        self.has_begun = False

    def read(self) -> Reading[bool]:
        """Reads from the opening brace to just before the call's closing tag. Returns whether the call is complete."""
        try:
            yield from self._read_object(self._read_member)
            if not self.has_begun:
                self._write_whole()
        except ValueError:
            return False
        return True

    def read_arguments(self, name: str) -> Reading[bool]:
        """Reads from the opening brace of the arguments, in a style that has the name before it."""
        try:
            yield from self._stream_call(name)
        except ValueError:
            return False
        return True

    def _stream_call(self, name: str) -> Reading[None]:
        self.has_begun = True
        self._events.append(CallBegun(name))
        writer = ArgumentWriter(self._events)
        yield from self._read_object(lambda key: self._read_argument(key, writer))
        writer.close()

    def _read_member(self, key: str) -> Reading[None]:
        following = yield from self._scanner.skip_space()
        if key in _ARGUMENT_KEYS and following.text == "{" and self._name and not self.has_begun:
            yield from self._stream_call(self._name)
            return
        value = yield from self._read_literal()
        if key in _ARGUMENT_KEYS:
            self._arguments = parse_literal(value or "{}") if isinstance(value, str | None) else value
        elif key == "name":
            if not (isinstance(value, str) and self._accepts(value)):
                raise ValueError("not a tool's name")
            self._name = value

    def _write_whole(self) -> None:
        if not (self._name and isinstance(self._arguments, dict)):
            raise ValueError("no name, or arguments that are no object")
        self._events += [CallBegun(self._name), ArgumentText(to_json(self._arguments))]

    def _read_object(self, read_member: Callable[[str], Reading[None]]) -> Reading[None]:
        """Takes the call's closing tag for any braces that are missing."""
        scanner = self._scanner
        scanner.position += 1
        while (lexeme := (yield from scanner.skip_space())).kind not in (CALL_CLOSE, INNER):
            if lexeme.text in ("}", ","):
                scanner.position += 1
                if lexeme.text == "}":
                    return
                continue
            key = (yield from self._read_literal()) if lexeme.text in _QUOTES else None
            if not isinstance(key, str) or (yield from scanner.peek()).text != ":":
                raise ValueError("not a key")
            scanner.position += 1
            yield from read_member(key)

    def _read_argument(self, key: str, writer: ArgumentWriter) -> Reading[None]:
        scanner = self._scanner
        writer.begin(key)
        if (yield from scanner.skip_space()).text != '"':
            writer.write(to_json((yield from self._read_literal())))
            return
        writer.write('"')
        yield from self._read_string(lambda raw: writer.write_in_string(_unescape(raw)))
        writer.write('"')

    def _read_literal(self) -> Reading[Any]:
        scanner = self._scanner
        start, depth = scanner.position, 0
        while (lexeme := (yield from scanner.peek())).kind in (SPACE, TEXT):
            if lexeme.text in _QUOTES:
                yield from self._read_string(lambda raw: None)
                continue
            if not depth and lexeme.text in (",", ":", "}"):
                break
            if lexeme.text in ("{", "["):
                depth += 1
            elif lexeme.text in ("}", "]"):
                depth -= 1
            scanner.position += 1
        if lexeme.kind == END:
            raise ValueError("the reply ends in a value")
        return parse_literal(scanner.text_between(start, scanner.position))

    def _read_string(self, write: Callable[[str], None]) -> Reading[None]:
        """Gives the text between the quotes to `write`, a word at a time, so that no escape is cut in two."""
        scanner = self._scanner
        quote = (yield from scanner.take()).text
        start, is_escaped = scanner.position, False
        while (lexeme := (yield from scanner.peek())).text != quote or is_escaped:
            if _breaks_string(lexeme):
                raise ValueError("the string is not closed")
            scanner.position += 1
            is_escaped = lexeme.text == "\\" and not is_escaped
            if lexeme.kind == SPACE:
                write(scanner.text_between(start, scanner.position))
                start = scanner.position
        write(scanner.text_between(start, scanner.position))
        scanner.position += 1


def _breaks_string(lexeme: Lexeme) -> bool:
    """JSON has no line breaks in strings, so a call's tag that starts a line is a real one."""
    return lexeme.kind == END or (lexeme.kind in (CALL_OPEN, CALL_CLOSE) and lexeme.starts_line)


def _unescape(raw: str) -> str:
    """Decodes a string's escapes. A backslash that starts none stands for itself."""
    mended = _ESCAPE.sub(lambda match: match[1] or match[2] or "\\\\", raw)
    return str(json.loads(f'"{mended}"', strict=False))
