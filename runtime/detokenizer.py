"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Iterable

from warmstate.runtime.request import Output, Request
from warmstate.runtime.tokenizer import Tokenizer


def unfinished_marker(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` that could grow into a marker starts; else its length."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < earliest and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if at >= 0:
            earliest = min(earliest, at)
    return earliest


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, request: Request, visible_ids: frozenset[int] = frozenset()) -> None:
        """Special tokens leave no text, except for `visible_ids`."""
        self._tokenizer = tokenizer
        self._stop_ids = request.stop_ids
        self._stops = request.params.stop_strings
        self._visible_ids = visible_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, output: Output) -> str:
        """The text that is now certain. At a stop string it sets the output's finish reason."""
        is_special = self._tokenizer.is_special
        shown = (
            t for t in output.token_ids if t not in self._stop_ids and (t in self._visible_ids or not is_special(t))
        )
        ended = output.finish_reason is not None
        text = self._held + self._decoder.decode(b"".join(map(self._tokenizer.token_bytes, shown)), ended)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            output.finish_reason = "stop"
            return text[: min(found)]
        certain = len(text) if ended else unfinished_marker(text, self._stops)
        self._held = text[certain:]
        return text[:certain]
