"""Turns the outputs of one sequence into reply events."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable
from itertools import groupby

from warmstate.runtime.protocol.reply_format import ThinkingState
from warmstate.runtime.protocol.request import Output, Request
from warmstate.runtime.text.replies.events import ArgumentText, CallBegun, CallEnded, Event, Finished, Reasoning, Text
from warmstate.runtime.text.replies.parser import ReplyParser, ReplySyntax
from warmstate.runtime.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, request: Request, visible_ids: Iterable[int]) -> None:
        """Unless the request asks for them, special tokens other than `visible_ids` leave no text."""
        self._tokenizer = tokenizer
        params = request.params
        self._hidden_ids = tokenizer.special_ids.difference(visible_ids) if params.skip_special_tokens else ()
        self._stop_ids = frozenset() if params.include_stop_str_in_output else request.stop_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        if token in self._hidden_ids or token in self._stop_ids:
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        """Gives U+FFFD for a character that is still unfinished."""
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Each character is looked at a fixed number of times, however long the strings keep half matching."""

    def __init__(self, stops: Iterable[str], include: bool = False) -> None:
        """With `include`, the stop string that is found stays in the text."""
        self._stops = tuple(sorted(stops))
        self._include = include
        self._held = ""  # the longest ending that could grow into a stop string
        self.found: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        """Gives the text that is now certain. The stop string that ends first wins."""
        first_new, text = len(self._held), self._held + text
        if may_stop:
            for end in range(first_new + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    self.found = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                    self._held = ""
                    return text[: end if self._include else end - len(self.found)]
        start = 0
        while start < len(text) and not self._starts_a_stop(text[start:]):
            start += 1
        self._held = text[start:]
        return text[:start]

    def release(self) -> str:
        """Gives what was held back, once no more text can follow it."""
        held, self._held = self._held, ""
        return held

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class ReplyReader:
    """Stop strings apply to the answer's text, and not to reasoning or to a call's arguments.

    With no `syntax` the reply is a plain completion, all of which is text.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request, syntax: ReplySyntax | None = None) -> None:
        self.request = request
        self.num_tokens = self.cached_tokens = 0
        tags = syntax.reply_format.whole_tags if syntax else ()
        syntax, params = syntax or ReplySyntax(), request.params
        self._detokenizer = Detokenizer(tokenizer, request, visible_ids=tokenizer.added_token_ids(*tags).values())
        self._thinking = ThinkingState(syntax.think_block) if syntax.think_block else None
        self._think_tags = syntax.reply_format.think
        self._begun_tag = ""  # text that is held back, since it may become a think tag
        self._parser = ReplyParser(syntax)
        stops = params.stop_strings
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None
        self._stop_string: str | None = None  # the one that has ended the reply
        self._parallel = syntax.parallel
        self._has_called = False

    @property
    def reasoning_tokens(self) -> int:
        return self._thinking.reasoning_tokens if self._thinking else 0

    def feed(self, output: Output) -> list[Event]:
        """Gives the events that are now certain. At a stop string it ends the output, and drops its later tokens."""
        self.cached_tokens = output.cached_tokens
        events: list[Event] = []
        for count, token in enumerate(output.token_ids, start=1):
            self.num_tokens += 1
            self._keep(self._parse(token), events)
            if self._stop_string and count < len(output.token_ids):
                output.token_ids, output.logprobs = output.token_ids[:count], output.logprobs[:count]
                output.finish_reason = None
                break
        if output.finish_reason or self._stop_string:
            self._finish(output, events)
        return _joined(events) if len(events) > 1 else events

    def _parse(self, token: int) -> list[Event]:
        parser, thinking = self._parser, self._thinking
        text = self._detokenizer.feed(token)
        if not thinking or not (thinking.is_open or thinking.may_open):
            return parser.feed(text)
        if token not in self.request.stop_ids:
            thinking.advance(token)
        text, events = self._begun_tag + text, []
        if thinking.is_open != parser.is_thinking:
            before, _, text = text.partition(self._think_tags.open if thinking.is_open else self._think_tags.close)
            events = parser.feed(before) + parser.feed_think_tag(opens=thinking.is_open)
        certain = len(text) - len(thinking.begun)
        self._begun_tag = text[certain:]
        return events + parser.feed(text[:certain])

    def _keep(self, parsed: list[Event], events: list[Event]) -> None:
        """Adds to `events`. Leaves out what follows a stop string, and calls beyond the one that was asked for."""
        for event in parsed:
            if self._stop_string:
                return
            if isinstance(event, Text):
                events += self._before_stop(self._stops, event.text) if self._stops else (event,)
                continue
            if isinstance(event, CallBegun):
                self._release_held_text(events)
            if self._parallel or not self._has_called:
                events.append(event)
            if isinstance(event, CallEnded) and event.unfinished is None:
                self._has_called = True

    def _before_stop(self, stops: StopStrings, text: str) -> list[Event]:
        text = stops.feed(text, may_stop=self.num_tokens > self.request.params.min_tokens)
        self._stop_string = stops.found
        return [Text(text)] if text else []

    def _release_held_text(self, events: list[Event]) -> None:
        if self._stops and (held := self._stops.release()):
            events.append(Text(held))

    def _finish(self, output: Output, events: list[Event]) -> None:
        if output.finish_reason:
            self._keep(self._parser.feed(self._begun_tag + self._detokenizer.flush()), events)
            self._keep(self._parser.end(cut=output.finish_reason != "stop"), events)
            self._release_held_text(events)
        if self._stop_string:
            output.finish_reason = "stop"
        if output.finish_reason == "stop":
            events.append(Finished("tool_calls" if self._has_called else "stop", self._stop_string))
        else:
            events.append(Finished("abort" if output.finish_reason == "abort" else "length"))


def _joined(events: list[Event]) -> list[Event]:
    """Joins neighbouring texts of one kind."""
    joined: list[Event] = []
    for _, group in groupby(events, type):
        run = list(group)
        if not isinstance(run[0], Reasoning | Text | ArgumentText):
            joined += run
        else:
            texts = [event.text for event in run if isinstance(event, Reasoning | Text | ArgumentText)]
            joined.append(type(run[0])("".join(texts)))
    return joined
